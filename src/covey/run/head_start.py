"""What can be done, exactly, for the groups that have ended while the rest of their rollout waits."""

from collections.abc import Sequence

from covey.learn.learner import Begun
from covey.learn.measurer import Measured
from covey.rollout.rewards import Rewards
from covey.rollout.scoring import Scoring, causes_of
from covey.run.run import Run
from covey.trace import Group, ScoredGroup


class HeadStart:
    """Runs the reference and the critic on those groups and, where they stand alone in the loss, takes their gradient.

    The clock decides which they are, which changes the update by rounding. So it is only for episodes with turns.
    """

    def __init__(self, run: Run, scoring: Scoring, is_stale: bool) -> None:
        self.run = run
        self.scoring = scoring
        self.is_stale = is_stale
        self.begun: Begun | None = None
        self._parts: list[tuple[list[int], Measured]] = []
        scorer = scoring.scorer
        algorithm = run.algorithm
        self._learns = (
            run.learner.can_begin_early
            and run.plan.minibatches == 1
            and algorithm.compares_only_siblings
            and algorithm.estimator is None
            and all(map(scorer.takes_each_group, scorer.functions))
        )
        is_free = run.world.size == 1  # several would have to meet for each pass
        self._is_of_use = is_free and (self._learns or run.measurer.runs_other_models)

    def ready(self) -> list[int]:
        """The places of the groups that it could work on now."""
        places = self._unmeasured(sorted(self.scoring.groups)) if self._is_of_use else []
        return [place for place in places if not self._learns or self.scoring.is_judged(place)]

    def _unmeasured(self, places: Sequence[int]) -> list[int]:
        measured = {place for some, _ in self._parts for place in some}
        return [place for place in places if place not in measured]

    def work(self) -> None:
        run = self.run
        scoring = self.scoring
        if not (places := self.ready()):
            return
        groups = [scoring.groups[place] for place in places]
        with run.signals.interruptible(), run.meter.timing("estimate"):
            part = self._measure(groups)
        self._parts.append((places, part))
        if not self._learns:
            return
        with run.scoring():
            scoring.ask_about(places)
            scoring.wait_for(places)
        scored = [
            ScoredGroup(group.prompt, group.traces, scoring.scores_of(place))
            for place, group in zip(places, groups, strict=True)
        ]
        if not all(causes_of(scored)):
            with run.signals.interruptible(), run.meter.timing("update"):
                experience, _ = run.algorithm.estimate(part.batch, part.measurements, Rewards(scored, run.reward_rule))
                self.begun = run.learner.begin(experience, places, self.begun)

    def measure(self, groups: Sequence[Group]) -> Measured:
        """The whole rollout, with no group measured twice."""
        if not self._parts:
            return self._measure(groups)
        if rest := self._unmeasured(range(len(groups))):
            self._parts.append((rest, self._measure([groups[place] for place in rest])))
        return self.run.measurer.joined(groups, self._parts)

    def _measure(self, groups: Sequence[Group]) -> Measured:
        return self.run.measurer.measure(groups, self.run.needs_old_logprobs, self.is_stale)
