"""A call's arguments in the types that its tool asks for. A value that cannot be one of them is left as it is."""

import enum
import json
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from covey.data.limits import MAX_NESTING
from covey.rollout.call_formats import Bare, python_as_json

_KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MOST_CHOICES = 256  # of one value's schema, whose references may go round in a circle


def typed(arguments: dict[str, Any], schema: Any) -> dict[str, Any]:
    """As JSON values, by the tool's JSON schema. ValueError if they nest deeper than MAX_NESTING."""
    return dict(_typed(arguments, schema, schema, depth=0))


def _typed(value: Any, schema: Any, root: Any, depth: int) -> Any:
    if depth > MAX_NESTING:
        raise ValueError("The arguments are nested too deeply.")
    choices = _choices(schema, root)
    if choices:
        fits = ((reading, choice) for reading in _readings(value) for choice in choices if _fits(reading, choice))
        value, schema = next(fits, (value, {}))
    else:
        value, schema = _as_json(value) if isinstance(value, Bare) else value, {}
    if isinstance(value, list):
        first = schema.get("prefixItems")
        schemas = dict(enumerate(first)) if isinstance(first, list) else {}
        return [_typed(item, schemas.get(at, schema.get("items")), root, depth + 1) for at, item in enumerate(value)]
    if isinstance(value, dict):
        named, others = _mapping(schema.get("properties")), schema.get("additionalProperties")
        return {key: _typed(item, named.get(key, others), root, depth + 1) for key, item in value.items()}
    return str(value) if isinstance(value, Bare) else value


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _choices(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schemas, each of one type, of which a value may fit any."""
    choices = []
    waiting = [schema]
    for _, item in zip(range(_MOST_CHOICES), waiting, strict=False):
        each = _mapping(item)
        if isinstance(reference := each.get("$ref"), str):
            target = root
            for key in reference.split("/")[1:]:
                target = _mapping(target).get(key)
            waiting.append(target)
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += each[key] if isinstance(each.get(key), list) else []
        options = [each["const"]] if "const" in each else each.get("enum")
        options = options if isinstance(options, list) else None
        kinds = each.get("type") or sorted({_KINDS.get(type(option), "") for option in options or ()})
        kinds = kinds or (["object"] if "properties" in each else [])
        choices += [{**each, "type": kind, "enum": options} for kind in (kinds if isinstance(kinds, list) else [kinds])]
        choices += [{"type": "null", "enum": None}] if each.get("nullable") else []
    return choices


def _fits(value: Any, choice: dict[str, Any]) -> bool:
    kind = _KINDS.get(type(value))
    is_of_type = kind == choice["type"] or (kind, choice["type"]) == ("integer", "number")
    return is_of_type and (choice["enum"] is None or value in choice["enum"])


def _readings(value: Any) -> Iterator[Any]:
    """What the model may have meant, the likeliest first."""
    if not isinstance(value, Bare):
        yield value
    meant = _as_json(value) if isinstance(value, str) else value
    if not isinstance(meant, str):
        yield meant
    if isinstance(meant, float) and meant.is_integer():
        yield int(meant)
    if isinstance(value, str):
        yield from (str(value), value.strip())
        with suppress(ValueError):
            yield int(value)  # as "007" and "+7", which JSON lacks
    elif value is not None:
        yield json.dumps(value, ensure_ascii=False)
    if (word := str(meant).strip().lower()) in ("true", "1", "false", "0"):
        yield word in ("true", "1")


def _as_json(text: str) -> Any:
    """Templates write a value that is not text as JSON, or as Python prints it. Anything else is text."""
    with suppress(ValueError, OverflowError, RecursionError):
        value = json.loads(python_as_json(text))
        json.dumps(value, allow_nan=False)
        return text if isinstance(value, str) else value
    return text


def as_hinted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The keywords for the function, with the floats, tuples and Enum members that JSON has no way to write."""
    try:
        hints = typing.get_type_hints(function)
    except Exception:  # a hint in a string is evaluated, and may raise anything
        hints = {}
    return {name: _hinted(value, hints.get(name)) for name, value in arguments.items()}


def _hinted(value: Any, hint: Any) -> Any:
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        exact = [each for each in inner if (typing.get_origin(each) or each) is type(value)]
        changed = (_hinted(value, each) for each in exact or inner)
        return next((each for each in changed if each is not value), value)
    if origin in (list, tuple) and isinstance(value, list):
        hints = inner if origin is tuple and ... not in inner else inner[:1] * len(value)
        return origin(_hinted(item, hints[at] if at < len(hints) else None) for at, item in enumerate(value))
    if origin is dict and len(inner) == 2 and isinstance(value, dict):
        return {_hinted_key(key, inner[0]): _hinted(item, inner[1]) for key, item in value.items()}
    if (hint is float and type(value) is int) or isinstance(hint, enum.EnumType):
        with suppress(ValueError, OverflowError):
            return hint(value)
    return value


def _hinted_key(key: str, hint: Any) -> Any:
    """JSON's keys are all text."""
    with suppress(ValueError):
        return hint(key) if hint in (int, float) else _hinted(key, hint)
    return key
