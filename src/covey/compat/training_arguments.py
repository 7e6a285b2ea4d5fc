"""What scripts read from a `TrainingArguments` beside its options. Torch is imported only by what needs it."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class _derived(Generic[Value]):
    """A property, but one under whose name a script may keep a value of its own."""

    def __init__(self, getter: Callable[[Any], Value]) -> None:
        self.getter = getter

    def __get__(self, config: Any, owner: type | None = None) -> Value:
        if config is None:
            raise AttributeError  # or a subclass's field of this name would take it for its default
        return self.getter(config)


class TrainingArgumentsSurface:
    """A base of every trainer's config. It describes this process and its device."""

    use_cpu: bool
    ddp_backend: str | None
    ddp_timeout: int
    log_level: str
    warmup_steps: float
    per_device_train_batch_size: int
    per_device_eval_batch_size: int | None

    @_derived
    def world_size(self) -> int:
        return int(os.environ.get("WORLD_SIZE", 1))

    @_derived
    def process_index(self) -> int:
        return int(os.environ.get("RANK", 0))

    @_derived
    def local_process_index(self) -> int:
        return max(0, int(os.environ.get("LOCAL_RANK", 0)))

    @_derived
    def should_log(self) -> bool:
        return self.process_index == 0

    @_derived
    def should_save(self) -> bool:
        return self.process_index == 0

    @_derived
    def device(self) -> Any:
        """Reading it joins the other processes, as it does in transformers."""
        return self._world().device

    @_derived
    def n_gpu(self) -> int:
        """That this process drives."""
        return int(self._world().device.type != "cpu")

    @_derived
    def parallel_mode(self) -> Any:
        from transformers.training_args import ParallelMode

        return ParallelMode.DISTRIBUTED if self.world_size > 1 else ParallelMode.NOT_PARALLEL

    @_derived
    def train_batch_size(self) -> int:
        return self.per_device_train_batch_size

    @_derived
    def eval_batch_size(self) -> int:
        return self.per_device_eval_batch_size or self.per_device_train_batch_size

    @_derived
    def ddp_timeout_delta(self) -> timedelta:
        return timedelta(seconds=self.ddp_timeout)

    def get_process_log_level(self) -> int:
        name = self.log_level if self.should_log else getattr(self, "log_level_replica", None) or "warning"
        if name == "passive":
            from transformers.utils.logging import get_verbosity

            return get_verbosity()
        return logging.getLevelNamesMapping().get(name.upper(), logging.DEBUG)

    def get_warmup_steps(self, num_training_steps: int) -> int:
        is_share = self.warmup_steps < 1
        return math.ceil(self.warmup_steps * num_training_steps) if is_share else int(self.warmup_steps)

    def to_sanitized_dict(self) -> dict[str, Any]:
        """For trackers that take only numbers and text."""
        values = self.to_dict()  # type: ignore[attr-defined]
        return {name: x if isinstance(x, bool | int | float | str) else str(x) for name, x in values.items()}

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        """The other processes enter the block once the first has left it. local: the first of each machine."""
        world = self._world()
        is_first = (self.local_process_index if local else self.process_index) == 0
        if not is_first:
            world.gather(desc)
        try:
            yield
        finally:
            if is_first:
                world.gather(desc)

    def _world(self) -> Any:
        from covey.parallel.choosing import world_of

        return world_of(self.use_cpu, self.ddp_backend, self.ddp_timeout)
