"""Attention of one new token per row to its pages, in two launches.

The first takes the parts of `generate/parts.py`. All the queries that read one key head of a part, over its rows and
their grouped heads, meet each block of keys in one product. The second merges a row's parts with its newest token, and
stores that token. Lengths are read on the device, so a graph need not know them. Scores, softmax and sums are fp32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.gpu.cards import is_before_sm_80
from covey.gpu.scores import NEVER, scaled


@triton.jit
def _attend_to_part(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    own_pages: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    summaries: tl.tensor,
    first_page: int,
    end_page: int,
    first_slot: int,
    first_query: int,
    query_count: int,
    row_stride: int,
    head_stride: int,
    window: int,
    scale: float,
    cap: float,
    CAPPED: tl.constexpr,
    CHUNKED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """For up to QUERIES of the part's queries, which are counted row by row and then head by head."""
    key_head = tl.program_id(0)
    numbers = first_query + tl.arange(0, QUERIES)
    is_query = numbers < query_count
    slots = first_slot + tl.minimum(numbers, query_count - 1) // GROUP
    heads = key_head * GROUP + numbers % GROUP
    row = tl.load(rows + slots)
    newest = tl.load(positions + row).to(tl.int32)
    oldest = newest - (newest % window if CHUNKED else window - 1)
    dims = tl.arange(0, WIDTH)
    at_query = queries + (row * row_stride + heads * head_stride)[:, None] + dims[None, :]
    query = tl.load(at_query, is_query[:, None] & (dims < SIZE)[None, :], 0)

    first_page = tl.maximum(first_page, tl.maximum(tl.min(oldest, 0), 0) // PAGE)
    end_page = tl.minimum(end_page, (tl.max(newest, 0) + PAGE - 1) // PAGE)
    newest = tl.minimum(newest, end_page * PAGE)
    in_block = tl.arange(0, BLOCK)
    in_page = tl.max_contiguous(tl.multiple_of(in_block % PAGE, PAGE), PAGE)
    top = tl.full([QUERIES], NEVER, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, WIDTH], tl.float32)
    # Five stages keep two blocks on their way, as the load from the table takes some too.
    for page in tl.range(first_page, end_page, BLOCK // PAGE, num_stages=5):
        places = page + in_block // PAGE
        is_page = places < end_page  # whole pages are loaded, as a finer mask would break up the vectors
        starts = (tl.load(own_pages + places, is_page, 0) * KEY_HEADS + key_head) * PAGE
        at_keys = keys + (starts * SIZE + in_page)[None, :] + dims[:, None] * PAGE
        key = tl.load(at_keys, is_page[None, :] & (dims < SIZE)[:, None], 0)
        at_values = values + ((starts + in_page) * VALUE_SIZE)[:, None] + dims[None, :]
        value = tl.load(at_values, is_page[:, None] & (dims < VALUE_SIZE)[None, :], 0)

        held = in_block[None, :]
        is_seen = (held >= (oldest - page * PAGE)[:, None]) & (held < (newest - page * PAGE)[:, None])
        scores = scaled(tl.dot(query, key, input_precision="ieee"), scale, cap, CAPPED)
        scores = tl.where(is_seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink = tl.exp(top - new_top)
        weights = tl.exp(scores - new_top[:, None])
        mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink[:, None], input_precision="ieee")
        total = total * shrink + tl.sum(weights, 1)
        top = new_top

    # A summary is the top and the total. In their log-sum-exp, a large score would round the total away.
    here = slots * (KEY_HEADS * GROUP) + heads
    tl.store(summaries + 2 * here, top, is_query)
    tl.store(summaries + 2 * here + 1, total, is_query)
    at_outputs = outputs + (here * VALUE_SIZE)[:, None] + dims[None, :]
    tl.store(at_outputs, mixed, is_query[:, None] & (dims < VALUE_SIZE)[None, :])


@triton.jit(do_not_specialize=["table_width", "window"])
def parts_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    extents: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    summaries: tl.tensor,
    row_stride: int,
    head_stride: int,
    table_width: int,
    window: int,
    scale: float,
    cap: float,
    CAPPED: tl.constexpr,
    CHUNKED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    extent = extents + 4 * tl.program_id(1)
    query_count = tl.load(extent + 3) * GROUP
    if query_count > 0:
        first_page = tl.load(extent)
        end_page = tl.load(extent + 1)
        first_slot = tl.load(extent + 2)
        own_pages = table + tl.load(rows + first_slot) * table_width
        # fmt: off
        if query_count <= 16:  # the least that a product takes, and enough for a row alone
            _attend_to_part(
                queries, keys, values, own_pages, positions, rows, outputs, summaries,
                first_page, end_page, first_slot, 0, query_count, row_stride, head_stride, window, scale, cap,
                CAPPED, CHUNKED, KEY_HEADS, GROUP, SIZE, VALUE_SIZE, WIDTH, PAGE, BLOCK, 16,
            )
        else:
            for first_query in range(0, query_count, QUERIES):
                _attend_to_part(
                    queries, keys, values, own_pages, positions, rows, outputs, summaries,
                    first_page, end_page, first_slot, first_query, query_count, row_stride, head_stride, window, scale,
                    cap, CAPPED, CHUNKED, KEY_HEADS, GROUP, SIZE, VALUE_SIZE, WIDTH, PAGE, BLOCK, QUERIES,
                )
        # fmt: on


@triton.jit(do_not_specialize=["table_width"])
def merge_kernel(
    queries: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    edges: tl.tensor,
    outputs: tl.tensor,
    summaries: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    query_row_stride: int,
    query_head_stride: int,
    key_row_stride: int,
    key_head_stride: int,
    value_row_stride: int,
    value_head_stride: int,
    table_width: int,
    scale: float,
    cap: float,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    head = tl.program_id(1)
    key_head = head // GROUP
    dims = tl.arange(0, WIDTH)
    in_key = dims < SIZE
    in_value = dims < VALUE_SIZE
    query = tl.load(queries + row * query_row_stride + head * query_head_stride + dims, in_key, 0)
    key = tl.load(new_keys + row * key_row_stride + key_head * key_head_stride + dims, in_key, 0)
    value = tl.load(new_values + row * value_row_stride + key_head * value_head_stride + dims, in_value, 0)
    if head % GROUP == 0:
        position = tl.load(positions + row)
        start = (tl.load(table + row * table_width + position // PAGE) * KEY_HEADS + key_head) * PAGE
        tl.store(keys + start * SIZE + dims * PAGE + position % PAGE, key, in_key)
        tl.store(values + (start + position % PAGE) * VALUE_SIZE + dims, value, in_value)

    top = scaled(tl.sum(query.to(tl.float32) * key.to(tl.float32), 0), scale, cap, CAPPED)
    total = tl.full([], 1, tl.float32)
    mixed = value.to(tl.float32)
    end = tl.load(edges + row + 1)
    for first in range(tl.load(edges + row), end, SLOTS):
        numbers = first + tl.arange(0, SLOTS)
        is_slot = numbers < end
        here = tl.load(slots + numbers, is_slot, 0) * (KEY_HEADS * GROUP) + head
        tops = tl.load(summaries + 2 * here, is_slot, NEVER)
        totals = tl.load(summaries + 2 * here + 1, is_slot, 0)
        parts = tl.load(outputs + (here * VALUE_SIZE)[:, None] + dims[None, :], is_slot[:, None] & in_value[None, :], 0)
        new_top = tl.maximum(top, tl.max(tops, 0))
        shrink = tl.exp(top - new_top)
        weights = tl.exp(tops - new_top)
        mixed = mixed * shrink + tl.sum(weights[:, None] * parts, 0)
        total = total * shrink + tl.sum(weights * totals, 0)
        top = new_top
    if SINKS:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - top)
    at_out = out + (row * (KEY_HEADS * GROUP) + head) * VALUE_SIZE + dims
    tl.store(at_out, (mixed / total).to(out.dtype.element_ty), in_value)


def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, store: Any, table: Any, positions: Tensor) -> Tensor:
    """A `Kernel` of `generate/paged_attention.py`."""
    query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value))
    rows, heads, size = query.shape
    _, key_heads, page, value_size = store.values.shape
    width = max(16, triton.next_power_of_2(max(size, value_size)))
    parts = table.parts
    outputs = query.new_empty(len(parts.rows), heads, value_size, dtype=torch.float32)
    summaries = query.new_empty(len(parts.rows), heads, 2, dtype=torch.float32)
    out = query.new_empty(rows, heads, value_size)
    cache = store.keys, store.values, table.pages, positions
    common = {
        "table_width": table.pages.shape[1],
        "scale": float(layer.scale),
        "cap": float(layer.softcap or 1),
        "CAPPED": layer.softcap is not None,
        "KEY_HEADS": key_heads,
        "GROUP": heads // key_heads,
        "SIZE": size,
        "VALUE_SIZE": value_size,
        "WIDTH": width,
        "PAGE": page,
    }
    head_bytes = width * query.element_size()  # the blocks must fit shared memory, and their sums the registers
    if is_before_sm_80(query.device):
        head_bytes = 1024  # which gives the least blocks
    parts_kernel[key_heads, len(parts.extents)](
        *(query, *cache, parts.extents, parts.rows, outputs, summaries),
        *query.stride()[:2],
        window=layer.window or 1 << 30,
        CHUNKED=layer.chunked,
        BLOCK=max(page, min(64, 8192 // head_bytes)),
        QUERIES=max(16, min(64, 16384 // head_bytes)),
        **common,
    )
    merge_kernel[rows, heads](
        *(query, key, value, *cache, parts.slots, parts.edges, outputs, summaries),
        *(query if layer.sinks is None else layer.sinks.contiguous(), out),
        *(stride for x in (query, key, value) for stride in x.stride()[:2]),
        SINKS=layer.sinks is not None,
        SLOTS=16,
        num_warps=2,
        **common,
    )
    return out
