"""Decode attention on a CPU, by `cpu/decode_attention.c`."""

from collections.abc import Callable

import torch
from torch import Tensor

from covey.cpu.build import library
from covey.generate.pages import PAGE, LayerPages
from covey.generate.parts import Table
from covey.models.attention import Layer


def attention_kernel(dtype: torch.dtype, group: int, size: int, value_size: int) -> Callable[..., Tensor] | None:
    """For fp32 or bf16, if there is a compiler and a head is whole vectors. group: query heads for each key head."""
    if dtype not in (torch.float32, torch.bfloat16) or size % 16 or value_size % 16:
        return None
    together = max(count for count in range(1, 5) if group % count == 0)
    is_bf16 = int(dtype == torch.bfloat16)
    kernels = library(
        "decode_attention", PAGE=PAGE, SIZE=size, VALUE_SIZE=value_size, GROUP=group, HEADS=together, BF16=is_bf16
    )
    if kernels is None:
        return None

    def call(
        layer: Layer, query: Tensor, key: Tensor, value: Tensor, store: LayerPages, table: Table, positions: Tensor
    ) -> Tensor:
        query = query.contiguous()
        key = key.contiguous()
        value = value.contiguous()
        rows, heads, _ = query.shape
        out = query.new_empty(rows, heads, value_size, dtype=torch.float32)
        sinks = None if layer.sinks is None else layer.sinks.float().contiguous()
        tensors = (query, key, value, out, store.keys, store.values, table.pages, positions, sinks)
        width = table.pages.shape[1]
        sizes = rows, heads // group, width, layer.window or 1 << 30, layer.chunked, torch.get_num_threads()
        kernels.attend(*tensors, *sizes, layer.scale, layer.softcap or 0.0)
        return out.to(dtype) if is_bf16 else out

    return call
