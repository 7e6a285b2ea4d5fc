"""A student's head and a teacher's, run tile by tile together."""

from typing import NamedTuple

import torch
from torch import Tensor

from covey.functional._divergence import Logits, divergence_maths
from covey.functional._head import AnyHead, Head, Sweep, TileLoss, with_gradient_at_once
from covey.functional._tile import LogitTransform


class Outputs(NamedTuple):
    """What a model made of some tokens, short of its logits."""

    head: AnyHead
    features: Tensor  # [tokens, H]; or [tokens, V], for a head that has been applied


class Distilled(NamedTuple):
    """Only the loss has a gradient."""

    loss: Tensor
    divergences: Tensor  # [tokens]
    logprobs: Tensor  # [tokens]: the student's


def distil(
    student: Outputs, teacher: Outputs, beta: float, weights: Tensor, tokens: Tensor, of_tile: TileLoss | None = None
) -> Distilled:
    """The sum of weights x divergences. Of heads with different sizes, it compares the outputs that both have.

    of_tile: a further loss on the log-probs of `tokens`, which shares the student's products.
    """
    theirs = Sweep(teacher.head, teacher.features.detach(), tokens)

    def compute(ours: Sweep) -> tuple[Tensor, ...]:
        shared = min(ours.vocabulary, theirs.vocabulary)
        maths = divergence_maths(tokens.device, ours.dtype, theirs.dtype)
        size = ours.tile_tokens(ours.vocabulary * (2 if of_tile else 1) + theirs.vocabulary)
        total = ours.hidden.new_zeros((), dtype=ours.exact)
        divergences = ours.hidden.new_empty(len(tokens), dtype=ours.exact)
        logprobs = torch.empty_like(divergences)
        for (tile, raw), (_, teachers_raw) in zip(ours.tiles(size), theirs.tiles(size), strict=True):
            pair = Logits(raw[:, :shared], ours.transform), Logits(teachers_raw[:, :shared], theirs.transform)
            upstream = torch.stack([weights[tile]] * 2).to(ours.exact)  # of the log-probs, and of the divergences
            if of_tile:
                loss, logprobs[tile], (upstream[0], _) = ours.loss_of(tile, raw, of_tile, entropy=False)
                total += loss
            else:
                logprobs[tile] = ours.forward(tile, raw, entropy=False)[0]
            upstream, unit = ours.at_unit_size(upstream)
            if not ours.learns:
                divergences[tile] = maths(*pair, beta, upstream[1], None)
                continue
            grad = torch.empty_like(pair[0].raw) if of_tile else pair[0].raw
            divergences[tile] = maths(*pair, beta, upstream[1], grad)
            if of_tile:
                ours.maths.backward(raw, tokens[tile], ours.transform, upstream[0], None)
                raw[:, :shared] += grad
            else:
                raw[:, shared:] = 0
            ours.collect(tile, raw, unit)
        return total + (weights * divergences).sum(), divergences, logprobs

    return Distilled(*with_gradient_at_once(compute, *student, tokens))


def chunked_distillation_loss(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    mask: Tensor | None = None,
    *,
    beta: float = 1.0,
    temperature: float = 1.0,
    bias: Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    teacher_bias: Tensor | None = None,
    teacher_softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    num_items_in_batch: float | None = None,
    tile_tokens: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean divergence of a student's next-token distributions s from a teacher's t, without the full logits.

    beta: 1 is KL(s, t) and 0 is KL(t, s). Between them it is beta KL(t, m) + (1 - beta) KL(s, m), where
        m = beta t + (1 - beta) s (Agarwal et al. 2024). Each model's logits are as in `token_logprobs`.
    hidden: [..., H]. weight: [V, H]. mask: [...]. The teacher may have another H, and a V with other padding:
        only the outputs that both have are compared, however few, so an id must be the same token to both.
    num_items_in_batch: the tokens to divide by, when this call is part of a larger step.
    Returns (loss, each token's divergence, [...]). Only the loss has a gradient, and only for the student.
    """
    if not 0 <= beta <= 1:
        raise ValueError(f"beta is {beta}, but must lie in [0, 1].")
    mask = hidden.new_ones(hidden.shape[:-1], dtype=torch.bool) if mask is None else mask.bool()
    pairs = (hidden, weight), (teacher_hidden, teacher_weight)
    if any(matrix.dim() != 2 or states.shape != (*mask.shape, matrix.shape[1]) for states, matrix in pairs):
        shapes = ", ".join(str(tuple(x.shape)) for x in (*pairs[0], *pairs[1], mask))
        raise ValueError(f"Expected hidden [..., H] and weight [V, H] of each model, and mask [...]; got {shapes}.")
    ours = Head(weight, bias, LogitTransform(temperature, logit_scale, softcap), tile_tokens)
    theirs = Head(teacher_weight, teacher_bias, LogitTransform(temperature, teacher_logit_scale, teacher_softcap))
    student = Outputs(ours, hidden[mask])
    count = len(student.features)
    exact = torch.promote_types(hidden.dtype, torch.float32)
    weights = hidden.new_ones(count, dtype=exact) / (num_items_in_batch or max(count, 1))
    any_tokens = mask.new_zeros(count, dtype=torch.long)
    loss, divergences, _ = distil(student, Outputs(theirs, teacher_hidden[mask]), beta, weights, any_tokens)
    return loss, divergences.new_zeros(mask.shape).masked_scatter(mask, divergences)
