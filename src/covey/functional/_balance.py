"""The load-balancing loss of a mixture of experts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Usage(NamedTuple):
    """How the experts were used. Each is [E], and adds up over any split of the tokens."""

    load: Tensor  # the share of tokens that have the expert among their top k. It has no gradient
    probability: Tensor  # the mean that the routers give it


def expert_usage(router_logits: Sequence[Tensor], shares: Tensor, top_k: int) -> Usage:
    """Averaged over the routers, so that expert e of every layer counts as one.

    router_logits: [T, E] for each router. shares: [T], each token's weight in the means.
    """
    loads = []
    probabilities = []
    for logits in router_logits:
        probability = logits.to(shares.device).float().softmax(-1)
        is_chosen = torch.zeros_like(probability).scatter(1, probability.topk(top_k).indices, 1.0)
        loads.append((shares[:, None] * is_chosen).sum(0))  # not a matmul, which autocast would round
        probabilities.append((shares[:, None] * probability).sum(0))
    return Usage(torch.stack(loads).mean(0), torch.stack(probabilities).mean(0))


def balance_loss(load: Tensor, probability: Tensor) -> Tensor:
    """E x the sum over experts of load x probability (Fedus et al. 2022). It is k when all are used alike.

    It is linear in the probability, so given the load of all tokens, the losses of their parts add up.
    """
    return len(load) * (load * probability).sum()
