"""From a run to a checkpoint, and back. Every process must make these calls."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from covey.checkpoint_names import is_ours
from covey.console import log
from covey.errors import UsageError
from covey.rollout.sampler import own_prompts
from covey.run import checkpoints, earlier, files, schema
from covey.run.checkpoints import SavedTensors
from covey.run.draw import Draw
from covey.run.identity import check_continues, edits_to_repeat, identity_of, tell_of_changes
from covey.run.metrics import RunningMeans
from covey.run.randomness import random_state, set_random_state
from covey.run.run import Counters, Run
from covey.run.saving import write_model
from covey.run.stored_pictures import PictureReader, PictureWriter
from covey.run.thumbnails import with_thumbnails


def path_of(run: Run) -> Path:
    assert run.open_folder is not None
    return run.open_folder.path / f"checkpoint-{run.step}"


def save(run: Run) -> Path:
    """One that the config or a callback has asked for."""
    path = write(run, only_model=run.output.save_only_model)
    announce(run)
    return path


def write(run: Run, only_model: bool = False) -> Path:
    world = run.world
    path = path_of(run)
    if world.on_main(lambda: _is_saved(path, only_model)):
        return path
    pictures = PictureWriter()
    in_hand = schema.stored(schema.IN_HAND, run) | {"records": with_thumbnails(run.shown_groups)}
    state = {
        "identity": identity_of(run),
        "trainer_state": schema.stored(schema.TRAINER_STATE, run.state),
        "progress": schema.stored(schema.COUNTERS, run.counters) | in_hand,
        "stream": run.prompts and run.prompts.state_dict(),
        "ahead": [_stored_draw(run, draw, pictures) for draw in run.ahead],
        "beta": run.algorithm.kl_coefficient,
        "random": world.gather(random_state(world.device)),
        "callbacks": world.gather(run.callbacks.exported()),
        "due": run.due,
        "step_has_begun": run.step_has_begun,
        "step_so_far": run.meter.state(),
        "window": run.logbook.window.sums,
        "losses": run.logbook.losses.sums,
        "elapsed": run.logbook.elapsed,
        "only_model": only_model,
    }

    def write_for_others(folder: Path) -> None:
        write_model(run, folder)
        world.on_main(lambda: (folder / "trainer_state.json").write_text(trainer_state_json(run), encoding="utf-8"))

    checkpoints.save(world, path, write_for_others, state, _own_tensors(run, only_model, pictures))
    run.unannounced = True
    return path


def _stored_draw(run: Run, draw: Draw, pictures: PictureWriter) -> dict[str, Any]:
    """It waits for no judge. A resume asks again for the verdicts that had not come."""
    groups, own = draw.lasting()
    verdicts = {key: verdict for share in run.world.gather(own) for key, verdict in share.items()}
    return schema.stored_draw(draw, groups, verdicts, pictures)


def _is_saved(path: Path, only_model: bool) -> bool:
    """Whether this run has saved or resumed this very step. One that cannot resume makes way for one that can."""
    if is_ours(path) and not only_model and checkpoints.read_state(path).get("only_model"):
        checkpoints.discard(path)
    return is_ours(path)


def announce(run: Run) -> None:
    """Once a new checkpoint is whole, old ones can go, and the callbacks hear of it."""
    if run.unannounced:
        run.unannounced = False
        folder = path_of(run).parent
        limit = run.output.save_total_limit
        run.world.on_main(lambda: checkpoints.prune(folder, limit, run.state.best_model_checkpoint))
        run.callbacks.fire("on_save")


def trainer_state_json(run: Run) -> str:
    """As transformers writes it, for scripts to read. A resume does not."""
    exported = {name: states[0] if len(states) == 1 else states for name, states in run.callbacks.exported().items()}
    return files.to_json(vars(run.state) | {"stateful_callbacks": exported}, indent=2) + "\n"


def _own_tensors(run: Run, only_model: bool, pictures: PictureWriter) -> dict[str, Any] | None:
    """This process's part, if it has one."""
    if only_model and not run.output.load_best_model_at_end:
        return None
    tensors = run.engine.state() | (run.reference.state() if run.reference else {})
    if run.world.is_main:
        tensors |= {} if run.experience is None else schema.stored_experience(run.experience, pictures)
        tensors |= pictures.tensors()
    if only_model:
        tensors = {name: value for name, value in tensors.items() if name.startswith("weights/")}
    return tensors if run.world.is_main or run.engine.layout != "whole" else None


