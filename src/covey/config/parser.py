"""Flags and a YAML recipe into dataclasses."""

import argparse
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from covey.config.common import TrainerConfig
from covey.config.fields import Options, kinds_of
from covey.config.flags import Field, add_field, check_choice, default_of, hints_of, shape_of
from covey.config.recipe import guessed, read_recipe, typed
from covey.config.scripts import ModelConfig, ScriptArguments
from covey.config.spellings import ALIASES, NO_JOB, ONLY_OFF, translate
from covey.config.trl_options import IDLE_HINTS, added_options
from covey.console import log
from covey.errors import UsageError

_NO_FLAG = object()


@dataclasses.dataclass(frozen=True)
class _Parsed:
    options: dict[str, Any]  # for the dataclasses, as yet untyped
    others: argparse.Namespace  # from add_argument and set_defaults
    unknown_keys: dict[str, Any]
    unknown_words: list[str]
    recipe: str


class ArgumentParser(argparse.ArgumentParser):
    """A flag for each field of the dataclasses, users' own included, and `--config recipe.yaml`, which flags override.

    A field that several of them have is given to each, except that an option which Covey has and TRL lacks gives way
    to a script's own field or argument of that name.
    """

    def __init__(self, dataclass_types: Any | Iterable[Any] = (), **kwargs: Any) -> None:
        kwargs.setdefault("allow_abbrev", False)
        super().__init__(**kwargs)
        if not isinstance(dataclass_types, Iterable):
            dataclass_types = [] if dataclass_types is None else [dataclass_types]
        self.dataclass_types = list(dataclass_types)
        self.from_flags: set[str] = set()  # the options that the last parse was given
        self.from_recipe: set[str] = set()
        self._fields: dict[type, dict[str, Field]] = {}  # those that each dataclass gets
        self._hints: dict[str, Any] = {}  # of every option, with a field or not
        self._declared: set[argparse.Action] = set()
        self._spare = argparse.ArgumentParser(add_help=False, allow_abbrev=False)  # for options with no field
        self._spare.error = self.error  # type: ignore[method-assign]
        self._owns_config_flag = False
        self._is_declared = False

    # Declaring the flags

    def _declare(self) -> None:
        """Left until first use, as only then is it known which names the script's own arguments take."""
        if self._is_declared:
            return
        self._is_declared = True
        scripts = set(self._actions)
        self._fields = self._fields_by_owner()
        for owner, fields in self._fields.items():
            group = self.add_argument_group(getattr(owner, "_argument_group_name", owner.__name__))
            for name, hint in hints_of(owner, fields).items():
                if name not in self._hints:
                    self._hints[name] = hint
                    add_field(group, fields[name], hint)
        taken = {*self._hints, *(action.dest for action in scripts)}
        for name in self._without_a_field() - taken:
            self._hints[name] = IDLE_HINTS.get(name, Any)
            nargs = shape_of(IDLE_HINTS.get(name, bool))
            self._spare.add_argument(f"--{name}", default=argparse.SUPPRESS, **nargs)
        if "--config" not in self._option_string_actions:
            self.add_argument("--config", default=argparse.SUPPRESS, metavar="RECIPE", help="A YAML file of options.")
            self._owns_config_flag = True
        self._declared = set(self._actions) - scripts

    def _own_arguments(self) -> list[argparse.Action]:
        """Those that the script added."""
        return [action for action in self._actions if action not in self._declared and action.dest != "help"]

    def _fields_by_owner(self) -> dict[type, dict[str, Field]]:
        every = {owner: [field for field in dataclasses.fields(owner) if field.init] for owner in self.dataclass_types}
        scripts = {flag.lstrip("-").replace("-", "_") for flag in self._option_string_actions}
        for owner, fields in every.items():
            scripts |= {field.name for field in fields} - added_options(owner)
        given_up = {owner: added_options(owner) & scripts for owner in every}
        return {owner: {f.name: f for f in every[owner] if f.name not in given_up[owner]} for owner in every}

    def _without_a_field(self) -> set[str]:
        names = {name for name in (*NO_JOB, *ONLY_OFF) if self._keeper_of(name)}
        return names | ({"trust_remote_code"} if self._first(ModelConfig) else set())

    def _keeper_of(self, name: str) -> type | None:
        """The dataclass on which a script looks for an option with no job."""
        likeliest = ScriptArguments if name == "ignore_bias_buffers" else TrainerConfig
        return self._first(likeliest) or self._first(Options)

    def _first(self, base: type) -> type | None:
        return next((owner for owner in self.dataclass_types if issubclass(owner, base)), None)

    # What is called from outside

    def parse_args_and_config(self, args: Iterable[str] | None = None) -> tuple[Any, ...]:
        """One instance per dataclass, and then a namespace if `add_argument` or `set_defaults` gave it anything."""
        return self._outputs(self._parse(words_of(args), wants_recipe=True), remaining=False, strict=True)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:  # type: ignore[override]
        """As argparse's, so that `parse_args` and subcommands give every field, typed, in one namespace."""
        parsed = self._parse(words_of(args), namespace)
        self._judge(parsed.unknown_keys, parsed.recipe, refuse=True)
        for owner in reversed(self.dataclass_types):
            defaults = {name: default_of(field) for name, field in self._fields[owner].items()}
            vars(parsed.others).update(defaults | self._keywords(owner, parsed.options))
        return parsed.others, parsed.unknown_words

    def format_usage(self) -> str:
        self._declare()
        return super().format_usage()

    def format_help(self) -> str:
        self._declare()
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    # From words to options

    def _parse(self, words: list[str], namespace: Any = None, wants_recipe: bool = False) -> _Parsed:
        """wants_recipe: --config names a recipe even if the script has declared that flag itself."""
        self._declare()
        self._refuse_misleading(word[2:].partition("=")[0].replace("-", "_") for word in words if word[:2] == "--")
        words = [self._respelt(word) for word in words]
        reads_recipe = self._owns_config_flag or (wants_recipe and "config" not in self._hints)
        path = self._recipe_among(words) if reads_recipe else ""
        recipe = self._read(path) if path else {}
        self._refuse_misleading(recipe)
        _set_environment(recipe.pop("env", None) or {}, path)
        recipe, unknown_keys = self._sorted_out(recipe, self._names(), path)

        # argparse applies no default to what is already in the namespace.
        namespace = namespace or argparse.Namespace()
        vars(namespace).update(dict.fromkeys(self._hints, _NO_FLAG) | vars(namespace))
        answered = [action for action in self._own_arguments() if action.dest in recipe.keys() - self._hints]
        for action in answered:
            value = recipe[action.dest]
            setattr(
                namespace,
                action.dest,
                action.type(value) if callable(action.type) and isinstance(value, str) else value,
            )
        namespace, words = self._spare.parse_known_args(words, namespace)
        with _not_required(answered):
            namespace, unknown_words = super().parse_known_args(words, namespace)
        if self._owns_config_flag:
            vars(namespace).pop("config", None)
        return _Parsed(self._take_options(namespace, recipe), namespace, unknown_keys, unknown_words, path)

    def _refuse_misleading(self, given: Iterable[str]) -> None:
        """Before an older spelling gives way to the present name."""
        spellings = set(given) - set(self._names())
        for owner in self.dataclass_types:
            if issubclass(owner, Options):
                owner._refuse_misleading(spellings)

    def _take_options(self, namespace: argparse.Namespace, recipe: dict[str, Any]) -> dict[str, Any]:
        """Moves the dataclasses' options out of the namespace. Flags override the recipe, and that the defaults."""
        defaults = {
            action.dest: action.default
            for action in self._own_arguments()
            if action.nargs != 0 and action.default is not None and action.default is not argparse.SUPPRESS
        }
        for name, value in self._defaults.items():
            defaults[self._present_name(name, self._names())] = value
            if name not in self._names() and ALIASES.get(name) in self._hints:
                delattr(namespace, name)
        found = {name: vars(namespace).pop(name) for name in self._hints}
        flags = {name: value for name, value in found.items() if value is not _NO_FLAG}
        self.from_flags = set(flags)
        self.from_recipe = set(recipe) - set(flags)
        return {name: value for name, value in (defaults | recipe | flags).items() if name in self._hints}

    def _respelt(self, word: str) -> str:
        if not word.startswith("--") or word.partition("=")[0] in self._option_string_actions:
            return word
        name, equals, value = word[2:].partition("=")
        name = name.replace("-", "_")
        if name.startswith("no_") and not equals and f"--{name}" not in self._option_string_actions:
            switch = self._present_name(name.removeprefix("no_"), self._hints)
            if switch in self._hints and {bool, Any} & set(kinds_of(self._hints[switch])):
                return f"--{switch}=false"
        if f"--{name}" in self._option_string_actions:
            return f"--{name}{equals}{value}"
        name = self._present_name(name, self._hints)
        return f"--{name}{equals}{value}" if name in self._hints else word

    def _recipe_among(self, words: list[str]) -> str:
        """Its path, if there is one. After a subcommand's name it is that parser's to read."""
        switchboards = [action for action in self._actions if action.nargs == argparse.PARSER]
        commands = {name for action in switchboards for name in action.choices or ()}
        ours = words[: next((place for place, word in enumerate(words) if word in commands), len(words))]
        finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config", nargs="?")
        path = finder.parse_known_args(ours)[0].config or self._defaults.get("config")
        return str(path or "")

    def _read(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        self._declare()
        hints = {name: hint for name, hint in self._hints.items() if hint is not Any}
        return read_recipe(Path(path), dict.fromkeys(self._names()) | hints)

    def _names(self) -> list[str]:
        return [*self._hints, *(action.dest for action in self._own_arguments())]

    @staticmethod
    def _present_name(name: str, known: Iterable[str]) -> str:
        return name if name in known else ALIASES.get(name, name)

    def _sorted_out(
        self, given: Mapping[str, Any], names: Iterable[str], source: str
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """(the known options under their present names, the unknown ones)."""
        known = set(names)
        unknown = {key: value for key, value in given.items() if self._present_name(key, known) not in known}
        return translate({key: given[key] for key in given if key not in unknown}, known, source)[0], unknown

    # From options to what is returned

    def _outputs(self, parsed: _Parsed, remaining: bool, strict: bool, separate: bool = False) -> tuple[Any, ...]:
        rest: list[list[str]] = []
        if remaining:
            keys = as_flags(parsed.unknown_keys)
            rest = [keys, parsed.unknown_words] if separate else [keys + parsed.unknown_words]
        else:
            self._judge(parsed.unknown_keys, parsed.recipe, refuse=strict)
            if parsed.unknown_words and not parsed.unknown_words[0].startswith("--"):
                self.error(f"{parsed.unknown_words[0]!r} follows no flag")
            flags = [word[2:].partition("=")[0] for word in parsed.unknown_words if word.startswith("--")]
            self._judge([flag.replace("-", "_") for flag in flags], self.prog, refuse=True)
        others = [parsed.others] if vars(parsed.others) else []
        return (*self._instances(parsed.options), *others, *rest)

    def _judge(self, unknown: Iterable[str], source: str, refuse: bool) -> None:
        if not (names := list(unknown)):
            return
        if not refuse:
            log.warning(f"{source}: passed over, as nothing takes them: {', '.join(names)}.")
            return
        misspelt = [name for name in names if name not in NO_JOB and name not in ONLY_OFF]
        translate(dict.fromkeys(misspelt), self._names(), source)  # which raises, with the nearest names
        raise UsageError(f"{source}: none of the dataclasses takes {', '.join(names)}.")

    def _instances(self, options: dict[str, Any]) -> tuple[Any, ...]:
        instances = tuple(owner(**self._keywords(owner, options)) for owner in self.dataclass_types)
        for instance in instances:
            if isinstance(instance, ModelConfig) and "trust_remote_code" in options:
                vars(instance)["trust_remote_code"] = typed("trust_remote_code", options["trust_remote_code"], bool)
        return instances

    def _keywords(self, owner: type, options: dict[str, Any]) -> dict[str, Any]:
        """The options that this dataclass gets, each as the type that it declares."""
        fields = self._fields[owner]
        keywords = {}
        for name, hint in hints_of(owner, fields).items():
            if name in options:
                keywords[name] = typed(name, options[name], hint)
                if name in self.from_flags:
                    check_choice(fields[name], keywords[name])
            elif default_of(fields[name]) is dataclasses.MISSING and hint is bool:
                keywords[name] = False
            elif default_of(fields[name]) is dataclasses.MISSING or fields[name].metadata.get("required"):
                self.error(f"--{name} is required")
        for name, value in options.items():
            is_idle = (name in NO_JOB or name in ONLY_OFF) and f"--{name}" in self._spare._option_string_actions
            if is_idle and self._keeper_of(name) is owner:
                keywords[name] = typed(name, value, IDLE_HINTS[name]) if name in IDLE_HINTS else guessed(value)
        return keywords


@contextlib.contextmanager
def _not_required(actions: list[argparse.Action]) -> Iterator[None]:
    required = [action for action in actions if action.required]
    for action in required:
        action.required = False
    try:
        yield
    finally:
        for action in required:
            action.required = True


def _set_environment(variables: Any, recipe: str) -> None:
    if not isinstance(variables, dict):
        raise UsageError(f"{recipe}: env must hold one `NAME: value` per line.")
    os.environ.update({str(name): str(value) for name, value in variables.items()})


def words_of(args: Iterable[str] | None) -> list[str]:
    return list(sys.argv[1:] if args is None else args)


def as_flags(options: Mapping[str, Any]) -> list[str]:
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]
