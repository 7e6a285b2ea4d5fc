"""The scoring of one rollout. A judge starts on a group as soon as that has ended, and works beside all else."""

import asyncio
import inspect
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from covey.calling import call_with, reward_being_called
from covey.concurrency import needs_calling_thread, result_of, run_all, wait_for_all
from covey.console import warn_once
from covey.errors import RewardError
from covey.rollout.scorer import ENVIRONMENT, Notes, RewardRaised, Scorer, blamed, checked_scores, is_async
from covey.rollout.threads import noticing_the_wrong_thread
from covey.trace import FailedScore, Group, Score, ScoredGroup, Scores, Trace, traces_of
from covey.users_loop import LoopBlockedError, cancel_all, on_users_loop


@dataclass(frozen=True)
class Verdict:
    """What one function or model made of one group. The lists have an entry for each episode that has not failed."""

    scores: list[Score]
    extra: list[dict[str, Any]]
    metrics: list[tuple[str, float]]

    @property
    def has_failure(self) -> bool:
        return any(isinstance(score, FailedScore) for score in self.scores)


@dataclass(frozen=True)
class _Question:
    """One call of one function or model."""

    name: str
    shown: dict[int, Group]  # by place, without their failed episodes
    notes: Notes  # what it logs meanwhile

    @property
    def traces(self) -> list[Trace]:
        return traces_of(list(self.shown.values()))


