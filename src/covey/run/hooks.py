"""What happens between the loop's steps."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from covey.config.fields import snapshot
from covey.errors import UsageError
from covey.run import snapshots
from covey.run.callbacks import best_metric_of
from covey.run.metrics import Metrics
from covey.run.run import Run

_OWED = ("should_log", "should_evaluate")


@dataclass(frozen=True)
class Owner:
    """What an open run asks of its trainer, whose methods a subclass may have overridden."""

    evaluate: Callable[[], Metrics]
    show_completions: Callable[[], object]
    follow_edits: Callable[[], None]  # to the trainer and its config
    upload_checkpoint: Callable[[Path], None]  # if the config asks for that
    save_final_model: Callable[[bool], None]  # is told whether output_dir has it already


class Hooks:
    """What the loop calls between its steps. These do nothing: they serve updates by hand with no run open."""

    @property
    def should_stop(self) -> bool:
        return False

    def before_step(self) -> None:
        """Before any sampling for it."""

    def after_step(self) -> None:
        """The run is then in a state that can be saved."""


class OpenRunHooks(Hooks):
    """Callbacks, logs, evaluations, checkpoints and signals, each when it is due."""

    def __init__(self, run: Run, owner: Owner) -> None:
        self.run = run
        self.owner = owner
        self.summary: Metrics = {}  # of the whole run, once it has ended
        self._epoch = 0  # at the start of the step under way

    @property
    def should_stop(self) -> bool:
        return self.run.callbacks.control.should_training_stop or self.run.step >= self.run.state.max_steps

    def begin(self) -> None:
        run = self.run
        self._started = time.perf_counter()
        self._first_step = run.step
        self._first_episode = run.counters.episodes
        self.owner.follow_edits()
        self._fire("on_train_begin")
        has_evaluated = any("eval_" in name for line in run.state.log_history for name in line)
        if run.output.eval_on_start and not run.step and not has_evaluated:
            self._evaluate_and_rank()
        if run.due:
            with self._owing():
                vars(run.callbacks.control).update(dict.fromkeys(run.due, True))
                self._log_evaluate_and_save()
        self._fire("on_epoch_begin")
        run.keep_position()

    def before_step(self) -> None:
        run = self.run
        self._epoch = int(run.state.epoch or 0)
        with self._without_a_second_effect() if run.step_has_begun else nullcontext():
            run.callbacks.fire("on_step_begin")
            self.owner.follow_edits()
        run.step_has_begun = True

    @contextmanager
    def _without_a_second_effect(self) -> Iterator[None]:
        """A step that was cut short begins again. Its callbacks have edited the options, and their state, already."""
        run = self.run
        options = snapshot(run.callbacks.config)
        states = run.callbacks.exported()
        changes = list(run.record.changes)
        yield
        vars(run.callbacks.config).update(vars(options))
        run.callbacks.restore(states, with_args=False)
        self.owner.follow_edits()
        run.record.changes = changes

    def after_step(self) -> None:
        with self._owing():
            self._after_step()
        if not self.should_stop:
            self.run.signals.stop_if_received()

    def end(self) -> None:
        run = self.run
        if not self.should_stop:
            run.signals.stop_if_received()
        seconds = time.perf_counter() - self._started
        self.summary = {
            "train_runtime": seconds,
            "train_samples_per_second": (run.counters.episodes - self._first_episode) / run.plan.group_size / seconds,
            "train_steps_per_second": (run.step - self._first_step) / seconds,
            "train_loss": run.logbook.losses.means().get("train_loss", 0.0),
            "epoch": run.state.epoch,
        }
        run.logbook.close_with(self.summary, run.totals())

    def _fire(self, event: str) -> None:
        """Whatever the callbacks then ask for, or change, holds."""
        self.run.callbacks.fire(event)
        self.run.callbacks.agree(self.run.world)
        self.owner.follow_edits()

    @contextmanager
    def _owing(self) -> Iterator[None]:
        """If the block is cut short, the run notes the log or the evaluation that it has not made."""
        run = self.run
        try:
            yield
        except BaseException:
            run.due = [flag for flag in _OWED if getattr(run.callbacks.control, flag)]
            raise
        finally:
            run.keep_position()  # whatever a callback has sampled belongs to the step that is done

    def _after_step(self) -> None:
        run = self.run
        self._fire("on_step_end")
        epoch_ended = int(run.state.epoch or 0) > self._epoch
        if run.callbacks.control.should_epoch_stop and not epoch_ended:
            run.end_epoch()
            epoch_ended = True
        is_last = self.should_stop
        if epoch_ended or is_last:
            self._fire("on_epoch_end")
        self._log_evaluate_and_save()
        if epoch_ended and not is_last:
            run.callbacks.fire("on_epoch_begin")
        run.callbacks.agree(run.world)
        self.owner.follow_edits()

    def _log_evaluate_and_save(self) -> None:
        run = self.run
        output = run.output
        run.due = []
        is_final = run.step >= run.state.max_steps
        if run.callbacks.control.should_log or (is_final and output.logging_strategy != "no"):
            run.log()
        if (tables := output.num_sample_generations) and (run.step - 1) % max(1, run.state.max_steps // tables) == 0:
            self.owner.show_completions()
        run.callbacks.agree(run.world)
        is_best = run.callbacks.control.should_evaluate and self._evaluate_and_rank()
        run.callbacks.agree(run.world)
        if is_best or run.callbacks.control.should_save:
            self.owner.follow_edits()
            self.owner.upload_checkpoint(snapshots.save(run))

    def _evaluate_and_rank(self) -> bool:
        """True if the model is now the best so far, and that is being kept."""
        state = self.run.state
        metrics = self.owner.evaluate()
        self.run.callbacks.control.should_evaluate = False
        name, greater_is_better = best_metric_of(self.run.output)
        if name is None:
            return False
        name = "eval_" + name.removeprefix("eval_")
        if name not in metrics:
            raise UsageError(f"metric_for_best_model: there is no {name}. The metrics are {', '.join(metrics)}.")
        sign = 1 if greater_is_better else -1
        is_no_better = state.best_metric is not None and sign * metrics[name] <= sign * state.best_metric
        if is_no_better or math.isnan(metrics[name]):
            return False
        state.best_metric = metrics[name]
        state.best_global_step = state.global_step
        state.best_model_checkpoint = str(Path(self.run.output.output_dir, snapshots.path_of(self.run).name))
        if not state.global_step:  # no step will save it
            snapshots.save(self.run)
        return True
