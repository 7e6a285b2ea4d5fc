"""Sampling has run the forward pass that an on-policy update needs, so the update takes its products from there.

Likewise the critic's, from the pass that gave the old values.

Nothing here is taken on trust. Each kept output is held to the layer's present input and weights, by a test that costs
a few products with a vector (Freivalds 1977), and is computed again if it fails.
"""

import bisect
import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from covey.cpu import blocks, products
from covey.models.forest import Forest, Reading
from covey.models.linears import base_of, is_plain, is_plain_lora, lora_terms, matrix_of
from covey.models.overrides import overridden
from covey.trace import Ids

Forward = Callable[[Tensor], Tensor]
Passes = Sequence[Sequence[Reading]]

_TOLERANCE = 1e-4  # of an output's length; rounding reaches about a tenth of it
_MOST_PER_KEPT = 2  # tokens sampled for each one kept. A larger rollout gains little for the memory, and keeps none
_MOST_WIDENING = 12  # outputs per input. An MLP's first layer stays below it, and LoRA's B matrix does not
_NOWHERE = -1


def worth_keeping(module: nn.Module) -> bool:
    """Whether it is a linear layer whose output costs more to compute than to keep."""
    if not (is_plain(module) or is_plain_lora(module)):
        return False
    outputs, inputs = matrix_of(base_of(module)).shape
    return outputs <= _MOST_WIDENING * inputs


class KeptOutputs:
    """What the policy's linear layers gave in sampling, in fp32 on a CPU, for as many tokens as there is room.

    The run opens it, the paged generator fills it, and the learner's next step empties it. A token is known by its
    prefix: all the ids up to it. Those that sort first stay, as they make up the step's first micro-batches.
    The measurer adds a critic's outputs, by whole passes.
    """

    def __init__(self) -> None:
        self.is_filling = False
        self._room = 0  # in tokens
        self._tokens_sampled = 0
        self._outputs: dict[nn.Module, Tensor] = {}  # [room, out]
        self._row_of: dict[Ids, int] = {}
        self._prefixes: list[Ids] = []  # sorted
        self._critics_passes: list[set[Ids]] = []  # the sequences of each
        self._critics_outputs: dict[nn.Module, list[Tensor]] = {}  # one for each of those passes
        # A row for each token of the pass under way. A tape holds the addresses of this and of the outputs. So it is
        # replaced only between rollouts, and names no row once the outputs are gone.
        self._destinations = torch.empty(0, dtype=torch.long, device="cpu")

    def clear(self) -> None:
        self.is_filling = False
        self._destinations.numpy().fill(_NOWHERE)
        self._outputs = {}
        self._row_of = {}
        self._prefixes = []
        self._critics_passes = []
        self._critics_outputs = {}

    @property
    def has_outputs(self) -> bool:
        return bool(self._outputs)

    @contextmanager
    def filling(self, room: int) -> Iterator[None]:
        """Keeps up to `room` tokens of what is sampled in the block, in place of any earlier ones."""
        self.clear()
        self.is_filling = room > 0 and blocks.are_built()
        self._room = room
        self._tokens_sampled = 0
        self._destinations = torch.full([_MOST_PER_KEPT * room], _NOWHERE, device="cpu")
        try:
            yield
        except BaseException:
            self.clear()
            raise
        self.is_filling = False

    def before_pass(self, tokens: int, sequences: list[list[int]], places: Iterable[np.ndarray]) -> None:
        """Finds rows for the tokens of sampling's next pass. places: of each sequence's last ones, in that pass."""
        if not self.is_filling:
            return
        self._tokens_sampled += tokens
        if self._tokens_sampled >= _MOST_PER_KEPT * self._room:
            self.clear()
            return
        prefixes: dict[int, Ids] = {}
        for ids, own in zip(sequences, places, strict=True):
            lengths = enumerate(own.tolist(), len(ids) - len(own) + 1)
            prefixes |= {place: tuple(ids[:length]) for length, place in lengths if place not in prefixes}
        new = {prefix: place for place, prefix in prefixes.items() if prefix not in self._row_of}
        for prefix in new:
            self._make_room_for(prefix)
        destinations = self._destinations.numpy()
        destinations.fill(_NOWHERE)
        for prefix, place in new.items():
            destinations[place] = self._row_of.get(prefix, _NOWHERE)

    def _make_room_for(self, prefix: Ids) -> None:
        if len(self._prefixes) < self._room:
            self._row_of[prefix] = len(self._prefixes)
        elif prefix < self._prefixes[-1]:
            self._row_of[prefix] = self._row_of.pop(self._prefixes.pop())
        else:
            return
        bisect.insort(self._prefixes, prefix)

    def copies_for(self, layer: nn.Module, outputs: int, x: Tensor) -> blocks.Copies | None:
        """Where the layer is to copy its output for x, if x is the pass's one row of tokens."""
        is_one_row = x.dim() == 3 and len(x) == 1 and x.shape[1] <= len(self._destinations)
        if not (self.is_filling and is_one_row and products.are_plain_fp32(x)):
            return None
        if layer not in self._outputs:
            self._outputs[layer] = x.new_empty(self._room, outputs)
        return blocks.Copies(self._outputs[layer], self._destinations)

    def noting(self, of_critic: Collection[nn.Module], passes: Passes) -> AbstractContextManager[None]:
        """Keeps what those linear layers give in the first of these passes, in no more bytes than the policy's have.

        Enter it before Covey changes the modules.
        """
        if not (layers := list(filter(is_plain, of_critic))):
            return nullcontext()
        numbers = sum(outputs.numel() for outputs in self._outputs.values())
        room = numbers // sum(len(matrix_of(layer)) for layer in layers)
        self._critics_passes = [_sequences_in(readings) for readings, _ in _first_that_fit(passes, room)]
        self._critics_outputs = {layer: [] for layer in layers}
        forwards = [(layer, functools.partial(self._note, layer)) for layer in self._critics_outputs]
        return overridden("forward", forwards)

    def _note(self, layer: Any, x: Tensor) -> Tensor:
        out = products.linear(x, layer.weight, layer.bias, isinstance(layer, Conv1D))
        if len(outputs := self._critics_outputs[layer]) < len(self._critics_passes):
            outputs.append(out.flatten(0, -2))
        return out

    @contextmanager
    def reusing(self, passes: Passes, of_critic: Collection[nn.Module] = ()) -> Iterator[None]:
        """Has the layers reuse their outputs in passes over those forests, in that order, and then drops the rest.

        Enter it before Covey changes the modules.
        """
        try:
            forwards = [*self._forwards(list(self._rows_by_pass(passes))), *self._critics_forwards(of_critic, passes)]
        finally:
            self.clear()
        with overridden("forward", forwards):
            yield

    def _critics_forwards(self, layers: Collection[nn.Module], passes: Passes) -> list[tuple[nn.Module, Forward]]:
        """A layer with nothing kept gets one too, so that the update has the same bits either way."""
        are_same = map(operator.eq, self._critics_passes, map(_sequences_in, passes))
        count = len(list(itertools.takewhile(bool, are_same)))
        kept = self._critics_outputs
        return [(each, _forward_from(each, deque(kept.get(each, [])[:count]))) for each in layers if is_plain(each)]

    def _rows_by_pass(self, passes: Passes) -> Iterator[Tensor]:
        """For the first passes, as long as each of their tokens is kept, and their copies take no more room."""
        for readings, forest in _first_that_fit(passes, self._room) if self._outputs else ():
            rows = np.full(len(forest), _NOWHERE)
            for reading, path in zip(readings, forest.paths, strict=True):
                for position in np.flatnonzero(rows[path] == _NOWHERE):
                    rows[path[position]] = self._row_of.get(reading.ids[: position + 1], _NOWHERE)
            if (rows == _NOWHERE).any():
                return
            yield torch.as_tensor(rows)

    def _forwards(self, rows_by_pass: list[Tensor]) -> Iterator[tuple[nn.Module, Forward]]:
        """Each gets its outputs in the passes' order. That is done a layer at a time, so that little is held twice."""
        while rows_by_pass and self._outputs:
            module, outputs = self._outputs.popitem()
            if is_plain(module) or is_plain_lora(module):
                by_pass = deque(outputs.index_select(0, rows) for rows in rows_by_pass)
                yield base_of(module), _forward_from(module, by_pass)


