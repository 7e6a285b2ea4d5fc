"""Loading a model that will be sharded, with no process holding it whole.

transformers leaves a weight mapped from its safetensors file, unless it must cast or convert it. Each weight that it
does copy is moved at once to a temporary file, which all processes of the machine map. So the model is an ordinary
one for peft and the probes, and its memory is the system's file cache: one copy a machine, which can be evicted.
"""

import ctypes
import itertools
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor, nn

from covey.console import log
from covey.variables import environment

_LEAST_BYTES = 1 << 16
_SPARE_BYTES = 1 << 30  # left free on the disk


@contextmanager
def mapped_from(folder: Path) -> Iterator[None]:
    """Spans one load. The folder may be removed once every process has loaded, as a mapping outlives its file."""
    numbers = itertools.count()
    failures: list[OSError] = []

    def move(_: nn.Module, __: str, weight: Tensor | None) -> None:
        if weight is None or failures or not _is_own_memory(weight):
            return
        try:
            weight.data = _mapped(weight.data, folder / str(next(numbers)))
        except OSError as error:
            failures.append(error)
            log.warning(f"Each process holds the weights until they are sharded, as {error}. Set TMPDIR elsewhere.")
        give_back_freed_memory()

    with (
        environment("HF_DEACTIVATE_ASYNC_LOAD", "1"),  # its threads would cast every weight before the first is set
        nn.modules.module.register_module_parameter_registration_hook(move),
    ):
        yield


def give_back_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, and seldom uses an aligned one again."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _is_own_memory(weight: Tensor) -> bool:
    is_plain = type(weight) is nn.Parameter and weight.device.type == "cpu"
    return is_plain and weight.nbytes >= _LEAST_BYTES and weight.untyped_storage().resizable()  # a mapping is not


def _mapped(values: Tensor, path: Path) -> Tensor:
    """The first process to come writes the file. A later change to the tensor stays with the process that makes it."""
    own = values.contiguous().view(-1).view(torch.uint8)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            if shutil.disk_usage(path.parent).free < len(own) + _SPARE_BYTES:
                raise OSError(f"{path.parent.parent} has no room for them")
            path.write_bytes(own.numpy().data)
    stored = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
    # A weight that the checkpoint lacks is not yet drawn, and processes may come to such weights in any order.
    return stored.view(values.dtype).view(values.shape) if stored.equal(own) else values
