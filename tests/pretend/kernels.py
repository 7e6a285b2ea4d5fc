"""Triton launches: the interpreter runs each program, and every load and store is checked and counted."""

import functools
import inspect
import itertools

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter

from tests.pretend import memory, numerics, shortcuts, stream

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_builder = interpreter.interpreter_builder
_running: "Accesses | None" = None


class Accesses:
    """What one launch touches. Within a program an address is counted once when read and once when written."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = sorted((tensor for tensor in tensors if tensor.numel()), key=memory.address)
        self.starts = np.array([memory.address(tensor) for tensor in self.tensors], np.uint64)
        self.ends = self.starts + np.array([tensor.untyped_storage().nbytes() for tensor in self.tensors], np.uint64)
        self.bytes = 0
        self._touched: dict[tuple[str, int], list[np.ndarray]] = {}

    def note(self, kind: str, pointers, mask) -> None:
        addresses = pointers.data[np.broadcast_to(mask, pointers.data.shape).astype(bool, copy=False)]
        if not addresses.size:
            return
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        owners = np.searchsorted(self.starts, addresses, side="right") - 1
        if owners.min() < 0 or (addresses + np.uint64(size) > self.ends[owners]).any():
            raise IndexError(f"illegal memory access: program {_builder.grid_idx} {kind} outside its arguments")
        if kind == "stores" and stream.capture is not None:
            stream.capture.will_write(self.tensors[owner] for owner in np.unique(owners))
        if stream.counters:
            self._touched.setdefault((kind, size), []).append(addresses)

    def end_program(self) -> None:
        for (_, size), addresses in self._touched.items():
            self.bytes += size * len(np.unique(np.concatenate(addresses)))
        self._touched.clear()


def _launch(kernel, *args, grid, warmup, **kwargs) -> None:
    if warmup:
        return
    signature = inspect.signature(kernel.fn)
    bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in signature.parameters})
    bound.apply_defaults()
    for name, value in bound.arguments.items():
        if not all(tensor.is_cuda for tensor in memory.tensors_in(value)):
            raise ValueError(stream.misplaced(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)"))
    grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
    if any(size > most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument, as the grid is {grid}")

    with torch._C.DisableTorchFunction():
        on_host = {name: memory.map_tensors(memory.on_host, value) for name, value in bound.arguments.items()}
        tensors = memory.tensors_in(list(on_host.values()))
        arguments = {name: _as_compiled(kernel, signature.parameters[name], on_host[name]) for name in on_host}
        run = functools.partial(_run_programs, kernel, grid, arguments, tensors)
        run()
        if stream.capture is not None:
            stream.capture.add(kernel.fn.__name__, run, tensors, [])


def _as_compiled(kernel, parameter: inspect.Parameter, value):
    """An argument as compiled code sees it: a float is an fp32 scalar, and the integer 1 is a constant."""
    if "constexpr" in str(parameter.annotation):
        return value
    if isinstance(value, float):
        return tl.tensor(_builder.get_fp32(value), tl.float32)
    if isinstance(value, bool):
        return tl.tensor(_builder.get_int1(value), tl.int1)
    general = kernel.kwargs.get("do_not_specialize") or ()
    is_specialized = parameter.name not in general and kernel.arg_names.index(parameter.name) not in general
    if isinstance(value, int) and value == 1 and is_specialized:
        return value
    return interpreter._implicit_cvt(value)


def _run_programs(kernel, grid: tuple[int, ...], arguments: dict, tensors: list[Tensor]) -> None:
    global _running
    function = kernel.rewrite()
    interpreter._patch_lang(function)
    _running = accesses = Accesses(tensors)
    _builder.set_grid_dim(*grid)
    try:
        with np.errstate(all="ignore"):
            # Last to first, as a kernel must not count on an order.
            for program in itertools.product(*(reversed(range(size)) for size in grid)):
                _builder.set_grid_idx(*program)
                function(**arguments)
                accesses.end_program()
    finally:
        _running = None
    if all(grid):
        stream.launched(kernel.fn.__name__, accesses.bytes)


def _watch(method: str, kinds: list[str], mask_at: int | None, pointers_at: int = 0) -> None:
    unwatched = getattr(_builder, method)

    def watched(*args, **kwargs):
        for kind in kinds:
            _running.note(kind, args[pointers_at], True if mask_at is None else args[mask_at].data)
        return unwatched(*args, **kwargs)

    setattr(_builder, method, watched)


def install() -> None:
    numerics.install()
    shortcuts.install()
    _watch("create_masked_load", ["loads"], mask_at=1)
    _watch("create_masked_store", ["stores"], mask_at=2)
    _watch("create_atomic_rmw", ["loads", "stores"], mask_at=3, pointers_at=1)
    _watch("create_atomic_cas", ["loads", "stores"], mask_at=None)
    interpreter.InterpretedFunction.run = _launch
