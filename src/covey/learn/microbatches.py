"""Cutting rows into forward passes under a token budget, in time that is linear in the rows."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from covey.learn.batch import Batch
from covey.models.forest import Reading, shared_length
from covey.trace import Ids


class Selection(NamedTuple):
    """The tokens of the mask in one pass, in the order that the model's outputs for them come."""

    rows: Tensor
    columns: Tensor
    ids: Tensor


@dataclass(frozen=True)
class Microbatch:
    """Whole rows, for one forward pass."""

    readings: list[Reading]
    selection: Selection
    tokens: int  # that go through the model
    routed: list[Reading]  # the same sequences, with the positions that a balance loss counts. Empty without one
    teacher: str | None = None  # of all its rows

    @classmethod
    def of(cls, batch: Batch, rows: Sequence[int], shares_prefixes: bool) -> "Microbatch":
        readings = []
        selected = []
        for row in rows:
            in_mask = iter(enumerate(batch.mask[row].tolist()))
            for branch, fed in zip(batch.rows[row], sequences_of(batch, [row]), strict=False):
                own = zip(range(branch.start, len(branch.ids)), in_mask, strict=False)
                kept = [(position, column) for position, (column, counts) in own if counts]
                if kept or batch.routed:
                    readings.append(Reading(fed, [position - 1 for position, _ in kept]))
                    selected += [(row, column, branch.ids[position]) for position, column in kept]
        if not selected:  # it is there for the routers alone, but a pass must have an output
            readings[0] = Reading(readings[0].ids, [0])
        sequences = [reading.ids for reading in readings]
        tokens = distinct_tokens(sequences) if shares_prefixes else len(sequences) * max(map(len, sequences))
        routed = [reading for row in rows for reading in batch.routed[row]] if batch.routed else []
        selection = Selection(*torch.tensor(selected, dtype=torch.long).view(-1, 3).T)
        return cls(readings, selection, tokens, routed, batch.teacher_of(rows[0]))


def distinct_tokens(sequences: Iterable[Ids]) -> int:
    """The size of their forest."""
    return sum(_added_tokens(sorted(sequences)))


def _added_tokens(sequences: Sequence[Ids]) -> list[int]:
    """What each has beyond the start that it shares with the one before."""
    return [len(ids) - shared_length(before, ids) for before, ids in itertools.pairwise([(), *sequences])]


def sequences_of(batch: Batch, rows: Iterable[int]) -> list[Ids]:
    """What the model is fed for those rows. A token is predicted at the position before it, so the last is left out."""
    if batch.routed:
        return [reading.ids for row in rows for reading in batch.routed[row]]
    return [branch.ids[:-1] for row in rows for branch in batch.rows[row]]


def siblings_in(batch: Batch, rows: Sequence[int]) -> list[list[int]]:
    groups: dict[int, list[int]] = {}
    for row in rows:
        groups.setdefault(row // batch.group_size, []).append(row)
    return list(groups.values())


def cut(
    batch: Batch, groups: Sequence[Sequence[int]], budget: int, most_rows: int | None, shares_prefixes: bool
) -> list[list[int]]:
    """The rows of each pass, which have one teacher at most. A single row always fits."""
    by_teacher: dict[str | None, list[Sequence[int]]] = {}
    for group in groups:
        by_teacher.setdefault(batch.teacher_of(group[0]), []).append(group)
    return [part for own in by_teacher.values() for part in _cut(batch, own, budget, most_rows, shares_prefixes)]


def _cut(
    batch: Batch, groups: Sequence[Sequence[int]], budget: int, most_rows: int | None, shares_prefixes: bool
) -> list[list[int]]:
    """Groups that may share a pass.

    Where prefixes are shared, rows are sorted so that those with a common start are neighbours. A group stays whole if
    it fits, and is otherwise split evenly. Padded rows are sorted by length, for the least padding.
    """

    def fed(row: int) -> list[Ids]:
        return sequences_of(batch, [row])

    if shares_prefixes:
        units = sorted((sorted(group, key=fed) for group in groups), key=lambda group: fed(group[0]))
    else:
        units = [[row] for group in groups for row in group]
        units.sort(key=lambda unit: -max(map(len, fed(unit[0]))))
    order = [row for unit in units for row in unit]
    sizes = _Sizes([fed(row) for row in order], most_rows or math.inf, shares_prefixes)
    edges = [0, *itertools.accumulate(map(len, units))]
    parts = [part for start, stop in itertools.pairwise(edges) for part in sizes.split(range(start, stop), budget)]
    return [order[span.start : span.stop] for span in sizes.merge(parts, budget)]


class _Sizes:
    """The tokens in any span of some ordered rows, or an upper bound if their sequences are not sorted."""

    def __init__(self, rows: list[list[Ids]], most_rows: float, shares_prefixes: bool) -> None:
        self.rows = rows
        self.most_rows = most_rows
        self.shares_prefixes = shares_prefixes
        self.sequences_before = [0, *itertools.accumulate(map(len, rows))]
        self.added_before = [0, *itertools.accumulate(_added_tokens([ids for row in rows for ids in row]))]

    def tokens(self, span: range) -> int:
        first = self.sequences_before[span.start]
        stop = self.sequences_before[span.stop]
        if self.shares_prefixes:
            return len(self.rows[span.start][0]) + self.added_before[stop] - self.added_before[first + 1]
        return (stop - first) * max(map(len, self.rows[span.start]))

    def fits(self, span: range, budget: int) -> bool:
        return len(span) <= self.most_rows and self.tokens(span) <= budget

    def merge(self, spans: Iterable[range], budget: int) -> list[range]:
        merged: list[range] = []
        for span in spans:
            if merged and self.fits(joined := range(merged[-1].start, span.stop), budget):
                merged[-1] = joined
            else:
                merged.append(span)
        return merged

    def split(self, span: range, budget: int) -> list[range]:
        """Into as few parts as fit, with the largest as small as it can be."""
        if self.fits(span, budget):
            return [span]
        singles = [range(row, row + 1) for row in span]
        count = len(self.merge(singles, budget))
        even = bisect.bisect_left(range(budget), True, key=lambda smaller: len(self.merge(singles, smaller)) <= count)
        return self.merge(singles, even)
