"""`TorchTile` and the divergence as Triton kernels, one program per token, in fp32 whatever the logits' type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.functional._tile import LogitTransform
from covey.gpu.scores import NEVER, scaled

BLOCK = 4096


@triton.jit
def _at_least(x: tl.tensor, least: float) -> tl.tensor:
    return tl.where(x < least, least, x)  # a card's own maximum would turn a NaN into a number


@triton.jit
def _summarise(
    row: tl.tensor, size: int, slope: float, cap: float, CAPPED: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row's log-sum-exp and entropy in one pass. Each lane keeps its own running maximum."""
    top = tl.full([BLOCK], NEVER, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    moment = tl.zeros([BLOCK], tl.float32)  # the sum of exp(logit - top) (logit - top)
    for start in range(0, size, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = scaled(tl.load(row + columns, mask=columns < size, other=0), slope, cap, CAPPED)
        logits = tl.where(columns < size, _at_least(logits, NEVER), NEVER)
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
    tl.store(logprobs + i, scaled(tl.load(row + tl.load(tokens + i)), slope, cap, CAPPED) - normaliser)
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
        logits = scaled(tl.load(row + columns, mask=columns < size, other=0), slope, cap, CAPPED)
        logprobs = _at_least(logits - normaliser, -1e4)
        grad = tl.where(columns == token, d_chosen, 0) - tl.exp(logprobs) * (
            d_chosen + d_entropy * (logprobs + entropy)
        )
        if CAPPED:
            grad *= 1 - (logits / cap) * (logits / cap)
        tl.store(row + columns, (grad * slope).to(raw.dtype.element_ty), mask=columns < size)


@triton.jit
def _terms(log_s: tl.tensor, log_t: tl.tensor, beta: float, IS_MIXED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """s, t, s log(s / m) and t log(t / m). m is their mixture, or in a plain KL the other one."""
    s = tl.exp(log_s)
    t = tl.exp(log_t)
    gap = tl.where((s == 0) & (t == 0), 0, log_s) - tl.where((s == 0) & (t == 0), 0, log_t)
    s_over_m = gap
    t_over_m = -gap
    if IS_MIXED:
        ratio = tl.exp(-tl.abs(gap))  # of the smaller to the larger
        larger_over_m = -tl.log(tl.where(gap > 0, (1 - beta) + beta * ratio, beta + (1 - beta) * ratio))
        s_over_m = tl.where(gap > 0, larger_over_m, larger_over_m + gap)
        t_over_m = tl.where(gap > 0, larger_over_m - gap, larger_over_m)
    return s, t, s * tl.where(s == 0, 0, s_over_m), t * tl.where(t == 0, 0, t_over_m)


@triton.jit
def _logits(row: tl.tensor, columns: tl.tensor, size: int, slope: float, cap: float, CAPPED: tl.constexpr) -> tl.tensor:
    logits = scaled(tl.load(row + columns, mask=columns < size, other=0), slope, cap, CAPPED)
    return tl.where(columns < size, logits, -float("inf"))


@triton.jit(do_not_specialize_on_alignment=["factors", "values"])
def divergence_kernel(
    ours: tl.tensor,
    theirs: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    values: tl.tensor,
    stride: int,
    their_stride: int,
    out_stride: int,
    size: int,
    slope: float,
    cap: float,
    their_slope: float,
    their_cap: float,
    beta: float,
    CAPPED: tl.constexpr,
    THEIRS_CAPPED: tl.constexpr,
    IS_FORWARD: tl.constexpr,
    IS_MIXED: tl.constexpr,
    LEARNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64)
    row = ours + i * stride
    their_row = theirs + i * their_stride
    normaliser, _ = _summarise(row, size, slope, cap, CAPPED, BLOCK)
    their_normaliser, _ = _summarise(their_row, size, their_slope, their_cap, THEIRS_CAPPED, BLOCK)
    of_student = tl.zeros([BLOCK], tl.float32)
    of_teacher = tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        log_s = _logits(row, columns, size, slope, cap, CAPPED) - normaliser
        log_t = _logits(their_row, columns, size, their_slope, their_cap, THEIRS_CAPPED) - their_normaliser
        s, t, student_terms, teacher_terms = _terms(log_s, log_t, beta, IS_MIXED)
        of_student += student_terms
        of_teacher += teacher_terms
    from_student = tl.sum(of_student, 0)
    factor = tl.load(factors + i) * slope
    if IS_MIXED:
        tl.store(values + i, beta * tl.sum(of_teacher, 0) + (1 - beta) * from_student)
        factor *= 1 - beta
    else:
        tl.store(values + i, tl.sum(of_teacher, 0) if IS_FORWARD else from_student)
    if LEARNS:
        for start in range(0, size, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            logits = _logits(row, columns, size, slope, cap, CAPPED)
            log_t = _logits(their_row, columns, size, their_slope, their_cap, THEIRS_CAPPED) - their_normaliser
            s, t, student_terms, teacher_terms = _terms(logits - normaliser, log_t, beta, IS_MIXED)
            grad = s - t if IS_FORWARD else student_terms - s * from_student
            if CAPPED:
                grad *= tl.where(columns < size, 1 - (logits / cap) * (logits / cap), 0)
            tl.store(out + i * out_stride + columns, (grad * factor).to(out.dtype.element_ty), mask=columns < size)


def _shaping(transform: LogitTransform) -> tuple[float, float]:
    """The slope and the cap, as `scaled` takes them."""
    return transform.slope, (transform.softcap or 1.0) / transform.temperature


def divergence(
    raw: Tensor,
    transform: LogitTransform,
    their_raw: Tensor,
    their_transform: LogitTransform,
    beta: float,
    factors: Tensor,
    out: Tensor | None,
) -> Tensor:
    """A `TileDivergence`, with the student's logits first."""
    values = raw.new_empty(len(raw), dtype=torch.float32)
    tiles = raw, their_raw, raw if out is None else out
    sizes = *(x.stride(0) for x in tiles), raw.shape[1]
    numbers = *_shaping(transform), *_shaping(their_transform), float(beta)
    are_capped = transform.softcap is not None, their_transform.softcap is not None
    switches = *are_capped, beta == 0, 0 < beta < 1, out is not None
    arguments = *tiles, factors.float().contiguous(), values, *sizes, *numbers, *switches
    with torch.cuda.device_of(raw):
        divergence_kernel[(len(raw),)](*arguments, BLOCK, num_warps=16, enable_fp_fusion=True)
    return values


class TritonTile:
    """What `TorchTile` does, in one kernel each way."""

    @staticmethod
    def _launch(
        kernel: triton.JITFunction, raw: Tensor, tokens: Tensor, a: Tensor, b: Tensor, transform: LogitTransform
    ) -> None:
        arguments = (raw, tokens.contiguous(), a, b, raw.stride(0), raw.shape[1], *_shaping(transform))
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
