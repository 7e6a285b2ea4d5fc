"""A run in progress: the loop's steps, with the callbacks, logs, evaluations and checkpoints between them."""

import copy
import math
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerControl

from covey.console import log, warn_once
from covey.errors import RewardError, UsageError
from covey.metrics import Window
from covey.report.findings import diagnose
from covey.report.page import LiveReport
from covey.run import checkpoints, snapshots
from covey.run.folder import RunFolder
from covey.run.signals import Signals, Stop
from covey.run.terminal import Bar, completion_rows, show_completions
from covey.trainers.assembly import Assembly


class Session:
    def __init__(self, trainer: Any, parts: Assembly, callbacks: list[Any], scheduler: Any) -> None:
        self.trainer, self.parts, self.loop, self.world = trainer, parts, parts.loop, parts.world
        self.args, self.state, self.control = parts.args, parts.loop.trainer_state, TrainerControl()
        self.optimizer, self.scheduler, self.own_scheduler = parts.engine.optimizer, scheduler, scheduler is None
        self.first_schedule = scheduler and copy.deepcopy(scheduler.state_dict())
        self.callbacks = CallbackHandler(
            [DefaultFlowCallback(), *callbacks], parts.model, parts.tokenizer, self.optimizer, scheduler
        )
        self.loop.learner.announce = self.fire
        self.folder: RunFolder | None = None  # once this run has made it its own
        self.report: LiveReport | None = None
        self.window, self.losses, self.scheduled = Window(), Window(), False
        self.bar, self.training = Bar(0, 0, enabled=False), False
        self.elapsed = 0.0  # in steps: not in evaluation or saving

    def fire(self, event: str, *args: Any) -> None:
        self.control = getattr(self.callbacks, event)(self.args, self.state, self.control, *args)

    def schedule(self, steps: int | None) -> None:
        """Sets the learning rate for the present step by replaying the schedule, which then needs no saved state."""
        args, self.scheduled = self.args, True
        for group in self.optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"])
        if self.own_scheduler:
            warmup = math.ceil(args.warmup_steps * (steps or 0) if args.warmup_steps < 1 else args.warmup_steps)
            kind, options = (
                (args.lr_scheduler_type, args.lr_scheduler_kwargs) if steps else ("constant_with_warmup", None)
            )
            try:
                self.scheduler = transformers.get_scheduler(kind, self.optimizer, warmup, steps, options)
            except (TypeError, ValueError) as error:
                raise UsageError(f"lr_scheduler_kwargs does not fit the {kind} schedule: {error}") from error
            self.callbacks.lr_scheduler = self.scheduler
        else:
            self.scheduler.load_state_dict(copy.deepcopy(self.first_schedule))
            for group, rate in zip(self.optimizer.param_groups, self.scheduler.get_last_lr(), strict=False):
                group["lr"] = rate
            self._cover_value_head()
        for _ in range(self.state.global_step):
            self._advance_schedule()

    def _cover_value_head(self) -> None:
        """A user's scheduler was made before the value head joined the optimizer. The head follows the first group."""
        groups = self.optimizer.param_groups
        for values in vars(self.scheduler).values():
            if (
                self.parts.engine.network.value_head is not None
                and isinstance(values, list)
                and len(values) == len(groups) - 1
            ):
                values.append(values[0])
                groups[-1].update(lr=groups[0]["lr"], initial_lr=groups[0]["initial_lr"])

    def _advance_schedule(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", ".*lr_scheduler.step|.*optimizer.step"
            )  # after a resume or a skipped step
            self.scheduler.step()

    def step(self, metrics: dict[str, float]) -> dict[str, float]:
        """The next step of the rollout in hand. metrics: those of that rollout, if it is new."""
        metrics = metrics | {"learning_rate": float(self.optimizer.param_groups[0]["lr"])} | self.loop.update()
        self._advance_schedule()
        self.state.global_step += 1
        if self.loop.preparer.reference:
            self.loop.preparer.reference.after_step(self.state.global_step)
        if self.loop.stream:
            self.state.epoch = self.loop.stream.epoch
        self.state.num_input_tokens_seen = self.loop.progress.num_tokens
        self.elapsed += metrics["step_time"]
        self.window.add(metrics)
        self.losses.add({"train_loss": metrics["loss"]})
        return metrics

    def train(self, resume: bool | str | Path | None) -> dict[str, float]:
        args, state, started = self.args, self.state, time.perf_counter()
        signals = Signals(alone=self.world.size == 1)
        with self.world.watched(), ExitStack() as stack:
            folder = RunFolder(Path(args.output_dir))
            self.world.on_main(lambda: stack.enter_context(folder.locked()))
            self._begin(folder, resume)
            stack.enter_context(signals.installed())
            first, self.bar = state.global_step, Bar(state.global_step, state.max_steps, self.parts.shows_bars)
            self.training = True
            stack.callback(self._close)
            try:
                self._run(signals, resumed=first > 0)
            except (Stop, RewardError) as error:
                if state.global_step:  # before that there is nothing to lose, and the folder stays free
                    advice = "To go on, run it again with resume_from_checkpoint=True (--resume_from_checkpoint)."
                    log.warning(f"Saved {self.save()}. {advice}")
                if isinstance(error, Stop):
                    raise signals.exception() from None
                raise
            if args.load_best_model_at_end and state.best_model_checkpoint:
                best = snapshots.tensors_of(self.loop, Path(state.best_model_checkpoint))
                self.parts.engine.load_state(best, weights_only=True)
            self.fire("on_train_end")
        seconds = time.perf_counter() - started
        return self.losses.means() | {
            "train_runtime": seconds,
            "train_steps_per_second": (state.global_step - first) / seconds,
            "epoch": state.epoch,
        }

    def _begin(self, folder: RunFolder, resume: bool | str | Path | None) -> None:
        args, state, loop = self.args, self.state, self.loop
        assert loop.stream is not None
        path = self.world.on_main(lambda: self._find_checkpoint(folder, resume))
        earlier_steps = self._restore(path) if path else None
        state.max_steps = loop.plan.total_steps(args, loop.stream.size)
        if not path and state.global_step >= state.max_steps:
            raise UsageError(f"This trainer has done its {state.max_steps} steps. Raise args.max_steps to go on.")
        if earlier_steps not in (None, state.max_steps) and (
            args.lr_scheduler_type != "constant" or 0 < args.warmup_steps < 1
        ):
            log.warning(
                f"max_steps went from {earlier_steps} to {state.max_steps}, which moves the learning rate's schedule."
            )
        self.schedule(state.max_steps)
        state.compute_steps(args, state.max_steps)
        state.eval_steps = state.eval_steps if args.eval_steps else state.logging_steps
        state.train_batch_size, state.num_train_epochs = (
            args.per_device_train_batch_size,
            math.ceil(args.num_train_epochs),
        )

        def claim() -> None:
            ours = (path and path.resolve().parent == folder.path.resolve()) or (
                self.folder and self.folder.path == folder.path
            )
            if not (ours or args.overwrite_output_dir):
                folder.refuse_if_taken(self.parts.model_name)
            if not ours:
                folder.set_aside()
            folder.rewind(state.global_step if path or state.log_history else -1, state.log_history)
            folder.describe(loop.algorithm.name, self.parts.model_name, args.to_dict())

        self.world.on_main(claim)
        self.folder, self.report = folder, LiveReport(folder.path) if self.world.is_main else None
        for line in self.parts.opening_lines(state.max_steps) + ([f"Resuming from {path}"] if path else []):
            log.info(line)

    @staticmethod
    def _find_checkpoint(folder: RunFolder, resume: bool | str | Path | None) -> Path | None:
        if not resume:
            return None
        found = checkpoints.checkpoints_in(folder.path if resume is True else Path(resume))
        if resume is True and not found:
            if not (folder.path / "run.json").exists():
                raise UsageError(f"{folder.path} has no checkpoint to resume from. Check output_dir.")
            log.warning(f"The run in {folder.path} ended before its first checkpoint, so it starts again.")
            return None
        path = found[-1] if found else Path(str(resume))
        checkpoints.verify(path)
        return path

    def _restore(self, path: Path) -> int:
        saved = checkpoints.read_state(path)
        snapshots.check_continues(saved["identity"], snapshots.identity(self.loop, self.args, self.parts.frozen), path)
        snapshots.restore(self.loop, saved, path)
        vars(self.state).update(saved["trainer_state"])
        if best := self.state.best_model_checkpoint:  # the folder may have moved
            self.state.best_model_checkpoint = str(path.with_name(Path(best).name))
        self.window, self.losses, self.elapsed = Window(saved["window"]), Window(saved["losses"]), saved["elapsed"]
        return int(saved["trainer_state"]["max_steps"])

    def _run(self, signals: Signals, resumed: bool) -> None:
        state, loop = self.state, self.loop
        self.fire("on_train_begin")
        if self.args.eval_on_start and not resumed and not state.log_history:
            self._evaluate()
        self.fire("on_epoch_begin")
        while state.global_step < state.max_steps and not self.control.should_training_stop:
            epoch = int(state.epoch)
            self.fire("on_step_begin")
            metrics = {} if loop.progress.steps else self._next_rollout(signals)
            self.bar.step(self.step(metrics))
            self.fire("on_step_end")
            last = self.control.should_training_stop or state.global_step >= state.max_steps
            epoch_over = int(state.epoch) > epoch or self.control.should_epoch_stop
            if epoch_over or last:
                self.fire("on_epoch_end")
            self._after_step(last=state.global_step >= state.max_steps)
            if epoch_over and not last:
                self.fire("on_epoch_begin")
            signals.received = self.world.max(signals.received)
            if signals.received and not last:
                raise Stop

    def _next_rollout(self, signals: Signals) -> dict[str, float]:
        """If it is cut short, the run stands as if it had not begun."""
        loop, device = self.loop, self.world.device
        assert loop.stream is not None
        position, draws, random = loop.stream.state_dict(), loop.progress.draws, snapshots.random_state(device)
        try:
            with signals.at_once():
                kept, drawn, metrics = loop.collect()
        except BaseException:
            loop.stream.load_state_dict(position)
            snapshots.set_random_state(random, device)
            loop.progress.draws = draws
            loop.spent.clear()
            raise
        return metrics | loop.estimate(kept, drawn)

    def _after_step(self, last: bool) -> None:
        args, state, control = self.args, self.state, self.control
        flags = ("should_log", "should_evaluate", "should_save", "should_training_stop")
        for wishes in self.world.gather(
            [name for name in flags if getattr(control, name)]
        ):  # a callback on one process
            vars(control).update(dict.fromkeys(wishes, True))
        if control.should_log or (last and args.logging_strategy != "no"):
            self.log_window()
        shown = args.num_sample_generations
        if shown and (state.global_step - 1) % max(1, state.max_steps // shown) == 0:
            self.trainer.generate_completions()
        if self.control.should_evaluate and self._evaluate():
            self.control.should_save = True
        if self.control.should_save:
            self.save()

    def log_window(self) -> None:
        progress, line, self.window = self.loop.progress, self.window.means(), Window()
        line["tokens_per_second"] = line.pop("tokens/sampled") / line["step_time"]
        line |= {name: getattr(progress, name) for name in ("num_tokens", "episode", "skipped_steps")}
        line = self.record(line | {"eps": progress.episode / self.elapsed}, "train", progress.records)
        self.bar.logged(line)

    def record(self, metrics: dict[str, float], split: str, groups: list[dict[str, Any]]) -> dict[str, float]:
        """To the history, the folder, the callbacks and the terminal."""
        metrics = metrics | {"epoch": self.state.epoch, "elapsed": self.elapsed}
        self.state.log_history.append(line := {"step": self.state.global_step} | metrics)
        if self.folder and self.report:
            self.folder.write(line, split, groups)
            self.report.refresh(force=not self.training)  # after train(), no later refresh will come
        self.fire("on_log", metrics)
        if self.args.log_completions:
            rows = completion_rows(groups)[: self.args.num_completions_to_print or 8]
            show_completions(f"Step {self.state.global_step}, {split}", rows)
        for finding in diagnose(self.state.log_history, vars(self.args)):
            warn_once(self.loop.said, finding.key, f"{finding.message} {finding.advice}")
        return line

    def _evaluate(self) -> bool:
        """True if the model is now the best so far, and that is being kept."""
        args, state, metrics = self.args, self.state, self.trainer.evaluate()
        if not (args.metric_for_best_model or args.load_best_model_at_end or args.save_strategy == "best"):
            return False
        name = "eval_" + (args.metric_for_best_model or "reward").removeprefix("eval_")
        if name not in metrics:
            raise UsageError(f"metric_for_best_model: there is no {name}. The metrics are {', '.join(metrics)}.")
        sign = 1 if (not name.endswith("loss") if args.greater_is_better is None else args.greater_is_better) else -1
        if math.isnan(metrics[name]) or (
            state.best_metric is not None and sign * metrics[name] <= sign * state.best_metric
        ):
            return False
        state.best_metric, state.best_global_step = metrics[name], state.global_step
        state.best_model_checkpoint = str(self._checkpoint_path())
        if not state.global_step:
            self.save()
        return True

    def _checkpoint_path(self) -> Path:
        return Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"

    def save(self) -> Path:
        path, state = self._checkpoint_path(), self.state
        if self.world.on_main(path.exists):  # this run has saved or resumed this very step
            return path
        saved, tensors = snapshots.capture(self.loop)
        kept = ("global_step", "epoch", "max_steps", "log_history", "num_input_tokens_seen")
        kept += ("best_metric", "best_global_step", "best_model_checkpoint")  # type: ignore[assignment]
        saved |= {
            "identity": snapshots.identity(self.loop, self.args, self.parts.frozen),
            "trainer_state": {name: getattr(state, name) for name in kept},
            "window": self.window.sums,
            "losses": self.losses.sums,
            "elapsed": self.elapsed,
        }
        checkpoints.save(self.world, path, self.trainer._write_model, saved, tensors)
        self.world.on_main(
            lambda: checkpoints.prune(path.parent, self.args.save_total_limit, state.best_model_checkpoint)
        )
        self.fire("on_save")
        return path

    def _close(self) -> None:
        self.training = False
        self.bar.close()
        self.loop.source.sampler.release()
        if self.report:
            self.report.refresh(force=True)
