"""The decode step as CUDA graphs, one per bucket of rows, each checked against the plain step when it is made."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covey.console import log
from covey.sampling.runner import Runner

Step = Callable[[], Tensor]


class CudaCapture:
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


def fused_attention(*args: Any) -> Tensor:
    from covey.sampling.triton_decode import attend

    return attend(*args)


class Graphs:
    """Steps down a rung, with a warning, whenever one fails."""

    def __init__(
        self,
        capture: Callable[[], Callable[[Step], Step]] = CudaCapture,
        kernel: Callable[..., Tensor] = fused_attention,
    ) -> None:
        self.new_capture = capture
        self.rungs = [("a CUDA graph with fused attention", kernel), ("a CUDA graph", None)]
        self.clear()

    def clear(self) -> None:
        """Due whenever a tensor that the step uses has moved."""
        self.steps: dict[int, Step] = {}
        self.capture: Callable[[Step], Step] | None = None

    def step_for(self, runner: Runner, rows: int) -> Step | None:
        bucket = min(runner.sizes.rows, max(8, 1 << (rows - 1).bit_length()))
        while self.rungs and bucket not in self.steps:
            try:
                self.steps[bucket] = self._checked(runner, rows, bucket, self.rungs[0][1])
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                log.warning(f"Decoding as {self.rungs.pop(0)[0]} failed its check, so a slower way is used: {error}")
                self.clear()
        return self.steps.get(bucket)

    def _checked(self, runner: Runner, rows: int, bucket: int, kernel: Callable[..., Tensor] | None) -> Step:
        state = (runner.length, runner.done, runner.seen)
        saved = [x.clone() for x in state]

        def undone(action: Callable[[], Any]) -> Any:
            try:
                return action()
            finally:
                for live, before in zip(state, saved, strict=True):
                    live.copy_(before)

        self.capture = capture = self.capture or self.new_capture()
        step = undone(lambda: capture(lambda: runner.step(bucket, kernel=kernel)))
        fast, plain = undone(lambda: step()[:rows].clone()), undone(lambda: runner.step(rows))
        gap = (fast.softmax(-1) - plain.softmax(-1)).abs().sum(-1).mean().item()
        if not gap <= (1e-3 if runner.network.is_fp32 else 0.2):
            raise AssertionError(f"its probabilities are off by {gap:.2g}")
        return step