class Scoring:
    """Gathers verdicts on the groups that this process played.

    A verdict is never asked for again, so any method may be called twice.
    Async functions run on the users' loop. Plain ones, and models, run on the calling thread while nothing samples.
    """

    def __init__(
        self, scorer: Scorer, trainer_state: Any, verdicts: dict[tuple[str, int], Verdict] | None = None
    ) -> None:
        self.scorer = scorer
        self.trainer_state = trainer_state
        self.verdicts = {} if verdicts is None else verdicts  # by source and place. The users' loop adds to it
        self.groups: dict[int, Group] = {}
        self.first_error: BaseException | None = None  # that cost a group
        self.blocked: defaultdict[str, float] = defaultdict(float)  # seconds in which a plain function only waited
        self._in_doubt: set[str] = set()  # functions that raised on several groups at once
        self._calls: dict[tuple[str, int], Future[None]] = {}

    def add(self, place: int, group: Group) -> None:
        """A group has ended. This does not block."""
        self.groups[place] = group
        for name, function in self.scorer.functions.items():
            if is_async(function) and self.scorer.takes_each_group(name) and name not in self.scorer.on_calling_thread:
                self._ask(name, [place])

    def ask_all(self, groups: Sequence[Group]) -> None:
        """Calls whatever has not been called yet, and leaves the async ones at work. Every process must call it."""
        world = self.scorer.world
        places = [place for place, group in enumerate(groups) if group.player == world.rank]
        if any(group.player is None or group.player >= world.size for group in groups):
            places = world.mine([sum(trace.length for trace in group.traces) for group in groups])
        self.groups = {place: groups[place] for place in places}
        self.ask_about(places)

    def ask_about(self, places: list[int]) -> None:
        scorer = self.scorer

        def ask_functions() -> None:
            for name in sorted(scorer.functions, key=lambda name: is_async(scorer.functions[name])):
                self._ask_each(name, places, alone=scorer.takes_each_group(name))

        # If a function fails on one process, all must know before any enters a sharded model's pass.
        scorer.world.together(ask_functions)
        for name, model in scorer.models.items():
            shown = self._lacking(name, places)
            scores = model.score(list(shown.values()), scorer.runs_alone)
            self._keep(_Question(name, shown, Notes(is_sent=False)), scores)

    def _lacking(self, name: str, places: list[int]) -> dict[int, Group]:
        """The groups that it has given no verdict on, without their failed episodes."""
        whole = {place: self.groups[place] for place in places if (name, place) not in self.verdicts}
        shown = {place: replace(group, traces=tuple(filter(_is_sound, group.traces))) for place, group in whole.items()}
        return {place: group for place, group in shown.items() if group.traces}

    def _ask_each(self, name: str, places: list[int], alone: bool) -> None:
        for some in [[place] for place in places] if alone else [places]:
            self._ask(name, some)

    def _ask(self, name: str, places: list[int]) -> None:
        """If it leaves no verdict, `wait_for` asks again."""
        scorer = self.scorer
        if not (shown := self._lacking(name, [place for place in places if (name, place) not in self._calls])):
            return
        groups = list(shown.values())
        notes = Notes(is_sent=scorer.world.size > 1)
        extras = {"trainer_state": self.trainer_state, **notes.hooks(len(traces_of(groups)))}
        inputs = scorer.inputs(name, groups, extras)
        question = _Question(name, shown, notes)
        try:
            with blamed(name), self._timing(name):
                returned = call_with(scorer.functions[name], **inputs)
        except RewardRaised as error:
            return self._fail(question, error)
        if not inspect.isawaitable(returned):
            self._keep(question, returned)
        elif name in scorer.on_calling_thread:
            run_all([self._await(question, returned, may_move=False)])
        else:
            scorer.on_users_loop.add(name)
            call = on_users_loop(self._await(question, returned, may_move=True))
            self._calls |= {(name, place): call for place in shown}

    async def _await(self, question: _Question, pending: Awaitable[Any], may_move: bool) -> None:
        """may_move: a function that turns out to need the calling thread gives no verdict, and is asked again there."""
        misplaced: list[BaseException] = []
        reward_being_called.set(self.scorer.functions[question.name])
        try:
            with blamed(question.name), noticing_the_wrong_thread(misplaced.append):
                returned = await _unless_it_cancels_itself(pending)
        except RewardRaised as error:
            if not (may_move and (misplaced or needs_calling_thread(error))):
                return self._fail(question, error)
            misplaced.append(error)
        if may_move and misplaced:
            self.scorer.on_calling_thread.add(question.name)
        else:
            self._keep(question, returned)

    def _fail(self, question: _Question, error: RewardRaised) -> None:
        """An error costs a second try group by group, or the one group, or the run."""
        scorer = self.scorer
        name = question.name
        may_split = is_async(scorer.functions[name]) and scorer.by_group is not False
        if may_split and len(question.shown) > 1:  # the fault may lie with one of them
            self._in_doubt.add(name)
            warn_once(scorer.said, f"{name} in doubt", f"{error}. It is asked again, for each group alone.")
        elif may_split or scorer.takes_each_group(name):
            self.first_error = self.first_error or error.__cause__
            self._keep(question, [FailedScore(str(error))] * len(question.traces))
        else:
            raise error

    @contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        start, used = time.perf_counter(), time.thread_time()
        yield
        self.blocked[name] += time.perf_counter() - start - (time.thread_time() - used)

    def _keep(self, question: _Question, returned: Any) -> None:
        name = question.name
        notes = question.notes
        with blamed(name):
            scores = checked_scores(name, returned, question.traces)
        start = 0
        for place, group in question.shown.items():
            rows = range(start, start + len(group.traces))
            extra = [notes.extra.get(row, {}) for row in rows]
            self.verdicts[name, place] = Verdict(scores[rows.start : rows.stop], extra, [] if start else notes.metrics)
            start = rows.stop

    def is_judged(self, place: int) -> bool:
        """Whether no function is at work on that group."""
        return all(call.done() for (_, judged), call in self._calls.items() if judged == place)

    async def judged(self) -> None:
        for call in set(self._calls.values()):
            with suppress(Exception):  # `finish` raises it
                await result_of(call)

    def cancel(self) -> None:
        cancel_all(set(self._calls.values()))
        self._calls = {}

    def finish(self, groups: Sequence[Group]) -> tuple[list[ScoredGroup], dict[str, float]]:
        """After `ask_all`: every group with its scores, and the means of what was logged. Each process must call it."""

        def own_share() -> tuple[dict[int, tuple[Scores, ...]], list[tuple[str, float]]]:
            self.wait_for(list(self.groups))
            keys = [(name, place) for name in self.scorer.sources for place in self.groups]
            metrics = [pair for key in keys if key in self.verdicts for pair in self.verdicts[key].metrics]
            return {place: self.scores_of(place) for place in self.groups}, metrics

        found: dict[int, tuple[Scores, ...]] = {}
        logged: dict[str, list[float]] = {}
        for scores, metrics in self.scorer.world.together(own_share):
            found |= scores
            for name, value in metrics:
                logged.setdefault(name, []).append(value)
        scored = [
            ScoredGroup(group.prompt, tuple(replace(trace, lease=None) for trace in group.traces), found[place])
            for place, group in enumerate(groups)
        ]
        return scored, {name: sum(values) / len(values) for name, values in logged.items()}

    def wait_for(self, places: list[int]) -> None:
        scorer = self.scorer
        while any(self._lacking(name, places) for name in scorer.functions):
            with suppress(LoopBlockedError):  # they are asked again, on the new one
                wait_for_all({call for (_, place), call in self._calls.items() if place in places})
            self._calls = {key: call for key, call in self._calls.items() if key[1] not in places}
            for name in scorer.functions:
                self._ask_each(name, places, alone=name in self._in_doubt or scorer.takes_each_group(name))

    def scores_of(self, place: int) -> tuple[Scores, ...]:
        names = list(self.scorer.sources)
        rows = iter(range(len(self.groups[place].traces)))

        def scores(trace: Trace) -> Scores:
            if not _is_sound(trace):
                return Scores(dict.fromkeys(names))
            row = next(rows)
            verdicts = {name: self.verdicts[name, place] for name in names}
            rewards = {name: verdict.scores[row] for name, verdict in verdicts.items()} | _own_rewards(trace)
            extra = {column: value for verdict in verdicts.values() for column, value in verdict.extra[row].items()}
            if causes := [score.cause for score in rewards.values() if isinstance(score, FailedScore)]:
                return Scores(dict.fromkeys(rewards), extra, causes[0])
            return Scores(rewards, extra)

        return tuple(map(scores, self.groups[place].traces))


