"""Cutting rows into forward passes under a token budget."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from covey.learning.experience import Experience
from covey.models.packing import Piece

IDLE = [Piece([0], [[0, 0]])]  # what a process with no work runs, to keep a sharded pass in step


@dataclass
class Microbatch:
    pieces: list[Piece]
    rows: list[int]

    def tokens(self, packed: bool) -> int:
        if packed:
            return sum(piece.tokens for piece in self.pieces)
        return len(self.rows) * max(len(p.prompt) + len(ids) - 1 for p in self.pieces for ids in p.completions)

    def selection(self, mask: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
        """Of its completion tokens, those in the mask: (their places here, their [row, position], their ids)."""
        completions = [ids for piece in self.pieces for ids in piece.completions]
        row = torch.tensor(self.rows).repeat_interleave(torch.tensor([len(ids) for ids in completions]))
        position = torch.cat([torch.arange(len(ids)) for ids in completions])
        places = mask[row, position].nonzero()[:, 0]
        return places, (row[places], position[places]), torch.tensor([t for ids in completions for t in ids])[places]


def whole_groups(batch: Experience, rows: list[int]) -> list[Microbatch]:
    siblings: dict[int, list[int]] = {}
    for row in rows:
        siblings.setdefault(row // batch.group_size, []).append(row)
    return [
        Microbatch([Piece(batch.prompts[group], [batch.completions[row] for row in members])], members)
        for group, members in siblings.items()
    ]


def cut(groups: list[Microbatch], budget: int, most_rows: int | None, packed: bool) -> list[Microbatch]:
    """A group that does not fit is split evenly, and each part holds the prompt. A single row always fits."""

    def fits(batch: Microbatch) -> bool:
        return len(batch.rows) == 1 or (batch.tokens(packed) <= budget and len(batch.rows) <= (most_rows or math.inf))

    def split(group: Microbatch) -> list[Microbatch]:
        (piece,) = group.pieces
        for count in range(1, len(group.rows) + 1):
            parts = [
                Microbatch([Piece(piece.prompt, [piece.completions[i] for i in part])], [group.rows[i] for i in part])
                for part in np.array_split(range(len(group.rows)), count)
            ]
            if all(map(fits, parts)):
                break
        return parts

    batches: list[Microbatch] = []
    for part in sorted((part for group in groups for part in split(group)), key=lambda part: -part.tokens(packed)):
        for i, batch in enumerate(batches):
            if fits(joined := Microbatch(batch.pieces + part.pieces, batch.rows + part.rows)):
                batches[i] = joined
                break
        else:
            batches.append(part)
    return batches
