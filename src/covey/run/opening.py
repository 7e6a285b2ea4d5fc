"""Opening and closing a run: its folder, a checkpoint to resume, the final model, and a checkpoint if cut short."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from covey.checkpoint_names import checkpoints_in, named_as_checkpoints
from covey.config.fields import defaults_of_changed
from covey.console import log
from covey.errors import UsageError
from covey.models.overrides import overridden
from covey.run import checkpoints, snapshots, trackers
from covey.run.banner import opening_lines
from covey.run.folder import RunFolder
from covey.run.hooks import OpenRunHooks, Owner
from covey.run.run import Run
from covey.run.saving import check_can_be_saved, write_model
from covey.run.signals import Stop

Resume = bool | str | Path | None


@contextmanager
def opened(run: Run, resume: Resume, owner: Owner) -> Iterator[OpenRunHooks]:
    """For the length of the block the run has output_dir to itself, and whatever ends it, it is saved first."""
    folder = RunFolder(Path(run.output.output_dir))
    hooks = OpenRunHooks(run, owner)
    with run.world.watched(), ExitStack() as stack:
        run.world.on_main(lambda: stack.enter_context(folder.locked()))
        checkpoint = run.world.on_main(lambda: _find_checkpoint(folder, resume))
        run.world.on_main(lambda: check_can_be_saved(run))
        _begin(run, checkpoint, owner)
        has_its_model = run.world.on_main(lambda: _claim(run, folder, checkpoint))
        for line in opening_lines(run, run.state.max_steps):
            log.info(line)
        if checkpoint:
            log.info(f"Resuming from {checkpoint}")
        stack.enter_context(overridden("open_folder", [(run, folder)]))
        stack.enter_context(run.signals.installed())
        stack.enter_context(run.logbook.live(folder))
        with _saved_if_cut_short(run):
            hooks.begin()
            yield hooks
            run.halt()
            with run.signals.interruptible() if run.sampler.has_turns else nullcontext():
                run.sampler.desk.wait_for_closing()
            hooks.end()
            _load_best(run, folder)
            callbacks = run.callbacks.handler.callbacks
            with trackers.final_model_withheld(callbacks):
                run.callbacks.fire("on_train_end")
            if has_its_model:
                log.info(f"No step was left to do, so the model in {folder.path} stays as it is.")
            owner.save_final_model(has_its_model)
            if not has_its_model and run.output.save_strategy != "no":
                run.world.on_main(lambda: describe(run, folder, has_ended=True))
            trackers.log_final_model(callbacks, run.world, run.output, lambda path: write_model(run, path))
            run.signals.stop_if_received()


def start_schedule(run: Run, total_steps: int | None) -> None:
    run.schedule.start(total_steps, done=run.step)
    run.callbacks.handler.lr_scheduler = run.schedule.scheduler


def set_length(run: Run) -> None:
    """And all that follows from it: the schedule, and the steps between logs, evaluations and checkpoints."""
    state = run.state
    state.max_steps = run.total_steps()
    start_schedule(run, state.max_steps)
    state.compute_steps(run.output, state.max_steps)
    if not run.output.eval_steps:
        state.eval_steps = state.logging_steps
    state.train_batch_size = run.length.per_device_train_batch_size
    state.num_train_epochs = math.ceil(run.length.num_train_epochs)


def describe(run: Run, folder: RunFolder, has_ended: bool = False) -> None:
    folder.describe(
        algorithm=run.algorithm.name,
        model=run.model_name,
        config=run.output.to_dict(),
        defaults=defaults_of_changed(run.output),
        given=run.record.made_from,
        changes=run.record.changes,
        ended_at=run.step if has_ended else None,
    )


def _find_checkpoint(folder: RunFolder, resume: Resume) -> Path | None:
    if not resume:
        return None
    within = folder.path if resume is True else Path(resume)
    found = checkpoints_in(within) or named_as_checkpoints(within)
    if resume is True and not found:
        if not folder.is_a_runs():
            raise UsageError(f"{folder.path} has no checkpoint to resume from. Check output_dir.")
        log.warning(f"The run in {folder.path} ended before its first checkpoint, so it starts again.")
        return None
    path = found[-1] if found else within
    checkpoints.verify(path)
    return path


def _begin(run: Run, checkpoint: Path | None, owner: Owner) -> None:
    run.record.open(run.output, run.callbacks.names())
    if checkpoint is None and run.step >= run.total_steps() and not run.due:
        raise UsageError(f"This trainer has done its {run.total_steps()} steps. Raise args.max_steps to go on.")
    if checkpoint is None and run.holds_the_best:
        log.warning("The run goes on from the best checkpoint's weights. To go on from its last, resume.")
    run.holds_the_best = False
    earlier_length = None
    if checkpoint is not None:
        earlier_length = snapshots.restore(run, checkpoint, owner.follow_edits)
    set_length(run)
    if earlier_length not in (None, run.state.max_steps) and run.schedule.depends_on_length:
        log.warning(
            f"max_steps went from {earlier_length} to {run.state.max_steps}, which moves the learning rate's schedule."
        )
    run.keep_position()


def _claim(run: Run, folder: RunFolder, checkpoint: Path | None) -> bool:
    """Makes the folder this run's. True if the run has ended before, and its final model is there."""
    resumes_in_place = checkpoint is not None and checkpoint.resolve().parent == folder.path.resolve()
    earlier = run.logbook.folder
    has_written_here = earlier is not None and earlier.path == folder.path and earlier.is_still_ours()
    history = run.state.log_history
    if not (resumes_in_place or has_written_here):
        needs_its_base = hasattr(run.engine.network.policy.model, "peft_config")
        if not run.output.overwrite_output_dir:
            folder.refuse_if_taken(run.model_name)
        elif needs_its_base and folder.holds_model(run.model_name):
            raise UsageError(f"{folder.path} holds the model that the adapter needs. Choose another output_dir.")
        folder.set_aside()
    folder.move_foreign_logs()
    if resumes_in_place and run.step >= run.state.max_steps and folder.ended_at() == run.step:
        folder.take_over()
        folder.came_with_its_model = True
        return True
    if not folder.is_a_runs():
        describe(run, folder)  # first, so that a kill leaves no logs that would pass for another's
    folder.rewind(run.step if checkpoint or history else -1, history, checkpoint if resumes_in_place else None)
    describe(run, folder)
    return False


