"""A decode step's attention to the pages: the plain way, and the choice of a kernel that is held to it."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey import trials
from covey.generate import cpu_decode
from covey.generate.pages import PAGE, LayerPages
from covey.generate.parts import Table
from covey.models.attention import Layer
from covey.models.attention_tiles import at_least_fp32

Kernel = Callable[[Layer, Tensor, Tensor, Tensor, LayerPages, Table, Tensor], Tensor]
"""(layer, query, key, value, store, table, positions): stores each row's new key and value, then attends."""
KernelFinder = Callable[[Tensor, Tensor, Tensor], Kernel]
"""From a layer's query, key and value."""


def by_gathering(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, store: LayerPages, table: Table, positions: Tensor
) -> Tensor:
    """Plain torch, with scores in fp32. It copies each row's pages, for one layer at a time."""
    pages = table.pages
    store.write_newest(pages, positions, key, value)
    held = torch.arange(pages.shape[1] * PAGE, device=pages.device)
    hidden = (held > positions[:, None]) | (held < layer.oldest_seen(positions)[:, None])
    with torch.autocast(query.device.type, enabled=False):
        grouped = at_least_fp32(query).unflatten(1, (key.shape[1], -1))  # [rows, key heads, group, head size]
        products = grouped[:, None] @ at_least_fp32(store.keys[pages])  # [rows, pages, key heads, group, PAGE]
        scores = layer.scores(products.permute(0, 2, 3, 1, 4).flatten(3))
        scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
        weights = scores.softmax(-1)
        if layer.sinks is not None:
            weights *= (scores.logsumexp(-1) - layer.sinks.view(scores.shape[1:3])).sigmoid()[..., None]
        by_page = weights.unflatten(3, (-1, PAGE)).permute(0, 3, 1, 2, 4)
        return (by_page @ at_least_fp32(store.values[pages])).sum(1).flatten(1, 2).to(query.dtype)


def plain_kernel(query: Tensor, key: Tensor, value: Tensor) -> Kernel:
    return by_gathering


def fastest_kernel(query: Tensor, key: Tensor, value: Tensor) -> Kernel:
    return _fastest(query.device, query.dtype, query.shape[1] // key.shape[1], query.shape[2], value.shape[2])


@functools.cache
def _fastest(device: torch.device, dtype: torch.dtype, group: int, size: int, value_size: int) -> Kernel:
    kernel: Kernel | None = None
    if device.type == "cpu":
        kernel = cpu_decode.attention_kernel(dtype, group, size, value_size)
    elif device.type == "cuda" and dtype != torch.float64:
        kernel = by_triton
    shape = (group, size, value_size)
    if kernel and trials.passes("Fused decode attention", lambda: check_kernel(kernel, device, dtype, *shape)):
        return kernel
    return by_gathering


def by_triton(*arguments: Any) -> Tensor:
    from covey.gpu.decode_attention import attend

    return attend(*arguments)


def check_kernel(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, group: int, size: int, value_size: int
) -> None:
    """Raises unless the kernel's output, and what it stores, are those of `by_gathering` in fp64."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    def results(way: Kernel, layer: Layer, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        query, key, value, *cache = (x.to(device, dtype, copy=True) for x in tensors)
        store = LayerPages(*cache)
        layer = replace(layer, sinks=None if layer.sinks is None else layer.sinks.to(device, dtype))
        out = way(layer, query, key, value, store, Table.of(pages, device, in_parts=True), positions.to(device))
        return [x.cpu().double() for x in (out, store.keys, store.values)]

    # Three rows share a page, two of them another, and one is long enough to be cut.
    pages = np.zeros((4, 12), dtype=np.int64)
    for row, own in zip(pages, ([3, 1, 7, 2, 8, *range(10, 17)], [3, 1, 4], [3, 6], [5]), strict=True):
        row[: len(own)] = own
    positions = torch.tensor([11 * PAGE + 5, 2 * PAGE + 1, PAGE, 0])
    new = random(4, 2 * group, size), random(4, 2, size), random(4, 2, value_size)
    tensors = *new, random(17, 2, size, PAGE), random(17, 2, PAGE, value_size)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    kinds: list[dict[str, Any]] = [
        {},
        {"window": PAGE + 3, "softcap": 2.0},
        {"window": 2 * PAGE - 3, "chunked": True, "sinks": 2 * random(2 * group)},
    ]
    for kind in kinds:
        layer = Layer(torch.nn.Identity(), size**-0.5, **kind)
        exact = results(by_gathering, layer, torch.device("cpu"), torch.float64)
        torch.testing.assert_close(results(kernel, layer, device, dtype), exact, atol=tolerance, rtol=tolerance)
