"""Attention against the cache: for new prompts, for one token per live row, and for replies in mid-completion."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from covey.models.attention import Layer, dense, visible
from covey.models.packing import Packed
from covey.sampling.cache import Cache, LayerCache
from covey.sampling.cpu import kernels


@dataclass
class Prefill:
    cache: Cache
    packed: Packed
    slots: Tensor  # per token

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        store = self.cache.of(layer, key, value)
        store.prompt_keys[self.slots, :, self.packed.positions] = key
        store.prompt_values[self.slots, :, self.packed.positions] = value
        return self.packed.attend(layer, query, key, value)


@dataclass
class Extend:
    cache: Cache
    spans: list[tuple[int, int, int, int, int]]  # row, slot, prompt length, start, end

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        store, out = self.cache.of(layer, key, value), []
        parts = (x.split([end - start for *_, start, end in self.spans]) for x in (query, key, value))
        for (row, slot, prompt, start, end), queries, keys, values in zip(self.spans, *parts, strict=True):
            seen = []
            for new, own, shared in (keys, store.keys, store.prompt_keys), (values, store.values, store.prompt_values):
                own[row, :, start:end] = new.transpose(0, 1)
                seen.append(torch.cat([shared[slot, :, :prompt], own[row, :, :end]], 1).transpose(0, 1))
            positions = torch.arange(prompt + end, device=query.device)
            out.append(
                dense(layer, queries, seen[0], seen[1], visible(positions[prompt + start :], positions, layer.window))
            )
        return torch.cat(out)


@dataclass
class Decode:
    """One new token per row. Siblings meet their prompt's keys in one product, on a grid of slots x lanes."""

    cache: Cache
    slots: Tensor  # per row
    lanes: Tensor  # per row: which sibling it is
    prompt_lengths: Tensor  # per row
    at: Tensor  # per row: where its new key goes
    grid: Tensor  # [slots, lanes]: the row in each cell, or any row where there is none
    prompt_extent: int
    extent: int
    kernel: Callable[..., Tensor] | None = None
    by_cpu_kernel: bool = False
    _rows: Tensor = field(init=False)
    _biases: dict[int | None, Tensor] = field(default_factory=dict)
    _routes: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._rows = torch.arange(len(self.at), device=self.at.device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        store, size = self.cache.of(layer, key, value), query.shape[-1]
        # The CPU's kernel reads a prompt once per row, so on a long one the shared product wins.
        suits_cpu = (
            query.is_cpu and query.dtype is torch.float32 and self.prompt_extent <= 512 and value.shape[-1] == size
        )
        if self.by_cpu_kernel and suits_cpu and (kernel := kernels.attention_kernel(size)):
            return kernel(layer, (query, key, value), store, self.slots, self.prompt_lengths, self.at)
        store.keys[self._rows, :, self.at] = key
        store.values[self._rows, :, self.at] = value
        if self.kernel is not None:
            return self.kernel(layer, query, store, self.slots, self.prompt_lengths, self.at)
        return self._by_products(layer, query, store)

    def _bias(self, window: int | None) -> Tensor:
        """[rows, 1, prompt keys + own keys]: 0 where a key is seen."""
        if window not in self._biases:
            shared, own = (torch.arange(n, device=self.at.device) for n in (self.prompt_extent, self.extent))
            at, prompt = self.at[:, None], self.prompt_lengths[:, None]
            distance = torch.cat([(prompt + at - shared).masked_fill(shared >= prompt, -1), at - own], 1)
            hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
            self._biases[window] = torch.where(hidden, -torch.inf, 0.0)[:, None]
        return self._biases[window]

    def _route(self, heads: int, key_heads: int) -> tuple[Tensor, Tensor]:
        """The indices that take (row, head) to (slot, key head, lane, head within it), and back."""
        if (heads, key_heads) not in self._routes:
            repeats, lanes = heads // key_heads, self.grid.shape[1]
            head = torch.arange(heads, device=self.at.device)
            there = self.grid[:, None, :, None] * heads + head.view(key_heads, 1, repeats)
            line = self.slots[:, None] * key_heads + head // repeats
            back = (line * lanes + self.lanes[:, None]) * repeats + head % repeats
            self._routes[heads, key_heads] = there.flatten(), back.flatten()
        return self._routes[heads, key_heads]

    def _by_products(self, layer: Layer, query: Tensor, store: LayerCache) -> Tensor:
        rows, heads, _ = query.shape
        key_heads, slots = store.keys.shape[1], len(self.grid)
        there, back = self._route(heads, key_heads)

        def with_prompt(x: Tensor, matrices: Tensor) -> Tensor:
            on_grid = x.reshape(rows * heads, -1).index_select(0, there).view(slots * key_heads, -1, x.shape[-1])
            return torch.bmm(on_grid, matrices).flatten(0, 1).index_select(0, back).view(rows, heads, -1)

        def with_own(x: Tensor, matrices: Tensor) -> Tensor:
            return torch.bmm(x.reshape(rows * key_heads, -1, x.shape[-1]), matrices).view(rows, heads, -1)

        shared_keys, shared_values = (
            x[:slots, :, : self.prompt_extent].flatten(0, 1) for x in (store.prompt_keys, store.prompt_values)
        )
        keys, values = (x[:rows, :, : self.extent].flatten(0, 1) for x in (store.keys, store.values))
        query = query * layer.scale
        scores = torch.cat([with_prompt(query, shared_keys.mT), with_own(query, keys.mT)], -1)
        if layer.softcap is not None:
            scores = (scores / layer.softcap).tanh() * layer.softcap
        weights = (scores + self._bias(layer.window)).softmax(-1).to(values.dtype)
        on_prompt, on_own = weights.split([self.prompt_extent, self.extent], -1)
        return with_prompt(on_prompt, shared_values).add_(with_own(on_own, values))
