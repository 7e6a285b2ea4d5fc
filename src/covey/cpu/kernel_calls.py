"""Calls of C kernels that are laid out once, and then made any number of times with no Python between them."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from covey.cpu import blocks
from covey.cpu.build import Kernel


class KernelCall:
    """One call. Each argument lies in a cell, so it can be changed. Whoever passes an address keeps it valid."""

    def __init__(self, kernel: Kernel, arguments: Mapping[str, Any]) -> None:
        self.kernel = kernel
        self._cells = {name: cell(arguments[name]) for name, cell in kernel.parameters.items()}
        self.layout = _addresses([kernel.twin, kernel.address, *map(ctypes.addressof, self._cells.values())])

    def change(self, arguments: Mapping[str, Any]) -> None:
        for name, value in arguments.items():
            self._cells[name].value = value


class KernelRun:
    """Some calls in a row, which are one call for Python."""

    def __init__(self, calls: Sequence[KernelCall]) -> None:
        self._calls = list(calls)
        self._layouts = _addresses([ctypes.addressof(call.layout) for call in calls])

    def __call__(self) -> None:
        blocks.call_in_turn(self._layouts)


def _addresses(values: list[int]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(values))(*values)
