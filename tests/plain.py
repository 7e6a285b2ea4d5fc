"""The slow, obvious loop that every fast path is held to: one unpadded sequence at a time, with full logits.

It shares no code with Covey.
"""

import copy
import statistics

import torch

from tests import tiny


def distribution(model, prompt, completion, temperature=1.0):
    logits = model(input_ids=torch.tensor([prompt + completion], device=model.device)).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1).cpu()


def logprobs(model, prompt, completion, temperature=1.0):
    return distribution(model, prompt, completion, temperature)[range(len(completion)), completion]


def distinct_prefixes(sequences):
    """The tokens that must be computed, if each is computed once."""
    return len({tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)})


def grpo_advantages(rewards, group):
    groups = [rewards[i : i + group] for i in range(0, len(rewards), group)]
    return [(r - statistics.mean(g)) / (statistics.stdev(g) + 1e-4) for g in groups for r in g]


def row_loss(
    now, old, ref, advantage, loss_type="dapo", beta=0.0, level="token", low=0.2, high=None, delta=None, unbiased=True
):
    """Per token, before any averaging."""
    gap = now - old
    q = gap.exp() if level == "token" else gap.mean().exp().expand_as(gap)
    if loss_type == "cispo":
        u = -q.clamp(max=high or 5).detach() * advantage * now
    elif loss_type == "sapo":
        tau = 1.0 if advantage > 0 else 1.05
        u = -4 / tau * torch.sigmoid(tau * (q - 1)) * advantage
    elif loss_type == "vespo":
        k, lam = (2, 3) if advantage >= 0 else (3, 2)
        y = gap.sum().exp().detach().clamp(min=1e-8)
        u = -(y**k) * torch.exp(lam * (1 - y)) * advantage * now
    else:
        u = -torch.min(q.clamp(max=delta or 1e30) * advantage, q.clamp(1 - low, 1 + (high or low)) * advantage)
    if beta:
        u = u + beta * ((ref - now).exp() - (ref - now) - 1) * (gap.exp() if unbiased else 1)
    return u


def average(rows, loss_type, max_length, tokens=None):
    count = sum(map(len, rows))
    if loss_type in ("grpo", "sapo"):
        return sum(row.sum() / max(len(row), 1) for row in rows) / len(rows)
    divisor = {"dr_grpo": len(rows) * max_length, "luspo": len(rows), "bnpo": count}.get(loss_type, tokens or count)
    return sum(row.sum() for row in rows) / divisor


def sgd_step(loss, *modules, rate=0.05):
    parameters = [p for module in modules for p in module.parameters() if p.requires_grad]
    with torch.no_grad():
        for p, grad in zip(parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True):
            if grad is not None:
                p -= rate * grad


def pairs(rollouts):
    return [
        (p.ids, c.ids, torch.tensor(c.written)) for p, c in zip(rollouts.prompts, rollouts.completions, strict=True)
    ]


def grpo(start, rollouts, advantages, ref=None, updates=None, parts=1, temperature=1.0, loss_type="dapo", **options):
    """The model after those updates, each a list of rows."""
    model, rows = copy.deepcopy(start), pairs(rollouts)
    with torch.no_grad():
        old = [logprobs(start, p, c, temperature)[m] for p, c, m in rows]
        refs = [logprobs(ref or start, p, c, temperature)[m] for p, c, m in rows]
    for update in updates or [range(len(rows))]:
        losses = [
            row_loss(
                logprobs(model, *rows[i][:2], temperature)[rows[i][2]],
                old[i],
                refs[i],
                advantages[i],
                loss_type,
                **options,
            )
            for i in update
        ]
        sgd_step(average(losses, loss_type, 9, sum(map(len, old)) / parts), model)
    return model


def assert_same_update(start, ours, theirs, tolerance=1e-4):
    """The change in the weights is what is compared, relative to its own size."""
    before, ours, theirs = (x if isinstance(x, dict) else tiny.weights(x) for x in (start, ours, theirs))
    moved = torch.cat([(theirs[name].cpu() - before[name].cpu()).flatten() for name in before])
    error = torch.cat([(ours[name].cpu() - theirs[name].cpu()).flatten() for name in before])
    assert moved.norm() > 1e-3
    assert error.norm() <= tolerance * moved.norm(), f"off by {error.norm() / moved.norm():.2g} of the update"
