"""Attention and mixers against the paged cache: for new contexts, and for one token per live row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from covey.generate.cache import PagedCache, Placement, WindowSize
from covey.generate.paged_attention import KernelFinder
from covey.generate.pages import PAGE, LayerPages
from covey.generate.parts import Table
from covey.generate.states import Snapshot
from covey.models.attention import Layer
from covey.models.forest import Forest
from covey.models.forest_attention import ForestAttention
from covey.models.forest_states import ForestStates
from covey.models.inputs import Inputs
from covey.models.recurrence import Mixer
from covey.trace import Ids


@dataclass(frozen=True)
class _Trees:
    """The new tokens of all sequences that go on from one cached prefix."""

    attention: ForestAttention
    past: dict[WindowSize, Tensor]  # [2, tokens]: the page and the offset of what they see of that prefix
    start: Snapshot | None  # the mixers' states after it
    states: ForestStates | None
    snapshots: dict[int, Snapshot]  # to fill, by the place of their last token


class Prefill:
    """The tokens that the cache lacks of some sequences, each computed once and written to every page that needs it."""

    def __init__(self, cache: PagedCache, sequences: Sequence[tuple[Ids, Placement]], device: torch.device) -> None:
        self.cache = cache
        self.device = device
        self.trees: list[_Trees] = []
        by_prefix: dict[Ids, list[int]] = {}
        for number, (ids, placement) in enumerate(sequences):
            by_prefix.setdefault(ids[: placement.cached], []).append(number)

        self.places = [np.zeros(0)] * len(sequences)  # of each sequence's new tokens in the pass
        self.snapshots: dict[Ids, Snapshot] = {}  # at each sequence's end and fork, once the pass has run
        self.length = 0
        tokens = []
        writes: dict[WindowSize, list[np.ndarray]] = {window: [] for window in cache.pools}
        for prefix, members in by_prefix.items():
            forest = Forest([sequences[number][0][len(prefix) :] for number in members])
            tokens.append(np.stack([forest.ids, len(prefix) + forest.positions]))
            for number, path in zip(members, forest.paths, strict=True):
                self.places[number] = self.length + path
                for window in cache.pools:
                    writes[window].append(_writes(sequences[number][1], window, self.places[number]))
            self.trees.append(self._trees(forest, [sequences[number] for number in members]))
            self.length += len(forest)
        self.ids, self.positions = self._tensor(np.concatenate(tokens, 1))
        self.writes = {window: self._tensor(np.concatenate(parts, 1)) for window, parts in writes.items()}

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def _trees(self, forest: Forest, sequences: Sequence[tuple[Ids, Placement]]) -> _Trees:
        _, first = sequences[0]
        attention = ForestAttention(forest, self.device, start=first.cached)
        if self.cache.states is None:
            return _Trees(attention, self._past(first), None, None, {})
        snapshots = {
            int(path[length - first.cached - 1]): self.snapshots.setdefault(ids[:length], Snapshot(ids[:length], {}))
            for (ids, placement), path in zip(sequences, forest.paths, strict=True)
            for length in filter(None, (placement.fork, len(ids)))
        }
        states = ForestStates(forest, self.device, wanted=snapshots, forks=self.cache.states.forks)
        return _Trees(attention, self._past(first), first.start, states, snapshots)

    def _past(self, placement: Placement) -> dict[WindowSize, Tensor]:
        past = {}
        for window, pool in self.cache.pools.items():
            positions = np.arange(pool.first_page(placement.cached) * PAGE, placement.cached)
            past[window] = self._tensor(_slots(placement.tables[window], positions))
        return past

    def inputs(self, reads: np.ndarray) -> Inputs:
        return Inputs.laid_out(self.ids, self.positions, self, self._tensor(reads))

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        store = self.cache.pools[layer.window].layer(layer.lender or layer.module, key, value)
        pages, offsets, places = self.writes[layer.window]
        store.write(pages, offsets, key[places], value[places])
        outputs = []
        for trees, (queries, keys, values) in self._by_trees((query, key, value)):
            if (past := trees.past[layer.window]).numel():
                past_keys, past_values = store.read(*past)
                keys = torch.cat([past_keys, keys])
                values = torch.cat([past_values, values])
            outputs.append(trees.attention.attend(layer, queries, keys, values))
        return torch.cat(outputs)

    def mix(self, mixer: Mixer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs = []
        for trees, own in self._by_trees(inputs):
            assert trees.states is not None
            out, states = trees.states.mix(mixer, own, trees.start.states[mixer.module] if trees.start else None)
            outputs.append(out)
            for place, snapshot in trees.snapshots.items():  # copies, as each is a view of a whole call's tensor
                snapshot.states[mixer.module] = {name: x.clone() for name, x in states[place].items()}
        return [torch.cat(parts) for parts in zip(*outputs, strict=True)]

    def _by_trees(self, tensors: Sequence[Tensor]) -> Iterator[tuple[_Trees, Sequence[Tensor]]]:
        sizes = [len(trees.attention.forest) for trees in self.trees]
        return zip(self.trees, zip(*(x.split(sizes) for x in tensors), strict=True), strict=True)


def _slots(table: Sequence[int], positions: np.ndarray) -> np.ndarray:
    """[2, tokens]: their pages and offsets."""
    return np.stack([np.array(table)[positions // PAGE], positions % PAGE])


def _writes(placement: Placement, window: WindowSize, places: np.ndarray) -> np.ndarray:
    """[3, tokens]: the page, the offset and the place in the pass, of the new tokens in a sequence's own pages."""
    positions = np.arange(placement.writes_from[window], placement.cached + len(places))
    return np.vstack([_slots(placement.tables[window], positions), places[positions - placement.cached]])


@dataclass(frozen=True)
class Decode:
    """One new token per row."""

    cache: PagedCache
    tables: dict[WindowSize, Table]
    positions: Tensor  # [rows]
    find_kernel: KernelFinder

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.find_kernel(query, key, value)(layer, query, key, value, *self.places(layer, key, value))

    def places(self, layer: Layer, key: Tensor, value: Tensor) -> tuple[LayerPages, Table, Tensor]:
        """Where the layer's earlier keys lie, and where the new ones go."""
        store = self.cache.pools[layer.window].layer(layer.lender or layer.module, key, value)
        return store, self.tables[layer.window], self.positions

    def mix(self, mixer: Mixer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        assert self.cache.states is not None
        before = {name: x[: len(self.positions)] for name, x in self.cache.states.live[mixer.module].items()}
        outputs, after = mixer([x[:, None] for x in inputs], before)
        for name, x in before.items():
            x.copy_(after[name])  # which is free if the mixer has worked in place
        return [x[:, 0] for x in outputs]
