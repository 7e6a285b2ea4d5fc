"""Writing files so that a kill or a full disk leaves them whole."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from covey.data.images import is_pillow_image

MAX_DEPTH = 64
PICTURE = "[picture]"  # what text says in place of one


def _plain(value: Any, strict: bool, around: tuple[int, ...] = ()) -> Any:
    """Any value at all, in JSON's own types. around: the ids of the containers that it lies in."""
    if isinstance(value, float):
        return None if strict and not math.isfinite(value) else value
    if isinstance(value, str | None) or (isinstance(value, int) and value.bit_length() < 1024):
        return value
    if is_pillow_image(value):
        return PICTURE
    if id(value) in around or len(around) >= MAX_DEPTH:
        return "..."
    around = (*around, id(value))
    try:
        if isinstance(value, dict):
            return {str(key): _plain(item, strict, around) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [_plain(item, strict, around) for item in value]
        return _plain(value.tolist(), strict, around) if hasattr(value, "tolist") else str(value)
    except Exception:  # a user's object may raise anything, and is not worth the run
        return f"<{type(value).__name__}>"


def to_json(value: Any, indent: int | None = None, *, strict: bool = True, ascii_only: bool = True) -> str:
    """It never fails: what JSON cannot hold is written as text. strict: a number that is not finite becomes null."""
    return json.dumps(_plain(value, strict), indent=indent, ensure_ascii=ascii_only)


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace(path: Path, lines: Iterable[str]) -> None:
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(lines)
    sync(draft)
    draft.replace(path)


def append(path: Path, records: Iterable[Any]) -> None:
    """One write, which is taken back if it does not all fit."""
    data = "".join(to_json(record) + "\n" for record in records).encode()
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise
