"""Attention over a whole forest by Triton kernels, which read each key where it lies.

Tensors are [tokens, heads, head size], with any strides between tokens and between heads.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from covey.gpu import forest_attention_kernels as kernels
from covey.gpu.forest_attention_plan import Plan, Schedule


class Shape(NamedTuple):
    """Of one kernel's programs."""

    queries: int
    keys: int
    warps: int
    stages: int


class Shapes(NamedTuple):
    forward: Shape
    query_gradient: Shape
    key_gradient: Shape


# By the head's width. They are fixed, as a choice by timing would not repeat to the bit: the usual ones for flash
# attention, made smaller where registers spill. Hopper has 227 KB of shared memory for a program, and the other tables
# fit the 99 KB of a consumer card.
_HOPPER = {
    64: Shapes(Shape(128, 64, 4, 3), Shape(128, 64, 8, 3), Shape(64, 128, 8, 3)),
    128: Shapes(Shape(128, 64, 8, 3), Shape(128, 64, 8, 3), Shape(64, 128, 8, 3)),
    256: Shapes(Shape(128, 32, 8, 3), Shape(128, 32, 8, 3), Shape(32, 64, 8, 3)),
}
_HALF = {
    64: Shapes(Shape(128, 64, 4, 3), Shape(64, 64, 4, 3), Shape(64, 64, 4, 3)),
    128: Shapes(Shape(128, 64, 8, 3), Shape(64, 64, 4, 2), Shape(32, 64, 4, 2)),
    256: Shapes(Shape(64, 32, 4, 2), Shape(64, 16, 4, 2), Shape(32, 32, 8, 2)),
}
# Where scores are huge, the queries' gradient is what is left when large terms cancel. So it must round each score as
# the forward pass did, and has the same shape.
_FP32 = {
    64: Shapes(Shape(64, 32, 8, 2), Shape(64, 32, 8, 2), Shape(32, 32, 8, 2)),
    128: Shapes(Shape(32, 16, 8, 2), Shape(32, 16, 8, 2), Shape(16, 32, 8, 2)),
    256: Shapes(Shape(16, 16, 8, 2), Shape(16, 16, 8, 2), Shape(16, 16, 8, 1)),
}


def shapes_for(device: torch.device, dtype: torch.dtype, size: int) -> Shapes:
    """size: the larger of a key's and a value's."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_properties(device).major == 9
    table = _FP32 if dtype == torch.float32 else _HOPPER if is_hopper else _HALF
    return table[max(64, _width(size))]


@dataclass(frozen=True)
class FusedForest:
    """One layer's attention: a launch going forward, and coming back one for the queries and one for the keys."""

    plan: Plan
    scale: float
    softcap: float | None
    precision: str  # of products in fp32: "ieee" or "tf32"

    def forward(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        count, heads, _ = query.shape
        shape = self._shapes(key, value).forward
        out = query.new_empty(count, heads, value.shape[-1])
        log_sums = query.new_empty(heads, count, dtype=torch.float32)
        sinks = None if sinks is None else sinks.to(torch.float32, copy=True)  # a copy is dense and aligned
        schedule = self.plan.by_queries(shape.queries, shape.keys)
        self._launch(kernels.forward_kernel, shape, schedule, heads, (query, key, value), (sinks, out, log_sums))
        return out, log_sums.T

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sum: Tensor, d_out: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = (query, key, value, d_out)
        log_sums = log_sum.T.contiguous()
        means = torch.empty_like(log_sums)

        shape = self._shapes(key, value).query_gradient
        schedule = self.plan.by_queries(shape.queries, shape.keys)
        d_query = query.new_empty(query.shape)
        dense = (out.contiguous(), log_sums, means, d_query)
        self._launch(kernels.query_gradient_kernel, shape, schedule, query.shape[1], inputs, dense)

        shape = self._shapes(key, value).key_gradient
        schedule = self.plan.by_keys(shape.queries, shape.keys, key.shape[1])
        shares = [means.new_empty(len(schedule.tasks) * shape.keys, *x.shape[1:]) for x in (key, value)]
        self._launch(kernels.key_gradient_kernel, shape, schedule, key.shape[1], inputs, (log_sums, means, *shares))
        return d_query, *(_summed(x, like, schedule, shape.keys) for x, like in zip(shares, (key, value), strict=True))

    @staticmethod
    def _shapes(key: Tensor, value: Tensor) -> Shapes:
        return shapes_for(key.device, key.dtype, max(key.shape[-1], value.shape[-1]))

    def _launch(
        self, kernel: Any, shape: Shape, schedule: Schedule, heads: int, inputs: tuple[Tensor, ...], dense: tuple
    ) -> None:
        """A program for each task and each of these heads."""
        query, key, value, *_ = inputs
        key_heads = key.shape[1]
        by_rows = [x if x.stride(-1) == 1 else x.contiguous() for x in inputs]
        with torch.cuda.device_of(query):
            kernel[(len(schedule.tasks) * heads,)](
                *(part for x in by_rows for part in (x, x.stride(0), x.stride(1))),
                *dense,
                *(self.plan.ends, self.plan.firsts, schedule.tasks, schedule.order, schedule.visits),
                count=len(query),
                past=len(key) - len(query),
                key_heads=key_heads,
                group=query.shape[1] // key_heads,
                scale=float(self.scale),
                cap=float(self.softcap or 1),
                SIZE=key.shape[-1],
                WIDTH=_width(key.shape[-1]),
                VALUE_SIZE=value.shape[-1],
                VALUE_WIDTH=_width(value.shape[-1]),
                QUERIES=shape.queries,
                KEYS=shape.keys,
                CAPPED=self.softcap is not None,
                PRECISION=self.precision,
                num_warps=shape.warps,
                num_stages=shape.stages,
                enable_fp_fusion=True,
            )


def _summed(shares: Tensor, like: Tensor, schedule: Schedule, keys: int) -> Tensor:
    count, heads, size = like.shape
    out = like.new_empty(like.shape)
    launch = kernels.sum_kernel[((len(schedule.edges) - 1) * heads,)]
    with torch.cuda.device_of(out):
        launch(shares, out, schedule.edges, count, heads, size, _width(size), keys, num_warps=8, enable_fp_fusion=True)
    return out


def _width(size: int) -> int:
    """A block's sides are powers of two, and a product's at least 16."""
    return max(16, triton.next_power_of_2(size))
