"""Runs of consecutive processes that share something, such as one tensor-parallel vLLM engine."""

from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from covey.parallel.world import World

Item = TypeVar("Item")


class Team:
    """This process and those that it shares with. Every process of the world must make one, of the same size."""

    def __init__(self, world: World, size: int, timeout: float) -> None:
        self.world = world
        self.size = size
        self.rank = world.rank % size
        if size > 1:  # on gloo, so that a member who waits keeps no kernel spinning on its GPU
            self._group, _ = dist.new_subgroups(size, backend="gloo", timeout=timedelta(seconds=timeout))

    def gather(self, value: Item) -> list[Item]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values
