"""The decode step as CUDA graphs, one per bucket of rows. A bucket's first is checked against the plain step."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from covey import trials
from covey.generate.cache import PagedCache
from covey.generate.decoder import Decoder, DecodeState, Row
from covey.generate.draws import Draws
from covey.generate.pages import pages_for
from covey.models.overrides import overridden

STEPS = 8  # between two looks at the device; a finished row idles for at most this long

Step = Callable[[], Tensor]
Capture = Callable[[Step], Step]


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Always the same, as cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_host_reads() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that it may miss some
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" in str(error):
            raise trials.DoesNotApply("the model has the host read the device, as 8-bit layers do") from error
        raise
    finally:
        torch.cuda.set_sync_debug_mode(before)


class CudaCapture:
    """Captures steps into one pool of memory."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        self.is_first = True

    def __call__(self, step: Step) -> Step:
        side = _side_stream(torch.cuda.current_device())
        side.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(side):
                step()  # kernels compile and libraries set up here, which a capture forbids
                if self.is_first:
                    with _refusing_host_reads():  # a capture that fails leaves torch's CUDA state in doubt
                        step()
                with torch.cuda.graph(graph, self.pool, side, capture_error_mode="thread_local"):
                    logits = step()
        finally:
            torch.cuda.current_stream().wait_stream(side)
        self.is_first = False

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


@dataclass(frozen=True)
class _Graph:
    state: DecodeState  # the tensors that it was captured on
    replay: Step

    def load(self, state: DecodeState) -> None:
        for own, new in zip(self.state.tensors(), state.tensors(), strict=True):
            own.copy_(new)


class Graphs:
    """The graphs of one rollout. They hold the addresses of its cache, so they go when that grows or is released.

    If one fails its check, the rest of the run does without them.
    """

    def __init__(self, new_capture: Callable[[], Capture] = CudaCapture) -> None:
        self.new_capture = new_capture
        self.usable = True
        self._checked: set[int] = set()  # buckets
        self.clear()

    def clear(self) -> None:
        self._graphs: dict[int, _Graph] = {}
        self._shapes: tuple[int, ...] = ()
        self._capture: Capture | None = None

    def decode(self, decoder: Decoder, cache: PagedCache, rows: Sequence[Row], most_rows: int) -> Draws | None:
        """`STEPS` tokens for each row, or None if graphs have just proved unusable."""
        width = _power_of_two(pages_for(cache.longest))
        bucket = min(most_rows, max(8, _power_of_two(len(rows))))
        if cache.states:
            bucket = min(bucket, max(len(rows), cache.states.most_rows))
            cache.states.reserve(bucket)
        shapes = (width, cache.states.slots if cache.states else 0, *(pool.size for pool in cache.pools.values()))
        if shapes != self._shapes:
            self.clear()
            self._shapes = shapes
        new_state = functools.partial(decoder.state, rows, STEPS, bucket, width)
        add = functools.partial(self._add, bucket, decoder, cache, new_state)
        if bucket not in self._graphs and not trials.passes("Decoding as a CUDA graph", add):
            self.usable = False
            self.clear()
            return None
        graph = self._graphs[bucket]
        graph.load(new_state())
        steps = min(STEPS, max(row.room for row in rows))
        for _ in range(steps):
            graph.replay()
        return Draws(*(x[:, :steps] for x in graph.state.draws))

    def _add(self, bucket: int, decoder: Decoder, cache: PagedCache, new_state: Callable[[], DecodeState]) -> None:
        self._capture = self._capture or self.new_capture()
        state = new_state()
        with cache.on_trial(), _fixed_frequencies(decoder.network.policy):
            graph = _Graph(state, self._capture(lambda: decoder.step(cache, state)))
        if bucket not in self._checked:
            graph.load(new_state())
            with cache.on_trial():
                replayed = decoder.network.logit_transform(graph.replay()).softmax(-1)
            with cache.on_trial():
                plain = decoder.network.logit_transform(decoder.step(cache, new_state())).softmax(-1)
            gap = (replayed - plain).abs().sum(-1).mean().item()
            if not gap <= (1e-3 if decoder.network.is_fp32 else 0.2):
                raise AssertionError(f"its probabilities are off by {gap:.2g}")
            self._checked.add(bucket)
        self._graphs[bucket] = graph


def _fixed_frequencies(policy: nn.Module) -> AbstractContextManager[None]:
    """Dynamic and long RoPE have the host look for a position past their switch, which no paged run can reach."""
    kinds = [(module, vars(module)["rope_type"]) for module in policy.modules() if "rope_type" in vars(module)]
    fixed = [
        (module, dict.fromkeys(kind, "default") if isinstance(kind, dict) else "default") for module, kind in kinds
    ]
    return overridden("rope_type", fixed)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