def _load_best(run: Run, folder: RunFolder) -> None:
    if not (run.output.load_best_model_at_end and run.state.best_model_checkpoint):
        return
    best = folder.working_directory / run.state.best_model_checkpoint
    try:
        run.world.on_main(lambda: checkpoints.verify(best))
    except UsageError as error:
        log.warning(f"The best checkpoint was not loaded, so the run ends with its last weights: {error}")
        return
    run.holds_the_best = True
    snapshots.load_weights(run, best)


@contextmanager
def _saved_if_cut_short(run: Run) -> Iterator[None]:
    process = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != process:  # a user's fork is leaving by way of our stack
            raise
        run.rewind()
        if run.step and not (run.signals.insisted or run.holds_the_best):  # or there is nothing to lose
            try:
                _save_after(run, error)
            except Exception as second:
                log.warning(f"The run could not be saved as it ended: {second}")
        if not run.signals.insisted:
            run.sampler.desk.wait_for_closing()
        raise


def _save_after(run: Run, error: BaseException) -> None:
    advice = "To go on, run it again with resume_from_checkpoint=True (--resume_from_checkpoint)."
    with run.world.after_failure(error, reaches_all=isinstance(error, Stop)) as company:
        if company == "all":
            log.warning(f"Saved {snapshots.write(run)}. {advice}")
            snapshots.announce(run)
        elif company == "alone" and run.engine.layout == "whole":
            with run.world.alone():
                error.add_note(f"Saved {snapshots.write(run)}. {advice}")
        elif company == "alone":
            error.add_note(f"Under {run.engine.name} one process cannot save alone. Resume from the last checkpoint.")
