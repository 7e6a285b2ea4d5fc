"""Reward functions, and whatever else is in a user's file, by name, for the command line."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

from covey import rewards
from covey.errors import UsageError

BUILT_INS = [name for name in rewards.__all__ if name != "per_completion"]  # that one takes a function, not literals
_READY = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")  # rewards, and not factories
_BARE = {"get_soft_overlong_punishment": "(1280, 256)"}  # what TRL's scripts mean by the name alone


def is_built_in(spec: str) -> bool:
    return spec.partition("(")[0].strip() in BUILT_INS


def resolve(spec: str) -> Callable[..., Any]:
    """The reward function that `built_in`, `built_in(option=...)`, `module:function` or `file.py:function` names.

    `module.function` is TRL's spelling.
    """
    spec = spec.strip()
    if is_built_in(spec):
        return _built_in(spec)
    source, name = _split(spec)
    if not source:
        raise UsageError(
            f"There is no reward {spec!r}.{_nearest(spec.partition('(')[0], BUILT_INS)} Give module:function, "
            f"file.py:function, or a built-in: {', '.join(BUILT_INS)}."
        )
    function = _member(source, name, callable, "function")
    return _built_in(name) if name in BUILT_INS and function is getattr(rewards, name) else function


def find(spec: str, flag: str, several: type | tuple[type, ...] = ()) -> Any:
    """The function or class that `module:name` or `file.py:name` names. several: what may hold some, in its place."""
    source, name = _split(spec.strip())
    if not source:
        raise UsageError(f"{flag} is {spec!r}. Give file.py:name or module:name.")
    return _member(source, name, lambda value: callable(value) or isinstance(value, several), "function or class")


def _split(spec: str) -> tuple[str, str]:
    """The module or the file, which is empty if there is none, and the name in it."""
    is_dotted = ":" not in spec and not spec.endswith(".py")
    source, _, name = spec.rpartition("." if is_dotted else ":")
    return source if name.isidentifier() else "", name


def _member(source: str, name: str, fits: Callable[[Any], bool], kind: str) -> Any:
    module = _import(source)
    if not fits(member := getattr(module, name, None)):
        names = [key for key, value in vars(module).items() if fits(value) and not key.startswith("_")]
        raise UsageError(f"{source} has no {kind} {name!r}.{_nearest(name, names)} It has {names!r:.300}.")
    return member


def _built_in(spec: str) -> Callable[..., Any]:
    name = spec.partition("(")[0].strip()
    factory = getattr(rewards, name)
    if name in _READY:
        if spec not in (name, f"{name}()"):
            raise UsageError(f"{name} takes no options here. To give it some, call it from a function of your own.")
        return factory
    parameters = inspect.signature(factory).parameters
    try:
        call = ast.parse(spec if "(" in spec else name + _BARE.get(name, "()"), mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError(spec)
        values = [ast.literal_eval(value) for value in call.args]
        options = {str(option.arg): ast.literal_eval(option.value) for option in call.keywords}
    except (SyntaxError, ValueError, TypeError) as error:
        raise UsageError(
            f"Cannot read the reward {spec!r}. Options are Python literals, with text in quotes, and the shell "
            "needs quotes around the whole: \"exact_match(column='answer')\"."
        ) from error
    try:
        return factory(*values, **options)
    except TypeError as error:
        hints = "".join(_nearest(option, parameters) for option in options if option not in parameters)
        raise UsageError(f"Cannot build {spec!r}: {error}.{hints} It takes {name}({', '.join(parameters)}).") from error


def _import(source: str) -> ModuleType:
    path = Path(source).expanduser()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise UsageError(f"There is no file {source}.{_nearest(path.name, (p.name for p in path.parent.glob('*.py')))}")
    for folder in [os.getcwd(), *([str(path.resolve().parent)] if is_file else [])]:
        if folder not in sys.path:
            sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        return _run_file(path.resolve()) if is_file else importlib.import_module(source)
    except Exception as error:  # the user's own code
        if isinstance(error, ModuleNotFoundError) and not is_file and f"{source}.".startswith(f"{error.name}."):
            near = _nearest(source, (file.stem for file in Path.cwd().glob("*.py")))
            raise UsageError(f"There is no module {source!r}, installed or in the current folder.{near}") from error
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
        raise UsageError(f"Importing {source} raised {type(error).__name__}: {error}{place}") from error


def _run_file(path: Path) -> ModuleType:
    """Run the file once, under a name that no other module has."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses and pickle look it up there
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _nearest(word: str, names: Iterable[str]) -> str:
    return "".join(f" Did you mean {name}?" for name in get_close_matches(word, list(names), 1))
