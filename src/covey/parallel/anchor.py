"""A gradient for every tower's weight in every pass, for engines whose processes must reduce the same ones in order."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn


def anchored(network: nn.Module, names: Collection[str], work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The work's loss, with a term of 0 that depends on those weights.

    The term is made first, so the backward pass comes to it last. Only then are those gradients complete, whether this
    process has seen no picture, or several.
    """

    def whole() -> Tensor:
        zero = _Zero.apply(*map(network.get_parameter, sorted(names)))  # now, as FSDP2 swaps them for the pass
        return work() + zero

    return whole if names else work


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.kinds = [(weight.shape, weight.dtype) for weight in weights]
        return weights[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, d_zero: Tensor) -> tuple[Tensor, ...]:
        return tuple(d_zero.new_zeros((), dtype=dtype).expand(shape) for shape, dtype in ctx.kinds)
