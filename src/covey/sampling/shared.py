"""The fast sampler: each prompt is computed once, and no padding or finished row is."""

import dataclasses
import math
from collections import Counter
from contextlib import nullcontext

import torch

from covey.models.network import Network
from covey.sampling.choice import Choice
from covey.sampling.graphs import Graphs
from covey.sampling.products import Products
from covey.sampling.request import Request
from covey.sampling.runner import Runner, Sizes
from covey.sampling.scheduler import Scheduler


class SharedPromptSampler:
    """With graphs, the cache and the weights' copies stay from one rollout to the next. Otherwise they are freed."""

    def __init__(self, choice: Choice, stop_ids: list[int], graphs: Graphs | None, copy_weights: bool = True) -> None:
        self.choice, self.stop_ids, self.graphs, self.copy_weights = choice, stop_ids, graphs, copy_weights
        self._kept: tuple[list[int], Runner, Products | None] | None = None

    def release(self) -> None:
        self._kept = None
        if self.graphs:
            self.graphs.clear()

    def _prepare(self, network: Network, requests: list[Request], rows: int) -> tuple[Runner, Products | None]:
        siblings = Counter(id(request.prompt) for request in requests)
        rows, lanes = min(rows, len(requests)), max(siblings.values())
        slots = min(len(siblings), rows, 2 * math.ceil(rows / lanes) + 1)  # the spare ones are for stragglers
        prompt = 64 * math.ceil(max(len(request.prompt.ids) for request in requests) / 64)
        sizes = Sizes(len(requests), rows, slots, lanes, prompt, max(request.limit for request in requests))
        addresses = [p.data_ptr() for p in network.policy.parameters()] if self.graphs else []
        if self._kept and self._kept[0] == addresses:
            kept = dataclasses.astuple(self._kept[1].sizes)
            sizes = Sizes(*map(max, kept, dataclasses.astuple(sizes)))
            if sizes == self._kept[1].sizes:
                return self._kept[1:]
        self.release()
        parts = (
            Runner(network, sizes, self.choice, self.stop_ids),
            Products(network, bool(self.graphs)) if self.copy_weights else None,
        )
        self._kept = (addresses, *parts) if self.graphs else None
        return parts

    @torch.no_grad()
    def sample(self, network: Network, requests: list[Request], rows: int) -> int:
        runner, products = self._prepare(network, requests, rows)
        with network.running(), products.installed() if products else nullcontext():
            Scheduler(runner, requests, self.graphs).run()
        return runner.computed
