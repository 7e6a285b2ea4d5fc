"""Where metrics go: the history, the run folder and its report, the callbacks and the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainerState

from covey.config.common import Output
from covey.console import warn_once
from covey.report.findings import diagnose
from covey.report.page import LiveReport
from covey.run.callbacks import Callbacks
from covey.run.folder import RunFolder
from covey.run.metrics import Metrics, RunningMeans
from covey.run.terminal import ProgressBar, completion_rows, show_completions


class Logbook:
    """Averages the steps between two logs, and writes each line. Nothing goes to disk until it is given a folder."""

    def __init__(self, output: Output, state: TrainerState, callbacks: Callbacks) -> None:
        self.output = output
        self.state = state
        self.callbacks = callbacks
        self.shows_bars = state.is_world_process_zero and not output.disable_tqdm
        self.window = RunningMeans()  # since the last log
        self.losses = RunningMeans()  # since the start
        self.elapsed = 0.0  # in steps: not in evaluation or saving
        self.folder: RunFolder | None = None
        self._report: LiveReport | None = None  # on the main process
        self._bar = ProgressBar(start=0, total=0, enabled=False)
        self._is_live = False
        self._said: set[str] = set()

    def warn_once(self, key: str, message: str) -> None:
        warn_once(self._said, key, message)

    @contextmanager
    def live(self, folder: RunFolder) -> Iterator[None]:
        """For the length of training. What is logged later, such as an evaluation, still goes to that folder."""
        self.folder = folder
        self._report = LiveReport(folder.path) if self.state.is_world_process_zero else None
        self._bar = ProgressBar(start=self.state.global_step, total=self.state.max_steps, enabled=self.shows_bars)
        self._is_live = True
        try:
            yield
        finally:
            self._is_live = False
            self._bar.close()
            if self._report:
                self._report.refresh(force=True)

    def add_step(self, metrics: Metrics) -> None:
        self.elapsed += metrics["step_time"]
        self.window.add(metrics)
        self.losses.add({"train_loss": metrics["loss"]})
        if self._is_live:
            self._bar.step(metrics)

    def log_steps(self, totals: dict[str, int], groups: list[dict[str, Any]]) -> None:
        line = self.window.means()
        self.window = RunningMeans()
        line["tokens_per_second"] = line.pop("tokens/sampled") / line["step_time"]
        line |= totals
        line["eps"] = totals["episode"] / self.elapsed
        self._bar.logged(self.record(line, "train", groups))

    def record(self, metrics: Metrics, split: str, groups: list[dict[str, Any]]) -> Metrics:
        metrics = metrics | {"epoch": self.state.epoch, "elapsed": self.elapsed}
        line = {"step": self.state.global_step} | metrics
        self.state.log_history.append(line)
        if self.folder and self._report:
            self.folder.write(line, split, groups)
            self._report.refresh(force=not self._is_live)  # after training, no later refresh will come
        self.callbacks.fire("on_log", metrics)
        if self.output.log_completions:
            rows = completion_rows(groups)[: self.output.num_completions_to_print or 8]
            show_completions(f"Step {self.state.global_step}, {split}", rows)
        for finding in diagnose(self.state.log_history, vars(self.output)):
            self.warn_once(finding.key, f"{finding.message} {finding.advice}")
        return line
