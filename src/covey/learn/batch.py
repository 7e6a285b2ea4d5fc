"""A rollout as the learner sees it. Every process holds the whole of it.

Tensors are on the CPU, and 0 outside the mask. They are [N, T]: a row for each episode, and a column for each token of
its trace. Rows come group by group, so N = P x G.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from covey.models.forest import Reading
from covey.trace import Branch, Group, traces_of


@dataclass(frozen=True)
class Batch:
    """The tokens."""

    rows: Sequence[Sequence[Branch]]
    group_size: int
    mask: Tensor  # the tokens that enter the loss
    routed: Mapping[int, list[Reading]] | None = None  # by row, what a balance loss counts. It is then fed in full
    failed: frozenset[int] = frozenset()  # rows that only hold their place: they are in no mask, minibatch or count
    teachers: Sequence[str] = ()  # the name of each row's, if the run has any

    @classmethod
    def of(cls, groups: Sequence[Group], mask_truncated: bool) -> "Batch":
        traces = traces_of(groups)
        masks = [torch.tensor(trace.by_policy) & (trace.finished or not mask_truncated) for trace in traces]
        rows = [trace.branches() for trace in traces]
        batch = cls(rows, len(groups[0].traces), pad_sequence(masks, batch_first=True))
        return batch.without(torch.tensor([trace.failure is not None for trace in traces]))

    def without(self, failed: Tensor) -> "Batch":
        """failed: [N], whether each row's episode failed."""
        rows = failed.nonzero().flatten().tolist()
        return replace(self, mask=self.mask & ~failed[:, None], failed=self.failed.union(rows))

    @property
    def survivors(self) -> list[int]:
        return [row for row in range(len(self.rows)) if row not in self.failed]

    def teacher_of(self, row: int) -> str | None:
        return self.teachers[row] if self.teachers else None

    @property
    def longest_prompt(self) -> int:
        return max(branches[0].start for branches in self.rows)

    @property
    def padded_width(self) -> int:
        """Of a batch with prompts and completions each padded, whose last token only a balance loss needs."""
        return self.longest_prompt + self.mask.shape[1] - (self.routed is None)

    def per_token(self, values: Sequence[list[float] | None]) -> Tensor | None:
        """None unless every row has its values."""
        if any(row is None for row in values):
            return None
        return pad_sequence([torch.tensor(row) for row in values], batch_first=True).where(self.mask, 0)

    def rows_of(self, places: Sequence[int]) -> list[int]:
        """Of the groups at those places."""
        return [place * self.group_size + sibling for place in places for sibling in range(self.group_size)]

    def by_group(self, x: Tensor) -> Tensor:
        """[N, ...] to [P, G, ...]."""
        return x.unflatten(0, (-1, self.group_size))

    def mean(self, x: Tensor) -> float:
        """Over the tokens in the mask."""
        return float(x[self.mask].sum() / self.mask.sum().clamp(min=1))


@dataclass(frozen=True)
class Measurements:
    """What the models made of the tokens before any update. Each but the entropy is None unless the run needs it."""

    entropy: Tensor
    sampled: Tensor | None = None  # the generator's log-probs, if they have not been held to the policy's yet
    old: Tensor | None = None  # the policy's log-probs
    ref: Tensor | None = None  # the reference's
    values: Tensor | None = None
    correction: Tensor | None = None  # the importance weight for an outside generator

    @classmethod
    def joined(cls, parts: Sequence[tuple[list[int], "Measurements"]], shape: torch.Size) -> "Measurements":
        """From those of some rows at a time."""

        def join(name: str) -> Any:
            whole = torch.zeros(shape)
            for rows, part in parts:
                if (x := getattr(part, name)) is None:
                    return None
                whole[rows, : x.shape[1]] = x
            return whole

        return cls(**{column.name: join(column.name) for column in fields(cls)})

    def within(self, mask: Tensor) -> "Measurements":
        per_token = {name: x.where(mask, 0) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **per_token)


@dataclass(frozen=True)
class Experience:
    """All that an update needs: the tokens, their measurements, and the algorithm's estimates."""

    batch: Batch
    measured: Measurements
    advantages: Tensor
    returns: Tensor | None = None  # the critic's targets
