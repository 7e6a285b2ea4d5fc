"""Temporary changes to a model, so that it is an ordinary one again whenever user code sees it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def overridden(name: str, values: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Sets the instance attribute `name` on each (object, value) for the length of the block."""
    pairs = list(values)
    before = [(target, vars(target).get(name, _ABSENT)) for target, _ in pairs]
    for target, value in pairs:
        vars(target)[name] = value
    try:
        yield
    finally:
        for target, value in before:
            vars(target)[name] = value
            if value is _ABSENT:
                del vars(target)[name]
