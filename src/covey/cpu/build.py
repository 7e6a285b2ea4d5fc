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
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from covey.console import log

_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
_EXPORTED = re.compile(r"^void (\w+)\((.*?)\)", re.MULTILINE | re.DOTALL)

listener: ContextVar[Callable[[Any, dict[str, Any]], None] | None] = ContextVar("listener", default=None)
"""Is told of each call, which torch cannot see: the C function, and what it was passed, by parameter."""


@functools.cache
def library(name: str, **constants: int) -> SimpleNamespace | None:
    """The functions of that file, which take a tensor for a pointer. None on a machine that cannot build them."""
    source = Path(__file__).with_name(f"{name}.c")
    defines = [f"-D{key}={value}" for key, value in constants.items()]
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            built = f"{folder}/{name}.so"
            command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, *defines, str(source), "-o", built, "-lm"]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
            loaded = ctypes.CDLL(built)
    except subprocess.CalledProcessError as error:
        _say_once(error.stderr.partition("\n")[0])
        return None
    except OSError as error:
        _say_once(str(error))
        return None
    exported = _EXPORTED.findall(source.read_text())
    return SimpleNamespace(**{each: _kernel(loaded[each], parameters.split(",")) for each, parameters in exported})


def _kernel(function: Any, parameters: list[str]) -> Callable[..., None]:
    function.argtypes = [_type_of(parameter) for parameter in parameters]
    names = [parameter.split()[-1].lstrip("*") for parameter in parameters]

    def kernel(*arguments: Any) -> None:
        passed = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
        function(*passed)
        if tell := listener.get():
            tell(function, dict(zip(names, passed, strict=True)))

    return kernel


def _type_of(parameter: str) -> type:
    if "*" in parameter:
        return ctypes.c_void_p
    return {"int64_t": ctypes.c_int64, "float": ctypes.c_float}[parameter.split()[0]]


@functools.cache
def _say_once(cause: str) -> None:
    log.info(f"Covey is slower without its CPU kernels, which need a C compiler with OpenMP: {cause}")
