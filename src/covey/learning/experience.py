"""A rollout as the learner sees it."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from covey.rollouts import Rollouts


@dataclass
class Experience:
    """The whole rollout, the same on every process. Tensors are [N, T], on the CPU, and 0 outside the mask."""

    prompts: list[list[int]]  # one per group
    completions: list[list[int]]
    mask: Tensor  # the tokens that enter the loss
    sampled: Tensor | None = None  # the sampler's log-probs
    entropy: Tensor | None = None
    old: Tensor | None = None
    ref: Tensor | None = None
    values: Tensor | None = None
    correction: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None

    @classmethod
    def of(cls, rollouts: Rollouts, mask_truncated: bool) -> "Experience":
        rows = rollouts.completions
        mask = pad_sequence([torch.tensor(row.written) & (row.finished or not mask_truncated) for row in rows], True)

        def padded(name: str) -> Tensor | None:
            if any(len(getattr(row, name)) != len(row.ids) for row in rows):
                return None
            return pad_sequence([torch.tensor(getattr(row, name)) for row in rows], True).where(mask, 0)

        prompts = [group.prompt.ids for group in rollouts.groups]
        return cls(prompts, [row.ids for row in rows], mask, padded("logprobs"), padded("entropy"))

    @property
    def group_size(self) -> int:
        return len(self.completions) // len(self.prompts)

    def longest(self) -> int:
        """The width of a padded batch, whose last token is not computed."""
        return max(map(len, self.prompts)) + self.mask.shape[1] - 1

    def by_group(self, x: Tensor) -> Tensor:
        """[N, ...] to [P, G, ...]."""
        return x.unflatten(0, (len(self.prompts), -1))

    def mean(self, x: Tensor) -> float:
        """Over the tokens in the mask."""
        return float(x[self.mask].sum() / self.mask.sum().clamp(min=1))

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
