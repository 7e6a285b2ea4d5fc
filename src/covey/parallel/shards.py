"""Whole and sharded weights: placing a module either way, and going between the two."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from covey.errors import UsageError
from covey.models.network import Network, layers_of
from covey.parallel.world import World


def _is_sharded(tensor: Tensor) -> bool:
    """Without importing torch's sharded tensors, which is slow, in a run that has none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def full(tensor: Tensor) -> Tensor:
    """The whole of a weight, whoever sharded it. Every process must call it."""
    if hasattr(tensor, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()
    return tensor.detach().full_tensor() if _is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


def local(tensor: Tensor) -> Tensor:
    """This process's part."""
    return tensor.detach().to_local() if _is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


def placed_like(whole: Tensor, model: Tensor) -> Tensor:
    if not _is_sharded(model):
        return whole.to(model.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, model.device_mesh, model.placements, src_data_rank=None)  # type: ignore[attr-defined]


def replicate(module: nn.Module, world: World) -> None:
    """A model that was quantised or given a device map is in its place already."""
    if not any(
        getattr(part, "is_quantized", False) or getattr(part, "hf_device_map", None) for part in module.modules()
    ):
        module.to(world.device)


def shard(module: nn.Module, world: World, engine_name: str) -> None:
    """With FSDP2, a layer at a time."""
    from torch.distributed.fsdp import fully_shard

    if any(getattr(part, "is_quantized", False) for part in module.modules()):
        raise UsageError(f"{engine_name} cannot shard quantised weights. Use DDP or ZeRO-2, or load them unquantised.")
    for unit in (*layers_of(module), module):
        fully_shard(unit, mesh=world.mesh, reshard_after_forward=True)
    if not all(map(_is_sharded, module.parameters())):
        raise UsageError("FSDP2 was asked for, but left weights unsharded.")


class Gatherer:
    """A copy of the policy with no weights and none of an engine's hooks, to be filled when it is needed.

    It must be made before the network is sharded.
    """

    def __init__(self, network: Network, world: World) -> None:
        self.network = network
        self.world = world
        weights = list(network.policy.parameters())
        self.bytes = sum(weight.nbytes for weight in weights)
        self.shell = network.frozen_copy({weight: nn.Parameter(weight.new_empty(0)) for weight in weights})
        self.shell.to(world.device)

    def fits(self) -> bool:
        if self.world.device.type != "cuda":
            return True
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return not self.world.max(2 * self.bytes > free)  # the weights, their bf16 copy and a cache

    @contextmanager
    def filled(self, for_saving: bool) -> Iterator[Network]:
        hollow = dict(self.shell.policy.named_parameters())
        try:
            for name, weight in self.network.policy.named_parameters():
                whole = full(weight)
                if self.world.is_main or not for_saving:
                    hollow[name].data = whole.cpu() if for_saving else whole
            yield self.shell
        finally:
            for weight in hollow.values():
                weight.data = torch.empty(0, dtype=weight.dtype, device=self.world.device)
