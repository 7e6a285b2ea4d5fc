"""The bounds on one row, so that a damaged file is refused at once instead of exhausting memory."""

import re
from typing import Any

from covey.errors import UsageError

MAX_ROW_SIZE = 10_000_000  # characters, with one more for each item of a list or object
MAX_NESTING = 64
MAX_PICTURES = 1000
MAX_PIXELS = 80_000_000  # of one picture. Pillow starts to warn a little above this
MAX_PICTURE_BYTES = 500_000_000
PICTURE_FILE = re.compile(  # how one starts
    rb"(?s)\x89PNG|\xff\xd8\xff|RIFF.{4}WEBP|II[*+]\0|MM\0[*+]|GIF8[79]a|BM.{4}\0{4}|.{4}ftypavi|\0\0\0\x0cjP  "
    rb"|\xff\x4f\xff\x51|P[1-6]\s(#|\d+\s\d)|\0\0\1\0[^\0]\0"
)


def too_large(where: str) -> UsageError:
    return UsageError(f"{where} is over the limit of {MAX_ROW_SIZE:,} characters for one row. Shorten or split it.")


def too_deep(where: str) -> UsageError:
    return UsageError(f"{where} is nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")


def check_limits(row: dict[str, Any], where: str) -> None:
    size = 0
    level = list(row.values())
    for _ in range(MAX_NESTING):
        below: list[Any] = []
        for value in level:
            if isinstance(value, (str, bytes)):
                is_picture = isinstance(value, bytes) and PICTURE_FILE.match(value)  # which has limits of its own
                size += 0 if is_picture else len(value)
            elif isinstance(value, (dict, list, tuple)):
                size += len(value)
                below.extend(value.values() if isinstance(value, dict) else value)
            if size > MAX_ROW_SIZE:
                raise too_large(where)
        if not below:
            return
        level = below
    raise too_deep(where)
