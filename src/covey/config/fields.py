"""What all configs share: fields that carry their help and their limits, and older spellings of their names."""

import copy
import dataclasses
import enum
import functools
import inspect
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Collection
from typing import Any, TypeVar

from covey.config.spellings import (
    ALIASES,
    NO_JOB,
    NOT_FOLLOWED,
    ONLY_OFF,
    misspelt,
    tell_of_idle,
    translate,
    unset_value,
    unsupported,
)
from covey.errors import UsageError

Config = TypeVar("Config", bound="Options")


def option(
    default: Any, help: str, within: str | tuple[Any, ...] | None = None, *, free: bool = False, also: Any = None
) -> Any:
    """within: the choices, or an interval such as "(0, 1]". free: it does not shape what a step learns.

    also: types that it takes beside those declared, which HfArgumentParser could not digest.
    """
    return _Option(default, help, within, free, also)


class _Option(dataclasses.Field):  # type: ignore[type-arg]
    """The limits are attributes, because HfArgumentParser hands a field's metadata to argparse."""

    def __init__(self, default: Any, help: str, within: str | tuple[Any, ...] | None, free: bool, also: Any) -> None:
        plain = dataclasses.field(default=default, metadata={"help": help})
        for slot in dataclasses.Field.__slots__:  # type: ignore[attr-defined]
            setattr(self, slot, getattr(plain, slot))
        self.within = within
        self.free = free
        self.also = also

    def __set_name__(self, owner: type, name: str) -> None:
        declared = owner.__annotations__[name]  # HfArgumentParser overwrites `type`
        self.hint = declared if self.also is None else declared | self.also
        misleading = getattr(owner, "_misleading", ())
        if older := [f"--{old}" for old, new in ALIASES.items() if new == name and old not in misleading]:
            self.metadata = types.MappingProxyType({**self.metadata, "aliases": older})


