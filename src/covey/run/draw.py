"""A rollout on its way: from its prompts to its scores."""

from dataclasses import dataclass, field
from typing import Any

from covey.learn.learner import Begun
from covey.rollout.rewards import RewardRule, Rewards
from covey.rollout.sampler import Play
from covey.rollout.scoring import Scoring, Verdict
from covey.run.metrics import Metrics
from covey.trace import Group, Prompt, ScoredGroup


@dataclass(eq=False)
class Draw:
    """The episodes of some prompts. The run holds each until it learns from it, and a checkpoint stores those."""

    prompts: list[Prompt]
    position: dict[str, Any]  # of the dataset, before those
    epoch: float  # likewise
    number: int  # of its random stream
    step: int  # at which its sampling began: no weights that sampled it are older
    epoch_then: float | None = None  # the run's, at that step
    groups: list[Group] | None = None  # once they have all ended
    verdicts: dict[tuple[str, int], Verdict] = field(default_factory=dict)

    # These exist while it is under way.
    play: Play | None = None
    scoring: Scoring | None = None
    has_turns: bool = False

    def lasting(self) -> tuple[list[Group] | None, dict[tuple[str, int], Verdict]]:
        """What outlives a stop. An environment does not, and a judge that failed gets another chance."""
        if self.has_turns or self.groups is None:
            return None, {}
        return self.groups, {key: found for key, found in self.verdicts.copy().items() if not found.has_failure}

    def halt(self) -> None:
        if self.scoring:
            self.scoring.cancel()
        self.groups, self.verdicts = self.lasting()
        self.play = self.scoring = None


@dataclass(frozen=True)
class Rollout:
    """Scored groups, ready to be learnt from."""

    groups: list[ScoredGroup]
    rewards: Rewards
    logged: Metrics  # by the reward functions
    drawn: list[ScoredGroup]  # all that were sampled for it. Only dynamic sampling leaves some out
    draw: Draw | None = None  # that it was, among those ahead
    staleness: int = 0  # the steps since its sampling began
    begun: Begun | None = None  # of its first update

    @classmethod
    def of(
        cls, groups: list[ScoredGroup], rule: RewardRule, logged: Metrics, drawn: list[ScoredGroup] | None = None
    ) -> "Rollout":
        return cls(groups, Rewards(groups, rule), logged, drawn or groups)
