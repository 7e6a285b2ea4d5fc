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

_MOST_WIDENING = 12  # an MLP's first layer stays below it, and an adapter's second does not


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
    linear = few_rows_linear if by_kernel else lambda weight, bias: partial(F.linear, weight=weight, bias=bias)
    kept = _worth_keeping(network.policy)
    forwards = []

    def cast(x: Tensor) -> Tensor:
        return x.to(network.autocast or x.dtype).contiguous()

    def visit(module: nn.Module) -> None:
        # A small update would be rounded away in half precision, so there LoRA stays a product of its own.
        folds = is_fp32 and is_plain_lora(module)
        if not (folds or is_plain(module)):
            for child in module.children():
                visit(child)
        elif module.weight.dtype in (torch.float32, torch.bfloat16) and (folds or by_kernel or network.autocast):
            bias = base_of(module).bias
            fast = linear(cast(_folded(module)), None if bias is None else cast(bias))
            if module in kept:
                fast = network.kept.keeping(module, fast)
            forwards.append((module, _unless_changed(module, fast)))

    with torch.no_grad():
        visit(network.policy.model)
    return overridden("forward", forwards)
