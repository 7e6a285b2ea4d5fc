"""A language-model head run tile by tile, so that no tokens x vocabulary tensor exists beyond one tile."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey import trials
from covey.cpu.products import multiply
from covey.functional._tile import LogitTransform, tile_maths
from covey.gpu.cards import is_before_sm_80

# Logits per tile. Fewer tokens in a tile mean more passes over the head's weight, which a GPU feels first.
_TILE_ELEMENTS = {"cpu": 28 << 20, "cuda": 512 << 20}
_ALIGNMENT = 64  # of a row of logits on CUDA. cuBLAS has its fast kernels only for rows that start on 16 bytes

TileLoss = Callable[[slice, Tensor, Tensor], Tensor]
"""(which tokens, their log-probs, their entropy) to their share of the loss."""
Compute = Callable[["Sweep"], tuple[Tensor, ...]]


class AnyHead(Protocol):
    """A `Head`, or what stands in for one where the model has made the logits."""

    @property
    def transform(self) -> LogitTransform: ...

    def logprobs(self, hidden: Tensor, tokens: Tensor, entropy: bool = False) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class Head:
    """An output layer's weights, for log-probs and losses straight from hidden states."""

    weight: Tensor  # [V, H]
    bias: Tensor | None = None
    transform: LogitTransform = field(default_factory=LogitTransform)
    tile_tokens: int | None = None

    def logprobs(self, hidden: Tensor, tokens: Tensor, entropy: bool = False) -> tuple[Tensor, Tensor]:
        """[T, H] and [T] to log-probs and entropy, both [T]. The backward pass computes the logits again."""
        return _Logprobs.apply(hidden, self.weight, self.bias, self, tokens, entropy)

    def loss(self, hidden: Tensor, tokens: Tensor, of_tile: TileLoss, entropy: bool) -> tuple[Tensor, Tensor]:
        """For a loss that is a sum over tokens: (loss, log-probs), with gradient through the loss alone.

        Each tile's gradient is taken while its logits are live, which saves the product that would recompute them.
        """

        def compute(sweep: Sweep) -> tuple[Tensor, Tensor]:
            total = hidden.new_zeros((), dtype=sweep.exact)
            logprobs = hidden.new_empty(len(tokens), dtype=sweep.exact)
            for tile, raw in sweep.tiles():
                loss, logprobs[tile], upstream = sweep.loss_of(tile, raw, of_tile, entropy)
                sweep.backward(tile, raw, upstream, entropy)
                total += loss
            return total, logprobs

        return with_gradient_at_once(compute, self, hidden, tokens)


