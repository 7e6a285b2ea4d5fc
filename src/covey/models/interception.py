"""Running a wrapped model only as far as one of its parts."""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn

from covey.models.attention import Unsupported

Arguments = dict[str, Any]

_BEFORE = functools.partial(nn.Module.register_forward_pre_hook, with_kwargs=True, prepend=True)


class _FarEnough(Exception):
    """Ends the model's forward."""


def by_name(part: nn.Module, args: tuple[Any, ...], keywords: Arguments) -> Arguments:
    return dict(zip(inspect.signature(part.forward).parameters, args, strict=False)) | keywords


def arguments_of(part: nn.Module, call: Callable[[], object]) -> Arguments:
    """What the call hands to that part, which does not run."""
    _, args, keywords = _reached(part, call, _BEFORE)
    return by_name(part, args, keywords)


def output_of(part: nn.Module, call: Callable[[], object]) -> Any:
    """What that part gives in the call. Nothing runs after it."""
    _, _, output = _reached(part, call, nn.Module.register_forward_hook)
    return output


def first_called(parts: Iterable[nn.Module], call: Callable[[], object]) -> nn.Module | None:
    """Which of them the call comes to first. It does not run."""
    found = _run_until(parts, call, _BEFORE)
    return found[0] if found else None


def _reached(part: nn.Module, call: Callable[[], object], register: Callable[..., Any]) -> list[Any]:
    if not (found := _run_until([part], call, register)):
        raise Unsupported(f"it does not call its {type(part).__name__}")
    return found


def _run_until(parts: Iterable[nn.Module], call: Callable[[], object], register: Callable[..., Any]) -> list[Any]:
    """What the first of those hooks to be reached was given."""
    found: list[Any] = []

    def stop(*given: Any) -> None:
        found.extend(given)
        raise _FarEnough

    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(register(part, stop))
        try:
            call()
        except _FarEnough:
            if not found:  # it is meant for an outer call
                raise
    return found
