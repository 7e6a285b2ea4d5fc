"""Decode attention on a CPU, by `cpu/decode_attention.c`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from covey.cpu.build import Kernel, library
from covey.generate.pages import PAGE, LayerPages
from covey.generate.parts import Table
from covey.models.attention import Layer


@dataclass(frozen=True)
class CpuAttention:
    """A `Kernel` of paged_attention.py. Rows past the last position are skipped, and their output is not written."""

    kernel: Kernel

    def __call__(
        self,
        layer: Layer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        store: LayerPages,
        table: Table,
        positions: Tensor,
    ) -> Tensor:
        new = [x.contiguous() for x in (query, key, value)]
        out = query.new_empty(*query.shape[:2], value.shape[2])
        sinks = None if layer.sinks is None else layer.sinks.float().contiguous()
        sizes = key.shape[1], layer.window or 1 << 30, layer.chunked, torch.get_num_threads()
        of_step = self.of_step(store, table, positions).values()
        self.kernel(*new, out, sinks, *of_step, *sizes, layer.scale, layer.softcap or 0.0)
        return out

    @staticmethod
    def of_step(store: LayerPages, table: Table, positions: Tensor) -> dict[str, int]:
        """The C function's arguments that change from one step to the next."""
        return {
            "keys": store.keys.data_ptr(),
            "values": store.values.data_ptr(),
            "table": table.pages.data_ptr(),
            "positions": positions.data_ptr(),
            "rows": len(positions),
            "width": table.pages.shape[1],
        }


def attention_kernel(dtype: torch.dtype, group: int, size: int, value_size: int) -> CpuAttention | None:
    """For fp32 or bf16, if there is a compiler and a head is whole vectors. group: query heads for each key head."""
    if dtype not in (torch.float32, torch.bfloat16) or size % 16 or value_size % 16:
        return None
    together = max(count for count in range(1, 5) if group % count == 0)
    is_bf16 = int(dtype == torch.bfloat16)
    kernels = library(
        "decode_attention", PAGE=PAGE, SIZE=size, VALUE_SIZE=value_size, GROUP=group, HEADS=together, BF16=is_bf16
    )
    return None if kernels is None else CpuAttention(kernels.attend)
