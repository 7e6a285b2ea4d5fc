"""The importance weight for a sampler whose arithmetic is not the trainer's."""

from dataclasses import dataclass

from torch import Tensor

from covey.functional._kl import MAX_EXPONENT


@dataclass(frozen=True)
class Correction:
    """Truncated or masked importance sampling. The measurer applies it once per rollout."""

    mode: str = "token_truncate"
    lowest: float | None = None
    highest: float | None = 3.0

    def __call__(self, old: Tensor, sampled: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """exp(old - sampled), per token or per row, cut or zeroed outside the bounds; and where it was. All [N, T]."""
        gap = (old - sampled).where(mask, 0)
        if self.mode.startswith("sequence"):
            gap = gap.sum(1, keepdim=True).expand_as(gap)
        ratio = gap.clamp(max=MAX_EXPONENT).exp()
        bounded = ratio.clamp(self.lowest or 0.0, self.highest)
        outside = bounded != ratio
        return ratio.masked_fill(outside, 0) if self.mode.endswith("mask") else bounded, outside
