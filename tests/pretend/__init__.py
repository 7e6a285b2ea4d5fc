"""A pretend `cuda:0`, on which the CUDA branches run on a machine that has no GPU.

    python -m tests.pretend -m pytest -m gpu tests/gpu
    python -m tests.pretend script.py

Its tensors carry the CUDA dispatch key and lie in host memory, and each op runs its CPU kernel. So `.to`, autograd
and autocast are torch's own. Triton's kernels run in its interpreter. The first use compiles a little C++ with g++.
A CPU build of torch will do, and so will a CUDA build that sees no card.

It raises where a card would raise, crash or read rubbish:
- an op on tensors of two devices, or a Triton kernel that is given host memory;
- a host read or an upload in a capture, or under `torch.cuda.set_sync_debug_mode("error")`;
- the replay of a graph whose inputs have been freed;
- a Triton load or store outside the kernel's arguments.
Memory that nothing has written holds NaN, and `tl.dot` cuts fp32 to tf32 unless it is told otherwise.

It says nothing of speed, streams, races, or the rounding of a library's kernel. SDPA takes its math backend, and
there is no NCCL, `torch.compile` or CUDA extension. Each op of bitsandbytes is one launch of its CPU kernel.
"""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tests.pretend import stream
from tests.pretend.stream import Counts, Launch, wrong_devices

__all__ = ["Counts", "Launch", "counting", "install", "is_asked_for", "is_installed", "wrong_devices"]

_VARIABLE = "COVEY_PRETEND_CUDA"
_installed = False


def is_installed() -> bool:
    return _installed


def is_asked_for() -> bool:
    """Whether this process or a parent has installed it, as the parent of pytest's workers may have."""
    return _VARIABLE in os.environ


def install() -> None:
    """For the rest of the process. It must come before Triton is imported."""
    global _installed
    if _installed:
        return
    os.environ[_VARIABLE] = os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("bitsandbytes"):
        importlib.import_module("bitsandbytes")  # while it can see that there is no card, and picks its CPU kernels
    from tests.pretend import ops, runtime

    runtime.install()
    ops.install()
    if importlib.util.find_spec("triton"):
        from tests.pretend import kernels

        kernels.install()
    _installed = True


@contextmanager
def counting() -> Iterator[Counts]:
    """What the device is asked to do in the block. A capture launches nothing, and each replay launches it all."""
    if not _installed:
        raise RuntimeError("Only the pretend device counts: run this under `python -m tests.pretend`.")
    counts = Counts()
    stream.counters.append(counts)
    try:
        yield counts
    finally:
        stream.counters.remove(counts)
