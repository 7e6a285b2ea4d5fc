"""The kernels of blocks.c as functions. Those with a gradient keep only their inputs for the backward pass.

Every tensor must be in fp32 on the CPU, and `are_built()` must hold.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey.cpu.build import library

_RUN = 32  # rows whose share of a norm's weight gradient one thread sums


class Norm(NamedTuple):
    """x / sqrt(mean(x^2) + eps) * (offset + weight)."""

    offset: float
    eps: float


class Activation(NamedTuple):
    """x sigmoid(linear x + cubic x^3)."""

    linear: float
    cubic: float


SILU = Activation(1.0, 0.0)
GELU_TANH = Activation(2 * (2 / torch.pi) ** 0.5, 2 * (2 / torch.pi) ** 0.5 * 0.044715)


def are_built() -> bool:
    return _kernels() is not None


def _kernels() -> Any:
    return library("blocks")


class _Kernel(torch.autograd.Function):
    @classmethod
    def call(cls, *arguments: Any) -> Tensor:
        """Going through autograd costs more than a decode step's arithmetic here."""
        return cls.apply(*arguments) if torch.is_grad_enabled() else cls.forward(None, *arguments)


def rms_norm(x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    """x: [..., size]. weight: [size]."""
    return _RmsNorm.call(x.contiguous(), weight.contiguous(), norm)


class _RmsNorm(_Kernel):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        if ctx:
            ctx.save_for_backward(x, weight)
            ctx.norm = norm
        out = torch.empty_like(x)
        size = weight.numel()
        _kernels().norm(x, weight, out, x.numel() // size, size, torch.get_num_threads(), *norm)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, d_out = (each.contiguous() for each in (*ctx.saved_tensors, d_out))
        size = x.shape[-1]
        rows = x.numel() // size
        d_x = torch.empty_like(x)
        d_weight = x.new_zeros(1 + rows // _RUN, size)
        sizes = rows, size, len(d_weight), torch.get_num_threads()
        _kernels().norm_backward(x, weight, d_out, d_x, d_weight, *sizes, *ctx.norm)
        return d_x, d_weight.sum(0), None


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """activation(gate) x up, of one shape."""
    return _Gated.call(gate.contiguous(), up.contiguous(), activation)


class _Gated(_Kernel):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        if ctx:
            ctx.save_for_backward(gate, up)
            ctx.activation = activation
        out = torch.empty_like(gate)
        _kernels().gated(gate, up, out, gate.numel(), torch.get_num_threads(), *activation)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, d_out = (each.contiguous() for each in (*ctx.saved_tensors, d_out))
        d_gate = torch.empty_like(gate)
        d_up = torch.empty_like(up)
        _kernels().gated_backward(gate, up, d_out, d_gate, d_up, gate.numel(), torch.get_num_threads(), *ctx.activation)
        return d_gate, d_up, None


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x: [1, heads, tokens, size]. cos and sin: [1, tokens, up to that size], which get no gradient."""
    return _Rotated.call(x, cos.contiguous(), sin.contiguous())


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, back: bool) -> Tensor:
    _, heads, tokens, size = shape = x.shape
    x = x if x.stride(3) == 1 else x.contiguous()
    _, head_stride, token_stride, _ = x.stride()
    out = x.new_empty_strided(shape, (x.numel(), size, heads * size, 1))  # by token in memory, as layouts take it
    sizes = tokens, heads, size, cos.shape[2], token_stride, head_stride
    _kernels().rotate(x, cos, sin, out, *sizes, back, torch.get_num_threads())
    return out


class _Rotated(_Kernel):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if ctx:
            ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, back=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = (each.contiguous() for each in ctx.saved_tensors)
        return _rotate(d_out, cos, sin, back=True), None, None


class Distribution(NamedTuple):
    """Of each row of logits. Each is [rows]."""

    top: Tensor  # the largest logit
    log_total: Tensor  # of exp(logit - top)
    entropy: Tensor

    def logprobs(self, logits: Tensor) -> Tensor:
        """Of one logit in each row, which is scaled already."""
        return logits - self.top - self.log_total


def softmax(x: Tensor, out: Tensor | None, scale: float = 1.0) -> Distribution:
    """Of the logits scale x, [rows, V], without gradient. out: for the probabilities. It may be x."""
    assert out is None or out.is_contiguous()
    summary = x.new_empty(len(x), 3)
    _kernels().softmax(x.contiguous(), out, summary, *x.shape, torch.get_num_threads(), scale)
    return Distribution(*summary.T.contiguous())


class Copies(NamedTuple):
    """Where the rows of some matrix are to be copied. Both are contiguous."""

    to: Tensor  # [any number, size]
    destinations: Tensor  # for each row, a row of `to`; or a negative number, for none


def scatter_rows(x: Tensor, copies: Copies) -> None:
    """x: [rows, size]."""
    _kernels().scatter_rows(x.contiguous(), *copies, *x.shape, torch.get_num_threads())
