"""From a run to a checkpoint, and back. Every process must make these calls."""

from pathlib import Path

from covey.console import log
from covey.run import checkpoints, schema
from covey.run.checkpoints import SavedTensors
from covey.run.identity import check_continues, identity_of
from covey.run.metrics import RunningMeans
from covey.run.randomness import random_state, set_random_state
from covey.run.run import Counters, Run


def path_of(run: Run) -> Path:
    return Path(run.output.output_dir) / f"checkpoint-{run.step}"


def save(run: Run) -> Path:
    world = run.world
    path = path_of(run)
    if world.on_main(path.exists):  # this run has saved or resumed this very step
        return path
    tensors = run.engine.state() | (run.reference.state() if run.reference else {})
    if world.is_main and run.experience is not None:
        tensors |= schema.stored_experience(run.experience)
    state = {
        "identity": identity_of(run),
        "trainer_state": schema.stored(schema.TRAINER_STATE, run.state),
        "progress": schema.stored(schema.COUNTERS, run.counters) | schema.stored(schema.IN_HAND, run),
        "stream": run.prompts and run.prompts.state_dict(),
        "beta": run.algorithm.kl_coefficient,
        "random": world.gather(random_state(world.device)),
        "window": run.logbook.window.sums,
        "losses": run.logbook.losses.sums,
        "elapsed": run.logbook.elapsed,
    }
    has_own_part = world.is_main or run.engine.layout != "whole"
    checkpoints.save(world, path, run.write_model, state, tensors if has_own_part else None)
    world.on_main(lambda: checkpoints.prune(path.parent, run.output.save_total_limit, run.state.best_model_checkpoint))
    run.callbacks.fire("on_save")
    return path


def restore(run: Run, path: Path) -> int:
    """Returns the length that the run had then."""
    saved = checkpoints.read_state(path)
    check_continues(saved["identity"], identity_of(run), path)
    if (plan := schema.read_plan(saved["identity"]["plan"])) != run.plan:
        log.info(f"The number of processes has changed; the run keeps its {plan}.")
        run.plan = plan

    tensors = _tensors(run, path)
    run.engine.load_state(tensors)
    if run.reference:
        run.reference.load_state(tensors)
    run.algorithm.kl_coefficient = saved["beta"]

    run.counters = Counters(**schema.attributes(schema.COUNTERS, saved["progress"]))
    vars(run).update(schema.attributes(schema.IN_HAND, saved["progress"]))
    run.experience = schema.read_experience(SavedTensors(path, rank=0), checkpoints.version_of(path))
    if run.prompts:
        run.prompts.load_state_dict(saved["stream"])
    set_random_state(saved["random"][run.world.rank % len(saved["random"])], run.world.device)

    vars(run.state).update(schema.attributes(schema.TRAINER_STATE, saved["trainer_state"]))
    if best := run.state.best_model_checkpoint:  # the folder may have moved
        run.state.best_model_checkpoint = str(path.with_name(Path(best).name))
    run.logbook.window = RunningMeans(saved["window"])
    run.logbook.losses = RunningMeans(saved["losses"])
    run.logbook.elapsed = saved["elapsed"]
    return int(run.state.max_steps)


def load_weights(run: Run, path: Path) -> None:
    run.engine.load_state(_tensors(run, path), weights_only=True)


def _tensors(run: Run, path: Path) -> SavedTensors:
    return SavedTensors(path, run.world.rank if run.engine.layout.startswith("ZeRO") else None)
