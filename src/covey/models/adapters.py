"""A PEFT adapter's folder: its base, and what it holds in place of the base's weights.

peft is imported only once there is an adapter, as that takes seconds.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, GenerationConfig

_PREFIX = "base_model.model."


def adapter_base(name: str) -> str | None:
    """None unless it is an adapter's folder."""
    if not (Path(name) / "adapter_config.json").is_file():
        return None
    from peft import PeftConfig

    return str(PeftConfig.from_pretrained(name).base_model_name_or_path)


def _shapes(folder: str) -> dict[str, torch.Size]:
    """Of its weights, by the names that they have in the base."""
    from peft import load_peft_weights

    weights = load_peft_weights(folder, device="cpu")
    return {name.removeprefix(_PREFIX).replace(".base_layer", ""): weight.shape for name, weight in weights.items()}


def outputs_in_adapter(folder: str, names: Iterable[str]) -> dict[str, int]:
    """The rows of each of those weights of the base that it replaces."""
    shapes = _shapes(folder)
    return {name: shapes[name][0] for name in names if name in shapes}


def load_adapter(base: Any, folder: str, is_trainable: bool) -> Any:
    from peft import PeftModel

    _resize_embeddings(base, folder)
    if (Path(folder) / "generation_config.json").is_file():  # which says where it was trained to stop
        base.generation_config = GenerationConfig.from_pretrained(folder)
    return PeftModel.from_pretrained(base, folder, is_trainable=is_trainable)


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
