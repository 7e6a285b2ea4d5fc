"""Building, checking and calling the kernels. Each is built once per process, in under a second, for any shapes."""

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
from covey.models.attention import Layer, dense
from covey.sampling.cache import LayerCache

_MOST_ROWS = 64  # past this BLAS is as fast
_FAILURES = (OSError, subprocess.CalledProcessError, AssertionError)


def _build(name: str, pointers: int, integers: int, floats: int, *flags: str) -> Any:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source, library = Path(__file__).with_name(f"{name}.c"), Path(folder) / f"{name}.so"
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
        x, (outputs, size) = x.contiguous(), weight.shape
        out = x.new_empty((*x.shape[:-1], outputs))
        pointers = x.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr(), out.data_ptr()
        kernel(*pointers, x.numel() // size, outputs, size, torch.get_num_threads())
        return out

    try:
        kernel, sample = _build("linear", 4, 4, 0), _random((37, 19), (23, 19), (23,))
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


@functools.cache
def attention_kernel(size: int) -> Callable[..., Tensor] | None:
    """For fp32 heads of that size, if there is a compiler and the size is whole vectors."""

    def call(layer: Layer, new: tuple[Tensor, Tensor, Tensor], store: LayerCache, *places: Tensor) -> Tensor:
        query, key, value = (x.contiguous() for x in new)
        out = torch.empty_like(query)
        tensors = (query, key, value, out, store.prompt_keys, store.prompt_values, store.keys, store.values, *places)
        sizes = (
            *query.shape[:2],
            key.shape[1],
            store.prompt_keys.shape[2],
            store.keys.shape[2],
            layer.window or 1 << 30,
        )
        kernel(*[x.data_ptr() for x in tensors], *sizes, torch.get_num_threads(), layer.scale, layer.softcap or 0.0)
        return out

    try:
        kernel, layer = _build("attend", 11, 7, 2, f"-DSIZE={size}"), Layer(torch.nn.Identity(), size**-0.5)
        query, key, value, *held = _random((1, 4, size), *[(1, 2, size)] * 2, *[(1, 2, 70, size)] * 4)
        out = call(layer, (query, key, value), LayerCache(*held), *torch.tensor([[0], [70], [69]]))
        keys, values = (torch.cat(held[i::2], 2)[0].transpose(0, 1) for i in (0, 1))
        torch.testing.assert_close(out, dense(layer, query, keys, values, torch.tensor([[True]])), atol=1e-5, rtol=0)
    except _FAILURES:
        return None
    return call
