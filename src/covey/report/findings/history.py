"""What the rules need of a run's metrics, in bounded memory."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from covey.report.findings.trend import Trend
from covey.report.names import beside, held_out_sets

Line = dict[str, Any]

MIN_STEPS = 10  # before this, a trend is chance
WINDOW = 10  # training lines that are kept of each end
EVALUATIONS = 200  # the latest that are kept, of each held-out set
SIGNS = {"reward": 1, "divergence": -1}  # which make a higher score a better one


def values(lines: Iterable[Line], name: str) -> list[float]:
    return [value for line in lines if isinstance(value := line.get(name), int | float) and math.isfinite(value)]


def mean(lines: Iterable[Line], name: str, default: float = math.nan) -> float:
    """NaN for an absent metric, so that every comparison with it is false and its rule stays silent."""
    found = values(lines, name)
    return fmean(found) if found else default


@dataclass(frozen=True)
class Evaluation:
    step: int
    score: float
    interval: float  # its whole width, or NaN
    prompts: float | None
    failed: float  # the share of its episodes
    training_reward: float  # at about that step


class History:
    """The two ends of a run's training lines, the course of its reward and divergence, and its evaluations."""

    def __init__(self, lines: Iterable[Line] = ()) -> None:
        self.first: list[Line] = []
        self.last: deque[Line] = deque(maxlen=WINDOW)
        self.trends = {name: Trend() for name in SIGNS}
        self.evaluations: dict[str, deque[Evaluation]] = defaultdict(lambda: deque(maxlen=EVALUATIONS))  # by metric
        self.count = 0  # of the lines so far
        self._newest: Line | None = None
        for line in lines:
            self.add(line)

    @property
    def is_settled(self) -> bool:
        """Whether it is long enough to show a trend, which one line cannot."""
        return len(self.last) >= 2 and self.last[-1]["step"] >= MIN_STEPS

    def add(self, line: Line) -> None:
        self.count += 1
        self._newest = line
        for kind, sign in SIGNS.items():
            for name in held_out_sets(line, of=kind):
                self._add_evaluation(line, name, sign)
        if "reward" in line or not any(name.startswith("eval_") for name in line):
            self._add_training(line)

    def _add_training(self, line: Line) -> None:
        if len(self.first) < WINDOW:
            self.first.append(line)
        self.last.append(line)
        for name, sign in SIGNS.items():
            for value in values([line], name):
                self.trends[name].add(line["step"], sign * value, mean([line], f"{name}_std"), mean([line], "episode"))

    def _add_evaluation(self, line: Line, name: str, sign: int) -> None:
        for value in values([line], name):
            evaluation = Evaluation(
                line["step"],
                score=sign * value,
                interval=mean([line], f"{name}_ci_high") - mean([line], f"{name}_ci_low"),
                prompts=line.get(beside(name, "prompts")),
                failed=mean([line], beside(name, "episodes/failed"), 0),
                training_reward=mean(list(self.last)[-5:], "reward"),
            )
            self.evaluations[name].append(evaluation)

    def following(self, lines: Sequence[Line]) -> "History":
        """The history of a list that grows. That is a new one if the list has been rewritten, as a resume does."""
        is_same = not self.count or (len(lines) >= self.count and lines[self.count - 1] is self._newest)
        history = self if is_same else History()
        for line in lines[history.count :]:
            history.add(line)
        return history