def restore(run: Run, path: Path, follow_edits: Callable[[], None]) -> int:
    """Returns the length that the run had then. follow_edits: for options that were edited while it ran."""
    saved = checkpoints.read_state(path)
    if saved.get("only_model"):
        raise UsageError(f"{path} was saved with save_only_model, so it cannot resume. Pass it as the model.")
    then = earlier.present_identity(run, saved["identity"])
    now = identity_of(run)
    if edits := edits_to_repeat(then, now, "edits"):
        log.info(f"As the run had set them: {', '.join(f'{name}={value!r}' for name, value in edits.items())}.")
        vars(run.callbacks.config).update(edits)
        follow_edits()
        run.record.edits = edits
        now = identity_of(run)
    afresh = run.output.ignore_data_skip
    check_continues(then, now, path, in_a_rollout=bool(saved["progress"]["steps"]), data_starts_afresh=afresh)
    of_the_rollouts = SavedTensors(path, rank=0)
    pictures = PictureReader(of_the_rollouts)
    if saved["progress"]["steps"] or not afresh:
        _check_pictures_fit(run, path, pictures)
    if run.prompts and not afresh:
        run.prompts.resume(saved["stream"])
    tell_of_changes(run, then, now, saved["trainer_state"]["global_step"])
    if (plan := schema.read_plan(then["plan"])) != run.plan:
        log.info(f"The number of processes has changed; the run keeps its {plan}.")
        run.plan = plan

    tensors = _tensors(run, path)
    run.engine.load_state(tensors)
    if run.reference:
        run.reference.load_state(tensors)
    if then["options"]["beta"] == now["options"]["beta"]:
        run.algorithm.kl_coefficient = saved["beta"]

    run.counters = Counters(**schema.attributes(schema.COUNTERS, saved["progress"]))
    run.halt()
    run.ahead = [] if afresh else _read_ahead(run, saved.get("ahead", []), pictures)
    for draw in run.ahead:
        same = {name for name, digest in now["given"].items() if then["given"].get(name) == digest}
        draw.verdicts = {key: verdict for key, verdict in draw.verdicts.items() if f"reward {key[0]}" in same}
    vars(run).update(schema.attributes(schema.IN_HAND, saved["progress"]))
    run.experience = schema.read_experience(of_the_rollouts, checkpoints.version_of(path), pictures)
    run.due = saved.get("due", [])
    run.step_has_begun = saved.get("step_has_begun", False)
    vars(run.callbacks.config).update(edits_to_repeat(then, now, "waiting"))  # for the rollout after the one in hand
    run.meter.load(saved.get("step_so_far"))
    own = functools.partial(_of_this_process, run)
    run.callbacks.restore(own(saved.get("callbacks", [{}])), run.output.restore_callback_states_from_checkpoint)
    set_random_state(own(saved["random"]), run.world.device)

    vars(run.state).update(schema.attributes(schema.TRAINER_STATE, saved["trainer_state"]))
    if best := run.state.best_model_checkpoint:  # the folder may have moved
        run.state.best_model_checkpoint = str(path.with_name(Path(best).name))
    run.logbook.window = RunningMeans(saved["window"])
    run.logbook.losses = RunningMeans(saved["losses"])
    run.logbook.elapsed = saved["elapsed"]
    return int(run.state.max_steps)


def _check_pictures_fit(run: Run, path: Path, pictures: PictureReader) -> None:
    sight = run.engine.network.policy.sight
    if not pictures.fits(lambda each: int(sight.is_placeholder(each).sum()) if sight else 0):
        raise UsageError(
            f"{path} holds a rollout with pictures, which now come to another number of tokens. Resume with the "
            "processor as it was, or start a new run with the checkpoint as its model."
        )


def _read_ahead(run: Run, saved: list[dict[str, Any]], pictures: PictureReader) -> list[Draw]:
    if not (saved and run.prompts):
        return []
    position = run.prompts.state_dict()
    draws = []
    for draw in saved:
        run.prompts.load_state_dict(draw["position"])
        draws.append(schema.read_draw(draw, own_prompts(run.prompts.take(draw["prompts"])), pictures))
    run.prompts.load_state_dict(position)
    return draws


def _of_this_process(run: Run, per_process: list[Any]) -> Any:
    return per_process[run.world.rank % len(per_process)]


def load_weights(run: Run, path: Path) -> None:
    run.engine.load_state(_tensors(run, path), weights_only=True)


def _tensors(run: Run, path: Path) -> Mapping[str, Any]:
    tensors = SavedTensors(path, run.world.rank if run.engine.layout.startswith("ZeRO") else None)
    return earlier.present_tensors(run, path, tensors)
