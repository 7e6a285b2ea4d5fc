"""`TorchTile` as two Triton kernels, one program per token, in fp32 whatever the logits' type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.functional._tile import LogitTransform

BLOCK = 4096


@triton.jit
def _shape(raw: tl.tensor, slope: float, cap: float, CAPPED: tl.constexpr) -> tl.tensor:
    logits = raw.to(tl.float32) * slope
    if CAPPED:
        logits = cap * (2 * tl.sigmoid(2 * logits / cap) - 1)
    return logits


@triton.jit
def _at_least(x: tl.tensor, least: float) -> tl.tensor:
    return tl.where(x < least, least, x)  # a card's own maximum would turn a NaN into a number


@triton.jit
def _summarise(
    row: tl.tensor, size: int, slope: float, cap: float, CAPPED: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row's log-sum-exp and entropy in one pass. Each lane keeps its own running maximum."""
    top = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    moment = tl.zeros([BLOCK], tl.float32)  # the sum of exp(logit - top) (logit - top)
    for start in range(0, size, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _shape(tl.load(row + columns, mask=columns < size, other=0), slope, cap, CAPPED)
        logits = tl.where(columns < size, _at_least(logits, -1e30), -1e30)
        new_top = tl.maximum(top, logits)
        shrink = tl.exp(top - new_top)
        term = tl.exp(logits - new_top)
        moment = shrink * (moment + (top - new_top) * total) + term * (logits - new_top)
        total = shrink * total + term
        top = new_top
    peak = tl.max(top, 0)
    shrink = tl.exp(top - peak)
    mass = tl.sum(shrink * total, 0)
    return peak + tl.log(mass), tl.log(mass) - tl.sum(shrink * (moment + (top - peak) * total), 0) / mass


@triton.jit(do_not_specialize_on_alignment=["tokens", "logprobs", "entropies"])  # slices, which start anywhere
def forward_kernel(
    raw: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    entropies: tl.tensor,
    stride: int,
    size: int,
    slope: float,
    cap: float,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64)
    row = raw + i * stride
    normaliser, entropy = _summarise(row, size, slope, cap, CAPPED, BLOCK)
    tl.store(logprobs + i, _shape(tl.load(row + tl.load(tokens + i)), slope, cap, CAPPED) - normaliser)
    tl.store(entropies + i, entropy)


@triton.jit(do_not_specialize_on_alignment=["tokens", "d_logprobs", "d_entropies"])
def backward_kernel(
    raw: tl.tensor,
    tokens: tl.tensor,
    d_logprobs: tl.tensor,
    d_entropies: tl.tensor,
    stride: int,
    size: int,
    slope: float,
    cap: float,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64)
    row = raw + i * stride
    normaliser, entropy = _summarise(row, size, slope, cap, CAPPED, BLOCK)
    token = tl.load(tokens + i)
    d_chosen = tl.load(d_logprobs + i)
    d_entropy = tl.load(d_entropies + i)
    for start in range(0, size, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _shape(tl.load(row + columns, mask=columns < size, other=0), slope, cap, CAPPED)
        logprobs = _at_least(logits - normaliser, -1e4)
        grad = tl.where(columns == token, d_chosen, 0) - tl.exp(logprobs) * (
            d_chosen + d_entropy * (logprobs + entropy)
        )
        if CAPPED:
            grad *= 1 - (logits / cap) * (logits / cap)
        tl.store(row + columns, (grad * slope).to(raw.dtype.element_ty), mask=columns < size)


class TritonTile:
    """What `TorchTile` does, in one kernel each way."""

    @staticmethod
    def _launch(
        kernel: triton.JITFunction, raw: Tensor, tokens: Tensor, a: Tensor, b: Tensor, transform: LogitTransform
    ) -> None:
        cap = (transform.softcap or 1.0) / transform.temperature
        arguments = (raw, tokens.contiguous(), a, b, raw.stride(0), raw.shape[1], transform.slope, cap)
        with torch.cuda.device_of(raw):
            kernel[(len(raw),)](*arguments, transform.softcap is not None, BLOCK, num_warps=16, enable_fp_fusion=True)

    def forward(self, raw: Tensor, tokens: Tensor, transform: LogitTransform, entropy: bool) -> tuple[Tensor, Tensor]:
        logprobs, entropies = raw.new_empty(2, len(raw), dtype=torch.float32)
        self._launch(forward_kernel, raw, tokens, logprobs, entropies, transform)
        return logprobs, entropies

    def backward(
        self, raw: Tensor, tokens: Tensor, transform: LogitTransform, d_logprobs: Tensor, d_entropy: Tensor | None
    ) -> None:
        d_entropy = torch.zeros_like(d_logprobs) if d_entropy is None else d_entropy
        self._launch(backward_kernel, raw, tokens, d_logprobs.contiguous(), d_entropy.contiguous(), transform)
