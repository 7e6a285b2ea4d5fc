"""A dataclass's field as a flag."""

import argparse
import dataclasses
import typing
from typing import Any

from covey.config.fields import kinds_of
from covey.config.recipe import choices_of
from covey.config.spellings import ALIASES
from covey.errors import UsageError

Field = dataclasses.Field[Any]


def hints_of(owner: type, fields: dict[str, Field]) -> dict[str, Any]:
    declared = typing.get_type_hints(owner)
    return {name: getattr(field, "hint", declared[name]) for name, field in fields.items()}


def default_of(field: Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def shape_of(hint: Any) -> dict[str, Any]:
    """How many words follow the flag."""
    kinds = {typing.get_origin(kind) or kind for kind in kinds_of(hint)}
    if bool in kinds:
        return {"nargs": "?", "const": "true"}
    return {"nargs": "+"} if kinds & {list, tuple} else {}


def add_field(group: Any, field: Field, hint: Any) -> None:
    help = field.metadata.get("help", "")
    within = getattr(field, "within", None)
    choices = within if isinstance(within, tuple) else field.metadata.get("choices") or choices_of(hint)
    if named := [choice for choice in choices if isinstance(choice, str)]:
        help += f" One of {', '.join(named)}."
    if field.default is not dataclasses.MISSING and field.default is not None:
        help += f" [{field.default}]"
    aliases = field.metadata.get("aliases", ())
    aliases = [aliases] if isinstance(aliases, str) else aliases
    flags = [f"--{field.name}", *(flag for flag in aliases if ALIASES.get(flag[2:]) != field.name)]
    shape = shape_of(hint) | {key: field.metadata[key] for key in ("nargs", "const") if key in field.metadata}
    group.add_argument(*flags, default=argparse.SUPPRESS, metavar="X", help=help.replace("%", "%%"), **shape)


def check_choice(field: Field, value: Any) -> None:
    if choices := field.metadata.get("choices"):
        for each in value if isinstance(value, list) else [value]:
            if each not in choices:
                raise UsageError(f"{field.name} is {each!r}, but must be one of {', '.join(map(str, choices))}.")
