"""A decode step's attention to the pages: the plain way, and the choice of a kernel that is held to it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covey.console import log
from covey.generate import cpu_decode
from covey.generate.pages import PAGE, LayerPages
from covey.models.attention import Layer
from covey.models.attention_tiles import at_least_fp32

Kernel = Callable[[Layer, Tensor, Tensor, Tensor, LayerPages, Tensor, Tensor], Tensor]
"""(layer, query, key, value, store, table, positions): stores each row's new key and value, then attends."""
KernelFinder = Callable[[Tensor, Tensor, Tensor], Kernel]
"""From a layer's query, key and value."""


def by_gathering(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, store: LayerPages, table: Tensor, positions: Tensor
) -> Tensor:
    """Plain torch, with scores in fp32. It copies each row's pages, for one layer at a time."""
    store.write_newest(table, positions, key, value)
    held = torch.arange(table.shape[1] * PAGE, device=table.device)
    hidden = (held > positions[:, None]) | (held < layer.oldest_seen(positions)[:, None])
    with torch.autocast(query.device.type, enabled=False):
        grouped = at_least_fp32(query).unflatten(1, (key.shape[1], -1))  # [rows, key heads, group, head size]
        products = grouped[:, None] @ at_least_fp32(store.keys[table])  # [rows, pages, key heads, group, PAGE]
        scores = layer.scores(products.permute(0, 2, 3, 1, 4).flatten(3))
        scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
        weights = scores.softmax(-1)
        if layer.sinks is not None:
            weights *= (scores.logsumexp(-1) - layer.sinks.view(scores.shape[1:3])).sigmoid()[..., None]
        by_page = weights.unflatten(3, (-1, PAGE)).permute(0, 3, 1, 2, 4)
        return (by_page @ at_least_fp32(store.values[table])).sum(1).flatten(1, 2).to(query.dtype)


def plain_kernel(query: Tensor, key: Tensor, value: Tensor) -> Kernel:
    return by_gathering


def fastest_kernel(query: Tensor, key: Tensor, value: Tensor) -> Kernel:
    return _fastest(query.device, query.dtype, query.shape[1] // key.shape[1], query.shape[2], value.shape[2])


@functools.cache
def _fastest(device: torch.device, dtype: torch.dtype, group: int, size: int, value_size: int) -> Kernel:
    try:
        kernel = None
        if device.type == "cpu":
            kernel = cpu_decode.attention_kernel(dtype, group, size, value_size)
        elif device.type == "cuda":
            from covey.generate.triton_decode import attend as kernel
        if kernel is not None:
            check_kernel(kernel, device, dtype, group, size, value_size)
            return kernel
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning(f"Fused decode attention failed its check, so a slower way is used: {error}")
    return by_gathering


def check_kernel(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, group: int, size: int, value_size: int
) -> None:
    """Raises unless the kernel's output, and what it stores, are those of `by_gathering`."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    new = random(3, 2 * group, size), random(3, 2, size), random(3, 2, value_size)
    keys = random(9, 2, size, PAGE)
    values = random(9, 2, PAGE, value_size)
    table = torch.tensor([[3, 1, 7, 2, 8], [3, 4, 0, 0, 0], [5, 0, 0, 0, 0]], device=device)
    positions = torch.tensor([4 * PAGE + 5, PAGE, 0], device=device)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    kinds: list[dict[str, Any]] = [
        {},
        {"window": PAGE + 3, "softcap": 2.0},
        {"window": 2 * PAGE - 3, "chunked": True, "sinks": 2 * random(2 * group)},
    ]
    for kind in kinds:
        layer = Layer(torch.nn.Identity(), size**-0.5, **kind)
        results = []
        for candidate in (kernel, by_gathering):
            store = LayerPages(keys.clone(), values.clone())
            results.append((candidate(layer, *new, store, table, positions), store.keys, store.values))
        torch.testing.assert_close(results[0], results[1], atol=tolerance, rtol=tolerance)
