"""Which pictures a row has, and where they go in its messages. The conventions are TRL's."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Number
from pathlib import Path
from typing import Any

from covey.console import log, warn_once
from covey.data.images import checked, ends_like_a_picture, is_picture, is_pillow_image, names_a_picture
from covey.data.limits import MAX_PICTURES
from covey.data.messages import is_slot, slots_in, with_parts
from covey.errors import UsageError
from covey.trace import Message

PICTURE_COLUMNS = ("images", "image")  # of a row that fills both, the first is shown


@dataclass
class PictureFinder:
    """Tells the encoder whether a row's image column holds pictures, or only captions or names, and places them.

    model_sees: if not, a path is just text.
    has_pictures: the prompts are known to have some, so whatever is in such a column is one.
    hides: the user wants the column to be an ordinary one, whatever it holds.
    wants_pixels: the user gave a bare tokenizer, so names in it stay names.
    """

    model_sees: bool = False
    has_pictures: bool = False
    hides: bool = False
    wants_pixels: bool = False
    _said: set[str] = field(default_factory=set)
    _is_first_row: bool = True

    def column_of(self, columns: Mapping[str, Any], where: str, folder: Path | None) -> str | None:
        """The one whose pictures the model is shown."""
        if self.hides:
            return None
        cells = {name: values for name in PICTURE_COLUMNS if (values := in_cell(columns.get(name)))}
        column = next(iter(cells), None)
        is_first_row, self._is_first_row = self._is_first_row, False
        if column is None:
            if is_first_row and self.model_sees and not self.has_pictures:
                self._tell_of_other_columns(columns, where)
            return None
        values = cells[column]
        shows = self.model_sees and not self.wants_pixels
        if self.has_pictures or (shows and not all(map(_is_plain, values))) or holds_pixels(list(cells.values())):
            return column
        if not shows and self._said:
            return None
        is_named = any(names_a_picture(value, folder) for value in values)
        if is_named and shows:
            return column
        if self.model_sees or is_named:
            why = "is no picture's file" if shows else "is not shown, as processing_class is not a processor"
            why = why if self.model_sees else "names a picture, but the model reads text only"
            told = f"{where} has {values[0]!r:.60} in its {column!r} column, which {why}."
            warn_once(self._said, "unseen", f"{told} Only rewards get that column. hide_image_column=True says so.")
        return None

    def _tell_of_other_columns(self, columns: Mapping[str, Any], where: str) -> None:
        for name, cell in columns.items():
            first = cell[0] if isinstance(cell, list) and cell else cell
            if is_pillow_image(first) or (isinstance(first, str) and ends_like_a_picture(first)):
                log.warning(f"{where} has a picture in its {name!r} column. The model sees only 'image' or 'images'.")

    def placed(
        self, chat: list[Message], columns: Mapping[str, Any], column: str | None, where: str
    ) -> tuple[list[Message], list[int]]:
        """The chat with the column's pictures in its empty slots, and their places among all its pictures."""
        if column or (self.has_pictures and not columns.keys().isdisjoint(PICTURE_COLUMNS)):
            chat = list(map(with_parts, chat))  # as reward functions that were written for TRL expect
        elif not slots_in(chat):
            return chat, []
        values = in_cell(columns[column]) if column else []
        first = next((place for place, message in enumerate(chat) if message["role"] == "user"), None)
        if values and first is not None and not slots_in(chat):
            chat[first] = chat[first] | {"content": [*({"type": "image"} for _ in values), *_parts_of(chat[first])]}
        slots = slots_in(chat)
        empty = [place for place, slot in enumerate(slots) if "image" not in slot]
        if len(empty) != len(values):
            raise UsageError(
                f'{where} has {len(values)} pictures in its image column, but {len(empty)} empty {{"type": "image"}} '
                "parts in its messages. Give one for each, or write the first user message as plain text."
            )
        if len(slots) > MAX_PICTURES:
            raise UsageError(f"{where} is over the limit of {MAX_PICTURES:,} pictures for one row. Split it.")
        left = iter(values)
        return with_images(chat, [slot["image"] if "image" in slot else next(left) for slot in slots]), empty


def in_cell(cell: Any) -> list[Any]:
    """A column's value as a list. Arrays may come stacked, and a table's cell holds a list as text."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and len(cell) < 100_000:
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            cell = ast.literal_eval(cell.strip())
    is_stack = _depth(cell) not in (2, 3) if isinstance(cell, list | tuple) else getattr(cell, "ndim", None) in (1, 4)
    values = list(cell) if is_stack else [cell]
    return [value for value in values if not _is_blank(value)]


def _depth(cell: Any) -> int:
    """Of nested lists of numbers, which is how Arrow holds an array. 0 for other lists."""
    depth = 0
    while isinstance(cell, list | tuple) and cell:
        cell = cell[0]
        depth += 1
    return depth if isinstance(cell, Number) else 0


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | Number) or getattr(value, "ndim", None) == 0


def _is_blank(value: Any) -> bool:
    is_nan = isinstance(value, float) and value != value  # which is pandas' None
    return value is None or is_nan or (isinstance(value, str) and not value.strip())


def holds_pixels(cell: Any) -> bool:
    """At any depth."""
    if isinstance(cell, list | tuple):
        return any(map(holds_pixels, cell))
    return is_picture(cell) or (isinstance(cell, Mapping) and any(map(holds_pixels, cell.values())))


def with_images(chat: list[Message], images: Sequence[Any]) -> list[Message]:
    """A copy, with these in its slots."""
    left = iter(images)

    def filled(message: Message) -> Message:
        parts = [part | {"image": next(left)} if is_slot(part) else part for part in _parts_of(message)]
        return message | {"content": parts} if parts else message

    return list(map(filled, chat))


def _parts_of(message: Message) -> list[Any]:
    return message["content"] if isinstance(message.get("content"), list) else []


def with_digests(value: Any, where: str) -> Any:
    """A copy in which each picture that is in memory is a few characters."""
    if is_picture(value) and not (isinstance(value, Mapping) and not value["bytes"]):
        return [checked(each, where) for each in in_cell(value)]
    if isinstance(value, list | tuple):
        return [with_digests(item, where) for item in value]
    return {key: with_digests(item, where) for key, item in value.items()} if isinstance(value, dict) else value
