"""A trainer's sampling and update, held to the model's own code on one sequence at a time."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from covey.models.backbone import dropout_mode
from covey.models.network import Network

LEARNING_RATE = 1024.0  # of plain SGD: so large that the change in a weight is its gradient, also in half precision
_COMPARED = 4096  # numbers of each weight, so that a second gradient need not fit
_TELLING = 0.5
_TRIES = 16  # fp16 skips steps until its loss scale has come down


class Gap(NamedTuple):
    what: str
    size: float
    limit: float

    @property
    def verdict(self) -> str:
        """There is none where the model's own code is so far off at this precision that a wrong result would pass."""
        if self.limit >= _TELLING and math.isfinite(self.size):
            return "unsure"
        return "ok" if self.size <= self.limit else "WRONG"


class _Results(NamedTuple):
    logprobs: Tensor
    gradient: Tensor

    def gaps(self, truth: "_Results") -> tuple[float, float]:
        in_logprobs = (self.logprobs - truth.logprobs).abs().mean()
        return float(in_logprobs), float((self.gradient - truth.gradient).norm() / truth.gradient.norm())


def gaps_of(trainer: Any, network: Network, rollouts: Any) -> list[Gap]:
    """It spoils the weights. The trainer takes plain SGD steps on the mean over tokens, with rewards unscaled.

    The yardstick is fp32. In half precision Covey may be twice as far from it as the model's own code is.
    """
    rewards = [(-1.0) ** row for row in range(len(rollouts.completions))]
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    plain = functools.partial(_plain, network, weights, rollouts, rewards)
    halves = [weight for weight in network.parameters() if weight.dtype in (torch.bfloat16, torch.float16)]
    limits = (0.1, 0.2)  # where there is no yardstick in fp32
    truth = own = plain(network.autocast)
    if not any(weight.dtype == torch.int8 for weight in network.parameters()):  # those round by the batch
        if network.autocast or halves:
            with suppress(torch.OutOfMemoryError), _widened(halves):
                truth = plain(None)
                in_logprobs, in_gradient = own.gaps(truth)
                limits = (max(0.01, 2 * in_logprobs), max(0.03, 2 * in_gradient))
            network.zero_grad()
        else:
            limits = (1e-3, 1e-2)

    before = _some_of(weights)
    trainer.args.learning_rate = LEARNING_RATE
    for _ in range(_TRIES):
        trainer.update(rollouts, rewards)
        if (change := _some_of(weights) - before).any():
            break
    sampled = torch.tensor([logprob for completion in rollouts.completions for logprob in completion.logprobs])
    gaps = _Results(sampled, -change / LEARNING_RATE).gaps(truth)
    return list(map(Gap, ("Sampled log-probs, mean gap", "The gradient, relative gap"), gaps, limits))


def wake_adapters(network: Network) -> None:
    """A new adapter adds zero, so a path that left it out would pass."""
    for weight in network.parameters():
        if weight.requires_grad and weight.ndim == 2 and not weight.any():
            nn.init.normal_(weight, std=0.01)


@contextmanager
def _widened(weights: Sequence[Tensor]) -> Iterator[None]:
    types = [weight.dtype for weight in weights]
    try:
        for weight in weights:
            weight.data = weight.data.float()
        yield
    finally:
        for weight, dtype in zip(weights, types, strict=True):
            weight.data = weight.data.to(dtype)


def _plain(
    network: Network, weights: list[Any], rollouts: Any, rewards: Sequence[float], autocast: torch.dtype | None
) -> _Results:
    device = network.policy.device
    tokens = sum(len(completion.ids) for completion in rollouts.completions)
    found = []
    with dropout_mode(network, False), sdpa_kernel(SDPBackend.MATH):  # the fused ones go wrong on large scores
        for prompt, completion, reward in zip(rollouts.prompts, rollouts.completions, rewards, strict=True):
            ids = torch.tensor([prompt.ids + completion.ids], device=device)
            with torch.autocast(device.type, autocast, autocast is not None):
                logits = network.policy.model(input_ids=ids, use_cache=False).logits[0, len(prompt.ids) - 1 : -1]
            logprobs = logits.float().log_softmax(-1).gather(1, ids[0, len(prompt.ids) :, None])[:, 0]
            (-reward * logprobs.sum()).backward()  # undivided, or fp16 would round it away
            found.append(logprobs.detach().cpu())
    gradient = _some_of([torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights])
    network.zero_grad()
    return _Results(torch.cat(found), gradient / tokens)


def _some_of(tensors: Sequence[Tensor]) -> Tensor:
    spread = [x.detach().flatten()[:: x.numel() // _COMPARED | 1] for x in tensors]
    return torch.cat([x.float() for x in spread]).cpu()
