"""What the rest of Covey asks of DDP, FSDP2 and ZeRO."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from covey.errors import TrainingError
from covey.models.network import Network
from covey.models.precision import Types
from covey.parallel.world import World

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
State = dict[str, Any]  # tensors and plain numbers, by their names in a checkpoint


class NoRoom(TrainingError):
    """Sharded weights cannot be gathered. Nothing has been exchanged, so the run can go on without them."""


class Engine(Protocol):
    """Places the weights on the processes, and turns the sum of all processes' losses into one optimizer step."""

    name: str
    world: World
    max_norm: float  # of the gradient; 0 is no limit
    shards_weights: bool  # a forward pass needs every process
    in_lockstep: bool  # and so does a backward pass
    layout: str  # of its state in a checkpoint
    unused: Collection[str]  # the network's weights that no pass reaches. They do not train, whatever their flags say

    # These three exist once `place` has been called.
    network: Network
    trained: dict[str, nn.Parameter]
    optimizer: torch.optim.Optimizer

    def place(self, network: Network, make_optimizer: MakeOptimizer) -> None:
        """The network that trains."""

    def place_frozen(self, module: nn.Module, types: Types | None = None) -> None:
        """A reference, a teacher or a reward model. types: what some of its weights are cast to, on the way."""

    def types_in_use(self, network: Network) -> Types:
        """The weights that a pass reads only in the run's half-precision type, so that a copy can be held in it."""

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        """Runs work that uses the network and will be differentiated."""

    def accumulating(self) -> AbstractContextManager[None]:
        """Spans all this process's tries at a step's passes. After it, the gradient is that of all processes."""

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Adds this loss's gradient to the step's. is_last: this process has no further pass in the step."""

    def discard_gradient(self) -> None:
        """So that a step's passes can start again, where the engine allows that."""

    def step(self, resting: Collection[str] = ()) -> float:
        """Clips and applies the gradient, unless it is not finite. Returns its norm before clipping.

        resting: the weights that this step gave no gradient. They neither decay nor go on by momentum.
        """

    def can_gather(self, beside: int) -> bool:
        """Whether `whole` fits on every device now, beside that many further bytes."""

    def whole(self, for_saving: bool = False) -> AbstractContextManager[Network]:
        """The policy with all its weights at hand. For saving, on the main process alone.

        If one process has no room for them, all raise `NoRoom` on entering.
        """

    def state(self) -> State:
        """This process's part of the weights that train, and of the optimizer."""

    def load_state(self, saved: Mapping[str, Any], weights_only: bool = False) -> None:
        """saved: a mapping like `state`'s, whose tensors are whole unless the layout is one process's own."""


def trained_weights(network: Network, unused: Collection[str] = ()) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in network.named_parameters() if weight.requires_grad and name not in unused}
