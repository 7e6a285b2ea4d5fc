"""The rollouts of the dataset, each begun up to `max_staleness` steps before it is learnt from."""

import copy
import functools
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from covey.learn.measurer import Measured
from covey.rollout.rewards import Rewards
from covey.rollout.sampler import Play
from covey.rollout.scoring import Scoring, causes_of, show_failures, tell_of_failures
from covey.run.draw import Draw, Rollout
from covey.run.head_start import HeadStart
from covey.run.metrics import Metrics, RunningMeans
from covey.run.randomness import SAMPLING
from covey.run.run import Run
from covey.run.sampling import count_sampled, generating, keeping_outputs
from covey.trace import Group, ScoredGroup

_PATIENCE = 0.5  # seconds of idleness that are worth a head start
_LONG_BLOCK = 2.0  # seconds
_MOST_LONE_FAILURES = 3  # in a row, of a rollout's only prompt


@dataclass(frozen=True)
class Sampled:
    """A rollout whose judges may still be at work."""

    measure: Callable[[], Measured]
    scored: Callable[[], Rollout | None]  # waits for them. None if it has failed, and the next takes its place


class Supply:
    """Where the loop gets its rollouts. This one has a single rollout, from a loop by hand."""

    def __init__(self, run: Run, rollout: Rollout | None = None) -> None:
        self.run = run
        self._rollout = rollout

    def sample_ahead(self) -> None:
        """Begins those that are due at this step."""

    def take(self) -> Sampled:
        assert self._rollout is not None
        return self._whole(self._rollout)

    def _whole(self, rollout: Rollout) -> Sampled:
        run = self.run
        is_stale = rollout.staleness > 0
        return Sampled(lambda: run.measurer.measure(rollout.groups, run.needs_old_logprobs, is_stale), lambda: rollout)


