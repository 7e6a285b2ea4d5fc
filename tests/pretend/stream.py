"""What passes between the host and the device: it is counted here, and refused where a card would refuse it."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch


class Launch(NamedTuple):
    name: str  # of the aten op or the Triton function
    bytes: int  # read and written


@dataclass(eq=False)
class Counts:
    """Views and empty allocations are no launches. A read or an upload is "folder/file.py:line what"."""

    launches: list[Launch] = field(default_factory=list)
    host_reads: list[str] = field(default_factory=list)  # where the host waited for the device
    uploads: list[str] = field(default_factory=list)


counters: list[Counts] = []
wrong_devices: list[str] = []  # each is raised too, but the program may catch that
capture = None  # the graph that is being captured
forbids_waits = False  # set_sync_debug_mode("error")
_NOT_CALLERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent) + "/")


def launched(name: str, moved: int) -> None:
    if capture is None:
        for counts in counters:
            counts.launches.append(Launch(name, moved))


def host_read(what: str, waits: bool = True) -> None:
    _refuse_if_forbidden(what, waits)
    if waits:
        for counts in counters:
            counts.host_reads.append(f"{_calling_line()} {what}")


def upload(what: str, waits: bool = True) -> None:
    _refuse_if_forbidden(what, waits)
    for counts in counters:
        counts.uploads.append(f"{_calling_line()} {what}")


def misplaced(message: str) -> str:
    wrong_devices.append(f"{message}, at {_calling_line()}")
    return wrong_devices[-1]


def _refuse_if_forbidden(what: str, waits: bool) -> None:
    if capture is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing: {what} at {_calling_line()}")
    if waits and forbids_waits:
        raise RuntimeError(f"called a synchronizing CUDA operation: {what} at {_calling_line()}")


def _calling_line() -> str:
    frame = sys._getframe()
    while frame is not None:
        path = Path(frame.f_code.co_filename)
        if not str(path).startswith(_NOT_CALLERS):
            return f"{path.parent.name}/{path.name}:{frame.f_lineno}"
        frame = frame.f_back
    return "the backward pass"
