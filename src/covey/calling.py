"""Calling users' functions."""

import functools
import inspect
import os
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from typing import Any

from covey.console import warn_once

_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_NOT_THE_USERS = (os.path.dirname(__file__), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<")

reward_being_called: ContextVar[Any] = ContextVar("reward_being_called", default=None)  # by a trainer, which is async


def cause_of(error: BaseException) -> str:
    """One line with its type, its message, and the last place in the user's own code that it passed."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [place for place in places if not place[0].startswith(_NOT_THE_USERS)] or places
    where = " ({}, line {})".format(*places[-1]) if places else ""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.500}{where}"


def _is_torch_module(function: Any) -> bool:
    """Whether a call of it is torch's, which takes anything and hands it to `forward`."""
    return getattr(type(function).__call__, "__module__", "").startswith("torch.") and hasattr(function, "forward")


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    target: Any = function
    if _is_torch_module(target):
        target = getattr(target, "_orig_mod", target).forward
    return list(inspect.signature(target).parameters.values())


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those that can be given by keyword."""
    return {each.name: each for each in _parameters(function) if each.kind in _BY_KEYWORD}


def call_with(function: Callable[..., Any], /, *args: Any, **offered: Any) -> Any:
    """Passes the offered keywords that the function names, or all of them if it takes **kwargs."""
    return function(*args, **{name: offered[name] for name in taken_by(function, offered)})


def taken_by(function: Callable[..., Any], offered: Iterable[str]) -> list[str]:
    parameters = _parameters(function)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    named = {each.name for each in parameters if each.kind in _BY_KEYWORD}
    return [name for name in offered if takes_all or name in named]


def _filled(function: Any, positional: int = 0) -> set[str]:
    """The parameters that have their values already, such as a method's `self`, and so cannot be given again."""
    if isinstance(function, functools.partial):
        return _filled(function.func, positional + len(function.args))
    if inspect.ismethod(function):
        return _filled(function.__func__, positional + 1)
    if inspect.isfunction(function):
        first = _parameters(function)[:positional]
        return {each.name for each in first if each.kind is each.POSITIONAL_OR_KEYWORD}
    call = type(function).__call__
    return _filled(call, positional + 1) if inspect.isfunction(call) else set()


def keywords_for(
    function: Callable[..., Any], columns: Collection[Any], reserved: Collection[str], said: set[str]
) -> dict[str, Any]:
    """The columns that the function takes, by their keywords. A name that is in use gets `_` after it.

    reserved: the keywords that the caller gives beside the columns.
    said: the warnings so far.
    """
    in_use = {*reserved, *_filled(function)}
    keywords = {column: column for column in columns if isinstance(column, str) and column not in in_use}
    for column in [column for column in columns if column not in keywords]:
        keyword = str(column)
        while keyword in in_use or keyword in keywords:
            keyword += "_"
        keywords[keyword] = column
        if keyword != str(column):
            warn_once(
                said,
                f"column {column}",
                f"The keyword {column} has another meaning, so the column of that name is passed as {keyword}.",
            )
    return {keyword: keywords[keyword] for keyword in taken_by(function, keywords)}
