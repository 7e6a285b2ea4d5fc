"""One run's page, kept current from inside the training process."""

import time
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any

from covey.console import log
from covey.report import explanations
from covey.report.charts import Chart, run_charts
from covey.report.curves import Axis, Curves
from covey.report.document import write_page
from covey.report.ends import Ends, when
from covey.report.findings import diagnose
from covey.report.findings.history import MIN_STEPS, History
from covey.report.folder import MetricsTail, read_run
from covey.report.groups import sample_groups
from covey.report.names import capitalised, changes_of_yardstick, figure, held_out_sets
from covey.report.thumbnails import embed

TIME_SHARE = 0.0025  # of wall time; well under 1%, since each refresh may cost more than the last
NOT_FROM_THE_START = "; not measured before training"


class RunPage:
    """What the page needs of a run, updated from the lines logged since the last look."""

    def __init__(self, folder: Path) -> None:
        self.run = read_run(folder)
        self.tail = MetricsTail(folder)
        self.curves = Curves()
        self.ends = Ends()
        self.step = 0
        self._history = History()
        self._findings: dict[str, dict[str, Any]] = {}

    def update(self) -> None:
        for lines in self.tail.batches():
            self.curves.add(lines)
            for line in lines:
                self.step = line["step"]
                self.ends.add(line)
                self._history.add(line)
                # A finding that came and went belongs on the page too. A long run is checked ever more sparsely.
                if self._history.count % (1 + self._history.count // 100) == 0:
                    self._diagnose()
        self._diagnose()

    def _diagnose(self) -> None:
        for seen in self._findings.values():
            seen["current"] = False
        run = self.run
        current = {}
        for finding in diagnose(self._history, run.config, run.has_teacher, run.folder, run.changes):
            first = self._findings.pop(finding.key, {}).get("first", self.step)
            current[finding.key] = {**asdict(finding), "first": first, "last": self.step, "current": True}
            for consequence in finding.consequences:  # which still holds
                self._findings.pop(consequence.key, None)
        self._findings = current | self._findings

    @property
    def findings(self) -> list[dict[str, Any]]:
        """Those that hold come first."""
        return list(self._findings.values())

    @property
    def headline_metrics(self) -> dict[str, str]:
        """Those that tell whether it learnt, with their titles."""
        titles = {}
        for kind in ("divergence", "reward") if self.run.has_teacher else ("reward",):
            titles[kind] = kind
            titles |= {name: f"{title} {kind}" for name, title in held_out_sets(self.curves.names, kind).items()}
        return {name: capitalised(title) for name, title in titles.items() if self.ends.last(name)}

    @property
    def lower_rewards(self) -> list[str]:
        """The titles of those, in training or held out, whose last figure is below their first."""
        rewards = {name: title for name, title in self.headline_metrics.items() if name.endswith("reward")}
        ends = {title: (self.ends.first(name), self.ends.last(name)) for name, title in rewards.items()}
        return [title for title, (first, last) in ends.items() if first and last and last.value < first.value]

    @property
    def cautions(self) -> list[str]:
        said = [
            f"{name} was logged for more than one set of prompts. Its figures are of the first, and its chart of all."
            for name in sorted(self.ends.mixed)
        ]
        if changes := changes_of_yardstick(self.run.changes):
            steps = ", ".join(dict.fromkeys(str(change.get("step")) for change in changes))
            said.append(f"The rewards or the data changed at step {steps}. Scores before and after cannot be compared.")
        return said

    @property
    def can_be_judged(self) -> bool:
        return self._history.is_settled

    @property
    def seconds(self) -> float | None:
        curve = self.curves.get("elapsed", "step")
        return float(curve.high[-1]) if curve else None

    def write(self, path: Path, x: Axis = "step", charts: list[Chart] | None = None, is_live: bool = False) -> None:
        run = self.run
        groups = sample_groups(run.folder)
        write_page(
            path,
            charts or run_charts(self.curves, x, run.has_teacher),
            x,
            title=str(run.config.get("run_name") or run.folder.resolve().name),
            subtitle=" · ".join(filter(None, (run.algorithm.upper(), run.model))),
            cautions=self.cautions,
            written=time.time() if is_live else None,
            figures=self._figures(),
            findings=self.findings,
            allClear=all_clear([self]),
            groups=groups,
            advantages=explanations.advantages(run),
            thumbnails=embed(groups, run.folder),
            tables=explanations.settings_tables(run),
        )

    def _figures(self) -> list[tuple[str, str, str]]:
        """Each is a title, a value, and what that is of."""
        figures = [("Step", f"{self.step:,}", "")]
        for name, title in self.headline_metrics.items():
            ends = list(filter(None, (self.ends.first(name), self.ends.last(name))))
            steps = " → ".join(when([end]) for end in ends)
            if name.startswith("eval_") and ends[0].steps[0]:
                steps += NOT_FROM_THE_START
            figures.append((title, " → ".join(figure(end.value) for end in ends), steps))
        if self.seconds is not None:
            figures.append(("Training time", as_clock(self.seconds), ""))
        return figures


def as_clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def all_clear(pages: list[RunPage]) -> str:
    """What a page says if it has no finding."""
    if not any(page.curves.names for page in pages):
        return "Nothing logged yet."
    lower = " and ".join(dict.fromkeys(title.lower() for page in pages for title in page.lower_rewards))
    though = lower and f", though {lower} went lower than at the start"
    if not all(page.can_be_judged for page in pages):
        looked_for = f"Most signs of trouble are looked for from step {MIN_STEPS}, and the second log, on."
        return f"No findings yet{though}. {looked_for}"
    if though:
        return f"No findings{though}. These logs cannot tell that from chance."
    return "No findings: none of the usual signs of trouble. Whether it learnt is in the figures and the charts."


class LiveReport:
    """Keeps `folder`/report.html current, as often as a small share of the run's time pays for."""

    def __init__(self, folder: Path) -> None:
        self._folder = Path(folder)
        self._page: RunPage | None = None
        self._due = float("-inf")
        self._warned = False

    def begin(self) -> None:
        """So that there is a page to open before the first log."""
        self._write(is_live=True)

    def refresh(self) -> None:
        """If that is due. A browser that has the page open reloads it."""
        if (start := perf_counter()) >= self._due:
            self._write(is_live=True)
            self._due = start + (perf_counter() - start) / TIME_SHARE

    def finish(self) -> None:
        """For when no later refresh will come."""
        self._write(is_live=False)

    def _write(self, is_live: bool) -> None:
        try:
            if self._page is None or self._page.tail.rewritten():
                self._page = RunPage(self._folder)
            self._page.run = read_run(self._folder)  # which notes each change
            self._page.update()
            self._page.write(self._folder / "report.html", is_live=is_live)
        except Exception as error:  # No page is worth losing a run for.
            if not self._warned:
                log.warning(f"Could not write {self._folder / 'report.html'}; training goes on. {error!r}")
            self._warned = True
