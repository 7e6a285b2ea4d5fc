"""Building a kernel's file for this machine, which takes under a second, once in a process; and calling it.

A kernel is a function whose line starts with `void`, and whose parameters are pointers, `int64_t` or `float`. One named
`rows` counts a decode step's live rows, and a recording changes it as they finish.
"""

import ctypes
import functools
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from covey.console import log

_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
_EXPORTED = re.compile(r"^void (\w+)\((.*?)\)", re.MULTILINE | re.DOTALL)
_CTYPES: dict[str, Any] = {"void *": ctypes.c_void_p, "int64_t": ctypes.c_int64, "float": ctypes.c_float}

listener: ContextVar[Callable[["Kernel", dict[str, Any]], None] | None] = ContextVar("listener", default=None)
"""Is told of each call, which torch cannot see: the kernel, and what it was passed, by parameter."""


@dataclass(frozen=True)
class Kernel:
    """A C function, which takes a tensor for a pointer.

    twin: the address of a function by which C can call it, whatever its parameters. That takes one array: the kernel's
        address, and then that of each argument.
    """

    function: Any
    parameters: dict[str, Any]  # each one's type, in ctypes
    twin: int

    @property
    def address(self) -> int:
        return _address_of(self.function)

    def __call__(self, *arguments: Any) -> None:
        passed = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
        self.function(*passed)
        if tell := listener.get():
            tell(self, dict(zip(self.parameters, passed, strict=True)))


@functools.cache
def library(name: str, **constants: int) -> SimpleNamespace | None:
    """The kernels of that file. None on a machine that cannot build them."""
    source = Path(__file__).with_name(f"{name}.c")
    exported = {each: _types_of(parameters) for each, parameters in _EXPORTED.findall(source.read_text())}
    defines = [f"-D{key}={value}" for key, value in constants.items()]
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            built = f"{folder}/{name}.so"
            twins = Path(folder, "twins.c")
            twins.write_text("".join(_twin_of(each, types) for each, types in exported.items()))
            files = ("-include", str(source), str(twins), "-o", built)
            command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, *defines, *files, "-lm"]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
            loaded = ctypes.CDLL(built)
    except subprocess.CalledProcessError as error:
        _say_once(error.stderr.partition("\n")[0])
        return None
    except OSError as error:
        _say_once(str(error))
        return None
    return SimpleNamespace(**{each: _kernel(loaded, each, types) for each, types in exported.items()})


def _types_of(parameters: str) -> dict[str, str]:
    """By name, in C."""
    return {
        parameter.split()[-1].lstrip("*"): "void *" if "*" in parameter else parameter.split()[0]
        for parameter in parameters.split(",")
    }


def _twin_of(name: str, types: dict[str, str]) -> str:
    """It is given the kernel's address, as the loader might find the kernel's name in another library."""
    arguments = ", ".join(f"*({kind} *)at[{place}]" for place, kind in enumerate(types.values(), 1))
    return f"void {name}_twin(void **at) {{ ((__typeof__(&{name}))at[0])({arguments}); }}\n"


def _kernel(loaded: ctypes.CDLL, name: str, types: dict[str, str]) -> Kernel:
    function = loaded[name]
    parameters = {parameter: _CTYPES[kind] for parameter, kind in types.items()}
    function.argtypes = list(parameters.values())
    return Kernel(function, parameters, twin=_address_of(loaded[f"{name}_twin"]))


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _say_once(cause: str) -> None:
    log.info(f"Covey is slower without its CPU kernels, which need a C compiler with OpenMP: {cause}")