class DatasetSupply(Supply):
    """The step count alone says when a rollout begins, and never the clock. Every process makes the same calls.

    A single-turn rollout is sampled at once, so its weights are fixed too, and only its judges work beside the updates.
    Episodes with turns go on whenever the sampler serves, each turn under the weights of that moment.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._replaced: list[ScoredGroup] = []  # since the last rollout that was learnt from

    def sample_ahead(self) -> None:
        run = self.run
        if any(self._first_step(place) - draw.step > run.max_staleness for place, draw in enumerate(run.ahead)):
            run.drop_ahead()  # max_staleness has been lowered
        for draw in run.ahead:
            self._start(draw)
        last_step = max(run.step, run.state.max_steps - 1)  # a callback may have shortened the run as this step began
        last_due = min(run.step + run.max_staleness, last_step)
        while self._first_step(len(run.ahead)) <= last_due:
            run.ahead.append(draw := self._draw(run.plan.prompts))
            self._start(draw)
            run.counters.draws += 1
            if draw.has_turns and run.steps_left:  # no rollout is waited for in this step
                self._serve(until=_at_once)

    def _first_step(self, place: int) -> int:
        """That learns from the rollout with that place among those ahead."""
        run = self.run
        return run.step + len(run.steps_left) + place * run.plan.steps_per_rollout

    def _draw(self, count: int) -> Draw:
        run = self.run
        assert run.prompts is not None
        position = run.prompts.state_dict()
        epoch = run.prompts.epoch
        return Draw(run.next_prompts(count), position, epoch, run.counters.draws, run.step)

    def _start(self, draw: Draw) -> None:
        """Or goes on with it, after a stop or a resume."""
        run = self.run
        if draw.play and draw.play.is_lost:
            draw.halt()
        if draw.scoring:
            return
        if draw.groups is None:
            draw.step = run.step
            draw.epoch_then = run.state.epoch
            draw.has_turns = run.sampler.has_turns
        state = run.state
        if run.max_staleness:  # a judge must not see it move
            state = copy.copy(state)
            state.global_step = draw.step
            state.epoch = draw.epoch_then
        draw.scoring = scoring = Scoring(run.scorer, state, draw.verdicts)
        if draw.groups is None:
            if draw.has_turns and not run.max_staleness:  # environments may need what their forerunners held
                with run.sampling():
                    run.sampler.desk.wait_for_closing()
            key = (run.seed, SAMPLING, draw.number)
            draw.play = run.sampler.begin(draw.prompts, run.plan.group_size, key, on_group=scoring.add)
        if not draw.has_turns:
            self._play_out(draw)

    def _play_out(self, draw: Draw, head_start: HeadStart | None = None) -> list[Group]:
        """Waits for its episodes, and calls the reward functions that have not been called."""
        run = self.run
        assert draw.scoring is not None
        if draw.groups is None:
            assert draw.play is not None
            with keeping_outputs(run, draw.prompts, draw.play.group_size), run.sampler.with_same_weights():
                until = functools.partial(self._until_there_is_work, draw.play, draw.scoring, head_start)
                self._serve(until)
                while head_start and not draw.play.has_ended:
                    head_start.work()
                    self._serve(until)
            with run.sampling():
                draw.groups = run.sampler.collect(draw.play)
            count_sampled(run, draw.groups)
        with run.scoring():
            draw.scoring.ask_all(draw.groups)
        for name, seconds in draw.scoring.blocked.items():
            if run.max_staleness and seconds > _LONG_BLOCK:
                run.logbook.warn_once(
                    f"{name} blocks",
                    f"The reward {name} waited for {seconds:.0f} s, which max_staleness cannot hide, as a plain "
                    "function runs on the main thread. Make it async, or use covey.rewards.per_completion.",
                )
        return draw.groups

    async def _until_there_is_work(self, play: Play, scoring: Scoring, head_start: HeadStart | None) -> None:
        desk = self.run.sampler.desk
        while not play.has_ended:
            if head_start and desk.idle_seconds > _PATIENCE and head_start.ready():
                return
            await play.ended(timeout=_PATIENCE / 5)
        if desk.playing:  # later rollouts have a use for the wait
            await scoring.judged()

    def _serve(self, until: Callable[[], Coroutine[Any, Any, None]]) -> None:
        run = self.run
        with generating(run):
            run.sampler.serve(until)
            if run.max_staleness:
                run.measurer.check_generator(run.sampler.desk.witnesses)

    def take(self) -> Sampled:
        run = self.run
        first = run.ahead[0]
        assert first.scoring is not None
        staleness = run.step - first.step
        if run.refill_factor:
            rollout = self._refilled(first, most=run.plan.prompts * run.refill_factor)
            return self._whole(replace(rollout, draw=first, staleness=staleness))
        head_start = HeadStart(run, first.scoring, is_stale=staleness > 0)
        groups = self._groups_of(first, head_start)

        def scored() -> Rollout | None:
            found, logged = self._scores_of(first)
            drawn = self._replaced + found
            if self._may_replace(drawn, first):
                self._replaced = drawn
                run.ahead.remove(first)
                run.keep_position()
                self.sample_ahead()
                return None
            self._replaced = []
            rollout = Rollout.of(found, run.reward_rule, logged, drawn)
            return replace(rollout, draw=first, staleness=staleness, begun=head_start.begun)

        return Sampled(lambda: head_start.measure(groups), scored)

    def _groups_of(self, draw: Draw, head_start: HeadStart | None = None) -> list[Group]:
        return self._play_out(draw, head_start) if draw.groups is None else draw.groups

    def _scores_of(self, draw: Draw) -> tuple[list[ScoredGroup], Metrics]:
        groups = self._groups_of(draw)
        assert draw.scoring is not None
        with self.run.scoring():
            found = draw.scoring.finish(groups)
        self.run.sampler.release(groups)
        return found

    def _may_replace(self, drawn: list[ScoredGroup], last: Draw, most: int = _MOST_LONE_FAILURES) -> bool:
        """Tells of failures, and raises if there is nothing else. But one prompt's says little of the next one's."""
        run = self.run
        if run.plan.prompts == 1 and len(drawn) < most and all(causes_of(drawn)):
            show_failures(drawn, run.scorer.said)
            return True
        tell_of_failures(drawn, run.scorer.said, last.scoring.first_error if last.scoring else None)
        return False

    def _refilled(self, first: Draw, most: int) -> Rollout:
        """Dynamic sampling (Yu et al. 2025): fresh prompts replace the groups whose rewards tie."""
        run = self.run
        wanted = run.plan.prompts
        kept: list[ScoredGroup] = []
        drawn: list[ScoredGroup] = []
        logged = RunningMeans()
        while count := min(wanted - len(kept), most - len(drawn)):
            draw = self._draw(count) if drawn else first
            try:
                self._start(draw)
                run.counters.draws += draw is not first
                groups, metrics = self._scores_of(draw)
                drawn += groups
                if self._may_replace(drawn, draw, min(most, _MOST_LONE_FAILURES)):
                    continue
            finally:
                if draw is not first:
                    draw.halt()
            logged.add(metrics)
            ties = Rewards(drawn, run.reward_rule).ties().tolist()
            kept = [group for group, is_tie in zip(drawn, ties, strict=True) if not is_tie]
        run.meter.note({"dynamic_sampling/prompts": len(drawn), "dynamic_sampling/filled": len(kept) / wanted})
        if len(kept) < wanted:
            run.logbook.warn_once(
                "unfilled",
                f"Dynamic sampling found {len(kept)} of {wanted} groups with unequal rewards in {most} prompts, "
                "and trains on what it has. See dynamic_sampling/filled, and dynamic_sampling_max_factor.",
            )
        last_usable = groups if not all(causes_of(groups)) else drawn[:wanted]
        return Rollout.of(kept or last_usable, run.reward_rule, logged.means(), drawn)


async def _at_once() -> None:
    """Waits for nothing."""
