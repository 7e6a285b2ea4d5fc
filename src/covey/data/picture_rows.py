"""Which pictures a row has, and where they go in its messages. The conventions are TRL's."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from covey.data.images import checked, is_picture, names_a_picture
from covey.data.limits import MAX_PICTURES
from covey.data.messages import images_in, is_slot, with_parts
from covey.errors import UsageError
from covey.trace import Message

PICTURE_COLUMNS = ("images", "image")  # of a row that fills both, the first is shown


def in_cell(cell: Any) -> list[Any]:
    """A column's value as a list. Arrays may come stacked, and a table's cell holds a list as text."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and len(cell) < 100_000:
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            cell = ast.literal_eval(cell.strip())
    is_stack = getattr(cell, "ndim", None) in (1, 4)
    values = list(cell) if is_stack or isinstance(cell, list | tuple) else [cell]
    return [value for value in values if not _is_blank(value)]


def _is_blank(value: Any) -> bool:
    is_nan = isinstance(value, float) and value != value  # which is pandas' None
    return value is None or is_nan or (isinstance(value, str) and not value.strip())


def holds_pixels(cell: Any) -> bool:
    """At any depth."""
    if isinstance(cell, list | tuple):
        return any(map(holds_pixels, cell))
    return is_picture(cell) or (isinstance(cell, Mapping) and any(map(holds_pixels, cell.values())))


def picture_column(columns: Mapping[str, Any]) -> str | None:
    return next((name for name in PICTURE_COLUMNS if name in columns and in_cell(columns[name])), None)


def names_pictures(columns: Mapping[str, Any], folder: Path | None) -> bool:
    values = (value for name in PICTURE_COLUMNS if name in columns for value in in_cell(columns[name]))
    return any(names_a_picture(value, folder) for value in values)


def placed(messages: list[Message], values: Sequence[Any], where: str) -> list[Message]:
    """With a column's pictures in the empty slots. A chat that has none gets them before its first user's words."""
    slots = sum(is_slot(part) and "image" not in part for message in messages for part in parts_of(message))
    first = next((place for place, message in enumerate(messages) if message["role"] == "user"), None)
    if values and not slots and not images_in(messages) and first is not None:
        opening = [*({"type": "image"} for _ in values), *parts_of(with_parts(messages[first]))]
        messages = [*messages[:first], messages[first] | {"content": opening}, *messages[first + 1 :]]
    elif slots != len(values):
        raise UsageError(
            f'{where} has {len(values)} pictures in its image column, but {slots} empty {{"type": "image"}} parts in '
            "its messages. Give one for each, or write the first user message as plain text."
        )
    left = iter(values)
    messages = with_images(messages, lambda part: part["image"] if "image" in part else next(left))
    if len(images_in(messages)) > MAX_PICTURES:
        raise UsageError(f"{where} is over the limit of {MAX_PICTURES:,} pictures for one row. Split it.")
    return messages


def with_images(messages: list[Message], image_for: Any) -> list[Message]:
    """Copies, in which each picture's part holds `image_for(part)`."""

    def filled(message: Message) -> Message:
        parts = [{"type": "image", "image": image_for(x)} if is_slot(x) else x for x in parts_of(message)]
        return message | {"content": parts} if parts else message

    return [filled(message) for message in messages]


def parts_of(message: Message) -> list[Any]:
    return message["content"] if isinstance(message.get("content"), list) else []


def with_digests(value: Any, where: str) -> Any:
    """A copy in which each picture that is in memory is a few characters."""
    if is_picture(value) and not (isinstance(value, Mapping) and not value["bytes"]):
        return [checked(each, where) for each in in_cell(value)]
    if isinstance(value, list | tuple):
        return [with_digests(item, where) for item in value]
    return {key: with_digests(item, where) for key, item in value.items()} if isinstance(value, dict) else value
