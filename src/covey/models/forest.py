"""Sequences merged into a forest, so that a token which several of them share is computed once.

The tokens are laid out depth first. So a token's descendants are the range right after it, and key j is on the path to
query i exactly if j <= i < subtree_ends[j].
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from covey.pictures import has_pictures
from covey.trace import Ids


@dataclass(frozen=True)
class Reading:
    """A sequence for the model, and the positions in it whose output is wanted."""

    ids: Ids
    positions: Sequence[int]


@dataclass(frozen=True)
class Node:
    """A run of tokens with no fork in it, by their places in the layout."""

    start: int
    end: int
    subtree_end: int  # the tokens from `end` to here are its descendants


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two start with alike."""
    differences = itertools.compress(itertools.count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))


class Forest:
    """The distinct prefixes of some sequences, laid end to end with no padding. Trees may be of any depth."""

    def __init__(self, sequences: Sequence[Ids]) -> None:
        ids: list[int] = []
        positions: list[int] = []
        paths: dict[Ids, np.ndarray] = {}
        previous: Ids = ()
        path = np.zeros(0, dtype=np.int64)
        for sequence in sorted(set(sequences)):  # sorted order is depth-first order
            shared = shared_length(previous, sequence)
            new_places = np.arange(len(ids), len(ids) + len(sequence) - shared)
            path = np.concatenate([path[:shared], new_places])
            paths[sequence] = path
            ids += sequence[shared:]
            positions += range(shared, len(sequence))
            previous = sequence

        self.ids = np.array(ids, dtype=np.int64)
        self.positions = np.array(positions, dtype=np.int64)
        self.paths = [paths[sequence] for sequence in sequences]  # each sequence's tokens, by their places here
        self.subtree_ends = np.zeros(len(ids), dtype=np.int64)
        for path in paths.values():  # the last path through a token ends its subtree
            self.subtree_ends[path] = path[-1:] + 1

    def __len__(self) -> int:
        return len(self.ids)

    def pictures(self) -> list[range]:
        """The places of each run of one picture's placeholders. Its first token tells the rest, so none has a fork."""
        joins = np.flatnonzero((np.diff(self.ids) == 1) & (np.diff(self.positions) == 1))
        runs = np.split(joins, np.flatnonzero(np.diff(joins) != 1) + 1) if len(joins) else []
        return [range(run[0], run[-1] + 2) for run in runs if has_pictures([self.ids[run[0]]])]

    def nodes(self, ends: Iterable[int] = ()) -> list[Node]:
        """Parents before their children. ends: tokens that are to end a node, though no fork follows."""
        starts = np.flatnonzero(np.diff(self.subtree_ends, prepend=0)).tolist()
        edges = sorted({*starts, *(place + 1 for place in ends), len(self)})
        return [Node(start, end, int(self.subtree_ends[start])) for start, end in itertools.pairwise(edges)]
