"""What a loop by hand is given: a handle on the open run, and rollouts that are its own to read and to edit.

The loop's own records do not change, so those rollouts are copies, and `score()` and `update()` read them afresh.
"""

import copy
import itertools
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from covey import trace
from covey.errors import UsageError
from covey.rollout.rewards import RewardRule
from covey.rollout.scorer import checked_scores
from covey.rollout.scoring import tell_of_failures
from covey.run import snapshots
from covey.run.hooks import Hooks
from covey.run.randomness import IN_ROLLOUT_FUNC
from covey.run.run import Rollout, Run
from covey.trace import (
    FailedScore,
    Lease,
    Message,
    Score,
    ScoredGroup,
    Scores,
    Segment,
    Trace,
    Turn,
    prompts_of,
    traces_of,
)

_GIVEN = "given"  # the name of rewards that are passed to update()


class OpenRun:
    """What `with trainer.open_run() as run` gives."""

    def __init__(self, run: Run, hooks: Hooks) -> None:
        self._run = run
        self._hooks = hooks

    @property
    def should_stop(self) -> bool:
        """Whether the run has reached its length, or a callback has ended it."""
        return self._hooks.should_stop

    def save_checkpoint(self) -> Path:
        """Saves one now, between two updates, and returns its folder. Call it on every process."""
        if not self._run.open_folder:
            raise UsageError("This run is closed. Save a checkpoint inside its `with trainer.open_run()` block.")
        return snapshots.save(self._run)


class InRolloutFunc:
    """Samples for one call of a user's `rollout_func`, which each process makes alone."""

    def __init__(self, run: Run, group_size: int) -> None:
        self.run = run
        self.group_size = group_size
        self._calls = itertools.count()

    def sample(self, prompts: list[trace.Prompt], group_size: int | None) -> list[trace.Group]:
        run = self.run
        if run.engine.shards_weights:
            raise UsageError(f"Under {run.engine.name} a rollout_func cannot sample. Use tools or an environment.")
        key = (run.seed, IN_ROLLOUT_FUNC, run.counters.draws, run.world.rank, next(self._calls))
        with run.world.alone():
            sampler = replace(run.sampler, rollout_func=None)
            return sampler.sample(prompts, checked_group_size(group_size) or self.group_size, key)


def checked_group_size(num_generations: int | None) -> int | None:
    if num_generations is not None and not (isinstance(num_generations, int) and num_generations > 0):
        raise UsageError(f"num_generations is {num_generations!r}, but must be 1 or more.")
    return num_generations


def encoded(run: Run, prompts: Any) -> list[trace.Prompt]:
    """From a list of texts, chats or rows; or from one of them alone."""
    if prompts is None:
        raise UsageError("Inside a rollout_func, sample() needs prompts.")
    column = run.output.prompt_column  # type: ignore[attr-defined]
    items = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if items and all(isinstance(item, Mapping) and "role" in item and column not in item for item in items):
        items = [items]
    rows = [row if isinstance(row, Mapping) else {column: row} for row in items]
    return list(run.open_held_out(rows)[""].each())


@dataclass
class Prompt:
    ids: list[int]
    content: str | list[Message]  # what reward functions get as `prompts`
    columns: dict[str, Any] = field(default_factory=dict)  # the row's other columns


class _Hold:
    """Keeps an episode's environment open until `update()`, or until its completion is thrown away."""

    def __init__(self, lease: Lease, run: Run) -> None:
        self.lease = lease
        self.end = weakref.finalize(self, run.sampler.desk.end, [lease])

    def __deepcopy__(self, memo: Any) -> "_Hold":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@dataclass(frozen=True)
class _Played:
    """What a completion's own fields do not show of its episode."""

    turns: tuple[Turn, ...] = ()
    forks: dict[int, trace.Ids] = field(default_factory=dict)  # where a branch starts, the tokens that it follows
    rewards: dict[str, float | None] = field(default_factory=dict)
    content: str | list[Message] | None = None  # of its prompt, if that is not its group's


