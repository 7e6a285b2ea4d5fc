"""Building and calling the kernels. Each is built at first use, in under a second."""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from covey.console import log
from covey.generate.pages import PAGE, LayerPages
from covey.models.attention import Layer

_MOST_ROWS = 64  # past this BLAS is as fast
_FAILURES = (OSError, subprocess.CalledProcessError, AssertionError)


def _build(name: str, pointers: int, integers: int, floats: int, *flags: str) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source = Path(__file__).with_name(f"{name}.c")
        library = Path(folder) / f"{name}.so"
        flags += ("-O3", "-march=native", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC")
        subprocess.run(
            [os.environ.get("CC", "cc"), *flags, source, "-o", library, "-lm"], check=True, capture_output=True
        )
        kernel = getattr(ctypes.CDLL(str(library)), name)
    kernel.argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers + [ctypes.c_float] * floats
    return kernel


def _random(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes]


def _linear_by_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The operand order that BLAS does best with."""
    out = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
    return out if bias is None else out.add_(bias)


@functools.cache
def _linear_kernel() -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    def call(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous()
        outputs, size = weight.shape
        out = x.new_empty((*x.shape[:-1], outputs))
        pointers = x.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr(), out.data_ptr()
        kernel(*pointers, x.numel() // size, outputs, size, torch.get_num_threads())
        return out

    try:
        kernel = _build("linear", 4, 4, 0)
        sample = _random((37, 19), (23, 19), (23,))
        torch.testing.assert_close(call(*sample), F.linear(*sample), atol=1e-4, rtol=0)
    except _FAILURES:
        log.info("Sampling does without Covey's CPU kernels, which need a C compiler with OpenMP. It is slower.")
        return _linear_by_torch
    return call


def linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """weight and bias: contiguous fp32."""
    size = weight.shape[1]
    if x.dtype is torch.float32 and x.shape[-1] == size and 0 < x.numel() <= _MOST_ROWS * size:
        return _linear_kernel()(x, weight, bias)
    return F.linear(x, weight, bias)


def attention_kernel(dtype: torch.dtype, group: int, size: int, value_size: int) -> Callable[..., Tensor] | None:
    """For fp32 or bf16, if there is a compiler and a head is whole vectors. group: query heads for each key head."""
    if dtype not in (torch.float32, torch.bfloat16):
        return None
    together = max(count for count in range(1, 5) if group % count == 0)
    constants = {"PAGE": PAGE, "SIZE": size, "VALUE_SIZE": value_size, "GROUP": group, "HEADS": together}
    constants["BF16"] = int(dtype == torch.bfloat16)
    try:
        kernel = _build("attend", 9, 6, 2, *(f"-D{name}={value}" for name, value in constants.items()))
    except _FAILURES:
        return None

    def call(
        layer: Layer, query: Tensor, key: Tensor, value: Tensor, store: LayerPages, table: Tensor, positions: Tensor
    ) -> Tensor:
        query = query.contiguous()
        key = key.contiguous()
        value = value.contiguous()
        out = query.new_empty((*query.shape[:2], value_size), dtype=torch.float32)
        sinks = None if layer.sinks is None else layer.sinks.float().contiguous()
        tensors = (query, key, value, out, store.keys, store.values, table, positions, sinks)
        sizes = (
            len(query),
            key.shape[1],
            table.shape[1],
            layer.window or 1 << 30,
            layer.chunked,
            torch.get_num_threads(),
        )
        kernel(*[None if x is None else x.data_ptr() for x in tensors], *sizes, layer.scale, layer.softcap or 0.0)
        return out.to(dtype)

    return call
