"""Calling users' functions."""

import inspect
from collections.abc import Callable
from typing import Any


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def call_with(function: Callable[..., Any], *args: Any, **offered: Any) -> Any:
    """Passes the offered keywords that the function names, or all of them if it takes **kwargs."""
    parameters = parameters_of(function)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    return function(*args, **offered)
