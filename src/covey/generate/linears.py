"""The model's linear layers as sampling runs them. The model's own weights are only read.

In fp32 LoRA is folded into a copy. Under autocast a copy is cast once. A CPU uses its kernel for few rows.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from covey.cpu.linear import few_rows_linear
from covey.models.network import Network
from covey.models.overrides import is_hooked, overridden


def _is_plain(module: Any) -> bool:
    return type(module) in (nn.Linear, Conv1D) and not is_hooked(module) and type(module.weight) is nn.Parameter


def _is_plain_lora(module: Any) -> bool:
    kind = type(module)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear") or is_hooked(module):
        return False
    unusual = module.merged or module.disable_adapters or module.lora_variant or any(module.lora_bias.values())
    layers = (module.base_layer, *module.lora_A.values(), *module.lora_B.values())
    return not unusual and all(map(_is_plain, layers)) and not any(map(is_hooked, module.lora_dropout.values()))


def _unless_changed(module: nn.Module, fast: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A wrapper may give a layer other weights for the length of one call, as LoRA on a parameter does."""
    weights = [
        (part._parameters, name, weight, weight.data_ptr())
        for part in module.modules()
        for name, weight in part.named_parameters(recurse=False)
    ]

    def forward(x: Tensor) -> Tensor:
        for owner, name, weight, address in weights:
            if owner.get(name) is not weight or weight.data_ptr() != address:
                return type(module).forward(module, x)
        return fast(x)

    return forward


def _weights(module: Any) -> tuple[Tensor, Tensor | None]:
    """([out, in], bias), with any LoRA update added."""
    if hasattr(module, "base_layer"):
        weight, bias = _weights(module.base_layer)
        for name in set(module.active_adapters) & set(module.lora_A):
            weight = weight.addmm(module.lora_B[name].weight, module.lora_A[name].weight, alpha=module.scaling[name])
        return weight, bias
    return module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias


def decoding_linears(network: Network, use_cpu_kernel: bool) -> AbstractContextManager[None]:
    """Takes the present weights, and has the model use them this way for the length of the block."""
    is_fp32 = network.is_fp32
    by_kernel = use_cpu_kernel and network.policy.device.type == "cpu"
    linear = few_rows_linear if by_kernel else lambda weight, bias: partial(F.linear, weight=weight, bias=bias)
    forwards = []

    def cast(x: Tensor) -> Tensor:
        return x.to(network.autocast or x.dtype).contiguous()

    def visit(module: nn.Module) -> None:
        # A small update would be rounded away in half precision, so there LoRA stays a product of its own.
        folds = is_fp32 and _is_plain_lora(module)
        if not (folds or _is_plain(module)):
            for child in module.children():
                visit(child)
        elif module.weight.dtype in (torch.float32, torch.bfloat16) and (folds or by_kernel or network.autocast):
            weight, bias = _weights(module)
            fast = linear(cast(weight), None if bias is None else cast(bias))
            forwards.append((module, _unless_changed(module, fast)))

    with torch.no_grad():
        visit(network.policy.model)
    return overridden("forward", forwards)
