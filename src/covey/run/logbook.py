"""Where metrics go: the history, the run folder and its report, the callbacks and the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from transformers import TrainerState

from covey.config.common import Output
from covey.console import warn_once
from covey.models.overrides import overridden
from covey.report.findings import diagnose
from covey.report.findings.evidence import Finding
from covey.report.findings.history import History
from covey.report.page import LiveReport
from covey.run import trackers
from covey.run.callbacks import Callbacks
from covey.run.folder import RunFolder
from covey.run.metrics import Metrics, RunningMeans
from covey.run.record import Record
from covey.run.terminal import ProgressBar, completion_rows, show_completions


class _Summary(dict[str, Any]):
    """The closing log. A callback that reads a step's metric from every log finds the last one's."""

    last_line: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.last_line[name]


class Logbook:
    """Averages the steps between two logs, and writes each line. Nothing goes to disk until it is given a folder.

    Each line goes to `write` by way of `send`, for which a trainer puts its own `log`.
    """

    def __init__(self, output: Output, state: TrainerState, callbacks: Callbacks, record: Record) -> None:
        self.output = output
        self.state = state
        self.callbacks = callbacks
        self.send: Callable[[Metrics], None] = self.write
        self.window = RunningMeans()  # since the last log
        self.losses = RunningMeans()  # since the start
        self.elapsed = 0.0  # in steps: not in evaluation or saving
        self.folder: RunFolder | None = None
        self._report: LiveReport | None = None  # on the main process
        self._bar = ProgressBar(start=0, total=0, enabled=False)
        self._is_live = False
        self._is_closing = False
        self.lines_written = 0
        self._history = History()
        self._runs_record = record
        self._said: set[str] = set()

    @property
    def shows_bars(self) -> bool:
        return self.state.is_world_process_zero and not self.output.disable_tqdm

    def warn_once(self, key: str, message: str) -> None:
        warn_once(self._said, key, message)

    def tell(self, finding: Finding) -> None:
        self.warn_once(finding.key, str(finding))

    @contextmanager
    def live(self, folder: RunFolder) -> Iterator[None]:
        """For the length of training. What is logged later, such as an evaluation, still goes to that folder."""
        self.folder = folder
        self._report = LiveReport(folder.path) if self.state.is_world_process_zero else None
        self._bar = ProgressBar(start=self.state.global_step, total=self.state.max_steps, enabled=self.shows_bars)
        self._is_live = True
        if self._report:
            self._report.begin()
        try:
            yield
        finally:
            self._is_live = False
            self._bar.close()
            if self._report:
                self._report.finish()

    def add_step(self, metrics: Metrics) -> None:
        self.elapsed += metrics["step_time"]
        self.window.add(metrics)
        self.losses.add({"train_loss": metrics["loss"]})
        if self._is_live:
            self._bar.step(metrics)

    def log_steps(self, totals: dict[str, int], groups: list[dict[str, Any]]) -> None:
        if line := self._unlogged(totals):
            self.window = RunningMeans()
            self.record(line, "train", groups)
            self._bar.logged(line | {"step": self.state.global_step})

    def _unlogged(self, totals: dict[str, int]) -> Metrics:
        if line := self.window.means():
            line["tokens_per_second"] = line.pop("tokens/sampled") / line["step_time"]
            line |= totals
            line["eps"] = totals["episode"] / self.elapsed
        return line

    def record(self, metrics: Metrics, split: str, groups: list[dict[str, Any]]) -> None:
        step = self.state.global_step
        if self.folder and self._may_write():
            self.folder.write_completions(step, split, groups)
        self.send(metrics | {"epoch": self.state.epoch, "elapsed": self.elapsed})
        if self.output.log_completions and self.state.is_world_process_zero:
            most = self.output.num_completions_to_print
            if rows := completion_rows(groups)[: 8 if most is None else most]:
                show_completions(f"Step {step}, {split}", rows)
            trackers.log_completions(self.callbacks.handler.callbacks, step, groups, self.output.log_unique_prompts)
        with suppress(OverflowError):  # absurd rewards, which the report warns of
            self._tell_of_findings()

    def _tell_of_findings(self) -> None:
        self._history = self._history.following(self.state.log_history)
        path = self.folder.path if self.folder else None
        changes = self._runs_record.changes
        for finding in diagnose(self._history, vars(self.output), self.output._has_teacher, path, changes):
            self.tell(finding)

    def close_with(self, summary: Metrics, totals: dict[str, int]) -> None:
        """Ends the history with the run's summary, and with any steps that no log has covered."""
        with overridden("_is_closing", [(self, True)]):
            self.send(self._unlogged(totals) | summary)

    def write(self, metrics: dict[str, Any]) -> None:
        """The summary joins the last step's last line, which so stays the last of the history."""
        self.lines_written += 1
        history = self.state.log_history
        metrics = metrics | {"epoch": self.state.epoch}
        line = {"step": self.state.global_step} | metrics
        if self._is_closing and history and history[-1].get("step") == line["step"]:
            history[-1] |= line
        else:
            history.append(line)
        if self.folder and self._report and self._may_write() and not self._is_closing:
            self.folder.write_metrics(line)
            if self._is_live:
                self._report.refresh()
            else:
                self._report.finish()
        if self._is_closing:
            metrics = _Summary(metrics)
            metrics.last_line = {name: value for each in history for name, value in each.items()}
        self.callbacks.fire("on_log", metrics)

    def _may_write(self) -> bool:
        is_main = self._report is not None
        return is_main and self.folder is not None and (self._is_live or self.folder.is_still_ours())