@dataclass
class Completion:
    """What followed a prompt. The first four lists have one entry per token."""

    ids: list[int] = field(default_factory=list)
    written: list[bool] = field(default_factory=list)  # by the policy, not by a tool or an environment
    logprobs: list[float] = field(default_factory=list)  # the generator's; empty if it gave none
    entropy: list[float] = field(default_factory=list)  # likewise
    finished: bool = False  # it ended by itself, not at a length limit
    text: str = ""
    messages: list[Message] = field(default_factory=list)  # the turns of a multi-turn chat
    columns: dict[str, Any] = field(default_factory=dict)  # passed on to reward functions
    counts: dict[str, float] = field(default_factory=dict)  # logged as means over completions
    environment_reward: float | None = None
    rewards: dict[str, Score] = field(default_factory=dict)  # by function, once it is scored
    extra: dict[str, Any] = field(default_factory=dict)  # what reward functions logged about it
    _prompt_ids: list[int] | None = field(default=None, repr=False)  # if a rollout_func gave others than its group's
    failure: str | None = None  # the cause, if the episode failed. It is then neither scored nor trained on
    _judges_failure: str | None = field(default=None, repr=False)
    _played: _Played = field(default=_Played(), repr=False, compare=False)
    _hold: _Hold | None = field(default=None, repr=False, compare=False)

    def as_messages(self) -> list[Message]:
        return self.messages or [{"role": "assistant", "content": self.text}]

    def add_turn(self, ids: list[int], logprobs: Sequence[float] = (), entropy: Sequence[float] = ()) -> None:
        self.ids += ids
        self.written += [True] * len(ids)
        self.logprobs += logprobs
        self.entropy += entropy

    def add_reply(self, ids: list[int]) -> None:
        self.ids += ids
        self.written += [False] * len(ids)
        for known in (self.logprobs, self.entropy):
            known += [0.0] * len(ids) if known else []


@dataclass
class Group:
    prompt: Prompt
    completions: list[Completion]
    _player: int | None = field(default=None, repr=False, compare=False)  # the process that has its environments


@dataclass
class Rollouts:
    """Groups of one size. A row is one completion, counted through the groups in order."""

    groups: list[Group]
    _logged: dict[str, float] = field(default_factory=dict, repr=False, compare=False)  # by the reward functions
    _penalty_is_in: bool = field(default=False, repr=False, compare=False)  # of rewards that were passed to update()

    @property
    def group_size(self) -> int:
        return len(self.groups[0].completions)

    @property
    def completions(self) -> list[Completion]:
        return [completion for group in self.groups for completion in group.completions]

    @property
    def prompts(self) -> list[Prompt]:
        """One per row."""
        return [_prompt_of(group.prompt, row) for group in self.groups for row in group.completions]


def _prompt_of(shared: Prompt, row: Completion) -> Prompt:
    own = shared if row._prompt_ids is None else replace(shared, ids=row._prompt_ids)
    return own if row._played.content is None else replace(own, content=row._played.content)


def handed_out(groups: Sequence[trace.Group], run: Run) -> Rollouts:
    def completion(episode: Trace, prompt: trace.Prompt) -> Completion:
        is_chat = prompt.is_chat
        content = None if episode.content == prompt.content else copy.deepcopy(episode.content)
        return Completion(
            episode.ids,
            episode.by_policy,
            episode.logprobs or [],
            episode.entropy or [],
            episode.finished,
            episode.text,
            messages=[turn.message for turn in episode.turns] if is_chat else [],
            columns=dict(episode.columns),
            counts=dict(episode.counts),
            environment_reward=episode.environment_reward,
            failure=episode.failure,
            _played=_Played(episode.turns, _forks_of(episode), dict(episode.rewards), content),
            _hold=_Hold(episode.lease, run) if episode.lease else None,
        )

    def copied(group: trace.Group) -> Group:
        prompt = Prompt(list(group.prompt.ids), copy.deepcopy(group.prompt.content), dict(group.prompt.columns))
        rows = [completion(episode, group.prompt) for episode in group.traces]
        for row, own in zip(rows, prompts_of([group]), strict=True):
            row._prompt_ids = None if own.ids == prompt.ids else list(own.ids)
        return Group(prompt, rows, group.player if run.sampler.has_turns else None)

    return Rollouts([copied(group) for group in groups])


def _forks_of(episode: Trace) -> dict[int, trace.Ids]:
    _, *others = branches = episode.branches()
    starts = itertools.accumulate(len(branch.ids) - branch.start for branch in branches)
    return {start: branch.ids[: branch.start] for start, branch in zip(starts, others, strict=False)}


def release(rollouts: Rollouts, run: Run) -> None:
    for row in rollouts.completions:
        if row._hold:
            row._hold.end()
    run.sampler.desk.wait_for_closing()


