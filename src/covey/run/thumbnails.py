"""Small copies of the pictures in logged groups, for the report. Only a run that has pictures imports Pillow here."""

import base64
import hashlib
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from covey.report.thumbnails import FILE, MOST_BYTES, stored_thumbnails
from covey.run import files

Record = dict[str, Any]

EDGE = 192  # pixels, of the longer side


def with_thumbnails(groups: list[Record]) -> list[Record]:
    """Each of the records' `pictures` as a JPEG in base64, if it is not one already."""
    made: dict[int, str] = {}

    def thumbnail(picture: Any) -> str:
        if id(picture) not in made:
            made[id(picture)] = picture if isinstance(picture, str) else _jpeg_of(picture)
        return made[id(picture)]

    return [_with_each_picture(group, thumbnail) for group in groups]


def _jpeg_of(picture: Any) -> str:
    scale = min(1.0, EDGE / max(picture.size))
    small = picture.convert("RGB").resize([max(1, round(side * scale)) for side in picture.size], reducing_gap=3.0)
    small.info = {}  # a comment, for one, would be written too
    small.save(file := io.BytesIO(), "JPEG", quality=80, subsampling=0, optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def _with_each_picture(record: Record, change: Callable[[Any], str]) -> Record:
    """record: of a group, a completion or a turn."""
    changed = dict(record)
    if "pictures" in record:
        changed["pictures"] = list(map(change, record["pictures"]))
    for below in record.keys() & {"completions", "turns"}:
        changed[below] = [_with_each_picture(each, change) for each in record[below]]
    return changed


def filed(groups: list[Record], folder: Path) -> list[Record]:
    """With a name for each picture, under which the folder now has its thumbnail if there is room."""
    wanted: dict[str, str] = {}

    def name_of(jpeg: str) -> str:
        name = hashlib.blake2b(jpeg.encode(), digest_size=8).hexdigest()
        wanted[name] = jpeg
        return name

    named = [_with_each_picture(group, name_of) for group in with_thumbnails(groups)]
    if wanted:
        _store(_first_of(wanted, MOST_BYTES // 2), folder)
    return named


def _store(wanted: dict[str, str], folder: Path) -> None:
    """A full file loses its middle, as the report sets the start of a run beside its end."""
    path = folder / FILE
    held = stored_thumbnails(folder)
    new = {name: jpeg for name, jpeg in wanted.items() if name not in held}
    is_sound = not path.exists() or path.stat().st_size == _size_of(held)  # a kill may have torn its last line
    if is_sound and _size_of(held | new) <= MOST_BYTES:
        files.append(path, (_entry(name, jpeg) for name, jpeg in new.items()))
        return
    if _size_of(held | new) > MOST_BYTES:
        latest = _first_of(dict(reversed(held.items())), MOST_BYTES // 4)
        held = _first_of(held, MOST_BYTES // 4) | dict(reversed(latest.items()))
    files.replace(path, (files.to_json(_entry(name, jpeg)) + "\n" for name, jpeg in (held | wanted).items()))


def _entry(name: str, jpeg: str) -> Record:
    return {"name": name, "jpeg": jpeg}


_OVERHEAD = len(files.to_json(_entry("", "")) + "\n")


def _size_of(thumbnails: dict[str, str]) -> int:
    return sum(len(name) + len(jpeg) + _OVERHEAD for name, jpeg in thumbnails.items())


def _first_of(thumbnails: dict[str, str], room: int) -> dict[str, str]:
    kept = {}
    for name, jpeg in thumbnails.items():
        if (room := room - _size_of({name: jpeg})) < 0:
            break
        kept[name] = jpeg
    return kept
