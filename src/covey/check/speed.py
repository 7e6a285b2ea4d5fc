"""The two halves of a step, timed beside the least that the device would need for them."""

import asyncio
import itertools
import statistics
import time
from typing import Any, NamedTuple

import numpy as np
import torch

from covey.check.limits import matrix_rate, matrix_weights, memory_rate, seconds_of
from covey.concurrency import run_all
from covey.generate.draws import Filters
from covey.generate.graphs import Graphs
from covey.generate.paged import PagedGenerator
from covey.generate.pages import PAGE
from covey.generate.protocol import Request
from covey.models.network import Network
from covey.models.routers import is_of_experts
from covey.trace import Segment

_STEPS = 48


class Timing(NamedTuple):
    seconds: float
    least_seconds: float | None  # None for a model with experts or quantised weights, which the count does not fit

    @property
    def share(self) -> float | None:
        return self.least_seconds and self.least_seconds / self.seconds


class Roofline:
    """One network's weights, and the measured rates of its device."""

    def __init__(self, network: Network) -> None:
        model = network.policy.model
        self.network = network
        self.dtype = network.compute_type
        self.matrix_rate = matrix_rate(self.dtype, network.policy.device)
        self.memory_rate = memory_rate(network.policy.device)
        self.trunk, self.head = matrix_weights(model)
        has_experts = any(map(is_of_experts, model.parameters()))
        self.applies = not (has_experts or getattr(model, "is_quantized", False))

    def decode_step(self, rows: int, tokens: int, siblings: int = 1) -> Timing:
        """The median step, with the host's work, for rows of about that length. Siblings share their first half.

        At the least, the weights and the cache are read once, and the logits written and read.
        """
        seconds, cache_bytes = _timed_decoding(self.network, rows, tokens, siblings)
        weights = self.trunk + self.head
        moved = cache_bytes + (weights + 2 * rows * self.network.policy.config.vocab_size) * self.dtype.itemsize
        least = max(moved / self.memory_rate, 2 * weights * rows / self.matrix_rate)
        return Timing(seconds, least if self.applies else None)

    def update(self, trainer: Any, rollouts: Any) -> Timing:
        """At the least, each token meets each weight going forward and back, and again if that weight trains.

        A prompt counts once for its group. Attention and checkpointing do not count.
        """
        rewards = [row % 2 for row in range(len(rollouts.completions))]
        seconds = seconds_of(lambda: trainer.update(rollouts, rewards), self.network.policy.device)
        in_prompts = sum(len(group.prompt.ids) for group in rollouts.groups)
        in_completions = sum(len(completion.ids) for completion in rollouts.completions)
        products = 3 if self.network.output_layer.weight.requires_grad else 2
        work = 2 * products * (self.trunk * (in_prompts + in_completions) + self.head * in_completions)
        return Timing(seconds, work / self.matrix_rate if self.applies else None)


def _timed_decoding(network: Network, rows: int, tokens: int, siblings: int) -> tuple[float, int]:
    """The seconds of a step, and the bytes of cache that it reads."""
    length = tokens - _STEPS
    ids = np.random.default_rng(0).integers(network.policy.config.vocab_size, size=(rows, length))
    ids[:, : tokens // 2] = ids[np.arange(rows) // siblings * siblings, : tokens // 2]
    requests = [Request(Segment(tuple(own)), _STEPS, (row,)) for row, own in enumerate(ids.tolist())]
    graphs = Graphs() if network.policy.device.type == "cuda" else None
    generator = PagedGenerator(Filters(), [], max_cache_tokens=rows * (tokens + 3 * PAGE), graphs=graphs)
    looks: list[tuple[float, int]] = []  # between two of the generator's steps: the time, and what each row has drawn
    cache_bytes = []

    async def watch() -> None:
        scheduler = generator.scheduler
        assert scheduler is not None
        while not looks or scheduler.live:
            await asyncio.sleep(0)
            is_new = scheduler.live and (not looks or looks[-1][1] != scheduler.live[0].drawn)
            if is_new and not scheduler.waiting:
                looks.append((time.perf_counter(), scheduler.live[0].drawn))
                in_pages = sum(pool.in_use * pool.page_bytes for pool in scheduler.cache.pools.values())
                in_states = rows * network.policy.state_bytes if network.policy.mixers else 0
                cache_bytes.append(in_pages + 2 * in_states)  # those are written too

    with generator.serving(network, rows):
        run_all([*map(generator.generate, requests), watch()])  # type: ignore[list-item]
    if graphs:
        torch.cuda.empty_cache()
    steps = [(end - start) / (after - before) for (start, before), (end, after) in itertools.pairwise(looks)]
    return statistics.median(steps), statistics.median_low(cache_bytes)
