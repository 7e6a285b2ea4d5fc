"""A linear layer on few rows, as in decoding."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from covey import trials
from covey.cpu import products
from covey.cpu.blocks import Copies, scatter_rows
from covey.cpu.build import library

MOST_ROWS = 128  # past this BLAS is as fast
_BLOCK = 6  # as in linear.c


def few_rows_linear(
    weight: Tensor, bias: Tensor | None, copies_for: Callable[[Tensor], Copies | None] | None = None
) -> Callable[[Tensor], Tensor]:
    """The layer as a function, without gradient. weight and bias: contiguous, and of the type to compute in.

    copies_for: says where else the output for an input should go, in fp32.
    """
    outputs, size = weight.shape
    fits = size * weight.element_size() % 16 == 0 and outputs >= _BLOCK
    product = _checked_product(weight.dtype) if fits else None
    wide_bias = None if bias is None else bias.float()

    def linear(x: Tensor) -> Tensor:
        copies = copies_for(x) if copies_for else None
        is_of_type = x.dtype is weight.dtype or (x.dtype is torch.float32 and torch.is_autocast_enabled("cpu"))
        are_few = is_of_type and x.shape[-1] == size and 0 < x.numel() <= MOST_ROWS * size
        if are_few and product:
            return product(x.contiguous(), weight, wide_bias, copies)
        if are_few:
            out = _by_torch(x, weight, bias)
        else:
            out = (products.linear if products.suits_onednn(x, weight) else F.linear)(x, weight, bias)
        if copies:
            scatter_rows(out.reshape(-1, outputs).float(), copies)
        return out

    return linear


def _by_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dtype != torch.float32:
        return F.linear(x, weight, bias)
    out = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)  # the order that BLAS likes
    return out if bias is None else out.add_(bias)


@functools.cache
def _checked_product(dtype: torch.dtype) -> Callable[..., Tensor] | None:
    """Its instructions depend on the CPU, so it is held to torch first."""
    if not products.suits_vectors(dtype):
        return None
    if (kernels := library("linear", BF16=int(dtype == torch.bfloat16))) is None:
        return None

    def product(x: Tensor, weight: Tensor, bias: Tensor | None, copies: Copies | None = None) -> Tensor:
        outputs, size = weight.shape
        out = x.new_empty(*x.shape[:-1], outputs, dtype=dtype)
        words = size * weight.element_size() // 4
        narrows = x.dtype is not dtype
        sizes = x.numel() // size, outputs, words
        kernels.linear(x, weight, bias, out, *copies or (None, None), *sizes, narrows, torch.get_num_threads())
        return out

    def trial() -> None:
        numbers = torch.randint(-2, 3, (3, 21, 24), generator=torch.Generator().manual_seed(0))  # sums are exact
        x, weight, (bias, *_) = numbers[0], numbers[1], numbers[2].T
        torch.testing.assert_close(product(x.to(dtype), weight.to(dtype), bias.float()).long(), x @ weight.T + bias)

    return product if trials.passes("The C kernel for linear layers", trial) else None
