"""Metrics as curves of bounded size. Merged steps keep their lowest and highest value, so no spike is lost."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Axis = Literal["step", "time"]
MAX_POINTS = 600
COUNT, STEP, TIME, VALUE, LOW, HIGH = range(6)  # a bucket; step, time and value are sums


@dataclass(frozen=True)
class Curve:
    """One metric along an axis. `low` and `high` are the edges of its shading."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    lines_per_point: int = 1  # at most


class Curves:
    """Every metric of one run, fed a batch of lines at a time."""

    def __init__(self) -> None:
        self._buckets: dict[str, np.ndarray] = {}
        self._widths: dict[str, int] = {}  # steps per bucket

    @property
    def names(self) -> list[str]:
        return list(self._buckets)

    def add(self, lines: list[dict[str, Any]]) -> None:
        steps = _column(lines, "step")
        times = _column(lines, "elapsed")
        for name in dict.fromkeys(name for line in lines for name in line if name != "step"):
            values = _column(lines, name)
            rows = np.stack([np.ones_like(values), steps, times, values, values, values], axis=1)[np.isfinite(values)]
            if len(rows):
                self._merge(name, np.concatenate([self._buckets.get(name, rows[:0]), rows]))

    def _merge(self, name: str, rows: np.ndarray) -> None:
        steps = rows[:, STEP] / rows[:, COUNT]
        # Where a resumed run logged steps again, the later lines win.
        keep = steps < np.append(np.minimum.accumulate(steps[::-1])[::-1][1:], np.inf)
        rows = rows[keep]
        steps = steps[keep]
        width = self._widths.get(name, 1)
        while len(starts := np.flatnonzero(np.diff(steps // width, prepend=-np.inf))) > MAX_POINTS:
            width *= 2
        merged = np.add.reduceat(rows, starts)
        merged[:, LOW] = np.minimum.reduceat(rows[:, LOW], starts)
        merged[:, HIGH] = np.maximum.reduceat(rows[:, HIGH], starts)
        self._buckets[name] = merged
        self._widths[name] = width

    def get(self, name: str, x: Axis) -> Curve | None:
        rows = self._buckets.get(name, np.empty((0, 6)))
        column = STEP if x == "step" else TIME
        rows = rows[np.isfinite(rows[:, column])]
        if not len(rows):
            return None
        counts = rows[:, COUNT]
        return Curve(rows[:, column] / counts, rows[:, VALUE] / counts, rows[:, LOW], rows[:, HIGH], int(counts.max()))


def _column(lines: list[dict[str, Any]], name: str) -> np.ndarray:
    return np.array([v if type(v := line.get(name)) in (float, int) else np.nan for line in lines], dtype=float)


def band(curves: list[Curve]) -> Curve:
    """The mean of several runs and the range between them, over the stretch that all of them cover.

    Past that stretch the mean would jump as runs drop out.
    """
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    shared = x[(x >= max(curve.x[0] for curve in curves)) & (x <= min(curve.x[-1] for curve in curves))]
    x = shared if len(shared) else x

    def stacked(part: str) -> np.ndarray:
        return np.stack([np.interp(x, c.x, getattr(c, part), left=np.nan, right=np.nan) for c in curves])

    low, high = np.nanmin(stacked("low"), 0), np.nanmax(stacked("high"), 0)
    return Curve(x, np.nanmean(stacked("mean"), 0), low, high, max(curve.lines_per_point for curve in curves))
