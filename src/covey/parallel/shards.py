"""Whole and sharded weights: placing a module either way, and going between the two."""

import platform
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from covey.errors import UsageError
from covey.memory import free_bytes, is_out_of_memory
from covey.models.backbone import Backbone, layers_of, unwrapped
from covey.models.mapping import mapped_from
from covey.models.network import Network
from covey.models.precision import Types, recast
from covey.parallel.engine import NoRoom
from covey.parallel.world import World


def _is_sharded(tensor: Tensor) -> bool:
    """Without importing torch's sharded tensors, which is slow, in a run that has none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def full(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The whole of a weight, whoever sharded it. Every process must call it."""
    if hasattr(tensor, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().to(dtype or tensor.dtype, copy=True)
    cast = tensor.detach().to(dtype or tensor.dtype)  # first, so that less is sent
    return cast.full_tensor() if _is_sharded(cast) else cast  # type: ignore[attr-defined]


def local(tensor: Tensor) -> Tensor:
    """This process's part."""
    return tensor.detach().to_local() if _is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


def placed_like(whole: Tensor, model: Tensor) -> Tensor:
    if not _is_sharded(model):
        return whole.to(model.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, model.device_mesh, model.placements, src_data_rank=None)  # type: ignore[attr-defined]


def replicate(module: nn.Module, world: World, types: Types | None = None) -> None:
    """A model that was quantised or given a device map is in its place already."""
    recast(module, types or {})
    if not any(
        getattr(part, "is_quantized", False) or getattr(part, "hf_device_map", None) for part in module.modules()
    ):
        module.to(world.device)


def shard(
    module: nn.Module,
    world: World,
    engine_name: str,
    types: Types | None = None,
    gathered_as: torch.dtype | None = None,
) -> None:
    """With FSDP2. One layer at a time is cast to `types`, moved and cut, so no more than that is ever whole."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if any(getattr(part, "is_quantized", False) for part in module.modules()):
        raise UsageError(f"{engine_name} cannot shard quantised weights. Use DDP or ZeRO-2, or load them unquantised.")
    is_fp64 = any(weight.dtype == torch.float64 for weight in module.parameters())
    names = {part: name for name, part in module.named_modules()}
    heads = _value_heads(module)  # each is its own unit, as a value needs more than bf16
    in_the_root = outside_the_layers(module)
    for unit in (*(layer for layer in layers_of(module) if layer not in in_the_root), *heads, module):
        recast(unit, types or {}, prefix=names[unit])
        _give_one_type(unit, can_widen=gathered_as is not None)
        precision = MixedPrecisionPolicy(
            param_dtype=None if unit in heads else gathered_as,
            reduce_dtype=None if is_fp64 else torch.float32,
            cast_forward_inputs=False,
        )
        fully_shard(unit, mesh=world.mesh, reshard_after_forward=True, mp_policy=precision)
    if not all(map(_is_sharded, module.parameters())):
        raise UsageError("FSDP2 was asked for, but left weights unsharded.")


def outside_the_layers(module: nn.Module) -> set[nn.Module]:
    """Of the models that see, all but the language model's layers. Those parts run once for each of a process's
    pictures, so they are gathered for the whole pass, and no process waits for another in them.
    """
    seeing = [part for part in module.modules() if isinstance(part, Backbone) and part.sight]
    inside = {part for each in seeing for layer in layers_of(each.decoder) for part in layer.modules()}
    inside -= {part for each in seeing for part in each.towers}
    return {part for each in seeing for part in each.modules()} - inside


def _give_one_type(unit: nn.Module, can_widen: bool) -> None:
    """To the weights that train, as FSDP2 needs. Where all are gathered in bf16, widening changes no pass."""
    trained = [weight for weight in unit.parameters() if weight.requires_grad and not _is_sharded(weight)]
    if len({weight.dtype for weight in trained}) < 2:
        return
    if not can_widen:
        raise UsageError("FSDP2 cannot train weights of several types together. Load the models in float32.")
    for weight in trained:
        weight.data = weight.data.float()


def _value_heads(module: nn.Module) -> list[nn.Module]:
    if not isinstance(module, Network):
        return []
    head = module.value_head if module.critic is None else unwrapped(module.critic.model).score
    return [] if head is None else [head]


@contextmanager
def loading_for_shards(world: World) -> Iterator[None]:
    """Spans one load of a model, which every process makes."""
    token = world.on_main(lambda: secrets.token_hex(8))
    folder = Path(tempfile.gettempdir(), f"covey-weights-{token}-{platform.node()}")  # machines may share a disk
    with _removed_afterwards(folder):
        try:
            with mapped_from(folder):
                yield
        finally:
            world.max(0)  # all have mapped the files, or failed to


@contextmanager
def _removed_afterwards(folder: Path) -> Iterator[None]:
    """Also if a launcher or a scheduler ends the process, which by default runs no `finally`."""

    def remove_and_end(*_: object) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    is_main_thread = threading.current_thread() is threading.main_thread()
    if listens := is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, remove_and_end)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if listens:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def fill_from_the_first(world: World, model: nn.Module) -> None:
    """Gives every process the first one's weights and buffers. Every process must call it."""
    world.broadcast_([tensor for tensor in (*model.parameters(), *model.buffers()) if not _is_sharded(tensor)])


class Gatherer:
    """A copy of the policy with no weights and none of an engine's hooks, to be filled when it is needed.

    It must be made before the network is sharded. types: those in which sampling gets some of the weights.
    """

    def __init__(self, network: Network, world: World, types: Types) -> None:
        self.network = network
        self.world = world
        weights = dict(network.policy.named_parameters("policy"))
        self.layout = {name: (weight.shape, types.get(name, weight.dtype)) for name, weight in weights.items()}
        self.bytes = sum(shape.numel() * dtype.itemsize for shape, dtype in self.layout.values())
        self.bytes_in_transit = 2 * max(weight.nbytes for weight in weights.values())  # a gather may pad and copy
        self.shell = network.frozen_copy({weight: nn.Parameter(weight.new_empty(0)) for weight in weights.values()})
        self.shell.to(world.device)

    def fits(self, beside: int) -> bool:
        return not self.world.max(self.bytes + max(self.bytes_in_transit, beside) > free_bytes(self.world.device))

    @contextmanager
    def filled(self, for_saving: bool) -> Iterator[Network]:
        hollow = dict(self.shell.named_parameters())
        try:
            if not for_saving and self.world.max(not self._allocate(hollow)):
                raise NoRoom(f"The policy's weights, {self.bytes / 1e9:.1f} GB, do not fit whole on every device.")
            for name, weight in self.network.policy.named_parameters("policy"):
                whole = full(weight, None if for_saving else hollow[name].dtype)
                if not for_saving:
                    hollow[name].copy_(whole)
                elif self.world.is_main:
                    hollow[name].data = whole.cpu()
                del whole  # or it would stay while sampling
            yield self.shell
        finally:
            for weight in hollow.values():
                weight.data = torch.empty(0, dtype=weight.dtype, device=self.world.device)

    def _allocate(self, hollow: dict[str, nn.Parameter]) -> bool:
        """All before the first exchange, inside which one process could not fail alone."""
        try:
            for name, (shape, dtype) in self.layout.items():
                hollow[name].data = torch.empty(shape, dtype=dtype, device=self.world.device)
            torch.empty(self.bytes_in_transit, dtype=torch.uint8, device=self.world.device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True
