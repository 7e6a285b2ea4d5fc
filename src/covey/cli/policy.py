"""The model that a command's flags describe, and the flags that would do nothing for it."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from covey.config.common import TrainerConfig
from covey.config.scripts import ModelConfig, get_peft_config
from covey.console import log
from covey.errors import UsageError

# option: its name in an adapter's config
LORA = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "lora_task_type": "task_type",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
_FOUR_BITS = ("bnb_4bit_quant_type", "use_bnb_nested_quant", "bnb_4bit_quant_storage")
# option: its name for from_pretrained
_LOADING = {"dtype": "dtype", "model_revision": "revision", "attn_implementation": "attn_implementation"}


def as_flags(names: Iterable[str]) -> str:
    return ", ".join(f"--{name}" for name in sorted(names))


def adapter_folder(model: ModelConfig, args: TrainerConfig) -> str | None:
    """The adapter that the run goes on from, if it starts from one."""
    start = args.sft_model_path or model.model_name_or_path
    matters = model.use_peft or model.load_in_4bit or model.load_in_8bit  # enough to ask the Hub this early
    if start and matters and not Path(start).is_dir():
        from covey.models import adapters

        return adapters.adapter_folder(start, {"revision": model.model_revision})
    return start if start and (Path(start) / "adapter_config.json").is_file() else None


def check(model: ModelConfig, args: TrainerConfig, named: set[str]) -> None:
    """named: the options that the user gave. Those of a switch may rest if it is named, and off."""
    adapter = adapter_folder(model, args)
    lora = {name for name in named & set(LORA) if getattr(model, name)}
    four_bits = {name for name in named & set(_FOUR_BITS) if getattr(model, name)}
    if four_bits and "load_in_4bit" not in named:
        raise UsageError(f"{as_flags(four_bits)} would do nothing without --load_in_4bit.")
    if adapter:
        _check_agrees(model, adapter, named & set(LORA), args.trust_remote_code)
    elif lora and "use_peft" not in named:
        raise UsageError(f"{as_flags(lora)} would do nothing without --use_peft, and every weight would be trained.")
    elif (model.load_in_4bit or model.load_in_8bit) and not model.use_peft:
        raise UsageError("Quantised weights cannot be trained. Add --use_peft, to train an adapter on them.")
    start = str(args.sft_model_path or model.model_name_or_path)
    if model.model_revision not in (None, "main") and Path(start).is_dir() and not adapter:
        raise UsageError(f"{start} is a folder, so --model_revision would do nothing. It is for a name on the Hub.")
    if "lora_dropout" in lora and (adapter or model.use_peft) and args.disable_dropout:
        log.warning("lora_dropout is off, as is all dropout. To switch it on, add --disable_dropout false.")


def _check_agrees(model: ModelConfig, folder: str, names: set[str], trust_remote_code: bool) -> None:
    """An adapter that is trained on keeps its shape, so a flag may only repeat that."""
    if not names:
        return
    from peft import PeftConfig

    saved = PeftConfig.from_pretrained(folder)
    with_adapter = copy.copy(model)
    with_adapter.use_peft = True
    asked = get_peft_config(with_adapter)
    differing = {name for name in names if _setting(saved, name) != _setting(asked, name)}
    if "lora_target_modules" in differing:  # PEFT saves all-linear as the names that it stood for
        layers = [_adapted_layers(folder, config.target_modules, trust_remote_code) for config in (saved, asked)]
        if layers[0] == layers[1]:
            differing.remove("lora_target_modules")
    if differing:
        faults = [f"{name} {_setting(saved, name)}, not {_setting(asked, name)}" for name in sorted(differing)]
        raise UsageError(
            f"The adapter in {folder} has {'; '.join(faults)}. To train it on, drop {as_flags(differing)}. "
            "For a new adapter, merge this one into its base first."
        )


def _setting(config: Any, option: str) -> Any:
    value = getattr(config, LORA[option], None)
    return sorted(value) or None if isinstance(value, list | set) else value


def _adapted_layers(folder: str, targets: Any, trust_remote_code: bool) -> set[str]:
    """The layers of the adapter's base that these targets select. No weight is loaded."""
    import peft
    import torch

    from covey.models.classes import skeleton
    from covey.models.loading import Loader

    loader = Loader(trust_remote_code)
    base = skeleton(loader.class_of(folder), loader.config(folder), trust_remote_code)
    excluded = getattr(peft.PeftConfig.from_pretrained(folder), "exclude_modules", None)
    config = peft.LoraConfig(target_modules=targets, exclude_modules=excluded)
    with torch.device("meta"):
        try:
            return set(peft.get_peft_model(base, config).targeted_module_names)
        except ValueError:  # they select none
            return set()


def loading_options(model: ModelConfig, args: TrainerConfig, named: set[str]) -> dict[str, Any]:
    """`model_init_kwargs`, with what the model's own flags add to it."""
    options: dict[str, Any] = dict(args.model_init_kwargs or {})  # type: ignore[arg-type]
    if "torch_dtype" in options:
        options.setdefault("dtype", options.pop("torch_dtype"))
    for name, key in _LOADING.items():
        value = getattr(model, name)
        if name == "dtype" and name not in named:
            continue  # fp32 is the default anyway, and naming it would keep 4-bit layers and reward models in it too
        if value and options.setdefault(key, value) != value and name in named:
            raise UsageError(f"--{name} is {value}, but model_init_kwargs has {key} {options[key]}. Keep one.")
    return options
