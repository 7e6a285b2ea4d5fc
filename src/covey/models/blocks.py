"""Norms, gates and rotary positions with their gradients, on either device's kernels. Only inputs are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from covey.models.casts import autocast_type, leave_twin
from covey.models.formulas import Activation, Norm

_GRADIENTS = 3  # that a norm's backward kernel can add up: one each for the query's, key's and value's layers


class Kernels(Protocol):
    """cpu/blocks.py or gpu/blocks.py. `x`, `gate`, `up`, `query` and `key` may have any strides; all else is dense."""

    TYPES: tuple[torch.dtype, ...]
    WIDEST: int  # of a norm

    def norm(
        self,
        x: Tensor,
        branch: Tensor | None,
        weight: Tensor,
        total: Tensor | None,
        out: Tensor,
        twin: Tensor | None,
        offset: float,
        eps: float,
    ) -> None:
        """Writes the norm of x to `out` and `twin`. With a branch it is that of x + branch, as written to `total`."""

    def norm_backward(
        self,
        x: Tensor,
        weight: Tensor,
        d_outs: Sequence[Tensor | None],
        d_x: Tensor,
        trains: bool,
        offset: float,
        eps: float,
    ) -> Tensor | None:
        """d_outs: three terms of the gradient, or None after the first. Returns terms of the weight's, if it trains."""

    def gated(
        self,
        gate: Tensor,
        up: Tensor,
        d_out: Tensor | None,
        out: Tensor,
        d_up: Tensor | None,
        linear: float,
        cubic: float,
    ) -> None:
        """Writes activation(gate) x up to `out`. Given `d_out`, it writes the gradients to `out` and `d_up`."""

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, outs: Sequence[Tensor], back: bool) -> None:
        """Each head must lie in one piece. outs: [tokens, heads, size] in memory. back: the transposed map."""


@dataclass(frozen=True)
class Blocks:
    """The formulas as functions of tensors that it `takes`. Each computes in fp32, and rounds once."""

    kernels: Kernels
    device: torch.device

    def takes(self, *tensors: Any) -> bool:
        """A subclass has code of its own, which a kernel would pass over. A compiler does its own fusing."""
        return not torch.compiler.is_compiling() and all(
            type(x) in (Tensor, nn.Parameter)
            and x.dtype in self.kernels.TYPES
            and x.device == self.device
            and x.numel()
            and x.dim()
            for x in tensors
        )

    def rms_norm(self, x: Tensor, weight: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
        """x: [..., size]. weight: [size]. Under autocast an output in fp32 comes with its twin, for `cast_once`."""
        out, *twins = _RmsNorm.call(x, weight.contiguous(), self, norm, dtype)
        if twins:
            leave_twin(out, twins[0].detach(), outlets=twins if out.requires_grad else ())
        return out

    def added_and_normed(
        self, x: Tensor, branch: Tensor, weight: Tensor, norm: Norm, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """x + branch, of one shape, and what `rms_norm` gives for that. It has no gradient."""
        total = _dense_like(x, torch.promote_types(x.dtype, branch.dtype))
        out, twin = self._norm_outputs(x, dtype)
        self.kernels.norm(x, branch.contiguous(), weight.contiguous(), total, out, twin, *norm)
        if twin is not None:
            leave_twin(out, twin)
        return total, out

    def gated(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        """activation(gate) x up, of one shape and type."""
        return _Gated.call(gate, up, self.kernels, activation)

    def rotated(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """query and key: [1, heads, tokens, size]. cos and sin: [1, tokens, up to that size], which get no gradient."""
        return _Rotated.call(query, key, cos.contiguous(), sin.contiguous(), self.kernels, dtype)

    def _norm_outputs(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        half = autocast_type(x)
        has_twin = dtype == torch.float32 and half != dtype and half in self.kernels.TYPES
        return _dense_like(x, dtype), _dense_like(x, half) if has_twin else None


def _dense_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


class _Function(torch.autograd.Function):
    @classmethod
    def call(cls, *arguments: Any) -> Any:
        """Going through autograd costs more than a decode step's arithmetic here."""
        return cls.apply(*arguments) if torch.is_grad_enabled() else cls.forward(None, *arguments)


class _RmsNorm(_Function):
    """It gives the twin several times. Autograd would add the gradients of one in half precision, a pass for each."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, blocks: Blocks, norm: Norm, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        if ctx:
            ctx.save_for_backward(x, weight)
            ctx.set_materialize_grads(False)
            ctx.kernels = blocks.kernels
            ctx.norm = norm
        out, twin = blocks._norm_outputs(x, dtype)
        blocks.kernels.norm(x, None, weight, None, out, twin, *norm)
        return (out,) if twin is None else (out, *(twin.detach() for _ in range(_GRADIENTS if ctx else 1)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outs: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        terms = [each.contiguous() for each in d_outs if each is not None]
        if not terms:
            return None, None, None, None, None
        if len(terms) > _GRADIENTS:
            terms[:2] = [terms[0] + terms[1]]  # the first is in fp32
        padded = [*terms, None, None][:_GRADIENTS]
        d_x = _dense_like(x)
        d_weights = ctx.kernels.norm_backward(x, weight.contiguous(), padded, d_x, ctx.needs_input_grad[1], *ctx.norm)
        return d_x, None if d_weights is None else d_weights.sum(0), None, None, None


class _Gated(_Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, kernels: Kernels, activation: Activation) -> Tensor:
        if ctx:
            ctx.save_for_backward(gate, up)
            ctx.kernels = kernels
            ctx.activation = activation
        out = _dense_like(gate)
        kernels.gated(gate, up, None, out, None, *activation)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        d_gate = _dense_like(gate)
        d_up = _dense_like(up)
        ctx.kernels.gated(gate, up, d_out.contiguous(), d_gate, d_up, *ctx.activation)
        return d_gate, d_up, None, None


class _Rotated(_Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, kernels: Kernels, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        outs = _rotate(kernels, (query, key), (dtype, dtype), cos, sin, back=False)
        if ctx:
            ctx.save_for_backward(cos, sin)
            ctx.mark_non_differentiable(*(outs[place] for place in (0, 1) if not ctx.needs_input_grad[place]))
            ctx.kernels = kernels
            ctx.dtypes = query.dtype, key.dtype
        return outs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = (each.contiguous() for each in ctx.saved_tensors)
        return *_rotate(ctx.kernels, d_outs, ctx.dtypes, cos, sin, back=True), None, None, None, None


def _rotate(
    kernels: Kernels, pair: Sequence[Tensor], dtypes: Sequence[torch.dtype], cos: Tensor, sin: Tensor, back: bool
) -> tuple[Tensor, ...]:
    query, key = (x if x.stride(3) == 1 else x.contiguous() for x in pair)
    outs = tuple(map(_by_token, pair, dtypes))
    kernels.rotate(query, key, cos, sin, outs, back)
    return outs


def _by_token(x: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty tensor of that shape, whose memory is ordered as layouts take it."""
    _, heads, _, size = x.shape
    return x.new_empty_strided(x.shape, (x.numel(), size, heads * size, 1), dtype=dtype)
