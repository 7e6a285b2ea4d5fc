"""Large matrix products, by the faster of torch's two libraries.

Torch gives fp32 products to MKL, which uses AVX-512 only on Intel's CPUs. oneDNN uses it on any. The choice goes by the
CPU and never by a timing, so that a run repeats to the bit.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_BLOCK = 4096  # oneDNN makes a new result, and a copy of a transposed factor. This many rows or columns at a time
_MKL_COLUMNS = 768  # on AMD's CPUs MKL loses a fifth of its rate on a result as wide as a vocabulary


@functools.cache
def has_matrix_unit() -> bool:
    """Torch's own products in bf16 then outrun any kernel of vectors."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def suits_vectors(dtype: torch.dtype) -> bool:
    """Whether Covey's kernels of vectors are the faster way to multiply numbers of this type."""
    return dtype == torch.float32 or (dtype == torch.bfloat16 and not has_matrix_unit())


def are_plain_fp32(*tensors: Tensor) -> bool:
    """On the CPU, and of no subclass whose own code a kernel would pass over."""
    return all(type(x) in (Tensor, nn.Parameter) and x.dtype is torch.float32 and x.is_cpu for x in tensors)


@functools.cache
def is_mkl_on_amd() -> bool:
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


@functools.cache
def prefers_onednn() -> bool:
    return (
        is_mkl_on_amd() and torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx512_f"))
    )


def suits_onednn(*tensors: Tensor) -> bool:
    if not are_plain_fp32(*tensors) or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    return prefers_onednn() and bool(torch.backends.mkldnn.enabled) and all(x.numel() for x in tensors)


def _by_onednn(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.contiguous()  # oneDNN would not heed its strides
    return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")


def multiply(a: Tensor, b: Tensor, total: Tensor, add: bool = False) -> Tensor:
    """Writes a @ b to `total`, or adds it. Any side may be as long as a vocabulary. It has no gradient."""
    if not suits_onednn(a, b):
        return total.addmm_(a, b) if add else _by_torch(a, b, total)
    for rows, columns, inner in itertools.product(*(_blocks(n, _BLOCK) for n in (*total.shape, len(b)))):
        part = _by_onednn(a[rows, inner], b[inner, columns])
        if add or inner.start:
            total[rows, columns] += part
        else:
            total[rows, columns] = part
    return total


def _by_torch(a: Tensor, b: Tensor, total: Tensor) -> Tensor:
    if not (b.shape[1] > _BLOCK and are_plain_fp32(a, b) and is_mkl_on_amd()):
        return torch.mm(a, b, out=total)
    for columns in _blocks(b.shape[1], _MKL_COLUMNS):
        torch.mm(a, b[:, columns], out=total[:, columns])
    return total


def _blocks(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, of two matrices. It has no gradient."""
    if suits_onednn(a, b):
        return _by_onednn(a, b, bias)
    return a @ b if bias is None else torch.addmm(bias, a, b)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    is_transposed: bool = False,
    shortcut: Callable[[Tensor], Tensor | None] | None = None,
) -> Tensor:
    """A linear layer, with its gradient, by `product`. weight: [out, in], or if `is_transposed` [in, out].

    shortcut: is given x as a matrix, and may know the output.
    """
    out = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias, is_transposed, shortcut)
    return out.view(*x.shape[:-1], out.shape[1])  # a view made inside `_Linear` could not be changed in place


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool, shortcut: Any) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.is_transposed = is_transposed
        known = shortcut(x) if shortcut else None
        return product(x, weight if is_transposed else weight.T, bias) if known is None else known

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_x = d_weight = d_bias = None
        if ctx.needs_input_grad[0]:
            d_x = product(d_out, weight.T if ctx.is_transposed else weight)
        if ctx.needs_input_grad[1]:
            d_weight = product(x.T, d_out) if ctx.is_transposed else product(d_out.T, x)
        if ctx.needs_input_grad[2]:
            d_bias = d_out.sum(0)
        return d_x, d_weight, d_bias, None, None


def has_instructions_for(dtype: torch.dtype) -> bool:
    """Without them, products in half precision are far slower than in fp32."""
    names = {
        torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
        torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
    }
    return dtype not in names or any(map(torch.cpu.get_capabilities().get, names[dtype]))
