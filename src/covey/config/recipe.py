"""Reading a YAML recipe, and its text or a flag's as the type that the option has."""

import contextlib
import dataclasses
import enum
import json
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from covey.config.fields import kinds_of
from covey.config.spellings import ALIASES
from covey.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LETTERS = {"t": True, "y": True, "1": True, "f": False, "n": False, "0": False}


class _Loader(yaml.SafeLoader):
    """Safe YAML in which 1e-5 is a number."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _refuse_nesting(text: str, path: Path) -> None:
    depth = 0
    anchored = set()
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if isinstance(event, yaml.CollectionStartEvent):
            anchored.add(event.anchor)
        if depth > MAX_DEPTH:
            raise UsageError(f"{path} nests deeper than {MAX_DEPTH} levels.")
        if isinstance(event, yaml.AliasEvent) and event.anchor in anchored:  # these can grow exponentially
            raise UsageError(f"{path}: *{event.anchor} repeats a list or a mapping. Write it out.")


def read_recipe(path: Path, hints: Mapping[str, Any]) -> dict[str, Any]:
    """The options by name. A field's single values stay text, for `typed`, unless its hint is None."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is over {MAX_BYTES >> 20} MB, which no recipe is.")
        text = path.read_text(encoding="utf-8-sig")
        _refuse_nesting(text, path)
        loader = _Loader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{path} must hold one `option: value` per line.")
        options: dict[str, Any] = {}
        for key, node in root.value:
            name = str(key.value).strip().lstrip("-").replace("-", "_")
            name = name if name in hints else name.lower()
            if name in options:
                raise UsageError(f"{path}, line {key.start_mark.line + 1}: {name} is set twice. Keep one.")
            hint = hints.get(name, hints.get(ALIASES.get(name, "")))
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            if hint and all(isinstance(item, yaml.ScalarNode) and not item.tag.endswith("null") for item in items):
                is_list = isinstance(node, yaml.SequenceNode)
                if is_list and not {typing.get_origin(kind) or kind for kind in kinds_of(hint)} & {list, tuple}:
                    raise UsageError(f"{path}, line {key.start_mark.line + 1}: {name} takes one value, not a list.")
                options[name] = [item.value for item in items] if is_list else node.value
            else:
                options[name] = loader.construct_object(node, deep=True)
        return options
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it with that encoding.") from error
    except OSError as error:
        raise UsageError(f"Could not read the recipe {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def typed(name: str, value: Any, hint: Any) -> Any:
    """Text from a flag or a recipe as the field's type. The field decides, so `no` can be a save strategy."""
    members = kinds_of(hint)
    kinds = {typing.get_origin(member) or member: member for member in members}
    sequence = kinds.get(list) or kinds.get(tuple)
    if isinstance(value, list) and sequence:
        return [typed(name, item, (typing.get_args(sequence) or (str,))[0]) for item in value]
    if not isinstance(value, str):
        return value
    word = value.lower()
    is_text = str in kinds or Any in kinds
    if type(None) in kinds and (word in ("null", "~") or (word == "none" and not is_text)):
        return None
    if bool in kinds and word in _WORDS:
        return _WORDS[word]
    if bool in kinds and word in _LETTERS and not is_text:
        return _LETTERS[word]
    try:
        if value.lstrip().startswith("{") and (dict in kinds or any(map(dataclasses.is_dataclass, kinds))):
            return json.loads(value)
        if is_text:
            return value
        if sequence:
            return typed(name, [value], hint)
        if int in kinds or float in kinds:
            number = float(value)
            if int in kinds and number.is_integer():
                return int(value) if value.isdigit() else int(number)
            if float in kinds:
                return number
        elif choices := choices_of(hint):
            if value not in choices:
                raise UsageError(f"{name} is {value!r}, but must be one of {', '.join(choices)}.")
            return choices[value]
        elif not {bool, dict} & set(kinds):
            return members[0](value)
    except UsageError:
        raise
    except (ValueError, TypeError):
        pass
    wanted = " or ".join(getattr(member, "__name__", str(member)) for member in members if member is not type(None))
    raise UsageError(f"{name} is {value!r}, but must be of type {wanted}.")


def choices_of(hint: Any) -> dict[str, Any]:
    """The values of a Literal or an Enum, by their text."""
    choices: dict[str, Any] = {}
    for kind in kinds_of(hint):
        if typing.get_origin(kind) is typing.Literal:
            choices |= {str(choice): choice for choice in typing.get_args(kind)}
        elif isinstance(kind, enum.EnumType):
            choices |= {str(choice.value): choice for choice in kind.__members__.values()}  # type: ignore[var-annotated]
    return choices


def guessed(value: Any) -> Any:
    """Text of no known type as what it looks like: a switch, None, a number or a dictionary, or else the text."""
    for hint in (bool | None, int | float, dict):
        with contextlib.suppress(UsageError):
            return typed("", value, hint)
    return value
