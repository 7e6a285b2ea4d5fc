"""Distillation the slow way: one row at a time, with full logits and autograd. It shares no code with Covey."""

import copy

import torch

from tests import plain


def divergence(student_logits, teacher_logits, beta):
    """For each position, over the outputs that both have and that either can give."""
    shared = min(student_logits.shape[-1], teacher_logits.shape[-1])
    s, t = (x[..., :shared].double().softmax(-1) for x in (student_logits, teacher_logits.detach()))

    def kl(p, q):
        return (p * (p.where(p > 0, 1) / q.where(p > 0, 1)).log()).sum(-1)

    if beta in (0, 1):
        return kl(s, t) if beta else kl(t, s)
    mixture = beta * t + (1 - beta) * s
    return beta * kl(t, mixture) + (1 - beta) * kl(s, mixture)


def divergences(student, teachers, rollouts, beta=1.0, temperature=1.0):
    """For each row, on the policy's own tokens. teachers: one, or a dict by `teacher_id`."""
    rows = []
    for prompt, (prompt_ids, ids, own) in zip(rollouts.prompts, plain.pairs(rollouts), strict=True):
        teacher = teachers[prompt.columns["teacher_id"]] if isinstance(teachers, dict) else teachers
        readable = [min(token, teacher.config.vocab_size - 1) for token in ids]
        theirs = plain.distribution(teacher, prompt_ids, readable, temperature)
        rows.append(divergence(plain.distribution(student, prompt_ids, ids, temperature), theirs, beta)[own])
    return rows


def step(start, teachers, rollouts, advantages=None, reward_coef=0.0, updates=1, beta=1.0, temperature=1.0):
    """The model after those updates on the whole rollout, and the first one's loss."""
    model, rows, losses = copy.deepcopy(start), plain.pairs(rollouts), []
    for _ in range(updates):
        terms = divergences(model, teachers, rollouts, beta, temperature)
        for row, (prompt, ids, own) in enumerate(rows if reward_coef else ()):
            now, old = (plain.logprobs(each, prompt, ids, temperature)[own] for each in (model, start))
            terms[row] = terms[row] + reward_coef * plain.row_loss(now, old.detach(), None, advantages[row])
        losses.append(torch.cat(terms).mean())
        plain.sgd_step(losses[-1], model)
    return model, losses[0].item()
