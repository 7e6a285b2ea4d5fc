"""The FSDP2 engine."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from covey.models.network import Network
from covey.models.precision import Types, kept_in_fp32, matrices
from covey.parallel.anchor import anchored
from covey.parallel.engine import MakeOptimizer, State, trained_weights
from covey.parallel.masters import Masters
from covey.parallel.shards import Gatherer, shard
from covey.parallel.world import World


class FSDP2:
    """Every model, gradient and optimizer state is cut along its first axis. A layer is gathered while it runs."""

    name = "FSDP2"
    shards_weights = True
    in_lockstep = True
    layout = "rows"
    unused: Collection[str] = ()

    def __init__(self, world: World, max_norm: float) -> None:
        self.world = world
        self.max_norm = max_norm

    def place(self, network: Network, make_optimizer: MakeOptimizer) -> None:
        self.gatherer = Gatherer(network, self.world, self.types_in_use(network))
        shard(network, self.world, self.name, gathered_as=_gathered_as(network))
        self.network = network
        self.trained = trained_weights(network, self.unused)
        self.optimizer = make_optimizer(list(self.trained.values()))
        self.masters = Masters(self.trained, self.optimizer, network.autocast)

    def place_frozen(self, module: nn.Module, types: Types | None = None) -> None:
        shard(module, self.world, self.name, types, _gathered_as(module) if isinstance(module, Network) else None)

    def types_in_use(self, network: Network) -> Types:
        if dtype := _gathered_as(network):
            return {name: dtype for name, weight in network.named_parameters() if weight.is_floating_point()}
        return matrices(network, network.autocast)

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return self.network(anchored(self.network, self.trained, work))

    def accumulating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.masters.backward(loss * self.world.size)  # FSDP2 averages over processes, and the loss wants a sum

    def discard_gradient(self) -> None:
        self.masters.discard_gradient()

    def step(self, resting: Collection[str] = ()) -> float:
        return self.masters.step(self.max_norm, resting)

    def can_gather(self, beside: int) -> bool:
        return self.gatherer.fits(beside)

    def whole(self, for_saving: bool = False) -> AbstractContextManager[Network]:
        return self.gatherer.filled(for_saving)

    def state(self) -> State:
        return self.masters.state()

    def load_state(self, saved: Mapping[str, Any], weights_only: bool = False) -> None:
        self.masters.load_state(saved, weights_only)


def _gathered_as(network: Network) -> torch.dtype | None:
    """FSDP2 casts all of a layer or none of it. So not to fp16, whose range is too small, nor what must stay fp32."""
    types = {weight.dtype for weight in network.parameters()}
    is_fit = network.autocast == torch.bfloat16 and torch.float64 not in types and not kept_in_fp32(network)
    return torch.bfloat16 if is_fit else None
