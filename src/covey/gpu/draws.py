"""A draw from each row of logits, which reads them once.

One launch sums up each block of the vocabulary. Another finds the block in which a row's uniform falls, and reads that
block again for the token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.gpu.scores import NEVER

BLOCK = 2048


@triton.jit
def _block_of(row: tl.tensor, block: int, vocabulary: int, slope: float, BLOCK: tl.constexpr) -> tl.tensor:
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(row + tokens, tokens < vocabulary, 0).to(tl.float32) * slope
    return tl.where((tokens >= vocabulary) | (logits < NEVER), NEVER, logits)  # a NaN stays, for the loop to report


@triton.jit
def summary_kernel(raw: tl.tensor, summaries: tl.tensor, vocabulary: int, slope: float, BLOCK: tl.constexpr) -> None:
    """Of each block: its top logit, the sum of exp(logit - top), and the sum of that times (logit - top)."""
    block = tl.program_id(1)
    row = tl.program_id(0).to(tl.int64)
    logits = _block_of(raw + row * vocabulary, block, vocabulary, slope, BLOCK)
    top = tl.max(logits, 0)
    weights = tl.exp(logits - top)
    summary = summaries + 3 * (row * tl.num_programs(1) + block)
    tl.store(summary, top)
    tl.store(summary + 1, tl.sum(weights, 0))
    tl.store(summary + 2, tl.sum(weights * (logits - top), 0))


@triton.jit
def _merged(summaries: tl.tensor, blocks: int, BLOCKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row's top logit, and each block's two sums as from that."""
    numbers = tl.arange(0, BLOCKS)
    tops = tl.load(summaries + 3 * numbers, numbers < blocks, NEVER)
    totals = tl.load(summaries + 3 * numbers + 1, numbers < blocks, 0)
    moments = tl.load(summaries + 3 * numbers + 2, numbers < blocks, 0)
    top = tl.max(tops, 0)
    shrink = tl.exp(tops - top)
    return top, shrink * totals, shrink * moments + shrink * (tops - top) * totals


@triton.jit
def _place_among(weights: tl.tensor, share: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The weight in which that share of their sum falls, which is never one of 0; and how far into it."""
    places = tl.arange(0, COUNT)
    ends = tl.cumsum(weights, 0)
    target = share * tl.max(ends, 0)
    last = tl.max(tl.where(weights > 0, places, 0), 0)
    place = tl.min(tl.where((ends > target) & (weights > 0), places, last), 0)
    return place, tl.sum(tl.where(places == place, (target - ends) / tl.maximum(weights, 1e-37) + 1, 0), 0)


@triton.jit
def draw_kernel(
    raw: tl.tensor,
    summaries: tl.tensor,
    filtered: tl.tensor,
    filtered_summaries: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    entropies: tl.tensor,
    vocabulary: int,
    slope: float,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.cdiv(vocabulary, BLOCK)
    _, masses, _ = _merged(filtered_summaries + 3 * row * blocks, blocks, BLOCKS)
    block, share = _place_among(masses, tl.load(uniforms + row), BLOCKS)
    logits = _block_of(filtered + row * vocabulary, block, vocabulary, slope, BLOCK)
    within, _ = _place_among(tl.exp(logits - tl.max(logits, 0)), share, BLOCK)
    token = tl.minimum(block * BLOCK + within, vocabulary - 1)

    top, totals, moments = _merged(summaries + 3 * row * blocks, blocks, BLOCKS)
    total = tl.sum(totals, 0)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.load(raw + row * vocabulary + token).to(tl.float32) * slope - top - tl.log(total))
    tl.store(entropies + row, tl.log(total) - tl.sum(moments, 0) / total)


def draw(raw: Tensor, filtered: Tensor, uniforms: Tensor, slope: float) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens, their log-probs and the entropy, for the logits slope x raw. `filtered` may be `raw` itself."""
    rows, vocabulary = raw.shape
    blocks = triton.cdiv(vocabulary, BLOCK)

    def summarised(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        summaries = x.new_empty(rows, blocks, 3, dtype=torch.float32)
        summary_kernel[rows, blocks](x, summaries, vocabulary, float(slope), BLOCK)
        return x, summaries

    whole = summarised(raw)
    drawn_from = whole if filtered is raw else summarised(filtered)
    tokens, logprobs, entropy = (
        raw.new_empty(rows, dtype=kind) for kind in (torch.int64, torch.float32, torch.float32)
    )
    sizes = vocabulary, float(slope), BLOCK, max(2, triton.next_power_of_2(blocks))
    draw_kernel[(rows,)](*whole, *drawn_from, uniforms.contiguous(), tokens, logprobs, entropy, *sizes)
    return tokens, logprobs, entropy
