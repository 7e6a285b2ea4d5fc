"""The engine of one process, and of DDP."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from covey.models.network import Network
from covey.models.precision import Types, matrices
from covey.parallel.engine import MakeOptimizer, State, trained_weights
from covey.parallel.masters import Masters
from covey.parallel.reduction import Reduction
from covey.parallel.shards import replicate
from covey.parallel.world import World


class DDP:
    """Whole weights everywhere, and one all-reduce of the gradient per step.

    A process may run any number of micro-batches, none included, since nothing is exchanged before its last.
    """

    shards_weights = False
    in_lockstep = False
    layout = "whole"
    unused: Collection[str] = ()

    def __init__(self, world: World, max_norm: float) -> None:
        self.name = "DDP" if world.size > 1 else "one process"
        self.world = world
        self.max_norm = max_norm
        self._reduction: Reduction | None = None

    def place(self, network: Network, make_optimizer: MakeOptimizer) -> None:
        replicate(network, self.world)
        self.network = network
        self.trained = trained_weights(network, self.unused)
        self.optimizer = make_optimizer(list(self.trained.values()))
        self.masters = Masters(self.trained, self.optimizer, network.autocast)

    def place_frozen(self, module: nn.Module, types: Types | None = None) -> None:
        replicate(module, self.world, types)

    def types_in_use(self, network: Network) -> Types:
        return matrices(network, network.autocast)

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return self.network(work)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        if self.world.size == 1:
            yield
            return
        self._reduction = reduction = Reduction(self.world, self.masters, list(self.trained.values()))
        try:
            yield
        finally:  # after a failure too, or the others' next exchange would not be this one's
            self._reduction = None
            reduction.send_rest()
        reduction.wait()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        if not loss.requires_grad:  # only the towers train, and these rows have no picture
            return
        with self._reduction.during_last_backward() if is_last and self._reduction else nullcontext():
            self.masters.backward(loss)

    def scale_gradient(self, factor: float) -> None:
        for master in self.masters.weights.values():
            if master.grad is not None:
                master.grad.mul_(factor)

    def discard_gradient(self) -> None:
        self.masters.discard_gradient()

    def step(self, resting: Collection[str] = ()) -> float:
        return self.masters.step(self.max_norm, resting)

    def can_gather(self, beside: int) -> bool:
        return True

    def whole(self, for_saving: bool = False) -> AbstractContextManager[Network]:
        return nullcontext(self.network)

    def state(self) -> State:
        return self.masters.state()

    def load_state(self, saved: Mapping[str, Any], weights_only: bool = False) -> None:
        self.masters.load_state(saved, weights_only)
