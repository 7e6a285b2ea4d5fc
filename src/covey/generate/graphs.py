"""The decode step as CUDA graphs, one per bucket of rows, each checked against the plain step when it is made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.console import log
from covey.generate.cache import PagedCache
from covey.generate.decoder import Decoder, DecodeState, Row
from covey.generate.draws import Draws
from covey.generate.pages import pages_for

STEPS = 8  # between two looks at the device; a finished row idles for at most this long

Step = Callable[[], Tensor]
Capture = Callable[[Step], Step]


class CudaCapture:
    """Captures steps into one pool of memory."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # kernels compile and libraries set up here, which a capture forbids
            step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            logits = step()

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
        try:
            if bucket not in self._graphs:
                self._graphs[bucket] = self._checked(decoder, cache, lambda: decoder.state(rows, STEPS, bucket, width))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            log.warning(f"Decoding as a CUDA graph failed its check, so a slower way is used: {error}")
            self.usable = False
            self.clear()
            return None
        graph = self._graphs[bucket]
        graph.load(decoder.state(rows, STEPS, bucket, width))
        for _ in range(STEPS):
            graph.replay()
        return graph.state.draws

    def _checked(self, decoder: Decoder, cache: PagedCache, new_state: Callable[[], DecodeState]) -> _Graph:
        self._capture = self._capture or self.new_capture()
        state = new_state()
        with cache.on_trial():
            graph = _Graph(state, self._capture(lambda: decoder.step(cache, state)))
        graph.load(new_state())
        with cache.on_trial():
            replayed = graph.replay().softmax(-1)
        with cache.on_trial():
            plain = decoder.step(cache, new_state()).softmax(-1)
        gap = (replayed - plain).abs().sum(-1).mean().item()
        if not gap <= (1e-3 if decoder.network.is_fp32 else 0.2):
            raise AssertionError(f"its probabilities are off by {gap:.2g}")
        return graph


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
