"""Which weights can be held in the run's half-precision type, at 2 bytes each, and what that changes."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from covey.models.backbone import layers_of
from covey.models.overrides import IdleForward, overridden

Types = dict[str, torch.dtype]  # by the names of a module's weights

_ROUTERS = ("gate", "router", "wg")  # which many models run in their weight's type, with autocast off
_READ_DIRECTLY = ("dt_proj",)  # by Mamba's mixers, which do not call the layer


def kept_in_fp32(module: nn.Module) -> set[str]:
    """The weights that transformers loads in fp32 even into a bf16 model."""
    lists = (getattr(part, "_keep_in_fp32_modules_strict", None) or () for part in module.modules())
    patterns = {pattern.replace("*", ".*") for each in lists for pattern in each}
    return {name for name, _ in module.named_parameters() if any(re.search(each, name) for each in patterns)}


def matrices(module: nn.Module, autocast: torch.dtype | None) -> Types:
    """The fp32 weights that only a product under autocast reads. Stored as it would cast them, they give the same bits.

    So not an embedding or a head that is tied to it, a norm, a router, a score, an adapter, or experts in one tensor.
    """
    if autocast is None:
        return {}
    uses = Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))
    found = {layer.weight for layer in _products(module)}
    spared = kept_in_fp32(module)
    return {
        name: autocast
        for name, weight in module.named_parameters()
        if weight in found and uses[weight] == 1 and weight.dtype == torch.float32 and name not in spared
    }


def _products(module: nn.Module) -> Iterator[Any]:
    for name, child in module.named_children():
        layer: Any = child.base_layer if _is_lora(child) else child
        if name in (*_ROUTERS, *_READ_DIRECTLY) or hasattr(layer, "base_layer"):  # DoRA, for one, reads the weight
            continue
        if type(layer) is Conv1D or (type(layer) is nn.Linear and layer.out_features > 1):
            yield layer
        yield from _products(layer)


def _is_lora(module: Any) -> bool:
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear") and not module.lora_variant


def recast(module: nn.Module, wanted: Types, prefix: str = "") -> None:
    """In place. prefix: the module's own name, if the names are those of one that holds it."""
    for name, weight in module.named_parameters(prefix):
        if wanted.get(name, weight.dtype) != weight.dtype:
            weight.data = weight.data.to(wanted[name])


def widen_when_called(module: nn.Module, narrowed: Types) -> None:
    """A user may call `trainer.ref_model`, a reward model or any part of one, with no autocast."""
    for name, layer in module.named_modules():
        if f"{name}.weight" in narrowed and "forward" not in vars(layer):
            layer.forward = IdleForward(_widened, layer)


def _widened(layer: Any, input: Tensor) -> Tensor:
    if torch.is_autocast_enabled(input.device.type):
        return type(layer).forward(layer, input)
    dtype = input.dtype if layer.bias is None else layer.bias.dtype  # some models cast the input to the weight's
    with overridden("weight", [(layer, layer.weight.to(dtype))]):
        return type(layer).forward(layer, input.to(dtype))


def scores_in_fp32(classifier: nn.Module) -> AbstractContextManager[None]:
    """bf16 has 8 bits, so it would give many siblings the same reward."""
    in_layers = {part for layer in layers_of(classifier) for part in layer.modules()}
    linears = [part for part in classifier.modules() if type(part) is nn.Linear and part not in in_layers]
    return overridden(
        "forward",
        [(head, partial(_in_fp32, head)) for head in linears if head.out_features == 1 and "forward" not in vars(head)],
    )


def _in_fp32(head: nn.Linear, hidden: Tensor) -> Tensor:
    exact = torch.promote_types(hidden.dtype, torch.float32)
    with torch.autocast(hidden.device.type, enabled=False):
        return F.linear(hidden.to(exact), head.weight.to(exact), None if head.bias is None else head.bias.to(exact))