async def _unless_it_cancels_itself(pending: Awaitable[Any]) -> Any:
    try:
        return await pending
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("something that it awaited was cancelled") from error


def scored_now(
    scorer: Scorer, groups: Sequence[Group], trainer_state: Any
) -> tuple[list[ScoredGroup], dict[str, float]]:
    scoring = Scoring(scorer, trainer_state)
    try:
        scoring.ask_all(groups)
        scored, logged = scoring.finish(groups)
    finally:
        scoring.cancel()
    tell_of_failures(scored, scorer.said, scoring.first_error)
    return scored, logged


def _is_sound(trace: Trace) -> bool:
    return trace.failure is None


def _own_rewards(trace: Trace) -> dict[str, Score]:
    rewards = {} if trace.environment_reward is None else {ENVIRONMENT: trace.environment_reward}
    return {name: checked_scores(name, [reward], [trace])[0] for name, reward in {**rewards, **trace.rewards}.items()}


def causes_of(groups: Sequence[ScoredGroup]) -> list[str | None]:
    """For each episode, why it failed, or None."""
    pairs = (pair for group in groups for pair in zip(group.traces, group.scores, strict=True))
    return [scores.failure if _is_sound(trace) else trace.failure for trace, scores in pairs]


def tell_of_failures(groups: Sequence[ScoredGroup], said: set[str], error: BaseException | None = None) -> None:
    """Raises if there is nothing but failures. error: one of those."""
    causes = causes_of(groups)
    if causes and all(causes):
        raise RewardError(f"All {len(causes)} episodes failed. The last: {causes[-1]}") from error
    show_failures(groups, said)


def show_failures(groups: Sequence[ScoredGroup], said: set[str]) -> None:
    """Each kind of cause, once in a run."""
    for cause in filter(None, causes_of(groups)):
        kind = re.sub(r"(?s): .*?(?=( \([^()]*\))?$)", "", cause, count=1)  # what failed and where, without the message
        warn_once(said, f"failure {kind}", f"An episode is left out, and counted in episodes/failed. {cause}")
