"""Which linear layers, with or without LoRA, compute nothing but their formula, so that Covey may stand in for them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from covey.models.overrides import is_hooked


class LoraTerm(NamedTuple):
    """scale x up @ down, which is added to a weight."""

    up: Tensor  # [out, rank]
    down: Tensor  # [rank, in]
    scale: float


def is_plain(module: Any) -> bool:
    return type(module) in (nn.Linear, Conv1D) and not is_hooked(module) and type(module.weight) is nn.Parameter


def is_plain_lora(module: Any) -> bool:
    return _adds_only_lora(module, "peft.tuners.lora.layer.Linear") and is_plain(module.base_layer)


def is_4bit(module: Any) -> bool:
    """A layer of bitsandbytes whose weight is packed, with or without LoRA."""
    if _adds_only_lora(module, "peft.tuners.lora.bnb.Linear4bit"):
        module = module.base_layer
    is_theirs = _class_of(module) == "bitsandbytes.nn.modules.Linear4bit" and not is_hooked(module)
    return is_theirs and getattr(module.weight, "quant_state", None) is not None


def _class_of(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _adds_only_lora(module: Any, kind: str) -> bool:
    if _class_of(module) != kind or is_hooked(module):
        return False
    unusual = module.merged or module.disable_adapters or module.lora_variant or any(module.lora_bias.values())
    layers = (*module.lora_A.values(), *module.lora_B.values())
    return not unusual and all(map(is_plain, layers)) and not any(map(is_hooked, module.lora_dropout.values()))


def base_of(module: Any) -> Any:
    """The layer under any LoRA."""
    return getattr(module, "base_layer", module)


def matrix_of(layer: Any) -> Tensor:
    """A plain or 4-bit layer's weight as [out, in]."""
    if (packing := getattr(layer.weight, "quant_state", None)) is not None:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(layer.weight.data, packing)
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def lora_terms(module: Any) -> Iterator[LoraTerm]:
    """Those that are active. A plain layer has none."""
    for name in getattr(module, "active_adapters", ()):
        if name in module.lora_A:
            yield LoraTerm(module.lora_B[name].weight, module.lora_A[name].weight, module.scaling[name])