def taken_back(rollouts: Rollouts) -> list[ScoredGroup]:
    """With whatever scores the completions hold."""

    def episode(prompt: Prompt, row: Completion) -> Trace:
        return Trace(
            _segments_of(_prompt_of(prompt, row), row),
            row.text,
            row.finished,
            _turns_of(row),
            row.columns,
            row.counts,
            rewards=row._played.rewards,
            content=row._played.content,
            failure=row.failure,
            lease=row._hold.lease if row._hold else None,
        )

    if len({len(group.completions) for group in rollouts.groups}) != 1:
        raise UsageError("The rollouts need at least one group, and the same number of completions in each.")
    return [
        ScoredGroup(
            trace.Prompt(group.prompt.ids, group.prompt.content, group.prompt.columns),
            tuple(episode(group.prompt, row) for row in group.completions),
            tuple(Scores(row.rewards, row.extra, row._judges_failure) for row in group.completions),
            player=group._player,
        )
        for group in rollouts.groups
    ]


def _segments_of(prompt: Prompt, row: Completion) -> tuple[Segment, ...]:
    written = row.written + [True] * (len(row.ids) - len(row.written))  # scoring does not read it
    logprobs, entropy = (values if len(values) == len(row.ids) else [] for values in (row.logprobs, row.entropy))
    contexts = {0: tuple(prompt.ids)} | {start: ids for start, ids in row._played.forks.items() if start < len(row.ids)}
    branches = itertools.starmap(slice, itertools.pairwise([*contexts, None]))
    return tuple(
        segment
        for context, own in zip(contexts.values(), branches, strict=True)
        for segment in trace.segments_of(context, row.ids[own], written[own], logprobs[own], entropy[own])
    )


def _turns_of(row: Completion) -> tuple[Turn, ...]:
    """With each reward on its own turn, unless the completion has been edited so that this is no longer known."""
    played = row._played.turns
    is_same_length = all((turn.end or 0) <= len(row.ids) for turn in played)
    is_same_reward = Trace((), "", True, played).environment_reward == row.environment_reward
    if played and is_same_length and is_same_reward and row.messages in ([], [turn.message for turn in played]):
        return played
    *earlier, last = row.as_messages()
    return (*map(Turn, earlier), Turn(last, row.environment_reward))


def write_scores(rollouts: Rollouts, scored: Sequence[ScoredGroup], logged: dict[str, float]) -> None:
    rollouts._logged = logged
    rollouts._penalty_is_in = False
    for group, found in zip(rollouts.groups, scored, strict=True):
        for row, scores in zip(group.completions, found.scores, strict=True):
            row.rewards = dict(scores.rewards)
            row._judges_failure = scores.failure
            row.extra = row.extra | dict(scores.extra)


def is_scored(rollouts: Rollouts) -> bool:
    return all(row.rewards or row.failure for row in rollouts.completions)


def rollout_of(rollouts: Rollouts, rule: RewardRule) -> Rollout:
    if any(not row.ids or len(row.written) != len(row.ids) for row in rollouts.completions):
        raise UsageError("Each completion needs ids, and one entry of `written` for each of them.")
    if rollouts._penalty_is_in:
        rule = replace(rule, unfinished_penalty=0.0)
    groups = taken_back(rollouts)
    tell_of_failures(groups, rule.said)
    return Rollout.of(groups, rule, rollouts._logged)


def write_rewards(rollouts: Rollouts, rewards: Sequence[Any], run: Run) -> None:
    """After `score()` they are taken to come from its result, which has `missing_eos_penalty` in it."""
    given = checked_scores("passed to update()", rewards, traces_of(taken_back(rollouts)))
    if is_scored(rollouts) and not any(_GIVEN in row.rewards for row in rollouts.completions):
        if all(map(_is_same, given, rollout_of(rollouts, run.reward_rule).rewards.totals.flatten().tolist())):
            return  # each function's own scores stay, for the metrics and per token
        rollouts._penalty_is_in = True
        if run.reward_rule.unfinished_penalty:
            run.logbook.warn_once(
                "penalty",
                "update() was given other rewards than score() returned. They are taken to come from those, so "
                "missing_eos_penalty is not subtracted again. If they do not, subtract it yourself.",
            )
    for row, score in zip(rollouts.completions, given, strict=True):
        row._judges_failure = score.cause if isinstance(score, FailedScore) else None
        row.rewards = {_GIVEN: None if row.failure or row._judges_failure else score}


def _is_same(given: Score, total: float) -> bool:
    """To the rounding of an fp32 tensor."""
    if given is None:
        return math.isnan(total)
    return not isinstance(given, list) and math.isclose(given, total, rel_tol=1e-6)
