"""Faster stand-ins for a model's parts.

Norms, gated MLPs and rotary positions each make one pass over memory, in place of five to ten. Linear layers get the
CPU's fastest product.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from covey.cpu import products
from covey.models import formulas
from covey.models.block_trials import blocks_for, gates, norms, rotations
from covey.models.blocks import Blocks
from covey.models.casts import autocast_type
from covey.models.overrides import has_own_forward, overridden

Forward = Callable[..., Any]

_ROTARY = "apply_rotary_pos_emb"  # in the file that defines an attention layer
_NORMED = "covey_normed"


@contextmanager
def fused_blocks(model: nn.Module, device: torch.device, is_traced: bool = False) -> Iterator[None]:
    """A part that computes no known formula, or is given what a kernel does not take, runs as it is.

    is_traced: torch's operations will be recorded. A CUDA graph has Triton's launches too, but a kernel in C is missed.
    """
    modules = [module for module in model.modules() if not has_own_forward(module)]
    forwards = [(module, _gelu) for module in modules if formulas.activation_of(module) == formulas.GELU_TANH]
    rotaries = []
    has_kernels = not (is_traced and device.type == "cpu")
    if has_kernels and device.type == "cpu" and products.prefers_onednn():
        forwards += [(module, _linear(module)) for module in modules if type(module) in (nn.Linear, Conv1D)]
    if has_kernels:
        forwards += [(each, forward) for each in modules if (forward := _norm(each, device) or _mlp(each, device))]
        files = {sys.modules.get(kind.__module__) for kind in set(map(type, modules))}
        rotaries = [(file, _rotary(getattr(file, _ROTARY), device)) for file in files if hasattr(file, _ROTARY)]
    with overridden("forward", forwards), overridden(_ROTARY, rotaries):
        yield


def add_before_norm(norm_module: nn.Module, residual: Tensor, branch: Tensor) -> Tensor:
    """residual + branch. Without gradient, a fused norm computes its output for that sum in the same pass."""
    forward = vars(norm_module).get("forward")
    total = forward.add(residual, branch) if isinstance(forward, _FusedNorm) else None
    return residual + branch if total is None else total


def _gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _linear(module: Any) -> Forward:
    own_forward = module.forward

    def forward(*args: Any, **keywords: Any) -> Any:
        if keywords or len(args) != 1 or not products.suits_onednn(args[0], module.weight):
            return own_forward(*args, **keywords)
        return products.linear(args[0], module.weight, module.bias, isinstance(module, Conv1D))

    return forward


def _norm(module: nn.Module, device: torch.device) -> Forward | None:
    norm = formulas.norm_of(module)
    blocks = norm and blocks_for(device, norms)
    return _FusedNorm(module, norm, blocks) if norm and blocks else None


class _Normed(NamedTuple):
    """A note on a sum."""

    out: Tensor
    made_from: tuple[Any, ...]


class _FusedNorm:
    """The `forward` of an RMS norm. It reads the weight at each call, as a sharding engine's hooks replace it."""

    def __init__(self, module: Any, norm: formulas.Norm, blocks: Blocks) -> None:
        self.module = module
        self.own_forward = module.forward
        self.norm = norm
        self.blocks = blocks
        self.output_types = formulas.output_types(module, blocks.device) or {}

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if keywords or len(args) != 1 or not (dtype := self._output_type(*args)):
            return self.own_forward(*args, **keywords)
        (x,) = args
        note = vars(x).pop(_NORMED, None)
        if note and note.made_from == self._state(x):
            return note.out
        return self.blocks.rms_norm(x, self.module.weight, self.norm, dtype)

    def add(self, residual: Tensor, branch: Tensor) -> Tensor | None:
        """None where the norm cannot be computed ahead. A hook may yet change the weight, unseen."""
        is_hooked = self.module._forward_pre_hooks or nn.modules.module._global_forward_pre_hooks
        if torch.is_grad_enabled() or torch.is_inference_mode_enabled() or is_hooked:
            return None
        if not (dtype := self._output_type(residual, branch)) or residual.shape != branch.shape:
            return None
        total, out = self.blocks.added_and_normed(residual, branch, self.module.weight, self.norm, dtype)
        vars(total)[_NORMED] = _Normed(out, self._state(total))
        return total

    def _output_type(self, *terms: Any) -> torch.dtype | None:
        """For their sum. None if the kernel does not take them."""
        weight = self.module.weight
        if not self.blocks.takes(weight, *terms):
            return None
        if terms[0].shape[-1:] != weight.shape or len(weight) > self.blocks.kernels.WIDEST:
            return None
        dtype = torch.promote_types(terms[0].dtype, terms[-1].dtype)
        return self.output_types.get(formulas.Types(dtype, weight.dtype, autocast_type(weight)))

    def _state(self, x: Tensor) -> tuple[Any, ...]:
        weight = self.module.weight
        return self, x._version, weight.data_ptr(), weight._version, autocast_type(x), torch.is_grad_enabled()


def _mlp(module: nn.Module, device: torch.device) -> Forward | None:
    if (mlp := formulas.gated_mlp_of(module)) is None or (blocks := blocks_for(device, gates)) is None:
        return None
    own_forward = module.forward

    def forward(*args: Any, **keywords: Any) -> Any:
        if keywords:
            return own_forward(*args, **keywords)
        gate = mlp.gate(*args)
        up = mlp.up(*args)
        if blocks.takes(gate, up) and gate.shape == up.shape and gate.dtype == up.dtype:
            return mlp.down(blocks.gated(gate, up, mlp.activation))
        return mlp.down((F.silu if mlp.activation == formulas.SILU else _gelu)(gate) * up)

    return forward


@functools.cache
def _rotary(theirs: Forward, device: torch.device) -> Forward:
    turns_halves = {is_partial: formulas.turns_halves(theirs, is_partial) for is_partial in (False, True)}
    if not any(turns_halves.values()) or (blocks := blocks_for(device, rotations)) is None:
        return theirs

    def rotary(*args: Any, **keywords: Any) -> Any:
        if keywords or len(args) != 4 or not (blocks.takes(*args) and _is_one_row(*args)):
            return theirs(*args, **keywords)
        query, key, cos, sin = args
        dtype = autocast_type(query) or query.dtype  # in which attention takes them
        is_fit = dtype in blocks.kernels.TYPES and not (cos.requires_grad or sin.requires_grad)
        if not is_fit or not turns_halves[cos.shape[2] < key.shape[3]]:
            return theirs(*args)
        return blocks.rotated(query, key, cos, sin, dtype)

    return rotary


def _is_one_row(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    match query.shape, key.shape, cos.shape:
        case (1, _, tokens, size), (1, _, *as_query), (1, length, turned):
            is_turned = turned % 2 == 0 and turned <= size
            return is_turned and as_query == [tokens, size] and length == tokens and sin.shape == cos.shape
    return False
