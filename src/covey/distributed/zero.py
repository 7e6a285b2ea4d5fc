"""The DeepSpeed engines, ZeRO-2 and ZeRO-3. Covey's own config sets the batch, the optimizer and the precision."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from covey.distributed.replicated import MakeOptimizer, Replicated
from covey.distributed.sharded import FullyShard
from covey.distributed.world import World
from covey.errors import UsageError
from covey.models.network import Network


class Zero(FullyShard):
    def __init__(self, world: World, options: dict[str, Any], max_norm: float) -> None:
        super().__init__(world)
        if world.device.type == "cpu":
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        try:
            import deepspeed
        except ImportError as error:
            raise UsageError("ZeRO needs DeepSpeed: install Covey's `deepspeed` extra.") from error
        self.deepspeed, self.options, self.max_norm = deepspeed, options, max_norm
        self.name = self.layout = f"ZeRO-{options['stage']}"
        self.shards_weights = options["stage"] == 3

    def place_frozen(self, module: nn.Module) -> None:
        (FullyShard if self.shards_weights else Replicated).place_frozen(self, module)

    def place(self, network: Network, make_optimizer: MakeOptimizer) -> None:
        types = {p.dtype for p in network.parameters() if p.is_floating_point()}
        if network.autocast == torch.float16 or torch.float16 in types:
            raise UsageError("Under DeepSpeed use bf16 or fp32, not fp16.")
        if narrow := torch.bfloat16 in types:
            network.to(torch.bfloat16)  # DeepSpeed keeps one type, and its own fp32 masters
        if self.shards_weights:
            self._make_shell(network)
        else:
            self.place_frozen(network)
        self.network = network
        self.trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.optimizer = make_optimizer(list(self.trained.values()))
        bucket = min(200_000_000, max(p.numel() for p in self.trained.values()) * 2)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # the number of micro-batches differs from step to step
            "gradient_clipping": self.max_norm,
            "bf16": {"enabled": narrow, "check_grad_overflow": True},
            "zero_optimization": {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket} | self.options,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
        self.engine = self.deepspeed.initialize(model=network, optimizer=self.optimizer, config=config)[0]
        if self.shards_weights:
            for p in network.output_layer.parameters():  # the chunked head reads them without calling their module
                self.deepspeed.zero.register_external_parameter(network, p)
        zero = self.engine.optimizer
        flats = zero.fp32_partitioned_groups_flat if self.shards_weights else zero.single_partition_of_fp32_groups
        for master, weights in zip(
            flats, zero.fp16_partitioned_groups_flat if self.shards_weights else (), strict=False
        ):
            if weights is not None and (weights.dtype, weights.device) == (master.dtype, master.device):
                master.data = weights.data  # fp32 weights need no fp32 copy
        self.masters = {f"partition{i}": flat for i, flat in enumerate(flats)}

    def forward(self, work: Callable[[], Any]) -> Any:
        return self.engine(work)

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.world.size)

    def step(self, max_norm: float) -> float:
        self.engine.step()
        return math.nan if self.engine.optimizer.overflow else float(self.engine.get_global_grad_norm())

    def full(self, tensor: Tensor) -> Tensor:
        if not hasattr(tensor, "ds_id"):
            return super().full(tensor)
        with self.deepspeed.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()

    def can_gather(self) -> bool:
        return not self.shards_weights or super().can_gather()

    def whole(self, for_saving: bool = False) -> AbstractContextManager[Network]:  # type: ignore[override]
        return (FullyShard if self.shards_weights else Replicated).whole(self, for_saving)

    def load_state(self, saved: Any, weights_only: bool = False) -> None:
        if self.shards_weights:
            self.engine.empty_partition_cache()
        super().load_state(saved, weights_only)

    def _copy_masters(self) -> None:
        zero = self.engine.optimizer
        if self.shards_weights:
            for i in range(len(self.masters)):
                zero._reassign_or_swap_out_partitioned_parameters(i)
            zero._post_step(set())
        else:
            zero.update_lp_params()
