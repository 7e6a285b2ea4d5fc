"""CUDA graphs. A replay does the recorded work on the recorded memory, and runs none of the captured Python."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tests.pretend import memory, stream


class Graph:
    """A card computes nothing in a capture. This one must, to learn the shapes, and so takes it all back at the end.

    The tensors that it is told of are the host's side of device tensors.
    """

    def __init__(self, keep_graph: bool = False) -> None:
        self.reset()

    def reset(self) -> None:
        self._steps: list[Callable[[], object]] | None = None
        self._own: dict[int, Tensor] = {}  # made in the capture, and so kept for as long as the graph
        self._borrowed: dict[int, str] = {}  # made before it, each with the first op to use it
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def capture_begin(self, pool=None, capture_error_mode="global") -> None:
        if stream.capture is not None or self._steps is not None:
            raise RuntimeError("A capture needs a new graph, and no other capture under way.")
        self._steps = []
        stream.capture = self

    def capture_end(self) -> None:
        stream.capture = None
        for storage, before in self._saved.values():
            storage.copy_(before)
        self._saved.clear()
        for tensor in self._own.values():
            memory.poison(tensor)

    def will_write(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            address = memory.address(tensor)
            if address not in self._own and address not in self._saved:
                self._saved[address] = tensor.untyped_storage(), tensor.untyped_storage().clone()

    def add(self, name: str, step: Callable[[], object] | None, used: Iterable[Tensor], made: Iterable[Tensor]) -> None:
        self._own |= {memory.address(tensor): tensor for tensor in made}
        for tensor in used:
            if tensor.numel() and memory.address(tensor) not in self._own:
                self._borrowed.setdefault(memory.address(tensor), name)
        if step is not None:
            self._steps.append(step)

    def replay(self) -> None:
        if self._steps is None or stream.capture is not None:
            raise RuntimeError("Only a graph whose capture has ended can be replayed, and not in another capture.")
        for address, name in self._borrowed.items():
            if not memory.is_allocated(address):
                raise RuntimeError(f"The graph's {name} uses memory that has been freed since the capture.")
        with torch.inference_mode():
            for step in self._steps:
                step()

    def pool(self) -> tuple[int, int]:
        return (0, 0)


@contextmanager
def capturing(cuda_graph: Graph, pool=None, stream=None, capture_error_mode="global") -> Iterator[None]:
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()
