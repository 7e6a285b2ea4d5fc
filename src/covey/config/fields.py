"""What all configs share: fields that carry their help and their limits, and older spellings of their names."""

import dataclasses
import enum
import json
import math
import numbers
import os
import types
import typing
from typing import Any

from covey.config.spellings import ALIASES, NO_JOB, translate
from covey.errors import UsageError


def option(
    default: Any, help: str, within: str | tuple[Any, ...] | None = None, *, free: bool = False, also: Any = None
) -> Any:
    """within: the choices, or an interval such as "(0, 1]". free: it may change when a run is resumed.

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
        if older := [f"--{old}" for old, new in ALIASES.items() if new == name]:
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
        if len(args) == 1 and "output_dir" in fields:
            given["output_dir"] = args[0]
            args = ()
        options, idle = translate(given, fields, cls.__name__)
        config = super().__call__(*args, **options)
        vars(config).update(idle)
        return config


@dataclasses.dataclass(kw_only=True)
class Options(metaclass=_Translating):
    """The base of every config. It checks each option's type and limits, and takes older spellings."""

    def __post_init__(self) -> None:
        self._check()

    def _check(self) -> None:
        """Trainers call this again, as options can be assigned to."""
        problems = []
        ours = {f.name: f for cls in type(self).__mro__[::-1] for f in _fields(cls) if isinstance(f, _Option)}
        for name, field in ours.items():
            kinds = {typing.get_origin(kind) or kind for kind in kinds_of(field.hint)}
            try:
                value = _tidied(getattr(self, name), kinds)
            except json.JSONDecodeError as error:
                raise UsageError(f"{name} is not valid JSON: {error}.") from error
            setattr(self, name, value)
            if problem := _problem(value, kinds, field.within):
                problems.append(f"{name} is {value!r}, but {problem}")
        if problems := problems or self._conflicts():
            raise UsageError(f"{type(self).__name__}: {'; '.join(problems)}.")

    def _conflicts(self) -> list[str]:
        return []

    if not typing.TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ALIASES:
                return getattr(self, ALIASES[name])
            if name in NO_JOB:
                return None
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")

        def __setattr__(self, name: str, value: Any) -> None:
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


def _fields(cls: type) -> list[dataclasses.Field[Any]]:
    return list(vars(cls).get("__dataclass_fields__", {}).values())


def _as_json(value: Any) -> Any:
    return value.to_dict() if hasattr(value, "to_dict") else str(value)


def _without_tokens(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: None if key in ("token", "hub_token") else _without_tokens(item) for key, item in value.items()}


def fixed_options(config: Options) -> dict[str, Any]:
    """Covey's own options that a resumed run must share with the first."""
    values = config.to_dict()
    ours = [f for cls in type(config).__mro__ for f in _fields(cls) if isinstance(f, _Option)]
    return {field.name: values[field.name] for field in ours if not field.free}
