"""The device's memory: device.cpp, compiled once for each build of torch, and a tensor's two sides."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import torch
from torch import Tensor


def _compiled() -> Path:
    source, home = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + f"{home.resolve()} {torch.__version__}".encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    library = cache / "covey" / f"pretend-{digest[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{home}/include", source, "-o", unfinished]
        subprocess.run([*command, f"-L{home}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"], check=True)
        unfinished.replace(library)
    return library


_library = ctypes.PyDLL(str(_compiled()))


def _function(name, result=None, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, _library))


plug_in = _function("plug_in")
is_allocated = _function("is_allocated", ctypes.c_bool, ctypes.c_void_p)
allocated_bytes = _function("allocated_bytes", ctypes.c_int64)
peak_bytes = _function("peak_bytes", ctypes.c_int64)
reset_peak = _function("reset_peak")
_on_host = _function("on_host", ctypes.py_object, ctypes.c_void_p)
_on_device = _function("on_device", ctypes.py_object, ctypes.c_void_p)
_fill_with_nan = _function("fill_with_nan", None, ctypes.c_void_p)


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor on the same bytes. It keeps them readable, but to the device they can still be freed."""
    return _on_host(tensor._cdata) if tensor.is_cuda else tensor


def on_device(tensor: Tensor) -> Tensor:
    """Hands a new CPU tensor's bytes to the device."""
    return _on_device(tensor._cdata)


def poison(tensor: Tensor) -> None:
    """Sets every bit of its storage."""
    _fill_with_nan(tensor._cdata)


def address(tensor: Tensor) -> int:
    """Where its storage starts."""
    return tensor.untyped_storage().data_ptr()


def tensors_in(value) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_tensors(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value
