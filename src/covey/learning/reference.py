"""The policy that the KL is measured from."""

from typing import Any

import torch
from torch import Tensor

from covey.distributed.replicated import Replicated, State
from covey.errors import UsageError
from covey.models.network import Network


class Reference:
    """sync: (steps between moves toward the policy, the policy's share in one), or None if it stays put."""

    def __init__(self, network: Network, engine: Replicated, sync: tuple[int, float] | None) -> None:
        self.network, self.engine, self.sync = network, engine, sync
        if sync and not set(self._followed()) <= set(dict(network.named_parameters())):
            raise UsageError("sync_ref_model needs a reference with the policy's own layers. Leave ref_model out.")

    def _followed(self) -> list[str]:
        return [name for name in self.engine.trained if name.startswith("policy.")] if self.sync else []

    def _assign(self, name: str, full: Tensor) -> None:
        weight = self.network.get_parameter(name)
        weight.detach().copy_(self.engine.like(full.to(weight.dtype), weight))

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        if self.sync and step % self.sync[0] == 0:
            for name in self._followed():
                own, policy = (
                    self.engine.full(x) for x in (self.network.get_parameter(name), self.engine.trained[name])
                )
                self._assign(name, own.float().lerp(policy.float(), self.sync[1]))

    def state(self) -> State:
        wholes = ((name, self.engine.full(self.network.get_parameter(name))) for name in self._followed())
        return {f"reference/{name}": x.cpu() for name, x in wholes if self.engine.world.is_main}

    def load_state(self, saved: Any) -> None:
        for name in self._followed():
            self._assign(name, saved[f"reference/{name}"])
