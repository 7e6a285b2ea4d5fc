"""The divergence between a student's and a teacher's tile of logits, [tokens, V], with its gradient."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from covey import trials
from covey.cpu import blocks
from covey.functional._tile import LogitTransform, row_blocks


class Logits(NamedTuple):
    """One model's tile. Its rows may be strided."""

    raw: Tensor
    transform: LogitTransform


TileDivergence = Callable[[Logits, Logits, float, Tensor, Tensor | None], Tensor]
"""(student, teacher, beta, factors, out) to each token's divergence.

Unless it is None, `out` gets the gradient of the sum of factors x divergences with respect to the student's raw logits.
It may be those logits.
"""


def generalised_jsd(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """beta KL(t, m) + (1 - beta) KL(s, m), with m = beta t + (1 - beta) s (Agarwal et al. 2024).

    At a beta of 0 it is KL(t, s), and at 1 KL(s, t). student, teacher: log s and log t, [..., V].
    Returns it, [...], and its gradient with respect to the student's logits, [..., V].
    """
    if beta == 0:
        t = teacher.exp()
        return _kl_terms(t, teacher, student).sum(-1), student.exp().sub_(t)
    mixture = teacher
    if beta < 1:
        mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    s = student.exp()
    terms = _kl_terms(s, student, mixture)
    from_student = terms.sum(-1)
    grad = terms.addcmul_(s, from_student[..., None], value=-1)
    if beta == 1:
        return from_student, grad
    from_teacher = _kl_terms(teacher.exp(), teacher, mixture).sum(-1)
    return beta * from_teacher + (1 - beta) * from_student, grad.mul_(1 - beta)


def _kl_terms(p: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    """p log(p / q). A token that cannot occur adds nothing."""
    return (log_p - log_q).mul_(p).masked_fill_(p == 0, 0)


def by_torch(student: Logits, teacher: Logits, beta: float, factors: Tensor, out: Tensor | None) -> Tensor:
    """The reference."""
    transform = student.transform
    values = factors.new_empty(len(factors), dtype=torch.promote_types(student.raw.dtype, torch.float32))
    for block in row_blocks(student.raw):
        logits = transform(student.raw[block])
        theirs = teacher.transform(teacher.raw[block]).log_softmax(-1, dtype=logits.dtype)
        values[block], grad = generalised_jsd(logits.log_softmax(-1), theirs, beta)
        if out is not None:
            out[block] = transform.through_cap(grad.mul_(factors[block, None] * transform.slope), logits)
    return values


def _is_near_an_end(beta: float) -> bool:
    """The kernels take beta in fp32, where such a one loses the digits of 1 - beta, or turns into a plain KL's."""
    return 0 < min(beta, 1 - beta) < 1e-3


def _by_c(student: Logits, teacher: Logits, beta: float, factors: Tensor, out: Tensor | None) -> Tensor:
    if student.transform.softcap is not None or teacher.transform.softcap is not None or _is_near_an_end(beta):
        return by_torch(student, teacher, beta, factors, out)
    scales = student.transform.slope, teacher.transform.slope
    return blocks.divergence(student.raw, teacher.raw, out, factors, *scales, beta)


def _by_triton(student: Logits, teacher: Logits, beta: float, factors: Tensor, out: Tensor | None) -> Tensor:
    from covey.functional._triton import divergence

    if _is_near_an_end(beta):
        return by_torch(student, teacher, beta, factors, out)
    return divergence(*student, *teacher, beta, factors, out)


def check_divergence(candidate: TileDivergence, device: torch.device, *types: torch.dtype) -> None:
    """Raises unless `candidate` agrees with the reference on small tiles. types: the student's and the teacher's."""
    generator = torch.Generator().manual_seed(0)
    numbers = 3 * torch.randn(2, 3, 5024, generator=generator, device="cpu")
    numbers[..., 7] = -torch.inf
    ours, theirs = (x.to(device, dtype)[:, :5008] for x, dtype in zip(numbers, types, strict=True))
    factors = torch.randn(3, generator=generator, device="cpu").to(device, torch.float32)
    for beta in (0.0, 0.3, 1.0):
        pair = Logits(ours, LogitTransform(0.7, 0.5)), Logits(theirs, LogitTransform(0.7))
        grad, plain_grad = torch.empty_like(ours), torch.empty_like(ours)
        values = candidate(*pair, beta, factors, grad)
        torch.testing.assert_close(values, by_torch(*pair, beta, factors, plain_grad), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(grad, plain_grad, atol=1e-4, rtol=max(1e-4, torch.finfo(grad.dtype).eps))


@functools.cache
def divergence_maths(device: torch.device, *types: torch.dtype) -> TileDivergence:
    """A fused kernel where it runs and is right, else the reference."""

    def tried(language: str, kernel: TileDivergence) -> TileDivergence:
        trial = functools.partial(check_divergence, kernel, device, *types)
        return kernel if trials.passes(f"The {language} kernel for the divergence", trial) else by_torch

    if device.type == "cpu" and set(types) <= set(blocks.TYPES) and blocks.are_built():
        return tried("C", _by_c)
    if device.type == "cuda" and torch.float64 not in types:
        return tried("Triton", _by_triton)
    return by_torch
