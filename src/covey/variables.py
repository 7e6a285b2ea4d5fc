"""Environment variables that steer transformers while it loads a model."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

LOADS_ON_ONE_PROCESS = "FSDP_CPU_RAM_EFFICIENT_LOADING"


@contextmanager
def environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def loading_every_weight() -> AbstractContextManager[None]:
    """Under accelerate's flag, transformers leaves weights or buffers at zero on all but the first process."""
    return environment(LOADS_ON_ONE_PROCESS, "false")
