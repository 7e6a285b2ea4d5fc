"""The tools that a prompt shows: those that were passed, and the methods of its environment."""

from collections import Counter
from typing import Any

from covey.arguments import Arguments
from covey.errors import UsageError
from covey.rollout.factories import Pool


def pools_of(given: Arguments) -> dict[Any, Pool]:
    return {name: given.kept(Pool, factory) for name, factory in given.factories.items()}


def tools_of(given: Arguments) -> list[Any] | dict[Any, list[Any]]:
    """Under a dict of factories, by their names."""
    passed = list(given.tools or ())
    shown = {name: passed + pool.tools for name, pool in pools_of(given).items()} or {None: passed}
    for tools in shown.values():
        if twice := [name for name, count in Counter(tool.__name__ for tool in tools).items() if count > 1]:
            raise UsageError(f"Two tools have the same name, {twice[0]}, so the model could not tell them apart.")
    return shown.get(None, shown)
