"""The small operations around a layer's products, each as one Triton launch that computes in fp32.

This is `Kernels` of models/blocks.py. An input may be a strided view, such as some columns of a wider product.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.strides import by_rows, rows_of

TYPES = (torch.float32, torch.bfloat16, torch.float16)
WIDEST = 16384  # a norm's row lies in registers

_TILE = 2048  # numbers that a program takes, unless one row has more
_RUNS = 1024  # programs that each sum a share of a norm's weight gradient


@triton.jit
def _starts(row: tl.tensor, inner: int, outer_stride: int, inner_stride: int) -> tl.tensor:
    """As `Rows` describes them."""
    return (row // inner).to(tl.int64) * outer_stride + (row % inner).to(tl.int64) * inner_stride


@triton.jit
def _load(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=mask, other=0).to(tl.float32)


@triton.jit
def _inverse_rms(x: tl.tensor, size: int, eps: float) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / size + eps)[:, None]


@triton.jit(do_not_specialize=["rows", "inner"])
def norm_kernel(
    x: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    twin: tl.tensor,
    rows: int,
    inner: int,
    outer_stride: int,
    inner_stride: int,
    size: int,
    offset: float,
    eps: float,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    mask = (row < rows) & (column < size)
    dense = row.to(tl.int64) * size + column
    values = _load(x + _starts(row, inner, outer_stride, inner_stride) + column, mask)
    gain = offset + _load(weight + column, column < size)
    if branch is not None:
        rounded = (values + _load(branch + dense, mask)).to(total.dtype.element_ty)
        tl.store(total + dense, rounded, mask=mask)
        values = rounded.to(tl.float32)
    normed = values * _inverse_rms(values, size, eps) * gain
    tl.store(out + dense, normed, mask=mask)
    if twin is not None:
        tl.store(twin + dense, normed, mask=mask)


@triton.jit(do_not_specialize=["rows", "inner"])
def norm_backward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    d_first: tl.tensor,
    d_second: tl.tensor,
    d_third: tl.tensor,
    d_x: tl.tensor,
    d_weights: tl.tensor,
    rows: int,
    inner: int,
    outer_stride: int,
    inner_stride: int,
    size: int,
    offset: float,
    eps: float,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH)[None, :]
    gain = offset + _load(weight + column, column < size)
    d_gain = tl.zeros([ROWS, WIDTH], tl.float32)
    start = tl.program_id(0) * ROWS
    while start < rows:
        row = start + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & (column < size)
        dense = row.to(tl.int64) * size + column
        values = _load(x + _starts(row, inner, outer_stride, inner_stride) + column, mask)
        d_out = _load(d_first + dense, mask)
        if d_second is not None:
            d_out += _load(d_second + dense, mask)
        if d_third is not None:
            d_out += _load(d_third + dense, mask)
        scale = tl.where(row < rows, _inverse_rms(values, size, eps), 0)  # with no eps, a spare row's is infinite
        normed = values * scale
        along = tl.sum(d_out * gain * normed, 1)[:, None] / size  # the gradient's part along x, which the norm removes
        tl.store(d_x + dense, scale * (d_out * gain - normed * along), mask=mask)
        d_gain += d_out * normed
        start += tl.num_programs(0) * ROWS
    if d_weights is not None:
        tl.store(d_weights + tl.program_id(0) * size + column, tl.sum(d_gain, 0)[None, :], mask=column < size)


@triton.jit(do_not_specialize=["rows"])
def gated_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    d_out: tl.tensor,
    out: tl.tensor,
    d_up: tl.tensor,
    rows: int,
    gate_stride: int,
    up_stride: int,
    size: int,
    linear: float,
    cubic: float,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Given `d_out` it goes backward, and `out` is the gate's gradient."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    mask = (row < rows) & (column < size)
    dense = row * size + column
    x = _load(gate + row * gate_stride + column, mask)
    factor = _load(up + row * up_stride + column, mask)
    opened = tl.sigmoid(x * (linear + cubic * x * x))
    if d_out is None:
        tl.store(out + dense, x * opened * factor, mask=mask)
    else:
        upstream = _load(d_out + dense, mask)
        slope = opened * (1 + x * (1 - opened) * (linear + 3 * cubic * x * x))
        tl.store(out + dense, upstream * factor * slope, mask=mask)
        tl.store(d_up + dense, upstream * x * opened, mask=mask)


@triton.jit
def _rotate(
    x: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    row: tl.tensor,
    tokens: int,
    heads: int,
    token_stride: int,
    head_stride: int,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BACK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH)[None, :]
    token = row // heads
    mask = (token < tokens) & (column < HALF)
    source = x + _starts(row, heads, token_stride, head_stride) + column
    target = out + row.to(tl.int64) * SIZE + column
    angle = token.to(tl.int64) * (2 * HALF) + column
    first = _load(source, mask)
    second = _load(source + HALF, mask)
    first_sin = _load(sin + angle, mask)
    second_sin = _load(sin + angle + HALF, mask)
    if BACK:
        first_sin, second_sin = -second_sin, -first_sin
    tl.store(target, first * _load(cos + angle, mask) - second * first_sin, mask=mask)
    tl.store(target + HALF, second * _load(cos + angle + HALF, mask) + first * second_sin, mask=mask)
    for start in tl.static_range(2 * HALF, SIZE, WIDTH):
        unturned = (token < tokens) & (start + column < SIZE)
        tl.store(target + start, _load(source + start, unturned), mask=unturned)


@triton.jit(do_not_specialize=["tokens"])
def rotate_kernel(
    query: tl.tensor,
    key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_out: tl.tensor,
    key_out: tl.tensor,
    tokens: int,
    query_token_stride: int,
    query_head_stride: int,
    key_token_stride: int,
    key_head_stride: int,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BACK: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A row is one head of one token. The first programs take the query's rows, and the others the key's."""
    start = tl.program_id(0) * ROWS
    query_end = tl.cdiv(tokens * HEADS, ROWS) * ROWS
    row = start + tl.arange(0, ROWS)[:, None]
    if start < query_end:
        _rotate(
            query, query_out, cos, sin, row,
            tokens, HEADS, query_token_stride, query_head_stride, SIZE, HALF, BACK, WIDTH,
        )  # fmt: skip
    else:
        _rotate(
            key, key_out, cos, sin, row - query_end,
            tokens, KEY_HEADS, key_token_stride, key_head_stride, SIZE, HALF, BACK, WIDTH,
        )  # fmt: skip