class Sweep:
    """One pass over the tiles, which collects the gradients of hidden, weight and bias where `wanted` says so.

    With a head that is no `Head`, `hidden` holds the raw logits, and a tile is a copy of some.
    """

    def __init__(
        self,
        head: AnyHead,
        hidden: Tensor,
        tokens: Tensor,
        dtype: torch.dtype | None = None,
        wanted: tuple[bool, ...] = (False, False, False),
    ) -> None:
        weight, self.bias = _weights_of(head)
        self.dtype = dtype or (hidden.dtype if weight is None else _compute_type(hidden, weight))
        self.exact = torch.promote_types(self.dtype, torch.float32)
        self.transform = head.transform
        self.most_tokens = head.tile_tokens if isinstance(head, Head) else None
        self.tokens = tokens
        self.hidden = hidden.to(self.dtype)
        self.weight = None if weight is None else weight.to(self.dtype)
        self.vocabulary = hidden.shape[1] if weight is None else len(weight)
        self.learns = any(wanted)
        shapes = (hidden.shape, (self.vocabulary, hidden.shape[1]), (self.vocabulary,))
        self.grads = [
            hidden.new_zeros(shape, dtype=self.exact) if want else None
            for shape, want in zip(shapes, wanted, strict=False)
        ]

    @property
    def maths(self) -> Any:
        return tile_maths(self.hidden.device, self.dtype)

    def tile_tokens(self, logits_per_token: int) -> int:
        """The tiles are of one size, or nearly."""
        count = max(len(self.hidden), 1)
        most = self.most_tokens or max(1, _TILE_ELEMENTS.get(self.hidden.device.type, 28 << 20) // logits_per_token)
        return math.ceil(count / math.ceil(count / most))

    def tiles(self, size: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        count = len(self.hidden)
        size = size or self.tile_tokens(self.vocabulary)
        padding = -self.vocabulary % _ALIGNMENT if self.hidden.is_cuda else 0
        buffer = self.hidden.new_empty(size, self.vocabulary + padding)[:, : self.vocabulary]
        for start in range(0, count, size):
            tile = slice(start, min(start + size, count))
            raw = buffer[: tile.stop - start]
            if self.weight is None:
                raw.copy_(self.hidden[tile])
            else:
                multiply(self.hidden[tile], self.weight.T, raw)
            yield tile, raw if self.bias is None else raw.add_(self.bias)

    def forward(self, tile: slice, raw: Tensor, entropy: bool) -> Tensor:
        return torch.stack(self.maths.forward(raw, self.tokens[tile], self.transform, entropy))

    def loss_of(self, tile: slice, raw: Tensor, of_tile: TileLoss, entropy: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The tile's loss, its log-probs, and the loss's gradient with respect to those and to the entropy."""
        values = self.forward(tile, raw, entropy)
        with torch.enable_grad():
            loss = of_tile(tile, *values.requires_grad_().unbind())
        return loss.detach(), values[0].detach(), torch.autograd.grad(loss, values)[0]

    def backward(self, tile: slice, raw: Tensor, upstream: Tensor, entropy: bool) -> None:
        upstream, unit = self.at_unit_size(upstream)
        self.maths.backward(raw, self.tokens[tile], self.transform, upstream[0], upstream[1] if entropy else None)
        self.collect(tile, raw, unit)

    def at_unit_size(self, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        """And what it was divided by. fp16 would flush a small gradient to zero."""
        if self.dtype != torch.float16:
            return upstream, None
        unit = upstream.abs().max().clamp(min=1e-30)
        return upstream / unit, unit

    def collect(self, tile: slice, d_raw: Tensor, unit: Tensor | None) -> None:
        d_hidden, d_weight, d_bias = self.grads
        if d_hidden is not None:
            if self.weight is None:
                _add(d_hidden[tile], d_raw, unit)
            elif self.dtype == self.exact:
                multiply(d_raw, self.weight, d_hidden[tile])
            else:
                _add_product(d_hidden[tile], d_raw, self.weight, unit)
        if d_weight is not None:
            _add_product(d_weight, d_raw.T, self.hidden[tile], unit)
        if d_bias is not None:
            _add(d_bias, d_raw.sum(0, dtype=self.exact), unit)


def _weights_of(head: AnyHead) -> tuple[Tensor | None, Tensor | None]:
    return (head.weight, head.bias) if isinstance(head, Head) else (None, None)


def _add(total: Tensor, part: Tensor, unit: Tensor | None) -> Tensor:
    return total.add_(part) if unit is None else total.addcmul_(part, unit)


def _add_product(total: Tensor, a: Tensor, b: Tensor, unit: Tensor | None) -> None:
    """total += unit a @ b. On CUDA half-precision factors give fp32, and bf16 adds within the product's own kernel."""
    if a.dtype == total.dtype:
        multiply(a, b, total, add=True)
    elif a.is_cpu:  # in blocks, or two temporaries as large as the head are paged in
        for part, rows in zip(total.split(2048), a.split(2048), strict=True):
            _add(part, rows @ b, unit)
    elif not (a.is_cuda and products_widen(a.device, a.dtype)):
        _add(total, a @ b, unit)
    elif unit is None:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        _add(total, torch.mm(a, b, out_dtype=total.dtype), unit)


@functools.cache
def products_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether that card can multiply matrices of this half-precision type into fp32."""

    def trial() -> None:
        a, b = (torch.arange(16 * 24).view(2, 16, 12) % 61).to(device, dtype)  # whole numbers, which fp32 sums exactly
        total = torch.mm(a.T, b, out_dtype=torch.float32)
        torch.addmm(total, a.T, b, out_dtype=torch.float32, out=total)
        torch.testing.assert_close(total.double(), 2 * a.double().T @ b.double(), atol=0, rtol=0)

    is_supported = dtype == torch.float16 or not is_before_sm_80(device)
    return is_supported and trials.passes("The head's product from half precision to fp32", trial)


def _compute_type(hidden: Tensor, weight: Tensor) -> torch.dtype:
    device = hidden.device.type
    if torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return torch.promote_types(hidden.dtype, weight.dtype)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, tokens: Tensor, entropy: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.head = head
        ctx.entropy = entropy
        ctx.dtype = _compute_type(hidden, weight)
        ctx.save_for_backward(hidden, tokens, weight)
        sweep = Sweep(head, hidden, tokens, ctx.dtype)
        out = hidden.new_empty(2, len(tokens), dtype=sweep.exact)
        for tile, raw in sweep.tiles():
            out[:, tile] = sweep.forward(tile, raw, entropy)
        return out[0].clone(), out[1].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, tokens, _ = ctx.saved_tensors
        sweep = Sweep(ctx.head, hidden, tokens, ctx.dtype, ctx.needs_input_grad)
        both = torch.stack(upstream)
        for tile, raw in sweep.tiles():
            sweep.backward(tile, raw, both[:, tile], ctx.entropy)
        return *sweep.grads, None, None, None


def with_gradient_at_once(compute: Compute, head: AnyHead, hidden: Tensor, tokens: Tensor) -> Any:
    """What `compute` makes of a sweep: a loss, whose gradient it collects as it goes, and then tensors with none."""
    if not torch.is_grad_enabled():
        return compute(Sweep(head, hidden, tokens))
    return _Loss.apply(hidden, *_weights_of(head), head, tokens, compute)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Any, bias: Any, head: AnyHead, tokens: Tensor, compute: Compute
    ) -> tuple[Tensor, ...]:
        sweep = Sweep(head, hidden, tokens, wanted=ctx.needs_input_grad[:3])
        loss, *others = compute(sweep)
        ctx.grads = sweep.grads
        ctx.mark_non_differentiable(*others)
        return loss, *others

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.grads is None:
            raise RuntimeError("The chunked loss can be differentiated once; compute it again for another backward.")
        grads = ctx.grads  # handed over, so that autograd need not copy the head's gradient
        ctx.grads = None
        return *(None if grad is None else grad.mul_(upstream) for grad in grads), None, None, None


def masked_in(hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor | None) -> Tensor:
    """The mask as booleans, once the shapes and token ids are known to fit."""
    mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask.bool()
    if hidden.shape != (*tokens.shape, weight.shape[1]) or mask.shape != tokens.shape:
        shapes = ", ".join(str(tuple(x.shape)) for x in (hidden, weight, tokens, mask))
        raise ValueError(f"Expected hidden [..., H], weight [V, H], tokens [...] and mask [...]; got {shapes}.")
    if (mask & ((tokens < 0) | (tokens >= len(weight)))).any():
        raise ValueError(f"A token that is not masked out lies outside the vocabulary of {len(weight)}.")
    return mask


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    mask: Tensor | None = None,
    return_entropy: bool = False,
    tile_tokens: int | None = None,
) -> Any:
    """log softmax(softcap(logit_scale (hidden weight^T + bias)) / temperature) at `tokens`, without the full logits.

    hidden: [..., H], the state that predicts each token. weight: [V, H]. tokens, mask: [...].
    Returns the log-probs, [...], or with `return_entropy` (log-probs, entropy); fp32 or wider, and differentiable.
    Tokens outside the mask cost nothing and get 0.
    """
    mask = masked_in(hidden, weight, tokens, mask)
    head = Head(weight, bias, LogitTransform(temperature, logit_scale, softcap), tile_tokens)
    flat = head.logprobs(hidden[mask], tokens[mask].long(), return_entropy)
    logprobs, entropy = (x.new_zeros(tokens.shape).masked_scatter(mask, x) for x in flat)
    return (logprobs, entropy) if return_entropy else logprobs