def _first_that_fit(passes: Passes, tokens: int) -> Iterator[tuple[Sequence[Reading], Forest]]:
    for readings in passes:
        forest = Forest([reading.ids for reading in readings])
        tokens -= len(forest)
        if tokens < 0:
            return
        yield readings, forest


def _sequences_in(readings: Sequence[Reading]) -> set[Ids]:
    return {reading.ids for reading in readings}


def _forward_from(module: Any, outputs: deque[Tensor]) -> Forward:
    """The `forward` of the module's base layer, which uses up one of the outputs in each call."""
    layer = base_of(module)

    def next_output(x: Tensor) -> Tensor | None:
        if not outputs or len(out := outputs.popleft()) != len(x):
            return None
        for term in lora_terms(module):  # sampling had it folded in, and the module is about to add it
            out.addmm_(x @ term.down.T, term.up.T, alpha=-term.scale)
        return out if _is_output(out, x, matrix_of(layer), layer.bias) else None

    def forward(x: Tensor) -> Tensor:
        return products.linear(x, layer.weight, layer.bias, isinstance(layer, Conv1D), next_output)

    return forward


def _is_output(out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None) -> bool:
    """Whether out = x matrix^T + bias, for each token, along one random direction."""
    centred = torch.rand(len(matrix), generator=torch.Generator().manual_seed(0), dtype=x.dtype, device=x.device) - 0.5
    direction = centred + torch.where(centred < 0, -0.75, 0.75)  # far from 0, so that every output counts
    expected = x @ (direction @ matrix) + (0 if bias is None else bias @ direction)
    error = (out @ direction - expected).abs()
    length = out.norm(dim=1)
    return bool(((error <= _TOLERANCE * length) & length.isfinite()).all())
