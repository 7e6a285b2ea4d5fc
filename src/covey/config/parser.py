"""Flags and a YAML recipe into dataclasses."""

import argparse
import dataclasses
import json
import os
import sys
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from covey.config.fields import kinds_of
from covey.config.recipe import read_recipe
from covey.config.spellings import ALIASES, translate
from covey.errors import UsageError

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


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
    if type(None) in kinds and word in ("null", "~", *(() if str in kinds else ("none",))):
        return None
    if bool in kinds and (word in _WORDS or (word in ("0", "1") and str not in kinds)):
        return _WORDS.get(word, word == "1")
    try:
        if dict in kinds and value.lstrip().startswith("{"):
            return json.loads(value)
        if str in kinds or Any in kinds:
            return value
        if sequence:
            return typed(name, [value], hint)
        if int in kinds or float in kinds:
            number = float(value)
            if int in kinds and number.is_integer():
                return int(value) if value.isdigit() else int(number)
            if float in kinds:
                return number
        elif typing.Literal in kinds:
            return {str(choice): choice for choice in typing.get_args(kinds[typing.Literal])}[value]
        elif not {bool, dict} & set(kinds):
            return members[0](value)
    except (ValueError, KeyError):
        pass
    wanted = " or ".join(getattr(member, "__name__", str(member)) for member in members if member is not type(None))
    raise UsageError(f"{name} is {value!r}, but must be of type {wanted}.")


class ArgumentParser(argparse.ArgumentParser):
    """A flag for each field of the dataclasses, users' own included, and `--config recipe.yaml`, which flags override.

    A field that several of them have is given to each.
    """

    def __init__(self, dataclass_types: Any | Iterable[Any] = (), **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **kwargs)
        self.dataclass_types = list(dataclass_types) if isinstance(dataclass_types, Iterable) else [dataclass_types]
        self.hints: dict[str, Any] = {}
        for owner in self.dataclass_types:
            hints = typing.get_type_hints(owner)
            group = self.add_argument_group(owner.__name__)
            for field in dataclasses.fields(owner):
                if field.init and field.name not in self.hints:
                    self.hints[field.name] = getattr(field, "hint", hints[field.name])
                    self._add_flag(group, field)
        if "config" not in self.hints:
            self.add_argument("--config", metavar="RECIPE", help="A YAML file of options.")

    def _add_flag(self, group: Any, field: dataclasses.Field[Any]) -> None:
        kinds = {typing.get_origin(kind) or kind for kind in kinds_of(self.hints[field.name])}
        options: dict[str, Any] = {"nargs": "?", "const": "true"} if bool in kinds else {}
        options = options or ({"nargs": "+"} if kinds & {list, tuple} else {})
        help = field.metadata.get("help", "")
        if isinstance(choices := getattr(field, "within", None), tuple):
            help += f" One of {', '.join(choice for choice in choices if isinstance(choice, str))}."
        if field.default is not dataclasses.MISSING and field.default is not None:
            help += f" [{field.default}]"
        group.add_argument(f"--{field.name}", metavar="X", help=help.replace("%", "%%"), **options)
        if field.default is True:
            group.add_argument(f"--no_{field.name}", dest=field.name, action="store_false", help=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse_args_and_config(
        self,
        args: Sequence[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
    ) -> tuple[Any, ...]:
        """One instance per dataclass. With `return_remaining_strings`, unknown flags follow as a list."""
        flags, extra = self.parse_known_args([self._respelt(word) for word in (sys.argv[1:] if args is None else args)])
        given = {name: value for name, value in vars(flags).items() if name in self.hints}
        recipe = read_recipe(Path(flags.config), self.hints) if "config" in flags else {}
        os.environ.update({key: str(value) for key, value in (recipe.pop("env", None) or {}).items()})
        if not fail_with_unknown_args:
            recipe = {key: value for key, value in recipe.items() if ALIASES.get(key, key) in self.hints}
        recipe = translate(recipe, self.hints, flags.config if recipe else "")[0]
        if not return_remaining_strings:
            translate(self._as_options(extra), self.hints, self.prog)
        values = {name: typed(name, value, self.hints[name]) for name, value in (recipe | given).items()}

        outputs: list[Any] = []
        for owner in self.dataclass_types:
            fields = [field for field in dataclasses.fields(owner) if field.init]
            for field in fields:
                if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
                    self.error(f"--{field.name} is required")
            outputs.append(owner(**{field.name: values[field.name] for field in fields if field.name in values}))
        return (*outputs, extra) if return_remaining_strings else tuple(outputs)

    parse_args_into_dataclasses = parse_args_and_config

    def _respelt(self, word: str) -> str:
        if not word.startswith("--") or word.partition("=")[0] in self._option_string_actions:
            return word
        name, equals, value = word[2:].partition("=")
        name = name.replace("-", "_")
        return f"--{ALIASES[name] if ALIASES.get(name) in self.hints else name}{equals}{value}"

    def _as_options(self, words: list[str]) -> dict[str, Any]:
        """Flags that no field has, so that they are judged as a config's keywords are."""
        options: dict[str, Any] = {}
        for word in (part for text in words for part in (text.split("=", 1) if text.startswith("--") else [text])):
            if word.startswith("--"):
                options[word[2:]] = True
            elif options:
                number = word.replace(".", "", 1).isdigit()
                options[next(reversed(options))] = float(word) if number else _WORDS.get(word.lower(), word)
            else:
                self.error(f"{word!r} follows no flag")
        return options
