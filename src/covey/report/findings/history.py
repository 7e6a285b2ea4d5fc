"""What the rules need of a run's metrics, in bounded memory."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from covey.report.findings.trend import Trend

Line = dict[str, Any]

WINDOW = 10  # training lines that are kept of each end
EVALUATIONS = 200  # the latest that are kept, of each held-out set
_HELD_OUT = re.compile(r"eval_(?:([^/]+)_)?reward")


def values(lines: Iterable[Line], name: str) -> list[float]:
    return [value for line in lines if isinstance(value := line.get(name), int | float) and math.isfinite(value)]


def mean(lines: Iterable[Line], name: str, default: float = math.nan) -> float:
    """NaN for an absent metric, so that every comparison with it is false and its rule stays silent."""
    found = values(lines, name)
    return fmean(found) if found else default


def held_out_sets(names: Iterable[str]) -> dict[str, str]:
    """Among these metrics, the policy's reward on each held-out set, with what to call that set."""
    found = filter(None, map(_HELD_OUT.fullmatch, names))
    return {m[0]: f"held-out {m[1] or ''}".strip() for m in found if not m[0].endswith("_baseline_reward")}


@dataclass(frozen=True)
class Evaluation:
    step: int
    reward: float
    interval: float  # its whole width, or NaN
    prompts: float | None
    training_reward: float  # at about that step


class History:
    """The two ends of a run's training lines, the course of its reward, and its evaluations."""

    def __init__(self, lines: Iterable[Line] = ()) -> None:
        self.first: list[Line] = []
        self.last: deque[Line] = deque(maxlen=WINDOW)
        self.trend = Trend()
        self.evaluations: dict[str, deque[Evaluation]] = defaultdict(lambda: deque(maxlen=EVALUATIONS))  # by set
        self.count = 0  # of the lines so far
        self._newest: Line | None = None
        for line in lines:
            self.add(line)

    def add(self, line: Line) -> None:
        self.count += 1
        self._newest = line
        for name, title in held_out_sets(line).items():
            self._add_evaluation(line, name, title)
        if "reward" in line or not any(name.startswith("eval_") for name in line):
            self.first += [line][: WINDOW - len(self.first)]
            self.last.append(line)
            for reward in values([line], "reward"):
                self.trend.add(line["step"], reward, mean([line], "reward_std", 0))

    def _add_evaluation(self, line: Line, name: str, title: str) -> None:
        interval = mean([line], f"{name}_ci_high") - mean([line], f"{name}_ci_low")
        prompts = line.get(name.removesuffix("reward") + "prompts")
        for reward in values([line], name):
            then = mean(list(self.last)[-5:], "reward")
            self.evaluations[title].append(Evaluation(line["step"], reward, interval, prompts, then))

    def following(self, lines: Sequence[Line]) -> "History":
        """The history of a list that grows. That is a new one if the list has been rewritten, as a resume does."""
        is_same = not self.count or (len(lines) >= self.count and lines[self.count - 1] is self._newest)
        history = self if is_same else History()
        for line in lines[history.count :]:
            history.add(line)
        return history
