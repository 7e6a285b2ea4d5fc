"""A gradient for every tower's weight in every pass, for engines whose processes must reduce the same ones in order."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from covey.models.network import Network
from covey.models.towers import picture_weights


def anchored(network: Network, trained: Collection[str], work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The work, with a term of 0 in the embeddings that depends on the towers' weights among those that train.

    So the backward pass goes through every layer, whether this process has seen no picture or several. The term is made
    first, so that pass comes to it last, and only then are the towers' gradients complete.
    """
    names = sorted(picture_weights(network).intersection(trained))

    def whole() -> Tensor:
        zero = _Zero.apply(*map(network.get_parameter, names))  # now, as FSDP2 swaps them for the pass
        with ExitStack() as hooks:
            for sight in filter(None, (backbone.sight for backbone in network.backbones)):
                hooks.enter_context(sight.embeddings.register_forward_hook(lambda _, __, out: out + zero.to(out.dtype)))
            return work()

    return whole if names else work


class _Zero(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.kinds = [(weight.shape, weight.dtype) for weight in weights]
        return weights[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, d_zero: Tensor) -> tuple[Tensor, ...]:
        return tuple(d_zero.new_zeros((), dtype=dtype).expand(shape) for shape, dtype in ctx.kinds)
