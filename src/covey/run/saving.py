"""A model as an ordinary Hugging Face folder, and other files that a script asks for."""

import copy
import shutil
import tempfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import GenerationConfig

from covey import keeping
from covey.console import log
from covey.errors import TrainingError, UsageError
from covey.models.adapters import add_resized_head
from covey.models.backbone import unwrapped
from covey.models.classes import text_only_class
from covey.models.loading import name_of
from covey.models.overrides import overridden
from covey.models.processors import VIDEO_FILE, is_processor, without_templates
from covey.run import files
from covey.run.folder import RunFolder
from covey.run.model_files import ADAPTER, in_order_of_arrival, model_files
from covey.run.run import Run


def write_model(run: Run, folder: Path, other: Any = None) -> None:
    """The policy or its adapter, and the tokenizer, into an empty folder. Every process must call it.

    other: a model to write in the policy's place.
    """

    def write(model: Any) -> None:
        # transformers refuses to save many a generation config that it has loaded, so it is written apart.
        with overridden("generation_config", [(unwrapped(model), GenerationConfig())]):
            model.save_pretrained(folder, **_with_leftover_weights(run, model))
        if (folder / ADAPTER).exists():
            add_resized_head(unwrapped(model), folder)
            _say_which_base(run, unwrapped(model))
        generation = _generation_config(run)
        generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
        run.processing_class.save_pretrained(folder)
        kept = run.leftovers.files
        if is_processor(run.processing_class):  # which may have been loaded without its part for video
            lacks_video = not getattr(run.processing_class, "video_processor", None)
            kept = {name: content for name, content in kept.items() if name == VIDEO_FILE and lacks_video}
        for name, content in (without_templates(kept) if run.tokenizer.chat_template else kept).items():
            (folder / name).write_bytes(content)

    with run.engine.whole(for_saving=True) as network:
        run.world.on_main(lambda: write(network.policy.model if other is None else other))


def _say_which_base(run: Run, base: Any) -> None:
    if text_only := text_only_class(base.config):
        run.logbook.warn_once(
            "adapter's base",
            f"The adapter is for {type(base).__name__}, so load its base as that class. AutoModelForCausalLM and "
            f"AutoPeftModelForCausalLM give {text_only.__name__}, on which peft loads none of its weights.",
        )


def _with_leftover_weights(run: Run, model: Any) -> dict[str, Any]:
    """Options for `save_pretrained`."""
    if type(model) is not type(run.engine.network.policy.model):
        return {}
    if lost := run.leftovers.lost:
        run.logbook.warn_once(
            "lost weights",
            f"{type(model).__name__} has no place for {len(lost)} of the weights in {run.model_name}, such as "
            f"{lost[0]}, so it is saved without them.",
        )
    return {"state_dict": model.state_dict() | run.leftovers.weights()} if run.leftovers.kept else {}


def _generation_config(run: Run) -> GenerationConfig:
    """The model's own, but it stops where completions stopped in training."""
    own = getattr(unwrapped(run.engine.network.policy.model), "generation_config", None)
    config = copy.deepcopy(own or GenerationConfig())
    try:
        config.validate()
    except ValueError as error:
        run.logbook.warn_once("generation", f"The generation config could not be loaded again, so is left out: {error}")
        config = GenerationConfig(bos_token_id=config.bos_token_id, pad_token_id=config.pad_token_id)
    as_given = config.to_dict()
    known = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if (stop_ids := run.sampler.stop_ids) and set(stop_ids) != set(known):
        config.eos_token_id = list(stop_ids)
    if stop_strings := run.sampler.stop_strings:
        config.stop_strings = list(stop_strings)
    if config.to_dict() != as_given:
        config._from_model_config = False
    return config


def check_can_be_saved(run: Run) -> None:
    """Tries all but the weights, so that the first checkpoint is not where a fault shows."""
    model: Any = run.engine.network.policy.model
    configs = getattr(model, "peft_config", None) or {"": model.config}
    try:
        with tempfile.TemporaryDirectory() as folder:
            for part in (*configs.values(), run.processing_class):
                part.save_pretrained(folder)
    except (ValueError, TypeError) as error:
        problem = f"The model's config or the tokenizer cannot be saved: {error}"
        if run.output.save_strategy != "no":
            raise UsageError(problem) from error
        log.warning(problem)


def save_model(run: Run, folder: Path, other: Any = None) -> None:
    """Takes the place of any model in the folder, once it is whole on disk. Sharded weights need every process."""
    if run.engine.shards_weights:
        _save_model(run, folder, other)
    else:
        run.world.on_main_unaided(f"{folder} {run.step}", lambda: _save_model(run, folder, other))


def _save_model(run: Run, folder: Path, other: Any) -> None:
    draft = folder / ".model.partial"

    def finish() -> None:
        names = in_order_of_arrival(draft)
        for name in names:
            files.sync(draft / name)
        outdated = model_files(folder)
        base = name_of(run.engine.network.policy.model)
        if (draft / ADAPTER).exists() and base and Path(base).resolve() == folder.resolve():
            outdated = [path for path in outdated if path.name.startswith("adapter_")]  # it needs the rest
            names = [name for name in names if name.name.startswith("adapter_") or not (folder / name).exists()]
        if (folder / "README.md").exists():  # peft's is a blank form
            names = [name for name in names if name != Path("README.md")]
        is_anothers = RunFolder(folder).ended_at() is not None and not _made_the_final_model_in(folder, run)
        keeping.note_as_ours(folder, keeping.install(draft, names, folder, outdated, keep_all=is_anothers))

    with run.signals.installed(), RunFolder(folder).borrowed(run.world, held=run.open_folder):
        try:
            run.world.on_main(lambda: _empty(draft))
            write_model(run, draft, other)
            run.world.on_main(finish)
        except (OSError, SafetensorError) as error:
            raise TrainingError(f"Could not save the model in {folder}: {error}.") from error
        finally:
            if run.world.is_main:
                shutil.rmtree(draft, ignore_errors=True)


def _made_the_final_model_in(folder: Path, run: Run) -> bool:
    own = run.logbook.folder
    return own is not None and own.is_still_ours() and own.path.samefile(folder) and not own.came_with_its_model


def save_text(folder: Path, name: str, text: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", folder) as draft:
        Path(draft, name).write_text(text, encoding="utf-8")
        keeping.note_as_ours(folder, keeping.install(Path(draft), [Path(name)], folder))


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
