"""The course of the training reward, and whether it has fallen by more than chance."""

import math
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, stdev

MOST_POINTS = 256
_SURE = 5.0  # standard errors. The best of many stretches is a lucky one, and the question is asked at every step
_LEAST_STEPS = 5  # in a stretch
_LEAST_SHARE = 0.25  # of what had been gained, and of the spread between completions


@dataclass(frozen=True)
class Point:
    """The mean of some neighbouring lines."""

    step: int  # of the last
    reward: float
    spread: float


@dataclass(frozen=True)
class Fall:
    best: float
    now: float
    last_good_step: int


def _merged(points: list[Point]) -> Point:
    return Point(points[-1].step, fmean(p.reward for p in points), fmean(p.spread for p in points))


class Trend:
    """At most MOST_POINTS points, each of equally many lines."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._lines_per_point = 1
        self._pending: list[Point] = []

    def add(self, step: int, reward: float, spread: float) -> None:
        self._pending.append(Point(step, reward, spread))
        if len(self._pending) == self._lines_per_point:
            self.points.append(_merged(self._pending))
            self._pending = []
        if len(self.points) == MOST_POINTS:
            self.points = [_merged(self.points[at : at + 2]) for at in range(0, MOST_POINTS, 2)]
            self._lines_per_point *= 2

    def reward_near(self, step: int) -> float:
        return fmean(point.reward for point in sorted(self.points, key=lambda point: abs(point.step - step))[:3])

    def fall(self) -> Fall | None:
        """Sets the latest stretch beside the best before it. A short one shows a cliff, and a long one a slow slide."""
        rewards = [point.reward for point in self.points]
        sums = [0.0, *accumulate(rewards)]
        steps_per_point = (self.points[-1].step - self.points[0].step) / (len(rewards) - 1) if len(rewards) > 1 else 0
        for width in (2, 3, 5, 8, 16, 32):
            if len(rewards) < max(5, 2 * width) or width * steps_per_point < _LEAST_STEPS:
                continue
            means = [(sums[at + width] - sums[at]) / width for at in range(len(rewards) - width + 1)]
            peak = max(range(len(means) - width), key=means.__getitem__)
            best, now = means[peak], means[-1]
            spread = fmean(point.spread for point in self.points[peak : peak + width] + self.points[-width:])
            least = max(_LEAST_SHARE * max(best - means[0], spread), 0.05 * abs(best), 1e-9)
            if best - now < least or max(rewards[-2:]) > best - least / 2:
                continue
            noise = max(_noise(rewards), _noise(rewards[min(peak, max(0, len(rewards) - 16)) :]))
            unevenness = max(stdev(rewards[peak : peak + width]), stdev(rewards[-width:]))
            if best - now > _SURE * max(noise, unevenness) * math.sqrt(2 / width):
                slack = min(max(2 * noise, 0.05 * (best - now)), 0.2 * (best - now))
                return Fall(best, now, self._last_good_step(peak, level=best - slack))
        return None

    def _last_good_step(self, peak: int, level: float) -> int:
        """The end of the stretch that stays above that level on the whole."""
        surplus = list(accumulate(point.reward - level for point in self.points[peak:]))
        return self.points[peak + surplus.index(max(surplus))].step


def _noise(rewards: list[float]) -> float:
    """A generous standard deviation about the trend, from second differences. A cliff makes the two largest."""
    squares = sorted((a - 2 * b + c) ** 2 for a, b, c in zip(rewards, rewards[1:], rewards[2:], strict=False))
    return math.sqrt(fmean(squares[:-2]) / 6) * (1 + 20 / len(squares))
