"""The DeepSpeed engines, ZeRO-2 and ZeRO-3."""

import inspect
import math
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from covey.errors import UsageError
from covey.models.network import Network
from covey.models.precision import Types, kept_in_fp32, matrices, recast
from covey.models.recurrence import mixers_of
from covey.parallel.anchor import anchored
from covey.parallel.engine import MakeOptimizer, State, trained_weights
from covey.parallel.masters import load_optimizer, load_weights, state_of
from covey.parallel.shards import Gatherer, outside_the_layers, replicate, shard
from covey.parallel.world import World


class ZeRO:
    """DeepSpeed holds flat partitions of the masters. Covey's own config sets the batch, optimizer and precision.

    options: DeepSpeed's `zero_optimization`. At stage 3 the frozen models shard through FSDP2.
    """

    in_lockstep = True
    unused: Collection[str] = ()

    def __init__(self, world: World, max_norm: float, options: dict[str, Any]) -> None:
        if world.device.type == "cpu":
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        try:
            import deepspeed
        except ImportError as error:
            raise UsageError("ZeRO needs DeepSpeed: install Covey's `deepspeed` extra.") from error
        self.deepspeed = deepspeed
        self.world = world
        self.max_norm = max_norm
        self.options = options
        self.name = f"ZeRO-{options['stage']}"
        self.layout = self.name
        self.shards_weights: bool = options["stage"] == 3

    def place(self, network: Network, make_optimizer: MakeOptimizer) -> None:
        types = {weight.dtype for weight in network.parameters() if weight.is_floating_point()}
        if network.autocast == torch.float16 or torch.float16 in types:
            raise UsageError("Under DeepSpeed use bf16 or fp32, not fp16.")
        if torch.bfloat16 in types:  # DeepSpeed keeps one type, and its own fp32 masters
            names = {name for name, weight in network.named_parameters() if weight.is_floating_point()}
            recast(network, dict.fromkeys(names - kept_in_fp32(network), torch.bfloat16))
        if self.shards_weights:
            self.gatherer = Gatherer(network, self.world, self.types_in_use(network))
            for mixer in mixers_of(network):  # how often its parts run depends on a process's rows, so it is one unit
                self.deepspeed.utils.set_z3_leaf_module(mixer, True)
                mixer.register_forward_pre_hook(_with_a_watched_input, with_kwargs=True)
        else:
            replicate(network, self.world)
        self.network = network
        self.trained = trained_weights(network, self.unused)
        self.optimizer = make_optimizer(list(self.trained.values()))
        config = self._config(bf16=torch.bfloat16 in types)
        if self.shards_weights:
            self._partition(network, config)
        self.engine = self.deepspeed.initialize(model=network, optimizer=self.optimizer, config=config)[0]

        zero = self.engine.optimizer
        if self.shards_weights:
            for weight in network.output_layer.parameters():  # the tiled head reads them without calling their module
                self.deepspeed.zero.register_external_parameter(network, weight)
            for part in outside_the_layers(network):
                self._gather_with(network, part)
            masters = zero.fp32_partitioned_groups_flat
            for master, weights in zip(masters, zero.fp16_partitioned_groups_flat, strict=False):
                if weights is not None and (weights.dtype, weights.device) == (master.dtype, master.device):
                    master.data = weights.data  # fp32 weights need no fp32 copy
        else:
            masters = zero.single_partition_of_fp32_groups
        self.partitions = {f"partition{number}": master for number, master in enumerate(masters)}

    def _gather_with(self, network: Network, part: nn.Module) -> None:
        """In place of at each of its own calls, which differ between the processes."""
        for weight in part.parameters(recurse=False):
            self.deepspeed.zero.register_external_parameter(network, weight)
        for hooks in (part._forward_pre_hooks, part._forward_hooks):
            for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", "").startswith("deepspeed.")]:
                del hooks[key]

    def _partition(self, network: Network, config: dict[str, Any]) -> None:
        """A weight at a time. Left to itself, DeepSpeed first moves the whole model to each device."""
        self.deepspeed.init_distributed()
        self.deepspeed.zero.Init(module=network, config_dict_or_path=config)
        for module in network.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                setattr(module, name, buffer.to(self.world.device))

    def _config(self, bf16: bool) -> dict[str, Any]:
        bucket = min(200_000_000, max(weight.numel() for weight in self.trained.values()) * 2)
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # the number of micro-batches differs from step to step
            "gradient_clipping": self.max_norm,
            "bf16": {"enabled": bf16, "check_grad_overflow": True},
            "zero_optimization": {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket} | self.options,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def place_frozen(self, module: nn.Module, types: Types | None = None) -> None:
        if self.shards_weights:
            shard(module, self.world, self.name, types)
        else:
            replicate(module, self.world, types)

    def types_in_use(self, network: Network) -> Types:
        return matrices(network, network.autocast)

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return self.engine(anchored(self.network, self.trained, work))

    def accumulating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.engine.backward(loss * self.world.size)  # DeepSpeed averages over processes, and the loss wants a sum

    def discard_gradient(self) -> None:
        """DeepSpeed clears it in each step, and a pass in lockstep is never tried twice."""

    def step(self, resting: Collection[str] = ()) -> float:
        """A flat partition is stepped as a whole, so a tower with no gradient cannot rest."""
        self.engine.step()
        return math.nan if self.engine.optimizer.overflow else float(self.engine.get_global_grad_norm())

    def can_gather(self, beside: int) -> bool:
        return not self.shards_weights or self.gatherer.fits(beside)

    def whole(self, for_saving: bool = False) -> AbstractContextManager[Network]:
        return self.gatherer.filled(for_saving) if self.shards_weights else nullcontext(self.network)

    def state(self) -> State:
        return state_of(self.partitions, self.optimizer)

    @torch.no_grad()
    def load_state(self, saved: Mapping[str, Any], weights_only: bool = False) -> None:
        zero = self.engine.optimizer
        if self.shards_weights:
            self.engine.empty_partition_cache()
        load_weights(self.partitions, saved)
        if self.shards_weights:
            for number in range(len(self.partitions)):
                zero._reassign_or_swap_out_partitioned_parameters(number)
            zero._post_step(set())
        else:
            zero.update_lp_params()
        if not weights_only:
            load_optimizer(self.partitions, self.optimizer, saved)


def _with_a_watched_input(module: nn.Module, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """DeepSpeed reduces a unit's gradients once its positional input has one, or too early if it has no such input."""
    _, name, *_ = inspect.signature(type(module).forward).parameters
    first, *rest = args or [keywords.pop(name)]
    if torch.is_grad_enabled() and not first.requires_grad:
        first = first.detach().requires_grad_()
    return (first, *rest), keywords
