"""The kernels of blocks.c as functions, for which `are_built()` must hold. This is `Kernels` of models/blocks.py."""

import functools
from collections.abc import Iterator, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey import trials
from covey.cpu.build import library
from covey.strides import by_rows, rows_of

TYPES = (torch.float32, torch.bfloat16)
WIDEST = 16384  # a norm's row lies on a thread's stack

_RUN = 32  # rows whose share of a norm's weight gradient one thread sums


@functools.cache
def are_built() -> bool:
    """And the softmax is right. models/block_trials.py tries the kernels of a layer."""
    return _kernels() is not None and trials.passes("The C kernel for the softmax", _try_softmax)


def _kernels() -> Any:
    return library("blocks")


def _typed(*tensors: Tensor | None) -> Iterator[Any]:
    """Each, and whether it is in bf16."""
    for x in tensors:
        yield x
        yield x is not None and x.dtype is torch.bfloat16


def norm(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor,
    total: Tensor | None,
    out: Tensor,
    twin: Tensor | None,
    offset: float,
    eps: float,
) -> None:
    x, layout = rows_of(x)
    _kernels().norm(*_typed(x, branch, weight, total, out, twin), *layout, torch.get_num_threads(), offset, eps)


def norm_backward(
    x: Tensor, weight: Tensor, d_outs: Sequence[Tensor | None], d_x: Tensor, trains: bool, offset: float, eps: float
) -> Tensor | None:
    x, layout = rows_of(x)
    runs = 1 + layout.rows // _RUN
    d_weights = x.new_zeros(runs, layout.size, dtype=torch.float32) if trains else None
    tensors = _typed(x, weight, *d_outs, d_x)
    _kernels().norm_backward(*tensors, d_weights, *layout, runs, torch.get_num_threads(), offset, eps)
    return d_weights


def add(x: Tensor, y: Tensor | None, out: Tensor) -> None:
    """out = x + y, or with no y just x. All are contiguous, of one shape, and in either of `TYPES`."""
    _kernels().add(*_typed(x, y, out), x.numel())


def gated(
    gate: Tensor, up: Tensor, d_out: Tensor | None, out: Tensor, d_up: Tensor | None, linear: float, cubic: float
) -> None:
    gate = by_rows(gate, -1)
    up = by_rows(up, -1)
    sizes = len(gate), gate.stride(0), up.stride(0), gate.shape[1]
    _kernels().gated(*_typed(gate, up, d_out, out, d_up), *sizes, torch.get_num_threads(), linear, cubic)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, outs: Sequence[Tensor], back: bool) -> None:
    for x, out in zip((query, key), outs, strict=True):
        _, heads, tokens, size = x.shape
        sizes = tokens, heads, size, cos.shape[2], x.stride(2), x.stride(1)
        _kernels().rotate(*_typed(x, cos, sin, out), *sizes, back, torch.get_num_threads())


class Distribution(NamedTuple):
    """Of each row of logits. Each is [rows]."""

    top: Tensor  # the largest logit
    log_total: Tensor  # of exp(logit - top)
    entropy: Tensor

    def logprobs(self, logits: Tensor) -> Tensor:
        """Of one logit in each row, which is scaled already."""
        return logits - self.top - self.log_total


def softmax(x: Tensor, out: Tensor | None, scale: float = 1.0, factors: Tensor | None = None) -> Distribution:
    """Of the logits scale x, [rows, V], without gradient. x and out are in either of `TYPES`, and the result in fp32.

    out: for the probabilities. It may be x. factors: [rows], by which they are multiplied before they are rounded.
    """
    assert out is None or out.is_contiguous()
    summary = x.new_empty(len(x), 3, dtype=torch.float32)
    factors = None if factors is None else factors.float().contiguous()
    _kernels().softmax(*_typed(x.contiguous(), out), factors, summary, *x.shape, torch.get_num_threads(), scale)
    return Distribution(*summary.T.contiguous())


def divergence(
    x: Tensor, y: Tensor, out: Tensor | None, factors: Tensor, x_scale: float, y_scale: float, beta: float
) -> Tensor:
    """A `TileDivergence` of functional/_divergence.py, for the student's logits x_scale x and the teacher's."""
    values = x.new_empty(len(x), dtype=torch.float32)
    sizes = *x.shape, x.stride(0), y.stride(0), 0 if out is None else out.stride(0), torch.get_num_threads()
    _kernels().divergence(*_typed(x, y, out), factors.float().contiguous(), values, *sizes, x_scale, y_scale, beta)
    return values


def _try_softmax() -> None:
    numbers = 3 * torch.randn(3, 50, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    factors = numbers[:, 0]
    for dtype in TYPES:
        x = numbers.to(dtype)
        out = torch.empty_like(x)
        found = softmax(x, out, 0.7, factors)
        logits = 0.7 * x.double()
        logprobs = logits.log_softmax(-1)
        ours = found.logprobs(logits[:, 0]), found.entropy.double()
        expected = logprobs[:, 0], -(logprobs.exp() * logprobs).sum(-1)
        torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)
        torch.testing.assert_close(out, (factors[:, None] * logprobs.exp()).to(dtype))


class Copies(NamedTuple):
    """Where the rows of some matrix are to be copied. Both are contiguous."""

    to: Tensor  # [any number, size]
    destinations: Tensor  # for each row, a row of `to`; or a negative number, for none


def scatter_rows(x: Tensor, copies: Copies) -> None:
    """x: [rows, size]."""
    _kernels().scatter_rows(x.contiguous(), *copies, *x.shape, torch.get_num_threads())


def call_in_turn(calls: Sized) -> None:
    """calls: a C array, as kernel_calls.py lays it out."""
    _kernels().call_in_turn(calls, len(calls))