class _Tile(NamedTuple):
    """What one program takes. It follows from a row's size alone, so no row's result depends on the others."""

    rows: int
    width: int

    @classmethod
    def of(cls, size: int, numbers: int = _TILE) -> "_Tile":
        width = triton.next_power_of_2(size)
        return cls(max(1, numbers // width), width)

    @property
    def warps(self) -> int:
        return min(self.rows * self.width // 256, 16)  # 8 numbers for a thread: one load of 16 bytes

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, self.rows, self.width, num_warps=self.warps)


def norm(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor,
    total: Tensor | None,
    out: Tensor,
    twin: Tensor | None,
    offset: float,
    eps: float,
) -> None:
    x, layout = rows_of(x)
    tile = _Tile.of(layout.size)
    grid = (triton.cdiv(layout.rows, tile.rows),)
    tile.launch(norm_kernel, grid, x, branch, weight, total, out, twin, *layout, offset, eps)


def norm_backward(
    x: Tensor, weight: Tensor, d_outs: Sequence[Tensor | None], d_x: Tensor, trains: bool, offset: float, eps: float
) -> Tensor | None:
    x, layout = rows_of(x)
    tile = _Tile.of(layout.size)
    runs = min(triton.cdiv(layout.rows, tile.rows), _RUNS)
    d_weights = x.new_empty(runs, layout.size, dtype=torch.float32) if trains else None
    tile.launch(norm_backward_kernel, (runs,), x, weight, *d_outs, d_x, d_weights, *layout, offset, eps)
    return d_weights


def gated(
    gate: Tensor, up: Tensor, d_out: Tensor | None, out: Tensor, d_up: Tensor | None, linear: float, cubic: float
) -> None:
    gate = by_rows(gate, -1)
    up = by_rows(up, -1)
    rows, size = gate.shape
    tile = _Tile.of(min(size, _TILE // 2))
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(size, tile.width)
    tile.launch(gated_kernel, grid, gate, up, d_out, out, d_up, rows, gate.stride(0), up.stride(0), size, linear, cubic)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, outs: Sequence[Tensor], back: bool) -> None:
    _, heads, tokens, size = query.shape
    key_heads = key.shape[1]
    half = cos.shape[2] // 2
    tile = _Tile.of(max(half, 16), _TILE // 2)
    grid = (triton.cdiv(tokens * heads, tile.rows) + triton.cdiv(tokens * key_heads, tile.rows),)
    strides = query.stride(2), query.stride(1), key.stride(2), key.stride(1)
    tile.launch(rotate_kernel, grid, query, key, cos, sin, *outs, tokens, *strides, heads, key_heads, size, half, back)
