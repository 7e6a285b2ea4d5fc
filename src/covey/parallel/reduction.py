"""Summing a gradient over the processes while the backward pass is still making the rest of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from covey.errors import TrainingError
from covey.parallel.masters import Masters
from covey.parallel.world import World


class Reduction:
    """One step's exchange, for DDP. Every process sends each weight's gradient once, and all in the same order.

    What was sent is this process's whole share. So it still counts if the passes run out of memory and start again.
    """

    def __init__(self, world: World, masters: Masters, weights: list[nn.Parameter]) -> None:
        self.world = world
        self.masters = masters
        self._unsent = list(weights)  # taken from the end, as a backward pass reaches the last layers first
        self._sent: list[tuple[nn.Parameter, Tensor, Any]] = []

    @contextmanager
    def during_last_backward(self) -> Iterator[None]:
        finished: set[Tensor] = set()

        def on_finished(weight: Tensor) -> None:
            if weight in finished:
                raise TrainingError("The model runs a backward pass of its own on a weight that it uses twice.")
            finished.add(weight)
            while self._unsent and self._unsent[-1] in finished:
                self._send_next()

        with ExitStack() as hooks:
            for weight in self._unsent:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(on_finished))
            yield

    def send_rest(self) -> None:
        while self._unsent:
            self._send_next()

    def _send_next(self) -> None:
        gradient = self.masters.gradient_of(self._unsent[-1])
        self._sent.append((self._unsent.pop(), gradient, self.world.start_sum_(gradient)))

    def wait(self) -> None:
        """Leaves the sums as the masters' gradients."""
        for weight, gradient, exchange in self._sent:
            exchange.wait()
            self.masters.master_of(weight).grad = gradient
