"""A mixer over a forest: its state is computed once along a shared path, and forked where the path forks.

A mixer takes rows of one length, and tells only the state at their end. So stretches whose state is wanted are batched
with others of their length, parents first. Leaves go last, padded on the right, where padding changes nothing.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from covey.models.forest import Forest
from covey.models.recurrence import Mixer, State

ROOT = -1  # in place of the token before a tree's first

# What one more call of a mixer costs, in tokens. Up to this many are repeated, or padded, to save one.
_CALL_TOKENS = {"cpu": 32, "cuda": 512}
_MOST_LENGTHS = 12  # at one depth on a GPU. Past that, stretches are cut into powers of two


@dataclass(frozen=True)
class _Stretch:
    """Consecutive tokens of one path, by their places in the layout."""

    after: int  # the token whose state it starts from
    places: np.ndarray
    depth: int  # how many stretches come before it


@dataclass(frozen=True)
class _Call:
    stretches: list[_Stretch]  # the longest first
    keeps_states: bool

    @property
    def shape(self) -> tuple[int, int]:
        """One token alone would take the mixer's path for decoding, which has no gradient."""
        return len(self.stretches), max(len(self.stretches[0].places), 1 if self.keeps_states else 2)


class ForestStates:
    """The plan of a forest for its mixers.

    wanted: the tokens after which the state is asked for.
    forks: whether the mixers can go on from a state. If not, each path is computed from its root.
    """

    def __init__(self, forest: Forest, device: torch.device, wanted: Collection[int] = (), forks: bool = True) -> None:
        call_tokens = _CALL_TOKENS.get(device.type, 128)
        inner, leaves = _stretches(forest, set(wanted), call_tokens, forks)
        self.calls = [*_by_length(inner, may_cut=forks and device.type != "cpu"), *_padded(leaves, call_tokens)]

        fed = []
        sources = np.zeros(len(forest), dtype=np.int64)  # where each token's output is, among those of all calls
        start = 0
        for call in self.calls:
            _, width = call.shape
            for stretch in call.stretches:
                sources[stretch.places] = start + np.arange(len(stretch.places))
                fed += [stretch.places, stretch.places[-1:].repeat(width - len(stretch.places))]
                start += width
        self.fed = torch.as_tensor(np.concatenate(fed), device=device)
        self.sources = torch.as_tensor(sources, device=device)

    def mix(
        self, mixer: Mixer, inputs: Sequence[Tensor], past: State | None = None
    ) -> tuple[list[Tensor], dict[int, State]]:
        """The outputs, and the states after at least the wanted tokens. past: the state before every tree."""
        sizes = [rows * width for rows, width in (call.shape for call in self.calls)]
        states = {} if past is None else {ROOT: past}
        outputs = []
        for call, *own in zip(self.calls, *(x.index_select(0, self.fed).split(sizes) for x in inputs), strict=True):
            is_fresh = call.stretches[0].after not in states
            before = None if is_fresh else _stacked([states[stretch.after] for stretch in call.stretches])
            out, after = mixer([x.unflatten(0, call.shape) for x in own], before)
            outputs.append([x.flatten(0, 1) for x in out])
            if call.keeps_states:
                for stretch, *parts in zip(call.stretches, *after.values(), strict=True):
                    states[int(stretch.places[-1])] = dict(zip(after, parts, strict=True))
        return [torch.cat(parts).index_select(0, self.sources) for parts in zip(*outputs, strict=True)], states


def _stacked(states: list[State]) -> State:
    return {name: torch.stack([state[name] for state in states]) for name in states[0]}


def _stretches(
    forest: Forest, wanted: set[int], call_tokens: int, forks: bool
) -> tuple[list[_Stretch], list[_Stretch]]:
    """Those whose state is needed, and the other leaves. A short node is left to each of its children."""
    inner = []
    leaves = []
    leaf_ends = np.unique(forest.subtree_ends)
    ancestors = [(len(forest), _Stretch(ROOT, leaf_ends[:0], 0))]  # each one's subtree's end, and what it leaves undone
    for node in forest.nodes(ends=wanted):
        while ancestors[-1][0] <= node.start:
            ancestors.pop()
        undone = ancestors[-1][1]
        stretch = _Stretch(undone.after, np.append(undone.places, np.arange(node.start, node.end)), undone.depth)
        repeats = np.count_nonzero((node.start < leaf_ends) & (leaf_ends < node.subtree_end))
        is_long = forks and len(stretch.places) > 1 and len(stretch.places) * repeats > call_tokens
        if is_long or node.end - 1 in wanted:
            inner.append(stretch)
            stretch = _Stretch(node.end - 1, leaf_ends[:0], stretch.depth + 1) if forks else stretch
        elif node.end == node.subtree_end:
            leaves.append(stretch)
        ancestors.append((node.subtree_end, stretch))
    return inner, leaves


def _by_length(stretches: list[_Stretch], may_cut: bool) -> Iterator[_Call]:
    for _, level in itertools.groupby(sorted(stretches, key=lambda each: each.depth), key=lambda each: each.depth):
        whole = list(level)
        cuts = may_cut and len({len(stretch.places) for stretch in whole}) > _MOST_LENGTHS
        calls: dict[tuple[bool, int, bool], list[_Stretch]] = {}
        for stretch in whole:
            pieces = _in_powers_of_two(stretch) if cuts else [stretch]
            for piece in pieces:
                calls.setdefault((piece is pieces[-1], -len(piece.places), piece.after == ROOT), []).append(piece)
        yield from (_Call(calls[order], keeps_states=True) for order in sorted(calls))


def _in_powers_of_two(stretch: _Stretch) -> list[_Stretch]:
    """The largest first. The last two or three tokens stay together, so that none is alone."""
    pieces = []
    after = stretch.after
    rest = stretch.places
    while len(rest) > 3:
        size = 1 << ((len(rest) - 2).bit_length() - 1)
        pieces.append(_Stretch(after, rest[:size], stretch.depth))
        after = int(rest[size - 1])
        rest = rest[size:]
    return [*pieces, _Stretch(after, rest, stretch.depth)]


def _padded(leaves: list[_Stretch], call_tokens: int) -> list[_Call]:
    """A leaf joins longer ones while their padding costs less than a call, or than an eighth of their tokens."""
    calls: list[_Call] = []
    padding = 0
    for leaf in sorted(leaves, key=lambda leaf: (leaf.after == ROOT, -len(leaf.places))):
        if calls and (leaf.after == ROOT) == (calls[-1].stretches[0].after == ROOT):
            rows, width = calls[-1].shape
            padding += width - len(leaf.places)
            if padding <= max(call_tokens, rows * width // 8):
                calls[-1].stretches.append(leaf)
                continue
        calls.append(_Call([leaf], keeps_states=False))
        padding = 0
    return calls
