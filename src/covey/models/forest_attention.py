"""Attention over a forest, in which each token sees the path that leads to it.

A node's keys are seen by its own queries, causally, and by all its descendants, in full. Those are two tiles that
need no mask and no copy of a key, so memory is linear in the tokens. Where they apply, the kernels of
`gpu/forest_attention.py` or `cpu/forest_attention.c` take the whole forest in place of the tiles.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from covey import trials
from covey.cpu.forest_attention import WholeForest, kernels_for
from covey.gpu.forest_attention_plan import Plan
from covey.models.attention import Layer
from covey.models.attention_tiles import ProductKernel, TileInputs, TileKernel, at_least_fp32, tile_kernel
from covey.models.forest import Forest
from covey.models.fused_variants import FUSED, FusedVariant, check_fused, precision_of

# A call has a fixed cost. So small subtrees share one masked tile up to this size, and one of twice that stays whole.
_MERGED_TOKENS = 128
_TILE_SIDE = {"cpu": 256, "cuda": 2048}  # of a tile whose scores or mask must be held


@dataclass(frozen=True)
class Tile:
    """Ranges of the layout. Keys from before the forest, which a cache holds, have places below 0."""

    queries: range
    keys: range
    forks: bool = False  # it spans several nodes, so some of its keys are not on some queries' paths


class ForestAttention:
    """The plan of a forest for its attention layers.

    start: the length of a prefix that every tree follows. There are then more keys than queries.
    """

    def __init__(self, forest: Forest, device: torch.device, start: int = 0) -> None:
        self.forest = forest
        self.device = device
        self.start = start
        self._plans: dict[tuple[int, int | None, bool, bool], list[Tile]] = {}
        self._rules: dict[tuple[int, int | None, bool], Tensor] = {}
        self._fused_plans: dict[tuple[int, int | None, bool], Plan] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if query.is_cuda and (variant := FusedVariant.of(layer, query, key, value)) and fused_works(variant):
            return self.attend_fused(layer, query, key, value)
        size = value.shape[-1]
        if query.is_cpu and size < query.shape[-1]:  # as in latent attention. A CPU's kernels take one size
            return self.attend(layer, query, key, F.pad(value, (0, query.shape[-1] - size)))[..., :size]
        if layer.softcap is None and not layer.dropout and (kernels := kernels_for(query, key, value)):
            whole = WholeForest(kernels, layer.scale, *self._rule_on_device(layer, past=len(key) - len(query)))
            return self._by(whole, layer, query, key, value)
        return self.attend_by_tiles(layer, query, key, value)

    def _rule(self, layer: Layer, past: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each key its subtree's end and its position, and for each query the first position that it sees."""
        ends = past + np.concatenate([np.full(past, len(self.forest)), self.forest.subtree_ends])
        positions = self.start + np.concatenate([np.arange(-past, 0), self.forest.positions])
        return ends, positions, layer.oldest_seen(positions[past:])

    def _rule_on_device(self, layer: Layer, past: int) -> tuple[Tensor, ...]:
        reach = (past, layer.window, layer.chunked)
        if reach not in self._rules:
            whole = np.concatenate(self._rule(layer, past), dtype=np.int32)
            self._rules[reach] = torch.from_numpy(whole).to(self.device, non_blocking=True)
        return self._rules[reach].split(past + len(self.forest))

    def attend_fused(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from covey.gpu.forest_attention import FusedForest

        past = len(key) - len(query)
        reach = (past, layer.window, layer.chunked)
        if reach not in self._fused_plans:
            self._fused_plans[reach] = Plan(*self._rule(layer, past), self.device)
        fused = FusedForest(self._fused_plans[reach], layer.scale, layer.softcap, precision_of(query.dtype))
        return self._by(fused, layer, query, key, value)

    def attend_by_tiles(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if key.dtype == torch.float32 and layer.softcap is None and layer.sinks is None:
            # A softmax ignores what all keys have in common. Pythia's have so much that scores reach 80,000, and the
            # rounding of such a log-sum-exp would put the gradient off by half.
            key = key - key.detach().mean(0)
        return self._by(_ByTiles(self.tiles, layer, tile_kernel(layer, query, value)), layer, query, key, value)

    def _by(self, way: "_Way", layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.both_ways and self._pictures:
            way = _ByTiles(self.tiles_ahead, layer, tile_kernel(layer, query, value), beside=way)
        return _Attention.apply(query, key, value, layer.sinks, way)

    @functools.cached_property
    def _pictures(self) -> list[range]:
        return self.forest.pictures()

    def tiles_ahead(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, small: bool, dropout_seed: int
    ) -> Iterator[tuple[slice, slice, TileInputs]]:
        """As `tiles`, for what the tokens of a picture see after them. No window limits that."""
        past = len(key) - len(query)
        side = _TILE_SIDE.get(self.device.type, 1024)
        for picture in self._pictures:
            for start in range(picture.start, picture.stop - 1, side):
                queries = slice(start, min(start + side, picture.stop - 1))
                keys = slice(past + start + 1, past + picture.stop)
                visible = query.new_ones(queries.stop - start, picture.stop - start - 1, dtype=torch.bool).triu()
                yield (
                    queries,
                    keys,
                    TileInputs(query[queries], key[keys], value[keys], visible, False, dropout_seed + start),
                )

    def tiles(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, small: bool, dropout_seed: int
    ) -> Iterator[tuple[slice, slice, TileInputs]]:
        """Each tile's place among the queries, its place among the keys, and its tensors."""
        past = len(key) - len(query)
        plan = (past, layer.window, layer.chunked, small)
        if plan not in self._plans:
            self._plans[plan] = [part for tile in self._whole_tiles(past) for part in self._cut(tile, layer, small)]
        for number, tile in enumerate(self._plans[plan]):
            queries = slice(tile.queries.start, tile.queries.stop)
            keys = slice(past + tile.keys.start, past + tile.keys.stop)
            masked = tile.forks or self._leaves_window(tile, layer)
            inputs = TileInputs(
                query[queries],
                key[keys],
                value[keys],
                visible=self._visible(queries, keys, layer, past) if masked else None,
                causal=not masked and tile.queries == tile.keys,
                dropout_seed=dropout_seed + number,
            )
            yield queries, keys, inputs

    def _whole_tiles(self, past: int) -> list[Tile]:
        tiles = [Tile(range(len(self.forest)), range(-past, 0))] if past else []
        merged: list[range] = []  # runs of whole subtrees
        for node in self.forest.nodes():
            if merged and node.start < merged[-1].stop:
                continue
            if node.subtree_end - node.start > 2 * _MERGED_TOKENS:
                own = range(node.start, node.end)
                tiles.append(Tile(own, own))
                if descendants := range(node.end, node.subtree_end):
                    tiles.append(Tile(descendants, own))
            elif merged and merged[-1].stop == node.start and node.subtree_end - merged[-1].start <= _MERGED_TOKENS:
                merged[-1] = range(merged[-1].start, node.subtree_end)
            else:
                merged.append(range(node.start, node.subtree_end))
        ends = self.forest.subtree_ends
        return tiles + [Tile(run, run, forks=bool((ends[run.start : run.stop] != run.stop).any())) for run in merged]

    def _cut(self, tile: Tile, layer: Layer, small: bool) -> list[Tile]:
        """The tile in parts of bounded size if need be, less those in which no query sees a key."""
        if not (small or self._leaves_window(tile, layer)):
            return [tile]
        side = _TILE_SIDE.get(self.device.type, 1024)
        parts = [
            Tile(tile.queries[row : row + side], tile.keys[column : column + side], tile.forks)
            for row in range(0, len(tile.queries), side)
            for column in range(0, len(tile.keys), side)
        ]
        return [
            part
            for part in parts
            if part.keys.start < part.queries.stop
            and self._oldest_seen(part, layer).min() <= self._positions(part.keys).max()
        ]

    def _positions(self, places: range) -> np.ndarray:
        if places.start < 0:
            return self.start + np.arange(places.start, places.stop)
        return self.start + self.forest.positions[places.start : places.stop]

    def _oldest_seen(self, tile: Tile, layer: Layer) -> np.ndarray:
        return layer.oldest_seen(self._positions(tile.queries))

    def _leaves_window(self, tile: Tile, layer: Layer) -> bool:
        return layer.window is not None and self._oldest_seen(tile, layer).max() > self._positions(tile.keys).min()

    def _visible(self, queries: slice, keys: slice, layer: Layer, past: int) -> Tensor:
        ends, positions, oldest = self._rule_on_device(layer, past)
        places = torch.arange(past + queries.start, past + queries.stop, device=self.device)[:, None]
        is_on_path = (torch.arange(keys.start, keys.stop, device=self.device) <= places) & (places < ends[keys])
        return is_on_path & (oldest[queries, None] <= positions[keys])


class _Way(Protocol):
    """One layer's attention. Beside the output it gives the log-sum-exp of each query's scores, [tokens, heads]."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sum: Tensor, d_out: Tensor
    ) -> tuple[Tensor, ...]: ...


class _ByTiles:
    """One layer's attention, as tiles that are merged by their log-sum-exps. beside: the way of all other keys."""

    def __init__(self, tiles: Callable[..., Any], layer: Layer, kernel: TileKernel, beside: _Way | None = None) -> None:
        self.layer = layer
        self.beside = beside
        self.kernel = kernel
        seed = int(torch.randint(1 << 62, ())) if layer.dropout else 0
        self.tiles = functools.partial(tiles, layer, small=isinstance(kernel, ProductKernel), dropout_seed=seed)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.beside:
            out, log_sum = map(at_least_fp32, self.beside.forward(query, key, value, sinks))
        else:
            out = at_least_fp32(query.new_zeros(*query.shape[:2], value.shape[-1]))
            log_sum = out.new_full(query.shape[:2], -torch.inf)
            if sinks is not None:  # a tile of one key, whose output is zero
                log_sum.copy_(sinks)
        # A kernel takes a query with no finite score for one that sees no key, which would hide the fault.
        nan_unless_finite = 0 * (query.sum(-1, dtype=log_sum.dtype) + key.sum(dtype=log_sum.dtype))
        log_sum += nan_unless_finite
        for queries, _, tile in self.tiles(query, key, value):
            tile_out, tile_log_sum = self.kernel.forward(self.layer, tile)
            log_sum[queries] = torch.logaddexp(log_sum[queries], tile_log_sum)
            share = (tile_log_sum - log_sum[queries]).exp()
            out[queries].lerp_(at_least_fp32(tile_out), share[..., None])
        return out.to(query.dtype), log_sum

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sum: Tensor, d_out: Tensor
    ) -> tuple[Tensor, ...]:
        if self.beside:
            d_query, d_key, d_value = map(at_least_fp32, self.beside.backward(query, key, value, out, log_sum, d_out))
        else:
            d_query, d_key, d_value = (log_sum.new_zeros(x.shape) for x in (query, key, value))
        for queries, keys, tile in self.tiles(query, key, value):
            grads = self.kernel.backward(self.layer, tile, out[queries], log_sum[queries], d_out[queries])
            for total, grad in zip((d_query[queries], d_key[keys], d_value[keys]), grads, strict=True):
                total += grad
        return d_query, d_key, d_value


class _Attention(torch.autograd.Function):
    """It keeps the output and its log-sum-exp, and the backward pass computes the weights again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, way: _Way) -> Tensor:
        ctx.way = way
        with torch.autocast(query.device.type, enabled=False):
            out, log_sum = way.forward(query, key, value, sinks)
        ctx.save_for_backward(query, key, value, sinks, out, log_sum)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out, log_sum = ctx.saved_tensors
        with torch.autocast(query.device.type, enabled=False):
            grads = ctx.way.backward(query, key, value, out, log_sum, d_out)
        d_sinks = None
        if sinks is not None:
            d_sinks = -((sinks - log_sum).exp() * (at_least_fp32(d_out) * out).sum(-1)).sum(0)
        return *grads, d_sinks, None


@functools.cache
def fused_works(variant: FusedVariant) -> bool:
    return trials.passes(FUSED, lambda: check_fused(variant, ForestAttention))
