"""The products of a mixture's experts, with no read by the host: torch's has none only in bf16 on the newest cards."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def grouped_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    EXPERT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Some of one expert's outputs, for all its rows. The weights of an expert that has none are not read."""
    expert = tl.program_id(1)
    columns = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    own_weights = weights + expert.to(tl.int64) * EXPERT_STRIDE + columns * OUTPUT_STRIDE
    end = tl.load(ends + expert)
    for start in range(tl.load(ends + expert - 1, expert > 0, 0), end, ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, INPUTS, DEPTH):
            inner = first + tl.arange(0, DEPTH)
            left = tl.load(x + rows * INPUTS + inner[None, :], (rows < end) & (inner < INPUTS)[None, :], 0)
            at_right = own_weights + inner[:, None] * INPUT_STRIDE
            right = tl.load(at_right, (inner < INPUTS)[:, None] & (columns < OUTPUTS), 0)
            total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
        tl.store(out + rows * OUTPUTS + columns, total.to(out.dtype.element_ty), (rows < end) & (columns < OUTPUTS))


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """In the type of x. x: [rows, in], by expert. weights: [experts, in, out]. ends: [experts], of each one's rows."""
    experts, inputs, outputs = weights.shape
    out = x.new_empty(len(x), outputs)
    rows = 16 if len(x) <= 8 * experts else 64
    columns = 64
    depth = 128 // max(x.element_size(), weights.element_size())
    grid = triton.cdiv(outputs, columns), experts
    sizes = inputs, outputs, rows, columns, depth
    grouped_kernel[grid](x.contiguous(), weights, ends, out, *weights.stride(), *sizes, num_stages=4)
    return out
