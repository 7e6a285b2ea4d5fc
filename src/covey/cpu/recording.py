"""Writing down the work that some Python code does on tensors, so that it can be done again without the code."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from covey.cpu.build import listener

aten = torch.ops.aten

_COMPUTE_NOTHING = {aten.empty, aten.empty_like, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_WITH_OUT: dict[Any, Any] = {aten.add.Tensor: torch.add, aten.mul.Tensor: torch.mul}  # the commonest: it saves a copy
_MOVE_ROWS = {aten.sort, aten.topk}  # as a router does
_READ_UNSEEN = {Tensor.tolist, Tensor.numpy, Tensor.__array__}  # these reach no operator


class Recording(TorchDispatchMode):
    """The operators and C kernels that ran, with the very tensors that they ran on. Views need no repeating.

    rows: a kernel that was given this many, as its parameter `rows`, is played with `self.rows`.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = ctypes.c_int64(rows)
        self.calls: list[Callable[[], Any]] = []
        self.is_repeatable = True  # the code's path did not depend on a tensor's values
        self._kept: list[Any] = []  # a kernel holds only addresses
        self._is_paused = False

    @contextmanager
    def taking(self) -> Iterator[None]:
        token = listener.set(self._note_kernel)
        try:
            with _NoticingReads(self._note_read), self:
                yield
        finally:
            listener.reset(token)

    @contextmanager
    def in_place_of_block(self, call: Callable[[], Any]) -> Iterator[None]:
        """What the block does is left out, and `call` stands for it."""
        self._is_paused = True
        yield
        self._is_paused = False
        self.calls.append(call)

    def play(self, rows: int) -> None:
        self.rows.value = rows
        with torch.autocast("cpu", enabled=False):  # the casts are among the calls
            for call in self.calls:
                call()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **kwargs or {})
        out = call()
        if self._is_paused or (isinstance(out, int) and not any(isinstance(x, Tensor) for x in args)):  # a type's code
            return out
        self._kept.append(out)
        if _is_unrepeatable(op, args, out):
            self.is_repeatable = False
        elif op.overloadpacket is aten.lift_fresh:  # a constant, which the code may go on to change
            self.calls.append(partial(out.copy_, out.clone()))
        elif op._schema.is_mutable:
            self.calls.append(call)
        elif op in _WITH_OUT:
            self.calls.append(partial(_WITH_OUT[op], *args, **kwargs or {}, out=out))
        elif not _is_view(op, args, out) and op.overloadpacket not in _COMPUTE_NOTHING:
            self.calls.append(partial(_into, [out] if isinstance(out, Tensor) else out, call))
        return out

    def _note_kernel(self, function: Any, passed: dict[str, Any]) -> None:
        if not self._is_paused:
            rows = {"rows": self.rows} if passed.get("rows") == self.rows.value else {}
            self.calls.append(partial(function, *(passed | rows).values()))

    def _note_read(self) -> None:
        self.is_repeatable &= self._is_paused


def _is_view(op: Any, args: Any, out: Any) -> bool:
    """Some operators that may give a view, such as `to`, copy where they must."""
    if op.is_view and isinstance(out, Tensor):
        return out.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
    return op.is_view


def _is_unrepeatable(op: Any, args: Any, out: Any) -> bool:
    if op.namespace == "bitsandbytes" and "int8" in op.name():  # they look for outliers, and have no tag that says so
        return True
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    outputs = out if isinstance(out, list | tuple) else [out]
    gives_tensors = op._schema.is_mutable or all(isinstance(x, Tensor) for x in outputs)
    return not gives_tensors or not _UNREPEATABLE.isdisjoint(op.tags) or op.overloadpacket in _MOVE_ROWS


def _into(outputs: list[Tensor], call: Callable[[], Any]) -> None:
    new = call()
    for out, value in zip(outputs, [new] if isinstance(new, Tensor) else new, strict=True):
        out.copy_(value)


class _NoticingReads(TorchFunctionMode):
    def __init__(self, on_read: Callable[[], None]) -> None:
        super().__init__()
        self.on_read = on_read

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READ_UNSEEN:
            self.on_read()
        return function(*args, **kwargs or {})
