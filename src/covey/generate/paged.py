"""Covey's own generator: continuous batching over a paged cache."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from covey.errors import UsageError
from covey.generate.cache import PagedCache, default_budget
from covey.generate.decoder import Decoder
from covey.generate.draws import Filters
from covey.generate.experts import decoding_experts
from covey.generate.graphs import Graphs
from covey.generate.linears import DecodingLinears
from covey.generate.paged_attention import KernelFinder, fastest_kernel
from covey.generate.protocol import Job, Key, Request, RequestQueue
from covey.generate.scheduler import Scheduler
from covey.generate.states import StateStore
from covey.generate.tapes import Tapes, can_tape
from covey.memory import Budget
from covey.models.attention import windows_of
from covey.models.backbone import dropout_mode
from covey.models.network import Network
from covey.trace import Segment


class PagedGenerator:
    """Computes each distinct token of the contexts once, and no padding. It holds nothing between rollouts.

    max_cache_tokens: the cache's budget; by default it follows the device's memory.
    swaps_linears: whether to use `DecodingLinears`, which needs whole weights.
    can_retry: whether a pass that runs out of memory may be tried again, as a sharded one may not.
    """

    def __init__(
        self,
        filters: Filters,
        stop_ids: Sequence[int],
        temperature: float = 1.0,
        *,
        max_cache_tokens: int | None = None,
        graphs: Graphs | None = None,
        swaps_linears: bool = True,
        can_retry: bool = True,
        find_kernel: KernelFinder = fastest_kernel,
    ) -> None:
        self.filters = filters
        self.stop_ids = stop_ids
        self.logprob_temperature = temperature
        self.max_cache_tokens = max_cache_tokens
        self.graphs = graphs
        self.tapes = Tapes()
        self.swaps_linears = swaps_linears
        self.linears = DecodingLinears(use_cpu_kernel=graphs is None)
        self.find_kernel = find_kernel
        self.tokens_computed = 0
        self.scheduler: Scheduler | None = None
        self._keeps_cache = False
        self._paused: Scheduler | None = None
        self._row_budget = Budget("local_rollout_forward_batch_size", can_retry)
        self._queue = RequestQueue(self._step)

    @contextmanager
    def serving(self, network: Network, rows: int) -> Iterator[None]:
        policy = network.policy
        with ExitStack() as stack:
            stack.callback(self._release)
            is_traced = self.graphs is not None
            tapes = self.tapes if not is_traced and self.swaps_linears and can_tape(policy) else None
            stack.enter_context(dropout_mode(network, False))
            if self.swaps_linears:  # first, as each of the two leaves alone a layer that is changed already
                stack.enter_context(self.linears.swapped_in(network))
            if self.swaps_linears and policy.device.type == "cuda":
                stack.enter_context(decoding_experts(network))
            stack.enter_context(policy.on_layouts(is_traced))
            max_bytes = default_budget(policy.device) // (2 if policy.mixers else 1)  # for pages, and for states
            growth = 4 if self.graphs else 1.5  # graphs are captured again after each

            def new_cache() -> PagedCache:
                states = StateStore(max_bytes // policy.state_bytes, policy.forks_states) if policy.mixers else None
                return PagedCache(windows_of(policy.config), self.max_cache_tokens, max_bytes, growth, states)

            stop_ids = torch.tensor(self.stop_ids, dtype=torch.long, device=policy.device)
            decoder = Decoder(network, self.filters, stop_ids, self.find_kernel, tapes, is_traced)
            self.scheduler = Scheduler(decoder, new_cache, rows, self.graphs)
            if self._paused:
                self.scheduler.cache, self.scheduler.resting = self._paused.cache, self._paused.resting
            self._paused = None
            self.tokens_computed = 0
            yield
            if self._keeps_cache and not self.scheduler.unfinished:
                self._paused = self.scheduler

    @contextmanager
    def keeping_cache(self) -> Iterator[None]:
        """From one `serving` to the next, for a block in which the weights do not change."""
        self._keeps_cache = True
        try:
            yield
        finally:
            self._keeps_cache = False
            self._paused = None

    def _release(self) -> None:
        self.scheduler = None
        self.tapes.clear()
        if self.graphs:
            self.graphs.clear()

    async def generate(self, request: Request) -> Segment:
        if self.max_cache_tokens:
            check_cache_budget(self.max_cache_tokens, len(request.context.path()) + request.max_tokens)
        return await self._queue.submit(request)

    def forget(self, key: Key) -> None:
        if self.scheduler:
            self.scheduler.forget(key)

    @torch.inference_mode(False)  # a caller's would hand a recording whole operators, which hide their copies
    @torch.no_grad()
    def _step(self, arrived: list[Job]) -> bool:
        scheduler = self.scheduler
        assert scheduler is not None, "a generator takes requests only while it is serving"
        for job in arrived:
            scheduler.add(job)
        device = scheduler.decoder.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # a notebook steps in a thread
            self._row_budget.run(scheduler.step, scheduler.most_rows)
        self.tokens_computed = scheduler.tokens_computed
        return scheduler.unfinished > 0


def check_cache_budget(max_cache_tokens: int, longest: int) -> None:
    if longest > max_cache_tokens:
        raise UsageError(
            f"max_cache_tokens is {max_cache_tokens}, but one prompt with its completion can have {longest}. Raise it."
        )
