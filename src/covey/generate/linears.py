"""The model's linear layers as sampling runs them. The model's own weights are only read.

In fp32 LoRA is folded into a copy. Under autocast a copy is cast once. A CPU uses its kernel for few rows, and may
keep the outputs for the update.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covey.cpu.linear import few_rows_linear
from covey.models.linears import base_of, is_plain, is_plain_lora, lora_terms, matrix_of
from covey.models.network import Backbone, Network, layers_of
from covey.models.overrides import overridden

_MOST_WIDENING = 12  # outputs per input. An MLP's first layer stays below it, and LoRA's B matrix does not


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


def _folded(module: nn.Module) -> Tensor:
    """[out, in], with any LoRA update added."""
    matrix = matrix_of(base_of(module))
    for term in lora_terms(module):
        matrix = matrix.addmm(term.up, term.down, alpha=term.scale)
    return matrix


def _worth_keeping(policy: Backbone) -> set[nn.Module]:
    """The linear layers that see each token of a pass once, and whose output costs more to compute than to keep."""
    in_layers = {part for layer in layers_of(policy.trunk) for part in layer.modules()}
    in_mixers = {part for mixer in policy.mixers for part in mixer.modules()}
    linears = (part for part in in_layers - in_mixers if is_plain(part) or is_plain_lora(part))
    shapes = {part: matrix_of(base_of(part)).shape for part in linears}
    return {part for part, (outputs, inputs) in shapes.items() if outputs <= _MOST_WIDENING * inputs}


def decoding_linears(network: Network, use_cpu_kernel: bool) -> AbstractContextManager[None]:
    """Takes the present weights, and has the model use them this way for the length of the block."""
    is_fp32 = network.is_fp32
    by_kernel = use_cpu_kernel and network.policy.device.type == "cpu"
    kept = _worth_keeping(network.policy) if network.kept.is_filling else set()
    forwards = []

    def cast(x: Tensor) -> Tensor:
        return x.to(network.autocast or x.dtype).contiguous()

    def fast(module: nn.Module) -> Callable[[Tensor], Tensor]:
        weight = cast(_folded(module))
        bias = None if base_of(module).bias is None else cast(base_of(module).bias)
        if not by_kernel:
            return partial(F.linear, weight=weight, bias=bias)
        copies_for = partial(network.kept.copies_for, module, len(weight)) if module in kept else None
        return few_rows_linear(weight, bias, copies_for)

    def visit(module: nn.Module) -> None:
        # A small update would be rounded away in half precision, so there LoRA stays a product of its own.
        folds = is_fp32 and is_plain_lora(module)
        if not (folds or is_plain(module)):
            for child in module.children():
                visit(child)
        elif module.weight.dtype in (torch.float32, torch.bfloat16) and (folds or by_kernel or network.autocast):
            forwards.append((module, _unless_changed(module, fast(module))))

    with torch.no_grad():
        visit(network.policy.model)
    return overridden("forward", forwards)
