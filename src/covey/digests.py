"""Short digests of users' values and code. They are the same in any process, and wherever the source file lies."""

import dis
import functools
import hashlib
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import is_dataclass
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

PYTHON = f"py{sys.version_info.major}.{sys.version_info.minor}"  # digests of code hold for one version's bytecode

_SCALARS = (str, bytes, int, float, type(None))
_DEPTH = 32
_MADE_FROM = "covey_made_from"


class Identity:
    """Equals another that holds the very same object. Unlike an `id`, it goes along when its owner is deep-copied."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.thing is self.thing


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def spelt(value: Any, depth: int = _DEPTH) -> str:
    """Data as text. An object that is not data counts by its class, as its repr may hold an address."""
    if isinstance(value, _SCALARS):
        return hex(value) if type(value) is int else repr(value)  # repr refuses very long integers
    if depth and isinstance(value, list | tuple):
        return f"[{','.join(spelt(item, depth - 1) for item in value)}]"
    if depth and isinstance(value, Mapping):
        return f"{{{','.join(sorted(spelt(pair, depth - 1) for pair in value.items()))}}}"
    if depth and isinstance(value, Set):
        return f"{{{','.join(sorted(spelt(item, depth - 1) for item in value))}}}"
    if depth and hasattr(type(value), "tolist"):
        return spelt(value.tolist(), depth - 1)
    if isinstance(value, re.Pattern):  # whose repr is cut short
        return spelt([value.pattern, value.flags])
    if type(value).__module__ in ("datetime", "decimal", "fractions", "pathlib", "re", "uuid"):
        return str(value)
    return type(value).__name__


def made_from(function: Function, *arguments: Any) -> Function:
    """For a function that Covey makes: its maker's arguments count in its digest, in whatever form it keeps them."""
    vars(function)[_MADE_FROM] = arguments
    return function


def code_digest(function: Any) -> str:
    """Of what a function, a class or a callable object computes: its code, its settings and its module's helpers."""
    return f"{PYTHON}:{digest(code_text(function))}"


def code_text(function: Any) -> str:
    """What `code_digest` digests. An instruction is its name and then its argument, as in LOAD_GLOBAL'print'."""
    return " ".join(_parts(function, seen=set()))


def _parts(thing: Any, seen: set[int]) -> Iterator[str]:
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, functools.partial):
        yield from _parts(thing.func, seen)
        keywords = (part for pair in sorted(thing.keywords.items()) for part in pair)
        yield from _argument_parts([*thing.args, *keywords], seen)
    elif inspect.ismethod(thing):
        yield thing.__name__
        yield from _parts(thing.__self__, seen)
    elif "__wrapped__" in getattr(thing, "__dict__", ()):
        yield from _parts(thing.__wrapped__, seen)
        yield from _function_parts(thing, seen) if isinstance(thing, FunctionType) else ()
    elif isinstance(thing, FunctionType):
        yield from _function_parts(thing, seen)
    elif isinstance(thing, type):
        for name, member in _members(thing).items():
            yield from _setting_parts(name, getattr(member, "__func__", member), seen)
    else:
        yield from _parts(type(thing), seen)
        methods = [x for name, x in _members(type(thing)).items() if isinstance(x, FunctionType) and name != "__init__"]
        state = {name for method in methods for name in _assigned(method.__code__)}
        for name, value in sorted(getattr(thing, "__dict__", {}).items()):
            yield from () if name in state else _setting_parts(name, value, seen)


def _argument_parts(arguments: Sequence[Any], seen: set[int]) -> Iterator[str]:
    for argument in arguments:
        yield from _parts(argument, seen) if callable(argument) else [spelt(argument)]


def _members(cls: type) -> dict[str, Any]:
    """Those of the class, and of its bases from the same package."""
    package = cls.__module__.partition(".")[0]
    bases = [base for base in cls.__mro__[::-1] if base.__module__.partition(".")[0] == package]
    members = {name: member for base in bases for name, member in vars(base).items()}
    return {name: member for name, member in members.items() if callable(member) or not name.startswith("__")}


def _function_parts(function: FunctionType, seen: set[int]) -> Iterator[str]:
    module = function.__globals__.get("__name__", "")
    is_covey = module.startswith("covey.")  # whose code may change while its values do not
    codes = list(_codes(function.__code__))
    for code in () if is_covey else codes:
        for instruction in dis.get_instructions(code):
            yield instruction.opname + ("" if inspect.iscode(instruction.argval) else spelt(instruction.argval))
    yield function.__name__ if is_covey else spelt([function.__defaults__, function.__kwdefaults__])
    yield from _argument_parts(vars(function).get(_MADE_FROM, ()), seen)

    state = _assigned(function.__code__)
    named = sorted({name for code in codes for name in code.co_names} - state)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is still empty
            yield from () if name in state else _setting_parts(name, cell.cell_contents, seen, named)
    for name in () if is_covey else named:
        value = function.__globals__.get(name)
        if name in function.__globals__ and (not callable(value) or _module_of(value) == module):
            yield from _setting_parts(name, value, seen, named)


def _module_of(value: Any) -> str | None:
    return getattr(value, "__module__", None)


def _setting_parts(name: str, value: Any, seen: set[int], named: Sequence[str] = ()) -> Iterator[str]:
    """Lists, dictionaries and other objects are left out: they are as often a log or a cache as a setting.

    named: the attributes that the code reads, which count where the value is a script's parsed arguments.
    """
    if isinstance(value, (*_SCALARS, tuple, frozenset, re.Pattern)):
        yield f"{name}={spelt(value)}"
    elif isinstance(value, FunctionType | functools.partial | type):
        yield from _parts(value, seen)
    elif isinstance(value, Namespace | SimpleNamespace) or is_dataclass(value):
        for attribute in filter(getattr(value, "__dict__", {}).__contains__, named):
            yield from _setting_parts(f"{name}.{attribute}", vars(value)[attribute], seen)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _codes(constant)


def _assigned(code: CodeType) -> set[str]:
    """The outer names and the attributes that it assigns to, which are state and not settings."""
    stores = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
    return {step.argval for each in _codes(code) for step in dis.get_instructions(each) if step.opname in stores}
