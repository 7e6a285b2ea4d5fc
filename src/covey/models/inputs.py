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


class ForestLayout:
    """A forest with no cache. Each kind of layer plans its way through it once."""

    def __init__(self, forest: Forest, positions: Tensor) -> None:
        self.forest = forest
        self.positions = positions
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
class Inputs:
    """One forward pass: the model's keyword arguments, and the places to read in its flattened output."""

    arguments: dict[str, Any]
    reads: Tensor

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
        reads = [path[list(reading.positions)] for path, reading in zip(forest.paths, readings, strict=True)]
        ids, positions, places = (
            torch.as_tensor(x, device=device) for x in (forest.ids, forest.positions, np.concatenate(reads))
        )
        return cls.laid_out(ids, positions, ForestLayout(forest, positions), places)

    @classmethod
    def padded(cls, readings: Sequence[Reading], device: torch.device) -> "Inputs":
        rows = [torch.tensor(reading.ids) for reading in readings]
        ids = pad_sequence(rows, batch_first=True).to(device)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(device)
        reads = [row * ids.shape[1] + at for row, reading in enumerate(readings) for at in reading.positions]
        return cls({"input_ids": ids, "attention_mask": mask}, torch.tensor(reads, device=device))

    def read(self, output: Tensor) -> Tensor:
        return output.flatten(0, 1).index_select(0, self.reads)
