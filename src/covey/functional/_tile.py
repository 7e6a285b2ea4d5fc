"""The maths on one tile of logits, [tokens, V]: log-probs going forward, and their gradient coming back."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey import trials
from covey.cpu import blocks

_CPU_BLOCK = 1 << 20  # elements; temporaries of this size stay in the cache
_GPU_BLOCK = 32 << 20  # and of this size stay small beside the tile


@dataclass(frozen=True)
class LogitTransform:
    """What stands between a head's product and the softmax: softcap(scale x) / temperature."""

    temperature: float = 1.0
    scale: float = 1.0
    softcap: float | None = None

    def __post_init__(self) -> None:
        if not self.temperature > 0:
            raise ValueError(f"temperature is {self.temperature}, but must be above 0.")

    @property
    def slope(self) -> float:
        """Where there is no cap, or at 0."""
        return self.scale / self.temperature

    def __call__(self, raw: Tensor) -> Tensor:
        logits = raw.to(torch.promote_types(raw.dtype, torch.float32))
        if self.softcap is not None:
            return (logits * (self.scale / self.softcap)).tanh() * (self.softcap / self.temperature)
        return logits if self.slope == 1 else logits * self.slope

    def through_cap(self, grad: Tensor, logits: Tensor) -> Tensor:
        """Multiplies in place by the share of `slope` that the cap leaves, where it has given these logits."""
        return grad if self.softcap is None else grad.mul_(1 - (logits * (self.temperature / self.softcap)).square())


def entropy_of(logprobs: Tensor) -> Tensor:
    """[..., V] to [...]. A token that cannot occur adds nothing."""
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)


def row_blocks(raw: Tensor) -> list[slice]:
    rows = max(torch.get_num_threads(), (_CPU_BLOCK if raw.is_cpu else _GPU_BLOCK) // raw.shape[1])
    return [slice(start, start + rows) for start in range(0, len(raw), rows)]


class TorchTile:
    """The reference."""

    def forward(self, raw: Tensor, tokens: Tensor, transform: LogitTransform, entropy: bool) -> tuple[Tensor, Tensor]:
        """Each token's log-prob, and the entropy (zeros unless asked for)."""
        out = raw.new_zeros(2, len(raw), dtype=torch.promote_types(raw.dtype, torch.float32))
        for block in row_blocks(raw):
            logprobs = transform(raw[block]).log_softmax(-1)
            out[0, block] = logprobs.gather(1, tokens[block, None])[:, 0]
            if entropy:
                out[1, block] = entropy_of(logprobs)
        return out[0], out[1]

    def backward(
        self, raw: Tensor, tokens: Tensor, transform: LogitTransform, d_logprobs: Tensor, d_entropy: Tensor | None
    ) -> None:
        """Overwrites `raw` with the gradient with respect to it."""
        slope = transform.slope
        for block in row_blocks(raw):
            logits = transform(raw[block])
            d_chosen = d_logprobs[block, None] * slope
            if d_entropy is None:
                grad = logits.softmax(-1).mul_(-d_chosen)
            else:
                logprobs = logits.log_softmax(-1)
                surprise = logprobs.clamp(min=-1e4) + entropy_of(logprobs)[:, None]
                grad = -logprobs.exp() * (d_chosen + d_entropy[block, None] * slope * surprise)
            grad.scatter_add_(1, tokens[block, None], d_chosen.to(grad.dtype))
            raw[block] = transform.through_cap(grad, logits)


class CpuTile(TorchTile):
    """The usual cases by a kernel that reads each row from memory once."""

    def forward(self, raw: Tensor, tokens: Tensor, transform: LogitTransform, entropy: bool) -> tuple[Tensor, Tensor]:
        if transform.softcap is not None:
            return super().forward(raw, tokens, transform, entropy)
        found = blocks.softmax(raw, None, transform.slope)
        logprobs = found.logprobs(transform(raw.gather(1, tokens[:, None])[:, 0]))
        return logprobs, found.entropy if entropy else torch.zeros_like(logprobs)

    def backward(
        self, raw: Tensor, tokens: Tensor, transform: LogitTransform, d_logprobs: Tensor, d_entropy: Tensor | None
    ) -> None:
        if transform.softcap is not None or d_entropy is not None:
            return super().backward(raw, tokens, transform, d_logprobs, d_entropy)
        chosen = transform(raw.gather(1, tokens[:, None])[:, 0])
        factors = -d_logprobs * transform.slope
        found = blocks.softmax(raw, raw, transform.slope, factors)
        at_token = factors * found.logprobs(chosen).expm1()  # p - 1 would cancel in bf16
        raw[torch.arange(len(raw), device="cpu"), tokens] = at_token.to(raw.dtype)  # `scatter_` would copy a bf16 tile


def check_tile(candidate: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    """Raises unless `candidate` agrees with the reference on a small tile."""
    generator = torch.Generator().manual_seed(0)
    vocabulary = 5008  # a multiple of 16, like most, for which Triton builds the same kernel
    raw = (3 * torch.randn(3, vocabulary, generator=generator, device="cpu")).to(device, dtype)
    tokens = torch.tensor([0, 2500, 5007], device=device)
    d_logprobs, d_entropy = torch.randn(2, 3, generator=generator, device="cpu").to(device, torch.float32)
    kinds = (LogitTransform(), None), (LogitTransform(0.7, 0.5), None), (LogitTransform(0.7, 0.5, 4.0), d_entropy)
    for transform, d_extra in kinds:
        grad, plain_grad = raw.clone(), raw.clone()
        values = candidate.forward(grad, tokens, transform, True)
        torch.testing.assert_close(values, TorchTile().forward(raw, tokens, transform, True), atol=1e-4, rtol=1e-4)
        candidate.backward(grad, tokens, transform, d_logprobs, d_extra)
        TorchTile().backward(plain_grad, tokens, transform, d_logprobs, d_extra)
        torch.testing.assert_close(grad, plain_grad, atol=1e-4, rtol=max(1e-4, torch.finfo(dtype).eps))


def _triton_tile() -> Any:
    from covey.functional._triton import TritonTile

    return TritonTile()


@functools.cache
def tile_maths(device: torch.device, dtype: torch.dtype) -> Any:
    """The fused kernels where they run and are right, else the reference."""

    def tried(language: str, make: Callable[[], Any]) -> Any:
        is_right = trials.passes(f"The {language} kernel for the head", lambda: check_tile(make(), device, dtype))
        return make() if is_right else TorchTile()

    if device.type == "cpu" and dtype in blocks.TYPES and blocks.are_built():
        return tried("C", CpuTile)
    if device.type == "cuda" and dtype != torch.float64:
        return tried("Triton", _triton_tile)
    return TorchTile()
