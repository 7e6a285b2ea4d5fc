"""PEFT adapters: a new one, and a folder's, with its base and what it holds in place of the base's weights.

peft is imported only once there is an adapter, as that takes seconds.
"""

import copy
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, GenerationConfig
from transformers.utils import cached_file

from covey.errors import UsageError
from covey.models.processors import processor_files
from covey.models.towers import tower_names

_PREFIX = "base_model.model."
_CONFIG = "adapter_config.json"


def adapted(model: Any, peft_config: Any, spares_towers: bool, sees: bool = False) -> Any:
    """The model with a new adapter, if one is asked for.

    spares_towers: even those that peft could adapt.
    sees: the run has pictures, so an adapter on the towers alone has something to learn.
    """
    if peft_config is not None:
        if hasattr(model, "peft_config"):
            raise UsageError("The model already has an adapter. Drop peft_config to train it on, or merge it first.")
        from peft import get_peft_model

        left_out = _spared_towers(model, peft_config, spares_towers, sees) + _unfit_linears(model, peft_config)
        model = get_peft_model(model, _excluding(peft_config, left_out))
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise UsageError("Prompt and prefix tuning are not supported. Use an adapter such as LoRA.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("The model has no trainable weights. Load an adapter with is_trainable=True.")
    return model


def targeted(model: Any, config: Any) -> list[str]:
    """The modules that the config names. A shorthand or a default, which fits any model, names none."""
    from peft.tuners.tuners_utils import check_target_module_exists

    if getattr(config, "target_modules", None) in (None, "all-linear"):
        return []
    return [name for name, _ in model.named_modules() if check_target_module_exists(config, name)]


def _excluding(config: Any, names: list[str]) -> Any:
    """A copy that leaves those modules out. That is saved with the adapter, so peft loads it alike.

    peft writes this model's layers into the config that it is given, which would then miss those of the next.
    """
    config = copy.deepcopy(config)
    if not names or not hasattr(config, "exclude_modules"):
        return config
    own = config.exclude_modules or ()
    patterns = [own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(own)]
    config.exclude_modules = "|".join([*patterns, *(rf"{re.escape(name)}(\..*)?" for name in names)])
    return config


def _spared_towers(model: Any, config: Any, always: bool, sees: bool) -> list[str]:
    towers = tower_names(model)
    named = targeted(model, config) if towers else []
    of_towers = [name for name in named if any(f"{name}.".startswith(f"{tower}.") for tower in towers)]
    # peft refuses a module that only holds a layer, and a tower may have such under a name that the decoder uses.
    has_holders = any(list(model.get_submodule(name).children()) for name in of_towers)
    if named and named == of_towers and sees:
        return []
    if named and named == of_towers:
        raise UsageError(f"target_modules names only layers that text does not reach, such as {named[0]}.")
    return towers if always or has_holders else []


def _unfit_linears(model: Any, config: Any) -> list[str]:
    """Those that `all-linear` would take and then fail on, such as a router that returns its choices too."""
    if getattr(config, "target_modules", None) != "all-linear":
        return []
    linears = [(name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    return [
        name for name, module in linears if type(module).__name__.endswith("Router") or _refused(model, config, name)
    ]


def _refused(model: Any, config: Any, name: str) -> bool:
    """peft will not adapt a layer whose weight some Mamba kernels read without calling it."""
    from peft.tuners import tuners_utils

    check = getattr(tuners_utils, "_check_lora_target_modules_mamba", lambda *_: None)
    try:
        check(config, model, name.rpartition(".")[2])
    except ValueError:
        return True
    return False


def adapter_folder(name: str, hub_options: dict[str, Any]) -> str | None:
    """Where the adapter of that name lies, which for one on the Hub is in its cache. None if it is no adapter."""
    if Path(name).is_dir():
        return name if (Path(name) / _CONFIG).is_file() else None
    try:
        config = cached_file(name, _CONFIG, **hub_options)
    except (OSError, ValueError):  # if no model has the name either, loading it will say why
        return None
    try:
        cached_file(name, "adapter_model.safetensors", **hub_options)
    except OSError as error:
        raise UsageError(f"Could not load the adapter {name!r}, which must be in safetensors: {error}") from error
    processor_files(name, hub_options, ("generation_config.json", "tokenizer_config.json"))  # which it may lack
    return str(Path(str(config)).parent)


def adapter_base(folder: str) -> str:
    from peft import PeftConfig

    return str(PeftConfig.from_pretrained(folder).base_model_name_or_path)


def shape_of_adapter(folder: str | None, peft_config: Any) -> Any:
    """A config for an adapter like that folder's, or like the config's, whose start reads no weights of the base."""
    if folder is None and peft_config is None:
        return None
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(folder) if folder else copy.deepcopy(peft_config)
    config.inference_mode = False
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = True
    return config


def _shapes(folder: str) -> dict[str, torch.Size]:
    """Of its weights, by the names that they have in the base."""
    from peft import load_peft_weights

    weights = load_peft_weights(folder, device="cpu")
    return {name.removeprefix(_PREFIX).replace(".base_layer", ""): weight.shape for name, weight in weights.items()}


def adapter_modules(folder: str) -> set[str]:
    """The names of the modules that its weights lie in, at any depth."""
    paths = [name.split(".") for name in _shapes(folder)]
    return {".".join(path[:depth]) for path in paths for depth in range(1, len(path))}


def outputs_in_adapter(folder: str, names: Iterable[str]) -> dict[str, int]:
    """The rows of each of those weights of the base that it replaces."""
    shapes = _shapes(folder)
    return {name: shapes[name][0] for name in names if name in shapes}


def load_adapter(base: Any, folder: str, is_trainable: bool) -> Any:
    from peft import PeftModel

    _resize_embeddings(base, folder)
    if (Path(folder) / "generation_config.json").is_file():  # which says where it was trained to stop
        base.generation_config = GenerationConfig.from_pretrained(folder)
    try:
        model = PeftModel.from_pretrained(base, folder, is_trainable=is_trainable)
    except KeyError as error:
        raise ValueError(f"it lacks {error}, which its config has in modules_to_save") from error
    # peft passes over a key that fits nothing, and only this call says which.
    renamings = getattr(base, "_checkpoint_conversion_mapping", None)
    result = model.load_adapter(folder, "default", is_trainable=is_trainable, key_mapping=renamings)
    modules = dict(model.named_modules(remove_duplicate=False))  # it saves some of their weights under two names
    unloaded = (key for key in result.unexpected_keys if key.rpartition(".")[0] not in modules)
    if strays := sorted(key.replace(".default", "") for key in unloaded):
        others = f" (and {len(strays) - 1} more)" if len(strays) > 1 else ""
        raise ValueError(
            f"its key {strays[0]}{others} matches no module of {type(base).__name__}. Check base_model_name_or_path "
            "and target_modules in its adapter_config.json"
        )
    return model


def add_resized_head(base: Any, folder: Path) -> None:
    """To an adapter that has just been saved. If it adapts resized embeddings, peft saves those and not the head."""
    head = base.get_output_embeddings()
    embeddings = base.get_input_embeddings()
    if not hasattr(embeddings, "base_layer") or type(head) is not torch.nn.Linear or head.weight is embeddings.weight:
        return
    name = base.config.name_or_path
    if name and AutoConfig.from_pretrained(name).get_text_config().vocab_size != len(head.weight):
        path = folder / "adapter_model.safetensors"
        (place,) = (place for place, module in base.named_modules() if module is head)
        added = {f"{_PREFIX}{place}.{key}": weight.detach().cpu() for key, weight in head.named_parameters()}
        saved = {key: weight.clone() for key, weight in load_file(path).items()}
        save_file(saved | added, path, {"format": "pt"})


def _resize_embeddings(base: Any, folder: str) -> None:
    """To the size that they had when the adapter was trained. peft saves resized ones with it."""
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    weights = {name: module.weight for name, module in base.named_modules() if module in layers}
    owners = {f"{name}.{within}": name for name in weights for within in ("weight", "token_adapter.weight")}
    stored = outputs_in_adapter(folder, owners)
    rows = max(stored.values(), default=None)
    if rows is None or rows == len(layers[0].weight):
        return
    replaced = {weights[owners[key]] for key in stored}
    if lacking := [name for name, weight in weights.items() if weight not in replaced and rows > len(weight)]:
        raise ValueError(
            f"it was trained with {rows} tokens, more than its base has, but holds no {lacking[0]} for them. Save the "
            f"resized base and train on that, or put {lacking[0]} in modules_to_save"
        )
    base.resize_token_embeddings(rows, mean_resizing=False)  # the new rows are about to be loaded
