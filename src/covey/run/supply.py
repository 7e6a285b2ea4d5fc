"""The rollouts of the dataset, each begun up to `max_staleness` steps before it is learnt from."""

import copy
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from covey.rollout.rewards import Rewards
from covey.rollout.scoring import Scoring, tell_of_failures
from covey.run.draw import Draw
from covey.run.metrics import Metrics, RunningMeans
from covey.run.randomness import SAMPLING
from covey.run.run import Rollout, Run
from covey.trace import Group, ScoredGroup


@dataclass(frozen=True)
class Sampled:
    """A rollout whose judges may still be at work."""

    groups: list[Group] | list[ScoredGroup]
    scored: Callable[[], Rollout]  # waits for them
    staleness: int = 0  # in steps


class Supply:
    """Where the loop gets its rollouts. This one has a single rollout, from a loop by hand."""

    def __init__(self, rollout: Rollout | None = None) -> None:
        self._rollout = rollout

    def sample_ahead(self) -> None:
        """Begins those that are due at this step."""

    def take(self) -> Sampled:
        rollout = self._rollout
        assert rollout is not None
        return Sampled(rollout.groups, lambda: rollout)


class DatasetSupply(Supply):
    """The step count alone says when a rollout begins, and never the clock. Every process makes the same calls.

    A single-turn rollout is sampled at once, so its weights are fixed too, and only its judges work beside the updates.
    Episodes with turns go on whenever the sampler serves, each turn under the weights of that moment.
    """

    def __init__(self, run: Run) -> None:
        self.run = run

    def sample_ahead(self) -> None:
        run = self.run
        if any(self._first_step(place) - draw.step > run.max_staleness for place, draw in enumerate(run.ahead)):
            run.drop_ahead()  # max_staleness has been lowered
        for draw in run.ahead:
            self._start(draw)
        last_due = min(run.step + run.max_staleness, run.state.max_steps - 1)
        while self._first_step(len(run.ahead)) <= last_due:
            run.ahead.append(draw := self._draw(run.plan.prompts))
            self._start(draw)
            if draw.has_turns and run.steps_left:  # no rollout is waited for in this step
                with run.sampling():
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
        draw = Draw(run.next_prompts(count), position, epoch, run.counters.draws, run.step)
        run.counters.draws += 1
        return draw

    def _start(self, draw: Draw) -> None:
        """Or goes on with it, after a stop or a resume."""
        run = self.run
        if draw.play and draw.play.is_lost:
            draw.halt()
        if draw.scoring:
            return
        if draw.groups is None:
            draw.step = run.step
            draw.has_turns = run.sampler.has_turns
        state = run.state
        if run.max_staleness:  # a judge must not see it move
            state = copy.copy(state)
            state.global_step = draw.step
        draw.scoring = scoring = Scoring(run.scorer, state, draw.verdicts)
        if draw.groups is None:
            key = (run.seed, SAMPLING, draw.number)
            draw.play = run.sampler.begin(draw.prompts, run.plan.group_size, key, on_group=scoring.add)
        if not draw.has_turns:
            self._play_out(draw)

    def _play_out(self, draw: Draw) -> list[Group]:
        """Waits for its episodes, and calls the reward functions that have not been called."""
        run = self.run
        play = draw.play
        scoring = draw.scoring
        assert scoring is not None

        async def until_ready() -> None:
            assert play is not None
            await play.ended()
            if run.sampler.desk.playing:  # later rollouts have a use for the wait
                await scoring.judged()

        if draw.groups is None:
            assert play is not None
            with run.sampling(), run.keeping_outputs(draw.prompts, play.group_size):
                self._serve(until_ready)
                draw.groups = run.sampler.collect(play)
            run.count_sampled(draw.groups)
        with run.scoring():
            scoring.ask_all(draw.groups)
        return draw.groups

    def _serve(self, until: Callable[[], Coroutine[Any, Any, None]]) -> None:
        run = self.run
        run.sampler.serve(until)
        if run.max_staleness:
            run.measurer.check_generator(run.sampler.desk.witnesses)

    def take(self) -> Sampled:
        run = self.run
        first = run.ahead[0]
        staleness = run.step - first.step
        groups = self._groups_of(first)
        if run.refill_factor:
            rollout = self._refilled(first, most=run.plan.prompts * run.refill_factor)
            return Sampled(rollout.groups, lambda: rollout, staleness)

        def scored() -> Rollout:
            found, logged = self._scores_of(first)
            self._tell_of_failures(found, first)
            return Rollout.of(found, run.reward_rule, logged, draw=first)

        return Sampled(groups, scored, staleness)

    def _groups_of(self, draw: Draw) -> list[Group]:
        return self._play_out(draw) if draw.groups is None else draw.groups

    def _scores_of(self, draw: Draw) -> tuple[list[ScoredGroup], Metrics]:
        groups = self._groups_of(draw)
        assert draw.scoring is not None
        with self.run.scoring():
            found = draw.scoring.finish(groups)
        self.run.sampler.release(groups)
        return found

    def _tell_of_failures(self, groups: list[ScoredGroup], draw: Draw) -> None:
        tell_of_failures(groups, self.run.scorer.said, draw.scoring.first_error if draw.scoring else None)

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
                groups, metrics = self._scores_of(draw)
                drawn += groups
                self._tell_of_failures(drawn, draw)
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
        return Rollout.of(kept or groups, run.reward_rule, logged.means(), drawn, first)


async def _at_once() -> None:
    """Waits for nothing."""
