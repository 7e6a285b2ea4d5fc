"""The course of a training score, and whether it has fallen by more than chance."""

import math
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, stdev

MOST_POINTS = 256
_WIDTHS = (1, 2, 3, 5, 8, 16, 32)  # of a stretch, in points. A short one shows a cliff, and a long one a slow slide
_LEAST_STEPS = 5  # in a stretch
_LEAST_SHARE = 0.25  # of what had been gained, and of the spread between completions
_SURE = 5.0  # standard errors. The best of many stretches is a lucky one, and the question is asked at every step


@dataclass(frozen=True)
class Point:
    """The mean of one line, or of several neighbours."""

    step: int  # the last
    score: float
    spread: float  # between the completions of a rollout, or NaN
    steps: int
    episodes: float  # or NaN


@dataclass(frozen=True)
class Fall:
    best: float
    now: float
    last_good_step: int


def _merged(points: list[Point]) -> Point:
    return Point(
        points[-1].step,
        score=fmean(point.score for point in points),
        spread=math.sqrt(fmean(point.spread**2 for point in points)),
        steps=sum(point.steps for point in points),
        episodes=sum(point.episodes for point in points),
    )


class Trend:
    """At most MOST_POINTS points, each of equally many lines. A higher score is a better one."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._lines_per_point = 1
        self._pending: list[Point] = []
        self._totals = (0, 0.0)

    def add(self, step: int, score: float, spread: float, episodes_so_far: float) -> None:
        steps, episodes = self._totals
        self._totals = (step, episodes_so_far)
        self._pending.append(Point(step, score, spread, step - steps, episodes_so_far - episodes))
        if len(self._pending) == self._lines_per_point:
            self.points.append(_merged(self._pending))
            self._pending = []
        if len(self.points) == MOST_POINTS:
            self.points = [_merged(self.points[at : at + 2]) for at in range(0, MOST_POINTS, 2)]
            self._lines_per_point *= 2

    def score_after(self, step: int, until: int) -> float:
        """That of the weights saved at a step, which the next few steps sample from. until: the last that counts."""
        later = [point for point in self.points if step < point.step <= until]
        return _merged([point for point in later if point.step <= max(later[0].step, step + 3)]).score

    def fall(self, group_size: int = 1, since: float = -math.inf) -> Fall | None:
        """Sets the latest stretch beside the best before it, among the points that begin after a step."""
        points = [point for point in self.points if point.step - point.steps >= since]
        falls = (_fall(points, width, group_size) for width in _WIDTHS if 2 * width <= len(points))
        return next(filter(None, falls), None)


def _fall(points: list[Point], width: int, group_size: int) -> Fall | None:
    scores = [point.score for point in points]
    sums = [0.0, *accumulate(scores)]
    means = [(sums[at + width] - sums[at]) / width for at in range(len(scores) - width + 1)]
    peak = max(range(len(means) - width), key=means.__getitem__)
    best, now = _merged(points[peak : peak + width]), _merged(points[-width:])
    drop = best.score - now.score
    spread = max(best.spread, now.spread, _merged(points).spread)
    least = max(1e-9, 0.05 * abs(best.score), _LEAST_SHARE * (best.score - means[0]), _LEAST_SHARE * spread)
    is_still_low = max(scores[-min(width, 2) :]) <= best.score - least / 2
    if drop < least or not is_still_low or min(best.steps, now.steps) < _LEAST_STEPS:
        return None
    is_halved = drop > 0.5 * max(abs(best.score), abs(now.score))
    errors = (  # either will do, so a run need not have many lines
        spread * math.sqrt(sum(1 / _draws(stretch, group_size, is_halved) for stretch in (best, now))) or math.nan,
        _jitter(scores, peak, width) * math.sqrt(2 / width),
    )
    is_usual = len(scores) >= 10 and drop < _SURE * _noise(scores) / math.sqrt(2 * width)  # at half the bar
    if is_usual or not any(drop > _SURE * error for error in errors):
        return None
    slack = min(0.2 * drop, max(0.05 * drop, 2 * _noise(scores)))
    surplus = list(accumulate(score - best.score + slack for score in scores[peak:]))
    last_good = peak + surplus.index(max(surplus))
    # A cliff may lie inside either stretch, whose mean is then a level that the run never had.
    before = points[peak : last_good + 1][:width]
    after = points[last_good + 1 :][-width:] or points[-1:]
    return Fall(_merged(before).score, _merged(after).score, points[last_good].step)


def _draws(stretch: Point, group_size: int, is_halved: bool) -> float:
    """How many independent completions it is worth at the least, if its spread is theirs. NaN if that is unknown."""
    freedom = stretch.steps if math.isnan(stretch.episodes) else stretch.episodes / group_size - stretch.steps
    if freedom > 0:  # as if siblings were all alike, and fewer still where the spread rests on few prompts
        return freedom / (1 + 20 / freedom)
    # With one prompt in a step, the spread says little of that between prompts. It must do for a plain collapse.
    return stretch.steps / 4 if is_halved else math.nan


def _jitter(scores: list[float], peak: int, width: int) -> float:
    """The most that a point varies by: over the run, since the peak, or within either stretch."""
    if width < 2 or len(scores) < 5:
        return math.nan
    since_the_peak = scores[min(peak, max(0, len(scores) - 16)) :]
    return max(_noise(scores), _noise(since_the_peak), stdev(scores[peak : peak + width]), stdev(scores[-width:]))


def _noise(scores: list[float]) -> float:
    """A generous standard deviation about the trend, from second differences. A cliff makes the two largest."""
    squares = sorted((a - 2 * b + c) ** 2 for a, b, c in zip(scores, scores[1:], scores[2:], strict=False))
    return math.sqrt(fmean(squares[:-2]) / 6) * (1 + 20 / len(squares)) if len(squares) > 2 else 0.0
