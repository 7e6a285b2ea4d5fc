"""The policy that the KL is measured from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.errors import UsageError
from covey.models.network import Network
from covey.parallel.engine import Engine, State
from covey.parallel.shards import full, placed_like


@dataclass(frozen=True)
class Sync:
    """How the reference follows the policy."""

    steps: int  # between two moves
    policy_share: float  # in one move


class Reference:
    """A frozen network, which stays put unless it is synced. Only then does a checkpoint hold any of it.

    masters: in fp32, of those weights that it holds too coarsely for a small move. They are changed in place.
    """

    def __init__(self, network: Network, engine: Engine, sync: Sync | None, masters: Mapping[str, Tensor]) -> None:
        self.masters = masters
        self.network = network
        self.engine = engine
        self.sync = sync
        self._followed = [name for name in engine.trained if name.startswith("policy.")] if sync else []
        if not set(self._followed) <= set(dict(network.named_parameters())):
            raise UsageError("sync_ref_model needs a reference with the policy's own layers. Leave ref_model out.")

    def _exact(self, name: str) -> Tensor:
        return self.masters.get(name, self.network.get_parameter(name))

    def _assign(self, name: str, whole: Tensor) -> None:
        exact = self._exact(name)
        exact.detach().copy_(placed_like(whole.to(exact.dtype), exact))
        if name in self.masters:
            self.network.get_parameter(name).detach().copy_(exact)

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        if self.sync and step % self.sync.steps == 0:
            for name in self._followed:
                own = full(self._exact(name))
                policy = full(self.engine.trained[name])
                self._assign(name, own.float().lerp(policy.float(), self.sync.policy_share))

    def state(self) -> State:
        wholes = ((name, full(self._exact(name))) for name in self._followed)
        return {f"reference/{name}": whole.cpu() for name, whole in wholes if self.engine.world.is_main}

    def load_state(self, saved: Mapping[str, Any]) -> None:
        for name in self._followed:
            self._assign(name, saved[f"reference/{name}"])
