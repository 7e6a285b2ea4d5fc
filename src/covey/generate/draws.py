"""From logits to a token."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from covey import trials
from covey.cpu import blocks
from covey.pictures import plain_ids

_BLOCK = 128  # tokens of the vocabulary


@dataclass(frozen=True)
class Filters:
    """They shape the draw alone. Log-probs and entropy are those of the whole vocabulary."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0

    def __call__(self, logits: Tensor, seen: Tensor | None = None) -> Tensor:
        """[rows, V], already divided by the temperature. seen: which tokens each row holds so far."""
        if seen is not None and self.repetition_penalty != 1:
            penalised = torch.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
            logits = penalised.where(seen, logits)
        ranked = None
        if 0 < self.top_k < logits.shape[1]:
            ranked = logits.topk(self.top_k).values
            logits = logits.masked_fill(logits < ranked[:, -1:], -torch.inf)
        if self.top_p < 1:
            ranked = logits.sort(descending=True).values if ranked is None else ranked
            weights = (ranked - logits.logsumexp(-1, keepdim=True)).exp()  # of a total that has any ties with the last
            last_kept = (weights.cumsum(-1)[:, :-1] < self.top_p).sum(-1, keepdim=True)
            logits = logits.masked_fill(logits < ranked.gather(1, last_kept), -torch.inf)
        if self.min_p:
            logits = logits.masked_fill((logits - logits.amax(-1, keepdim=True)).exp() < self.min_p, -torch.inf)
        return logits

    def seen(self, rows: Sequence[Sequence[int]], vocabulary: int, device: torch.device) -> Tensor | None:
        """[rows, V]: the tokens that each row holds, if a filter needs them."""
        if self.repetition_penalty == 1:
            return None
        seen = np.zeros((len(rows), vocabulary), dtype=bool)
        for own, ids in zip(seen, rows, strict=True):
            own[plain_ids(ids)] = True
        return torch.as_tensor(seen, device=device)


class Draws(NamedTuple):
    """Each is [rows], or [rows, steps]."""

    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor


def draw(raw: Tensor, filtered: Tensor, uniforms: Tensor, is_traced: bool = False, slope: float = 1.0) -> Draws:
    """One token per row of the logits slope x raw, by inverting the filtered distribution at the row's uniform.

    is_traced: torch's operations will be recorded, which would miss a kernel in C.
    """
    if raw.is_cpu and {raw.dtype, filtered.dtype} <= {*blocks.TYPES} and not is_traced and blocks.are_built():
        return _draw_on_cpu(raw, filtered, uniforms, slope)
    if raw.is_cuda and _has_gpu_kernel(raw.device):
        return draw_on_gpu(raw, filtered, uniforms, slope)
    logits = raw.float() * slope
    return _draw_plainly(logits, logits if filtered is raw else filtered.float() * slope, uniforms)


def _draw_plainly(logits: Tensor, filtered: Tensor, uniforms: Tensor) -> Draws:
    logprobs = logits.log_softmax(-1)
    probabilities = logits.softmax(-1)
    tokens = _inverse(probabilities if filtered is logits else filtered.softmax(-1), uniforms)
    chosen = logprobs.gather(1, tokens)[:, 0]
    entropy = -logprobs.clamp_(min=-1e4).mul_(probabilities).sum(-1)
    return Draws(tokens[:, 0], chosen, entropy)


def draw_on_gpu(raw: Tensor, filtered: Tensor, uniforms: Tensor, slope: float = 1.0) -> Draws:
    from covey.gpu import draws

    return Draws(*draws.draw(raw, filtered, uniforms, slope))


@functools.cache
def _has_gpu_kernel(device: torch.device) -> bool:
    def trial() -> None:
        raw = 3 * torch.randn(3, 4500, generator=torch.Generator().manual_seed(0))
        filtered = Filters(top_k=9)(raw)
        uniforms = torch.tensor([0.0, 0.4, 0.9])
        found = draw_on_gpu(raw.to(device), filtered.to(device), uniforms.to(device), slope=0.5)
        expected = _draw_plainly(raw / 2, filtered / 2, uniforms)
        torch.testing.assert_close([x.cpu() for x in found], list(expected), atol=1e-4, rtol=0)

    return trials.passes("The fused draw", trial)


def _draw_on_cpu(raw: Tensor, filtered: Tensor, uniforms: Tensor, slope: float) -> Draws:
    probabilities = filtered.new_empty(filtered.shape, dtype=torch.float32)
    found = blocks.softmax(filtered, probabilities, slope)
    if filtered is not raw:
        found = blocks.softmax(raw, None, slope)
    tokens = _inverse(probabilities, uniforms)
    return Draws(tokens[:, 0], found.logprobs(raw.gather(1, tokens)[:, 0].float() * slope), found.entropy)


def _inverse(weights: Tensor, uniforms: Tensor) -> Tensor:
    """[rows, 1]. A running sum is slow, so one over blocks of the vocabulary finds the block, and another the token."""
    rows, vocabulary = weights.shape
    spare = -vocabulary % _BLOCK
    by_block = (F.pad(weights, (0, spare)) if spare else weights).view(rows, -1, _BLOCK)
    block, share = _place_among(by_block.sum(-1), uniforms[:, None])
    within, _ = _place_among(by_block.take_along_dim(block[..., None], 1)[:, 0], share)
    return (block * _BLOCK + within).clamp(max=vocabulary - 1)


def _place_among(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The weight in which that share of their sum falls, which is never one of 0; and how far into it, below 1."""
    wide = torch.float32 if weights.is_mps else torch.float64
    ends = weights.cumsum(-1, dtype=wide)
    target = share * ends[:, -1:]
    place = torch.searchsorted(ends, target, right=True)
    place = place.clamp(max=weights.shape[1] - 1)  # only if the logits are not finite, which the loop reports
    weight = weights.gather(1, place)
    into = (target - ends.gather(1, place)) / weight + 1
    return place, into.clamp(0, 1 - 2**-23)
