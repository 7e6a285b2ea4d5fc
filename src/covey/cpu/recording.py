"""Writing down the work that some Python code does on tensors, so that it can be done again without the code."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from covey.cpu import blocks
from covey.cpu.build import Kernel, listener
from covey.cpu.kernel_calls import KernelCall, KernelRun

aten = torch.ops.aten

_COMPUTE_NOTHING = {aten.empty, aten.empty_like, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_WITH_OUT: dict[Any, Any] = {aten.add.Tensor: torch.add, aten.mul.Tensor: torch.mul}  # the commonest: it saves a copy
_COPIES = {aten.clone.default, aten._to_copy.default}
_MOVE_ROWS = {aten.sort, aten.topk}  # as a router does
_READ_UNSEEN = {Tensor.tolist, Tensor.numpy, Tensor.__array__}  # these reach no operator


Call = Callable[[], Any]


class Recording(TorchDispatchMode):
    """The operators and C kernels that ran, with the very tensors that they ran on. Views need no repeating.

    rows: a kernel that was given this many, as its parameter `rows`, is played with those that `play` is given.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.is_repeatable = True  # the code's path did not depend on a tensor's values
        self._room = self._rows = rows
        self._noted: list[Call | KernelCall] = []
        self._calls: list[Call] = []
        self._on_rows: list[KernelCall] = []
        self._changing: list[tuple[KernelCall, Callable[[], dict[str, Any]]]] = []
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
        for are_kernels, calls in itertools.groupby(self._noted, lambda call: isinstance(call, KernelCall)):
            run: list[Any] = list(calls)
            self._calls += [KernelRun(run)] if are_kernels else run

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What the block does is left out."""
        self._is_paused = True
        yield
        self._is_paused = False

    @contextmanager
    def in_place_of_block(self, call: Call) -> Iterator[None]:
        with self.paused():
            yield
        self._noted.append(call)

    @contextmanager
    def changing(self, kernel: Kernel, arguments: Callable[[], dict[str, Any]]) -> Iterator[None]:
        """The block's calls of that kernel get these arguments afresh for each play. A tensor's is its address."""
        first = len(self._noted)
        yield
        calls = (call for call in self._noted[first:] if isinstance(call, KernelCall) and call.kernel is kernel)
        self._changing += [(call, arguments) for call in calls]

    def play(self, rows: int) -> None:
        for call in self._on_rows if rows != self._rows else ():
            call.change({"rows": rows})
        self._rows = rows
        for call, arguments in self._changing:
            call.change(arguments())
        with torch.autocast("cpu", enabled=False):  # the casts are among the calls
            for run in self._calls:
                run()

    def erase(self) -> None:
        """Its calls may refer to its owner, whose memory would then wait for the garbage collector."""
        self._noted.clear()
        self._calls.clear()
        self._changing.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **kwargs or {})
        out = call()
        if self._is_paused or (isinstance(out, int) and not any(isinstance(x, Tensor) for x in args)):  # a type's code
            return out
        self._kept.append(out)
        if _is_unrepeatable(op, args, out):
            self.is_repeatable = False
        elif op.overloadpacket is aten.lift_fresh:  # a constant, which the code may go on to change
            self._noted.append(partial(out.copy_, out.clone()))
        elif op._schema.is_mutable:
            self._noted.append(call)
        elif op is aten.add.Tensor and not kwargs and _are_alike(*args, out):
            self._add_in_c(args[0], args[1], out)
        elif op in _COPIES and _are_alike(args[0], out):
            self._add_in_c(args[0], None, out)
        elif op in _COPIES:
            self._noted.append(partial(out.copy_, args[0]))
        elif op in _WITH_OUT:
            self._noted.append(partial(_WITH_OUT[op], *args, **kwargs or {}, out=out))
        elif not _is_view(op, args, out) and op.overloadpacket not in _COMPUTE_NOTHING:
            self._noted.append(partial(_into, [out] if isinstance(out, Tensor) else out, call))
        return out

    def _add_in_c(self, x: Tensor, y: Tensor | None, out: Tensor) -> None:
        """To the same bits as torch. A sum or a cast then does not break a run of kernels."""
        self._kept += [x, y]
        blocks.add(x, y, out)

    def _note_kernel(self, kernel: Kernel, passed: dict[str, Any]) -> None:
        if not self._is_paused:
            self._noted.append(call := KernelCall(kernel, passed))
            if passed.get("rows") == self._room:
                self._on_rows.append(call)

    def _note_read(self) -> None:
        self.is_repeatable &= self._is_paused


def _are_alike(*values: Any) -> bool:
    """Tensors that a kernel can go through side by side. Torch rounds a single number to the other term's type."""
    return all(
        type(x) is Tensor and x.dtype in blocks.TYPES and x.is_cpu and x.is_contiguous() and x.dim() > 0 for x in values
    ) and all(x.shape == values[0].shape for x in values)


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
