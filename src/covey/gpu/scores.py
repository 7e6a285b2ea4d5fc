"""What goes into a softmax, in attention and over the vocabulary alike."""

import triton
import triton.language as tl

NEVER = tl.constexpr(-1e30)  # a score that has no weight, and is finite so that it can be subtracted


@triton.jit
def scaled(products: tl.tensor, scale: float, cap: float, CAPPED: tl.constexpr) -> tl.tensor:
    """In fp32: scale x products, or under a soft cap, cap x tanh(that / cap)."""
    scores = products.to(tl.float32) * scale
    if CAPPED:
        scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
    return scores
