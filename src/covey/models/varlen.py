"""A forest's attention by variable-length flash attention, whose causal mask lines the last query up with the last key.

The kernel knows only flat sequences. So each leaf is one: its queries are the tokens that it adds to the forest, and
its keys a copy of its whole path. That is far more keys than the forest has, so a call takes a bounded number.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from covey.models.attention import Layer
from covey.models.forest import Forest

_KEYS_PER_CALL = 1 << 17  # unless one path is longer


@dataclass(frozen=True)
class VarlenCall:
    """Some consecutive leaves."""

    queries: int
    keys: Tensor  # their places
    extents: tuple[Tensor, Tensor, int, int]  # the sequences' edges among the queries and the keys, and the longest

    def __call__(
        self, kernel: Callable[..., Tensor], layer: Layer, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        window = (-1 if layer.window is None else layer.window - 1, 0)
        inputs = query.contiguous(), key.index_select(0, self.keys), value.index_select(0, self.keys)
        return kernel(*inputs, *self.extents, scale=layer.scale, window_size=window, enable_gqa=True)


def plan_calls(forest: Forest, past: int, device: torch.device) -> list[VarlenCall]:
    """past: how many keys come before the forest's, as a prefix of every tree."""
    leaf_ends = np.unique(forest.subtree_ends).tolist()
    calls: list[list[tuple[int, np.ndarray]]] = []  # each leaf's count of queries, and its path
    room = 0
    path = np.arange(past)
    for start, end in itertools.pairwise([0, *leaf_ends]):
        path = np.concatenate([path[: past + forest.positions[start]], past + np.arange(start, end)])
        if len(path) > room:
            calls.append([])
            room = _KEYS_PER_CALL
        calls[-1].append((end - start, path))
        room -= len(path)
    return [_call(leaves, device) for leaves in calls]


def _call(leaves: list[tuple[int, np.ndarray]], device: torch.device) -> VarlenCall:
    def edges(counts: list[int]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)

    query_counts = [count for count, _ in leaves]
    key_counts = [len(path) for _, path in leaves]
    keys = torch.as_tensor(np.concatenate([path for _, path in leaves]), device=device)
    extents = (edges(query_counts), edges(key_counts), max(query_counts), max(key_counts))
    return VarlenCall(sum(query_counts), keys, extents)


def attend_by_calls(
    calls: list[VarlenCall], kernel: Callable[..., Tensor], layer: Layer, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """With several calls, the copies of the keys are made again in the backward pass and not kept."""
    if len(calls) == 1:
        return calls[0](kernel, layer, query, key, value)
    outputs = [
        checkpoint(functools.partial(call, kernel, layer), queries, key, value, use_reentrant=False)
        for call, queries in zip(calls, query.split([call.queries for call in calls]), strict=True)
    ]
    return torch.cat(outputs)
