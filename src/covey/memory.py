"""How much memory is free, and what happens when it runs out."""

import gc
import os
from collections.abc import Callable
from typing import TypeVar

import psutil
import torch

from covey.console import log
from covey.errors import TrainingError

Result = TypeVar("Result")


def free_bytes(device: torch.device) -> int:
    """What tensors can still take: on a GPU with what torch holds unused, and otherwise this process's share."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_out_of_memory(error: Exception) -> bool:
    words = ("out of memory", "can't allocate memory")  # on a Mac and on a CPU it is a plain RuntimeError
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)


class Budget:
    """A size that halves, for the rest of the run, whenever work done at it does not fit."""

    def __init__(self, option: str, can_retry: bool = True) -> None:
        self.option = option
        self.can_retry = can_retry
        self.ceiling: int | None = None

    def run(self, work: Callable[[int], Result], size: int, floor: int = 1) -> Result:
        """`work(size)` must start afresh each time. floor: the size below which it takes no less memory."""
        while True:
            size = min(size, self.ceiling or size)
            try:
                return work(size)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not self.can_retry:
                    raise TrainingError(f"Out of memory in a sharded pass. Set {self.option} below {size}.") from error
                if size <= floor:
                    raise TrainingError(
                        "Out of memory on a single row. Shorten the prompts or completions, or use "
                        "gradient_checkpointing, LoRA or sharding."
                    ) from error
            self.ceiling = max(floor, size // 2)
            log.warning(f"Out of memory, so {self.option} drops from {size} to {self.ceiling}. The update is the same.")
            gc.collect()
            torch.cuda.empty_cache()
