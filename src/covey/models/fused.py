"""Faster stand-ins for a model's parts.

Norms, gated MLPs and rotary positions each make one pass over memory, in place of five to ten. Linear layers get the
CPU's fastest product.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from covey.cpu import blocks, products
from covey.cpu.products import are_plain_fp32
from covey.models import formulas
from covey.models.overrides import overridden

Forward = Callable[..., Any]

_ROTARY = "apply_rotary_pos_emb"  # in the file that defines an attention layer


@contextmanager
def fused_blocks(model: nn.Module, by_cpu_kernels: bool) -> Iterator[None]:
    """A part that computes no known formula, or is given what a kernel does not take, runs as it is."""
    modules = [module for module in model.modules() if "forward" not in vars(module)]
    forwards = [(module, _gelu) for module in modules if formulas.activation_of(module) == blocks.GELU_TANH]
    rotations = []
    if by_cpu_kernels and products.prefers_onednn():
        forwards += [(module, _linear(module)) for module in modules if type(module) in (nn.Linear, Conv1D)]
    if by_cpu_kernels and blocks.are_built():
        forwards += [(module, forward) for module in modules if (forward := _norm(module) or _gated_mlp(module))]
        files = {sys.modules.get(kind.__module__) for kind in set(map(type, modules))}
        rotations = [(file, _rotary(getattr(file, _ROTARY))) for file in files if hasattr(file, _ROTARY)]
    with overridden("forward", forwards), overridden(_ROTARY, rotations):
        yield


def _gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _linear(module: Any) -> Forward:
    own_forward = module.forward

    def forward(*args: Any, **keywords: Any) -> Any:
        if keywords or len(args) != 1 or not products.suits_onednn(args[0], module.weight):
            return own_forward(*args, **keywords)
        return products.linear(args[0], module.weight, module.bias, isinstance(module, Conv1D))

    return forward


def _norm(module: Any) -> Forward | None:
    if (norm := formulas.norm_of(module)) is None:
        return None
    own_forward = module.forward

    def forward(*args: Any, **keywords: Any) -> Any:
        weight = module.weight
        if keywords or len(args) != 1 or not are_plain_fp32(args[0], weight) or args[0].shape[-1:] != weight.shape:
            return own_forward(*args, **keywords)
        return blocks.rms_norm(args[0], weight, norm)

    return forward


def _gated_mlp(module: nn.Module) -> Forward | None:
    if (mlp := formulas.gated_mlp_of(module)) is None:
        return None
    own_forward = module.forward

    def forward(*args: Any, **keywords: Any) -> Any:
        if keywords:
            return own_forward(*args, **keywords)
        gate = mlp.gate(*args)
        up = mlp.up(*args)
        if are_plain_fp32(gate, up) and gate.shape == up.shape:
            return mlp.down(blocks.gated(gate, up, mlp.activation))
        return mlp.down((F.silu if mlp.activation == blocks.SILU else _gelu)(gate) * up)

    return forward


@functools.cache
def _rotary(theirs: Forward) -> Forward:
    def rotary(*args: Any, **keywords: Any) -> Any:
        if keywords or len(args) != 4 or not (are_plain_fp32(*args[2:]) and _is_one_row(*args)):
            return theirs(*args, **keywords)
        query, key, cos, sin = args
        query, key = (x.float() if x.dtype == torch.bfloat16 else x for x in (query, key))  # as their product would
        is_fit = are_plain_fp32(query, key) and not (cos.requires_grad or sin.requires_grad)
        if not is_fit or not formulas.turns_halves(theirs, cos.shape[2] < key.shape[3]):
            return theirs(*args)
        return blocks.rotated(query, cos, sin), blocks.rotated(key, cos, sin)

    return rotary


def _is_one_row(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    match query.shape, key.shape, cos.shape:
        case (1, _, tokens, size), (1, _, *as_query), (1, length, turned):
            is_turned = turned % 2 == 0 and turned <= size
            return is_turned and as_query == [tokens, size] and length == tokens and sin.shape == cos.shape
    return False
