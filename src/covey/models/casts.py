"""Several linear layers take one input, and autocast would make and keep a copy in half precision for each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_NOTE = "covey_twin"


class _Note(NamedTuple):
    twin: Tensor  # without gradient, so it does not refer to the tensor that holds it
    versions: tuple[int, int]  # of that tensor and of the twin
    outlets: list[Tensor]


def autocast_type(x: Tensor) -> torch.dtype | None:
    """What autocast now gives to products on that tensor's device."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def leave_twin(x: Tensor, twin: Tensor, outlets: Sequence[Tensor] = ()) -> None:
    """Tells `cast_once` of a copy of x in another type.

    outlets: aliases of the twin, each for one use, whose gradients go straight to the operation that made x.
    """
    if not x.is_inference():  # such a tensor has no version
        vars(x)[_NOTE] = _Note(twin, (x._version, twin._version), list(outlets))


def cast_once(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, but all uses share one copy until either is changed in place. Their gradients add in x's type.

    It is for what a pass computes. A replayed graph or an optimizer can change a tensor without torch's notice.
    """
    if x.dtype == dtype:
        return x
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or x.is_inference():
        return x.to(dtype)
    if type(x) is not Tensor:  # a weight, for one
        return x.to(dtype)
    note = vars(x).get(_NOTE)
    if note is None or note.twin.dtype != dtype or note.versions != (x._version, note.twin._version):
        leave_twin(x, x.detach().to(dtype))
        note = vars(x)[_NOTE]
    if not (x.requires_grad and torch.is_grad_enabled()):
        return note.twin
    is_watched = x.retains_grad or x._backward_hooks
    return note.outlets.pop() if note.outlets and not is_watched else _Cast.apply(x, note.twin)


class _Cast(torch.autograd.Function):
    """A cast whose result is known."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, twin: Tensor) -> Tensor:
        return twin.detach()

    @staticmethod
    def backward(ctx: Any, d_twin: Tensor) -> tuple[Tensor, None]:
        return d_twin, None  # autograd gives it x's type
