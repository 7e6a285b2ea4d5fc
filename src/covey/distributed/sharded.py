"""The FSDP2 engine. ZeRO-3 takes from it how frozen models shard and how weights are gathered."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from covey.distributed.replicated import MakeOptimizer, Replicated
from covey.distributed.world import World
from covey.errors import UsageError
from covey.models.network import Network, layers_of


class FullyShard(Replicated):
    shards_weights = in_lockstep = True
    layout = "rows"  # each tensor is cut along its first axis

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.name, self.mesh = "FSDP2", init_device_mesh(world.device.type, (world.size,))

    def place_frozen(self, module: nn.Module) -> None:
        if any(getattr(part, "is_quantized", False) for part in module.modules()):
            raise UsageError(
                f"{self.name} cannot shard quantised weights. Use DDP or ZeRO-2, or load them unquantised."
            )
        for unit in (*layers_of(module), module):
            fully_shard(unit, mesh=self.mesh, reshard_after_forward=True)
        if not all(isinstance(p, DTensor) for p in module.parameters()):
            raise UsageError("FSDP2 was asked for, but left weights unsharded.")

    def _make_shell(self, network: Network) -> None:
        """A copy of the policy with no weights and none of the engine's hooks, to be filled when it is needed."""
        self.bytes = sum(p.nbytes for p in network.policy.parameters())
        self.shell = network.frozen_copy({p: nn.Parameter(p.new_empty(0)) for p in network.policy.parameters()})
        self.shell.to(self.world.device)

    def place(self, network: Network, make_optimizer: MakeOptimizer) -> None:
        self._make_shell(network)
        super().place(network, make_optimizer)

    def backward(self, loss: Tensor) -> None:
        super().backward(loss * self.world.size)  # the engine averages over processes, and the loss wants a sum

    def _reduce(self, grads: list[Tensor]) -> None:
        """The backward pass has done it."""

    def full(self, tensor: Tensor) -> Tensor:
        return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]

    def like(self, full: Tensor, model: Tensor) -> Tensor:
        if isinstance(model, DTensor):
            return distribute_tensor(full, model.device_mesh, model.placements, src_data_rank=None)
        return super().like(full, model)

    def can_gather(self) -> bool:
        if self.world.device.type != "cuda":
            return True
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return not self.world.max(2 * self.bytes > free)  # the weights, their bf16 copy and a cache

    @contextmanager
    def whole(self, for_saving: bool = False) -> Iterator[Network]:
        hollow = dict(self.shell.policy.named_parameters())
        try:
            for name, p in self.network.policy.named_parameters():
                full = self.full(p)
                if self.world.is_main or not for_saving:
                    hollow[name].data = full.cpu() if for_saving else full
            yield self.shell
        finally:
            for p in hollow.values():
                p.data = torch.empty(0, dtype=p.dtype, device=self.world.device)
