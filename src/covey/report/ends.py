"""A metric at the two ends of a run, as exact as it was logged, and with the steps that each figure is from."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from covey.report.findings.history import values

_LINES = 5  # of training, which are noisy one by one


@dataclass(frozen=True)
class Figure:
    value: float
    steps: tuple[int, int]

    @property
    def when(self) -> str:
        first, last = self.steps
        return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


class Ends:
    """The first and the last few values of each reward and divergence."""

    def __init__(self) -> None:
        self._first: dict[str, list[tuple[int, float]]] = {}
        self._last: dict[str, list[tuple[int, float]]] = {}

    def add(self, line: dict[str, Any]) -> None:
        for name in line:
            for value in values([line], name) if name.endswith(("reward", "divergence")) else ():
                self._first[name] = [*self._first.get(name, ()), (line["step"], value)][:_LINES]
                self._last[name] = [*self._last.get(name, ()), (line["step"], value)][-_LINES:]

    def first(self, name: str) -> Figure | None:
        """None unless there is a later one. Of training it is the first line alone, as learning can be quick."""
        found = self._first.get(name, [])
        return _mean(found[:1]) if len(found) > 1 else None

    def last(self, name: str) -> Figure | None:
        """Of training it is a mean, over at most the last tenth of the run."""
        if not (found := self._last.get(name)):
            return None
        since = 0.9 * found[-1][0]
        return _mean(found[-1:] if name.startswith("eval_") else [each for each in found if each[0] >= since])


def _mean(found: list[tuple[int, float]]) -> Figure:
    return Figure(fmean(value for _, value in found), (round(found[0][0]), round(found[-1][0])))