def kinds_of(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _inside(value: float, interval: str) -> bool:
    low, high = map(float, interval[1:-1].split(","))
    return (low < value < high) or (value == low and interval[0] == "[") or (value == high and interval[-1] == "]")


def _tidied(value: Any, kinds: set[Any]) -> Any:
    """The same value, as the plain type that the field declares."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, str) and dict in kinds and value.lstrip().startswith("{"):
        return json.loads(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        whole = math.isfinite(value) and int(float(value)) == value
        if whole and (int in kinds or isinstance(value, numbers.Integral)):
            return int(value)  # type: ignore[call-overload]
        return float(value)
    return value


def _problem(value: Any, kinds: set[Any], within: str | tuple[Any, ...] | None) -> str | None:
    if type(value) not in kinds | ({int} if float in kinds else set()) and not (
        isinstance(value, dict) and dict in kinds
    ):
        return "must be of type " + " or ".join(sorted(k.__name__ for k in kinds if k is not types.NoneType))
    if value is None:
        return None
    if isinstance(within, tuple) and value not in within:
        return "must be one of " + ", ".join(map(str, within))
    if isinstance(within, str) and not _inside(value, within):
        return f"must lie in {within}"
    return "must be a number" if value != value else None


class _Translating(type):
    """A metaclass, as @dataclass writes a new __init__ for each subclass that a user makes."""

    def __call__(cls, *args: Any, **given: Any) -> Any:
        fields = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
        own = _own_parameters(cls, fields)
        if len(args) == 1 and "output_dir" in fields and not _takes_positions(cls):
            given["output_dir"] = args[0]
            args = ()
        cls._refuse_misleading(given)  # type: ignore[attr-defined]
        options, idle = translate(given, [*fields, *own], cls.__name__)
        config = cls.__new__(cls)  # type: ignore[call-overload]
        vars(config).update(idle)  # first, since a subclass's __post_init__ may read them
        config.__init__(*args, **options)
        tell_of_idle(idle)
        return config


def _own_parameters(cls: type, fields: list[str]) -> list[str]:
    """Those of any __init__ that a subclass has written by hand."""
    written = (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base))
    parameters = (each for init in written for each in list(inspect.signature(init).parameters.values())[1:])
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [each.name for each in parameters if each.kind in named and each.name not in fields]


def _takes_positions(cls: type) -> bool:
    """Whether the first parameter of its __init__ is one that a subclass has written by hand, and can be positional."""
    first = list(inspect.signature(cls.__init__).parameters.values())[1]  # type: ignore[misc]
    return first.kind is first.POSITIONAL_OR_KEYWORD and first.name not in cls.__dataclass_fields__  # type: ignore[attr-defined]


@dataclasses.dataclass(kw_only=True)
class Options(metaclass=_Translating):
    """The base of every config. It checks each option's type and limits, and takes older spellings."""

    _misleading: typing.ClassVar[dict[str, str]] = {}  # older spellings that would mean something else here, and why

    def __post_init__(self) -> None:
        self._check()

    @classmethod
    def _refuse_misleading(cls, names: Collection[str]) -> None:
        for name, why in cls._misleading.items():
            if name in names and name not in cls.__dataclass_fields__:
                raise UsageError(f"{cls.__name__} takes no {name}: {why}.")

    def _check(self) -> None:
        """Trainers call this again, as options can be assigned to."""
        problems = []
        for name, field in _options(type(self)).items():
            kinds = {typing.get_origin(kind) or kind for kind in kinds_of(field.hint)}
            try:
                value = _tidied(getattr(self, name), kinds)
            except json.JSONDecodeError as error:
                raise UsageError(f"{name} is not valid JSON: {error}.") from error
            setattr(self, name, value)
            if problem := _problem(value, kinds, field.within):
                problems.append(f"{name} is {value!r}, but {problem}")
            elif name.endswith("_kwargs") and isinstance(value, str):
                problems.append(f"{name} must be a dictionary or JSON")
        problems += unsupported({name: getattr(self, name) for name in ONLY_OFF})
        if problems := problems or self._conflicts():
            raise UsageError(f"{type(self).__name__}: {'; '.join(problems)}.")

    def _conflicts(self) -> list[str]:
        return []

    if not typing.TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ALIASES:
                return getattr(self, ALIASES[name])
            if name in NO_JOB or name in ONLY_OFF:
                return unset_value(name)
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")

        def __setattr__(self, name: str, value: Any) -> None:
            self._refuse_misleading([name])
            if name in NOT_FOLLOWED and value != getattr(self, name):
                tell_of_idle({name: value})
            if name in ALIASES:
                super().__setattr__(ALIASES[name], value)
            if name not in ALIASES or name in self.__dataclass_fields__:
                super().__setattr__(name, value)

    def to_dict(self) -> dict[str, Any]:
        """The options as JSON values, with access tokens left out."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return _without_tokens(json.loads(json.dumps(values, default=_as_json)))

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)


@functools.cache
def _options(config: type) -> dict[str, _Option]:
    """Covey's own fields, even where a subclass has declared one again."""
    declared = (vars(cls).get("__dataclass_fields__", {}) for cls in config.__mro__[::-1])
    return {name: field for fields in declared for name, field in fields.items() if isinstance(field, _Option)}


def _as_json(value: Any) -> Any:
    return value.to_dict() if hasattr(value, "to_dict") else str(value)


def _without_tokens(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: None if key in ("token", "hub_token") else _without_tokens(item) for key, item in value.items()}


def fixed_options(config: Options) -> dict[str, Any]:
    """Covey's own options that shape what a run learns."""
    values = config.to_dict()
    return {name: values[name] for name, field in _options(type(config)).items() if not field.free}


def defaults_of_changed(config: Options) -> dict[str, Any]:
    """The default of each of Covey's own options that has another value."""
    values = config.to_dict()
    return {name: field.default for name, field in _options(type(config)).items() if values[name] != field.default}


def snapshot(config: Config) -> Config:
    """A copy that no later edit reaches, not even one inside a list or a dictionary."""

    def copied(value: Any) -> Any:
        if type(value) is dict:
            return {key: copied(item) for key, item in value.items()}
        return list(map(copied, value)) if type(value) is list else value

    twin = copy.copy(config)
    vars(twin).update({name: copied(getattr(config, name)) for name in _options(type(config))})
    return twin


def is_left_unset(config: Options, name: str) -> bool:
    """For a float: whether it is still the default's very object, and not an equal number that the user gave."""
    return getattr(config, name) is _options(type(config))[name].default


def edited(before: Options, after: Options) -> list[str]:
    """The options that differ."""
    return [name for name in _options(type(before)) if getattr(before, name) != getattr(after, name)]


def refuse_stray_options(config: Options, elsewhere: Collection[str]) -> None:
    """Scripts may keep their own values on a config, but not under a name that is meant for an option.

    elsewhere: the options of other algorithms.
    """
    if problems := unsupported(vars(config)):
        raise UsageError(f"{type(config).__name__}: {'; '.join(problems)}.")
    fields = list(config.__dataclass_fields__)
    others = vars(config).keys() - {*fields, *NO_JOB, *ONLY_OFF}
    for name in others - set(_own_parameters(type(config), fields) if others else ()):
        if name in elsewhere:
            raise UsageError(f"{name} was assigned, but {type(config).__name__} has no such option. Remove that line.")
        if meant := misspelt(name, fields, likeness=0.92):
            raise UsageError(f"{name} was assigned, but is no option. Did you mean {meant}?")
