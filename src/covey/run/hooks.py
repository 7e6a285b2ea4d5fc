"""What happens between the loop's steps."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from covey.errors import UsageError
from covey.run import snapshots
from covey.run.metrics import Metrics
from covey.run.run import Run
from covey.run.signals import Signals, Stop


class Hooks:
    """What the loop calls between its steps. These do nothing: they serve updates by hand with no run open."""

    @property
    def should_stop(self) -> bool:
        return False

    def before_step(self) -> None:
        """Before any sampling for it."""

    def interruptible(self) -> AbstractContextManager[None]:
        """Round work that can be thrown away and done again."""
        return nullcontext()

    def after_step(self) -> None:
        """The run is then in a state that can be saved."""


class OpenRunHooks(Hooks):
    """Callbacks, logs, evaluations, checkpoints and signals, each when it is due.

    evaluate, show_completions: the trainer's own methods, which a subclass may override.
    """

    def __init__(
        self, run: Run, signals: Signals, evaluate: Callable[[], Metrics], show_completions: Callable[[], object]
    ) -> None:
        self.run = run
        self.signals = signals
        self._evaluate = evaluate
        self._show_completions = show_completions
        self._epoch = 0  # at the start of the step under way

    @property
    def should_stop(self) -> bool:
        return self.run.callbacks.control.should_training_stop or self.run.step >= self.run.state.max_steps

    def begin(self) -> None:
        run = self.run
        run.callbacks.fire("on_train_begin")
        if run.output.eval_on_start and not run.step and not run.state.log_history:
            self._evaluate_and_rank()
        run.callbacks.fire("on_epoch_begin")
        run.callbacks.agree(run.world)
        run.keep_position()

    def before_step(self) -> None:
        self._epoch = int(self.run.state.epoch or 0)
        self.run.callbacks.fire("on_step_begin")

    def interruptible(self) -> AbstractContextManager[None]:
        return self.signals.at_once()

    def after_step(self) -> None:
        try:
            self._after_step()
        finally:
            self.run.keep_position()  # whatever a callback has sampled belongs to the step that is done
        self.stop_if_signalled()

    def _after_step(self) -> None:
        run = self.run
        callbacks = self.run.callbacks
        callbacks.fire("on_step_end")
        callbacks.agree(run.world)
        is_last = self.should_stop
        epoch_ended = int(run.state.epoch or 0) > self._epoch or callbacks.control.should_epoch_stop
        if epoch_ended or is_last:
            callbacks.fire("on_epoch_end")
            callbacks.agree(run.world)
        self._log_evaluate_and_save()
        if epoch_ended and not is_last:
            callbacks.fire("on_epoch_begin")
        callbacks.agree(run.world)

    def stop_if_signalled(self) -> None:
        self.signals.received = self.run.world.max(self.signals.received)
        if self.signals.received and not self.should_stop:
            raise Stop

    def _log_evaluate_and_save(self) -> None:
        run = self.run
        output = self.run.output
        is_final = run.step >= run.state.max_steps
        if run.callbacks.control.should_log or (is_final and output.logging_strategy != "no"):
            run.log()
        if (tables := output.num_sample_generations) and (run.step - 1) % max(1, run.state.max_steps // tables) == 0:
            self._show_completions()
        is_best = run.callbacks.control.should_evaluate and self._evaluate_and_rank()
        if is_best or run.callbacks.control.should_save:
            snapshots.save(run)

    def _evaluate_and_rank(self) -> bool:
        """True if the model is now the best so far, and that is being kept."""
        output = self.run.output
        state = self.run.state
        metrics = self._evaluate()
        if not (output.metric_for_best_model or output.load_best_model_at_end or output.save_strategy == "best"):
            return False
        name = "eval_" + (output.metric_for_best_model or "reward").removeprefix("eval_")
        if name not in metrics:
            raise UsageError(f"metric_for_best_model: there is no {name}. The metrics are {', '.join(metrics)}.")
        greater_is_better = not name.endswith("loss") if output.greater_is_better is None else output.greater_is_better
        sign = 1 if greater_is_better else -1
        is_no_better = state.best_metric is not None and sign * metrics[name] <= sign * state.best_metric
        if is_no_better or math.isnan(metrics[name]):
            return False
        state.best_metric = metrics[name]
        state.best_global_step = state.global_step
        state.best_model_checkpoint = str(snapshots.path_of(self.run))
        if not state.global_step:  # no step will save it
            snapshots.save(self.run)
        return True
