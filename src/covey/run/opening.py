"""Opening and closing a run: its folder, a checkpoint to resume, and a checkpoint if it is cut short."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from covey.console import log
from covey.errors import RewardError, UsageError
from covey.run import checkpoints, snapshots
from covey.run.banner import opening_lines
from covey.run.folder import RunFolder
from covey.run.hooks import OpenRunHooks
from covey.run.metrics import Metrics
from covey.run.run import Run
from covey.run.signals import Signals, Stop

Resume = bool | str | Path | None


@contextmanager
def opened(
    run: Run, resume: Resume, evaluate: Callable[[], Metrics], show_completions: Callable[[], object]
) -> Iterator[OpenRunHooks]:
    """For the length of the block, the run has output_dir to itself and handles Ctrl-C and SIGTERM."""
    folder = RunFolder(Path(run.output.output_dir))
    signals = Signals(alone=run.world.size == 1)
    hooks = OpenRunHooks(run, signals, evaluate, show_completions)
    with run.world.watched(), ExitStack() as stack:
        run.world.on_main(lambda: stack.enter_context(folder.locked()))
        checkpoint = run.world.on_main(lambda: _find_checkpoint(folder, resume))
        _set_length(run, earlier_length=snapshots.restore(run, checkpoint) if checkpoint else None)
        run.keep_position()
        run.world.on_main(lambda: _claim(run, folder, checkpoint))
        for line in opening_lines(run, run.state.max_steps):
            log.info(line)
        if checkpoint:
            log.info(f"Resuming from {checkpoint}")
        stack.enter_context(signals.installed())
        stack.enter_context(run.logbook.live(folder))
        try:
            hooks.begin()
            yield hooks
            hooks.stop_if_signalled()
        except BaseException as error:
            run.rewind()
            if isinstance(error, Stop | RewardError) and run.step:  # before a step there is nothing to lose
                advice = "To go on, run it again with resume_from_checkpoint=True (--resume_from_checkpoint)."
                log.warning(f"Saved {snapshots.save(run)}. {advice}")
            if isinstance(error, Stop):
                raise signals.exception() from None
            raise
        if run.output.load_best_model_at_end and run.state.best_model_checkpoint:
            snapshots.load_weights(run, Path(run.state.best_model_checkpoint))
        run.callbacks.fire("on_train_end")


def start_schedule(run: Run, total_steps: int | None) -> None:
    run.schedule.start(total_steps, done=run.step)
    run.callbacks.handler.lr_scheduler = run.schedule.scheduler


def _find_checkpoint(folder: RunFolder, resume: Resume) -> Path | None:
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


def _set_length(run: Run, earlier_length: int | None) -> None:
    """earlier_length: the max_steps of the checkpoint that it resumes, if any."""
    state = run.state
    state.max_steps = run.total_steps()
    if earlier_length is None and run.step >= state.max_steps:
        raise UsageError(f"This trainer has done its {state.max_steps} steps. Raise args.max_steps to go on.")
    if earlier_length not in (None, state.max_steps) and run.schedule.depends_on_length:
        log.warning(
            f"max_steps went from {earlier_length} to {state.max_steps}, which moves the learning rate's schedule."
        )
    start_schedule(run, state.max_steps)
    state.compute_steps(run.output, state.max_steps)
    if not run.output.eval_steps:
        state.eval_steps = state.logging_steps
    state.train_batch_size = run.length.per_device_train_batch_size
    state.num_train_epochs = math.ceil(run.length.num_train_epochs)


def _claim(run: Run, folder: RunFolder, checkpoint: Path | None) -> None:
    resumes_in_place = checkpoint is not None and checkpoint.resolve().parent == folder.path.resolve()
    has_written_here = run.logbook.folder is not None and run.logbook.folder.path == folder.path
    if not (resumes_in_place or has_written_here):
        if not run.output.overwrite_output_dir:
            folder.refuse_if_taken(run.model_name)
        folder.set_aside()
    history = run.state.log_history
    folder.rewind(run.step if checkpoint or history else -1, history)
    folder.describe(run.algorithm.name, run.model_name, run.output.to_dict())
