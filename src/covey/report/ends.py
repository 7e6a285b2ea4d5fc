"""A score at the two ends of a run, as exact as it was logged, and with the steps that each figure is from."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from covey.report.findings.history import SIGNS, values
from covey.report.names import beside, held_out_sets, span

_LINES = 5  # of training, which are noisy one by one


@dataclass(frozen=True)
class Figure:
    value: float
    steps: tuple[int, int]  # the first and the last that it is a mean over


def when(figures: list[Figure]) -> str:
    steps = {step for each in figures for step in each.steps}
    return f"step{'s' if len(steps) > 1 else ''} {span(steps)}"


class Ends:
    """The first value and the last few of each reward and divergence.

    mixed: the held-out metrics that were also logged for other rows than at first. Those lines are passed over.
    """

    def __init__(self) -> None:
        self.mixed: set[str] = set()
        self._first: dict[str, Figure] = {}
        self._last: dict[str, list[Figure]] = {}
        self._prompts: dict[str, Any] = {}

    def add(self, line: dict[str, Any]) -> None:
        step = round(line["step"])
        for kind in SIGNS:
            for value in values([line], kind):
                previous = self._last[kind][-1].steps[1] if kind in self._last else 0
                self._add(kind, Figure(value, (min(previous + 1, step), step)))
            for name in held_out_sets(line, of=kind):
                prompts = line.get(beside(name, "prompts"))
                if self._prompts.setdefault(name, prompts) != prompts:
                    self.mixed.add(name)
                    continue
                for value in values([line], name):
                    self._add(name, Figure(value, (step, step)))

    def _add(self, name: str, figure: Figure) -> None:
        self._first.setdefault(name, figure)
        self._last[name] = [*self._last.get(name, ()), figure][-_LINES:]

    def first(self, name: str) -> Figure | None:
        """None unless there is a later one. It is one line alone, as learning can be quick."""
        return self._first[name] if len(self._last.get(name, ())) > 1 else None

    def last(self, name: str) -> Figure | None:
        """Of training it is the mean of the last five steps, if that is at most a tenth of the run."""
        if not (found := self._last.get(name)):
            return None
        end = found[-1].steps[1]
        recent = [each for each in found if each.steps[0] > max(0.9 * end, end - _LINES)]
        if name not in SIGNS or not recent:
            return found[-1]
        return Figure(fmean(each.value for each in recent), (recent[0].steps[0], end))
