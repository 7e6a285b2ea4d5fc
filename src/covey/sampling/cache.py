"""The KV cache: one copy of each prompt in a slot, and each live completion's own keys in a row."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covey.models.attention import Layer


@dataclass
class LayerCache:
    prompt_keys: Tensor  # [slots, heads, prompt capacity, head size]
    prompt_values: Tensor
    keys: Tensor  # [rows, heads, capacity, head size]
    values: Tensor


class Cache:
    """Live rows are always the first ones. A layer's tensors are made when its shapes are first seen."""

    def __init__(self, slots: int, prompt_capacity: int, rows: int) -> None:
        self.slots, self.prompt_capacity, self.rows, self.capacity = slots, prompt_capacity, rows, 64
        self.layers: dict[nn.Module, LayerCache] = {}

    def of(self, layer: Layer, key: Tensor, value: Tensor) -> LayerCache:
        if layer.module not in self.layers:
            sizes = (self.slots, self.prompt_capacity), (self.rows, self.capacity)
            tensors = (
                x.new_zeros(count, x.shape[1], length, x.shape[2]) for count, length in sizes for x in (key, value)
            )
            self.layers[layer.module] = LayerCache(*tensors)
        return self.layers[layer.module]

    def reserve(self, length: int, limit: int) -> bool:
        """Makes room for rows of that length. True if the tensors moved."""
        if length <= self.capacity:
            return False
        extra = max(length, min(2 * self.capacity, limit)) - self.capacity
        self.capacity += extra
        for layer in self.layers.values():
            layer.keys, layer.values = F.pad(layer.keys, (0, 0, 0, extra)), F.pad(layer.values, (0, 0, 0, extra))
        return True

    def row(self, row: int, length: int) -> list[Tensor]:
        """Views of a row's first keys and values, in every layer."""
        return [x[row, :, :length] for layer in self.layers.values() for x in (layer.keys, layer.values)]

    def write_row(self, row: int, tensors: list[Tensor]) -> None:
        torch._foreach_copy_(self.row(row, tensors[0].shape[1]), tensors)
