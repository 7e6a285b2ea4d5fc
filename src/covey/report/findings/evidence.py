"""What the rules have in common: what they read, and what they give."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.checkpoint_names import checkpoints_in, step_of
from covey.report.findings.history import History, mean, values


@dataclass(frozen=True)
class Finding:
    """One sign of trouble, and what to do about it. The terminal tells it once, and the report keeps it."""

    key: str  # stable, whatever the figures
    message: str
    advice: str
    consequences: tuple["Finding", ...] = ()  # whose own advice would lead astray

    def __str__(self) -> str:
        return " ".join([self.message, self.advice, *(f"As a result: {each.message}" for each in self.consequences)])


class Evidence:
    """What a rule reads: the two ends of a history, and how the reward moved between them."""

    def __init__(
        self, history: History, config: dict[str, Any], has_teacher: bool, folder: Path | None, comparable_since: float
    ) -> None:
        self.history = history
        self.config = config
        self.folder = folder
        self.comparable_since = comparable_since  # the step at which the rewards or the data last changed
        self.first = history.first
        self.last = list(history.last)
        self.step = self.last[-1]["step"]
        self.has_teacher = has_teacher  # so it learns whatever the rewards are
        self.learns_from_rewards = not self.has_teacher or bool(config.get("reward_coef"))
        # Measured in steps, since one line may already be the mean of many.
        self.start = [line for line in self.first if line["step"] < self.first[0]["step"] + 3]
        self.now = [line for line in self.last if line["step"] > self.step - 5]
        self.gain = mean(self.now, "reward") - mean(self.start, "reward")
        spread = mean(self.now, "reward_std", 0)
        self.rose = self.gain > max(0.3 * spread, 0.3 * mean(self.start, "reward_std", 0), 1e-6)
        # Solving a task also ties groups and drains entropy. Having stalled part-way leaves rewards far apart.
        self.solving = self.rose and (self.step < 100 or self.gain > spread)
        self.settled = history.is_settled

    def typical(self, name: str) -> float:
        """The median of the last three lines, which one spike does not move."""
        found = values(self.last[-3:], name)
        return sorted(found)[(len(found) - 1) // 2] if found and self.step >= 3 else math.nan

    def saved_steps(self) -> list[int]:
        """Those of the checkpoints that are still there."""
        return list(map(step_of, checkpoints_in(self.folder))) if self.folder else []


def setting(config: dict[str, Any], name: str) -> str:
    value = config.get(name)
    return f"{name} (now {value})" if value else name
