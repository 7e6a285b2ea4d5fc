"""One run's page, kept current from inside the training process."""

import json
from dataclasses import asdict
from pathlib import Path
from time import perf_counter
from typing import Any

from covey.console import log
from covey.report.charts import Chart, run_charts
from covey.report.curves import Axis, Curves
from covey.report.document import write_page
from covey.report.findings import diagnose, essential
from covey.report.folder import MetricsTail, read_run, sample_groups
from covey.report.thumbnails import embed

TIME_SHARE = 0.0025  # of wall time; well under 1%, since each refresh may cost more than the last


class RunPage:
    """What the page needs of a run, updated from the lines logged since the last look."""

    def __init__(self, folder: Path) -> None:
        self.run = read_run(folder)
        self.tail = MetricsTail(folder)
        self.curves = Curves()
        self._history: list[dict[str, Any]] = []
        self._findings: dict[str, dict[str, Any]] = {}
        self._lines = 0

    def update(self) -> None:
        for lines in self.tail.batches():
            self.curves.add(lines)
            for line in lines:
                self._history.append(line)
                self._lines += 1
                # A finding that came and went belongs on the page too. A long run is checked ever more sparsely.
                if self._lines % (1 + self._lines // 100) == 0:
                    self._diagnose()
            self._history = essential(self._history)
        self._diagnose()

    def _diagnose(self) -> None:
        for seen in self._findings.values():
            seen["current"] = False
        for finding in diagnose(self._history, self.run.config, self.run.has_teacher):
            step = self._history[-1]["step"]
            first = self._findings.get(finding.key, {}).get("first", step)
            self._findings[finding.key] = {**asdict(finding), "first": first, "last": step, "current": True}

    @property
    def findings(self) -> list[dict[str, Any]]:
        return sorted(self._findings.values(), key=lambda finding: not finding["current"])

    def write(self, path: Path, x: Axis = "step", charts: list[Chart] | None = None) -> None:
        run = self.run
        settings = {name: json.dumps(value, ensure_ascii=False) for name, value in sorted(run.config.items())}
        groups = sample_groups(run.folder)
        write_page(
            path,
            charts or run_charts(self.curves, x, run.has_teacher),
            x,
            title=str(run.config.get("run_name") or run.folder.resolve().name),
            subtitle=f"{run.algorithm.upper()} · {run.model}",
            figures=self._figures(),
            findings=self.findings,
            groups=groups,
            thumbnails=embed(groups, run.folder),
            tables={
                "Settings": list(settings.items()),
                "Made from": list(run.given.items()),
                "Changes": [[str(change.get(key)) for key in ("step", "name", "was", "is")] for change in run.changes],
                "Versions": list(run.versions.items()),
            },
        )

    def _figures(self) -> list[tuple[str, str]]:
        figures = [("Step", f"{self._history[-1]['step'] if self._history else 0:,}")]
        for name in ("reward", "eval_reward", *(("divergence", "eval_divergence") if self.run.has_teacher else ())):
            title = name.replace("eval_", "held-out ").capitalize()
            if curve := self.curves.get(name, "step"):
                start = f"{curve.mean[0]:.3g} → " if len(curve.x) > 1 else ""
                figures.append((title, f"{start}{curve.mean[-1]:.3g}"))
        if curve := self.curves.get("elapsed", "step"):
            minutes, seconds = divmod(round(curve.high[-1]), 60)
            figures.append(("Training time", f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"))
        return figures


class LiveReport:
    """Keeps `folder`/report.html current, as often as a small share of the run's time pays for."""

    def __init__(self, folder: Path) -> None:
        self._folder = Path(folder)
        self._page: RunPage | None = None
        self._due = float("-inf")
        self._warned = False

    def refresh(self, force: bool = False) -> None:
        start = perf_counter()
        if start < self._due and not force:
            return
        try:
            if self._page is None or self._page.tail.rewritten():
                self._page = RunPage(self._folder)
            self._page.update()
            self._page.write(self._folder / "report.html")
        except Exception as error:  # No page is worth losing a run for.
            if not self._warned:
                log.warning(f"Could not write {self._folder / 'report.html'}; training goes on. {error!r}")
            self._warned = True
        self._due = start + (perf_counter() - start) / TIME_SHARE
