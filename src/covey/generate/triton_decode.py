"""Paged decode attention as one Triton kernel. It reads each row's true length, so a graph need not know it."""

import triton
import triton.language as tl
from torch import Tensor

from covey.generate.pages import PAGE, LayerPages
from covey.models.attention import Layer


@triton.jit
def decode_kernel(
    queries: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    heads: int,
    key_heads: int,
    table_width: int,
    window: int,
    scale: float,
    cap: float,
    CAPPED: tl.constexpr,
    CHUNKED: tl.constexpr,
    SINKS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    key_head = head // (heads // key_heads)
    dims = tl.arange(0, WIDTH)
    here = row * heads + head
    query = tl.load(queries + here * SIZE + dims, mask=dims < SIZE, other=0).to(tl.float32) * scale
    end = tl.load(positions + row) + 1
    first = (end - 1) // window * window if CHUNKED else tl.maximum(end - window, 0)

    top = tl.full([], -1e30, tl.float32)
    total = tl.zeros([], tl.float32)
    if SINKS:
        top = tl.load(sinks + head).to(tl.float32)
        total += 1
    mixed = tl.zeros([WIDTH], tl.float32)
    for start in range(first, end, BLOCK):
        at = start + tl.arange(0, BLOCK)
        pages = tl.load(table + row * table_width + at // PAGE, at < end, 0)
        base = ((pages * key_heads + key_head) * PAGE)[:, None]
        offset = (at % PAGE)[:, None]
        present = (at < end)[:, None] & (dims < SIZE)[None, :]
        key = tl.load(keys + base * SIZE + dims[None, :] * PAGE + offset, present, 0).to(tl.float32)
        scores = tl.sum(key * query[None, :], 1)
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
        scores = tl.where(at < end, scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 0))
        shrink = tl.exp(top - new_top)
        weights = tl.exp(scores - new_top)
        present = (at < end)[:, None] & (dims < VALUE_SIZE)[None, :]
        value = tl.load(values + (base + offset) * VALUE_SIZE + dims[None, :], present, 0).to(tl.float32)
        mixed = mixed * shrink + tl.sum(weights[:, None] * value, 0)
        total = total * shrink + tl.sum(weights, 0)
        top = new_top
    tl.store(out + here * VALUE_SIZE + dims, (mixed / total).to(out.dtype.element_ty), mask=dims < VALUE_SIZE)


def attend(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, store: LayerPages, table: Tensor, positions: Tensor
) -> Tensor:
    store.write_newest(table, positions, key, value)
    rows, heads, size = query.shape
    query = query.contiguous()
    value_size = value.shape[2]
    out = query.new_empty(rows, heads, value_size)
    tensors = (query, out, store.keys, store.values, table, positions, query if layer.sinks is None else layer.sinks)
    sizes = (heads, key.shape[1], table.shape[1], layer.window or 1 << 30)
    kind = (layer.softcap is not None, layer.chunked, layer.sinks is not None)
    constants = (*kind, size, value_size, triton.next_power_of_2(max(size, value_size)), PAGE, 64)
    decode_kernel[(rows, heads)](*tensors, *sizes, layer.scale, layer.softcap or 1.0, *constants)
    return out
