"""What one forward pass is given: a forest in one row, or padded rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from covey.models.attention import Layer, Layout
from covey.models.forest import Forest, Reading
from covey.models.forest_attention import ForestAttention
from covey.models.forest_states import ForestStates
from covey.models.recurrence import Mixer
from covey.pictures import PictureToken, has_pictures, plain_ids
from covey.trace import Ids


class ForestLayout:
    """A forest with no cache. Each kind of layer plans its way through it once."""

    def __init__(self, forest: Forest, positions: Tensor, read: Tensor) -> None:
        self.forest = forest
        self.positions = positions
        self.read = read  # the places whose output is wanted, each once
        self.attention = ForestAttention(forest, positions.device)

    @functools.cached_property
    def states(self) -> ForestStates:
        return ForestStates(self.forest, self.positions.device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.attention.attend(layer, query, key, value)

    def mix(self, mixer: Mixer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs, _ = self.states.mix(mixer, inputs)
        return outputs


@dataclass(frozen=True)
class Shown:
    """The sequences of a pass that have pictures, and the places in that pass of each one's last tokens."""

    sequences: Sequence[Ids]
    places: Sequence[np.ndarray]

    @functools.cached_property
    def tokens(self) -> dict[int, PictureToken]:
        """The placeholders that are in the pass, by their places, in order."""
        found: dict[int, PictureToken] = {}
        for ids, places in zip(self.sequences, self.places, strict=True):
            last = zip(places.tolist(), ids[len(ids) - len(places) :], strict=True)
            found |= {place: token for place, token in last if isinstance(token, PictureToken)}
        return dict(sorted(found.items()))


@dataclass(frozen=True)
class Inputs:
    """One forward pass: the model's keyword arguments, and the places to read in its flattened output."""

    arguments: dict[str, Any]
    reads: Tensor
    shown: Shown | None = None

    @classmethod
    def laid_out(cls, ids: Tensor, positions: Tensor, layout: Layout, reads: Tensor) -> "Inputs":
        """One row of tokens, which the layout relates. The model must run under `Backbone.on_layouts`."""
        return cls({"input_ids": ids[None], "position_ids": positions[None], "covey_layout": layout}, reads)

    @classmethod
    def all_read(cls, ids: Tensor, positions: Tensor, layout: Layout) -> "Inputs":
        return cls.laid_out(ids, positions, layout, torch.arange(len(ids), device=ids.device))

    @classmethod
    def as_forest(cls, readings: Sequence[Reading], device: torch.device) -> "Inputs":
        forest = Forest([reading.ids for reading in readings])
        pairs = zip(forest.paths, readings, strict=True)
        wanted = np.concatenate([path[list(reading.positions)] for path, reading in pairs])
        ids, positions, reads, read_once = (
            torch.as_tensor(x, device=device) for x in (forest.ids, forest.positions, wanted, np.unique(wanted))
        )
        inputs = cls.laid_out(ids, positions, ForestLayout(forest, positions, read_once), reads)
        return inputs.showing([reading.ids for reading in readings], forest.paths)

    @classmethod
    def padded(cls, readings: Sequence[Reading], device: torch.device) -> "Inputs":
        rows = [torch.tensor(reading.ids) for reading in readings]
        ids = pad_sequence(rows, batch_first=True).to(device)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(device)
        reads = [row * ids.shape[1] + at for row, reading in enumerate(readings) for at in reading.positions]
        inputs = cls({"input_ids": ids, "attention_mask": mask}, torch.tensor(reads, device=device))
        assert len(rows) == 1 or not any(has_pictures(reading.ids) for reading in readings), "such a row runs alone"
        return inputs.showing([readings[0].ids], [np.arange(len(rows[0]))])

    def showing(self, sequences: Sequence[Sequence[int]], places: Sequence[np.ndarray]) -> "Inputs":
        """With the pictures of those whole sequences. places: of each one's last tokens, in this pass of one row."""
        numbers = [number for number, ids in enumerate(sequences) if has_pictures(ids)]
        if not numbers:
            return self
        shown = Shown([tuple(sequences[number]) for number in numbers], [places[number] for number in numbers])
        ids = self.arguments["input_ids"].clone()
        ids[0, list(shown.tokens)] = ids.new_tensor(plain_ids(shown.tokens.values()))
        return Inputs(self.arguments | {"input_ids": ids}, self.reads, shown)

    def read(self, output: Tensor) -> Tensor:
        return output.flatten(0, 1).index_select(0, self.reads)
