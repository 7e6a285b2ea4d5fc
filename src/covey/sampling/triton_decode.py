"""`Decode`'s attention as one Triton kernel. It reads each row's true lengths, so a graph need not know them."""

import triton
import triton.language as tl
from torch import Tensor

from covey.models.attention import Layer
from covey.sampling.cache import LayerCache


@triton.jit
def decode_kernel(
    queries: tl.tensor,
    out: tl.tensor,
    prompt_keys: tl.tensor,
    prompt_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    prompt_lengths: tl.tensor,
    at: tl.tensor,
    heads: int,
    key_heads: int,
    prompt_capacity: int,
    capacity: int,
    window: int,
    scale: float,
    cap: float,
    CAPPED: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    key_head, dims = head // (heads // key_heads), tl.arange(0, WIDTH)
    here = (row * heads + head) * SIZE + dims
    query = tl.load(queries + here, mask=dims < SIZE, other=0).to(tl.float32) * scale
    prompt = tl.load(prompt_lengths + row)
    end = prompt + tl.load(at + row) + 1
    shared_start = (tl.load(slots + row) * key_heads + key_head) * prompt_capacity
    own_start = (row * key_heads + key_head) * capacity - prompt

    top = tl.full([], -1e30, tl.float32)
    total = tl.zeros([], tl.float32)
    mixed = tl.zeros([WIDTH], tl.float32)
    for start in range(tl.maximum(end - window, 0), end, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        shared = (shared_start + positions)[:, None] * SIZE + dims[None, :]
        own = (own_start + positions)[:, None] * SIZE + dims[None, :]
        in_prompt = (positions < prompt)[:, None] & (dims < SIZE)[None, :]
        in_own = ((positions >= prompt) & (positions < end))[:, None] & (dims < SIZE)[None, :]
        key = tl.load(prompt_keys + shared, in_prompt, 0).to(tl.float32) + tl.load(keys + own, in_own, 0).to(tl.float32)
        scores = tl.sum(key * query[None, :], 1)
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
        scores = tl.where(positions < end, scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 0))
        shrink, weights = tl.exp(top - new_top), tl.exp(scores - new_top)
        value = tl.load(prompt_values + shared, in_prompt, 0).to(tl.float32)
        value += tl.load(values + own, in_own, 0).to(tl.float32)
        mixed = mixed * shrink + tl.sum(weights[:, None] * value, 0)
        total = total * shrink + tl.sum(weights, 0)
        top = new_top
    tl.store(out + here, (mixed / total).to(out.dtype.element_ty), mask=dims < SIZE)


def attend(layer: Layer, query: Tensor, store: LayerCache, slots: Tensor, prompt_lengths: Tensor, at: Tensor) -> Tensor:
    rows, heads, size = query.shape
    if store.values.shape[-1] != size:
        raise NotImplementedError("keys and values differ in size")
    query = query.contiguous()
    out = query.new_empty(query.shape)
    tensors = (query, out, store.prompt_keys, store.prompt_values, store.keys, store.values, slots, prompt_lengths, at)
    sizes = (heads, store.keys.shape[1], store.prompt_keys.shape[2], store.keys.shape[2], layer.window or 1 << 30)
    constants = (layer.softcap is not None, size, triton.next_power_of_2(size), 64)
    decode_kernel[(rows, heads)](*tensors, *sizes, layer.scale, layer.softcap or 1.0, *constants)
    return out
