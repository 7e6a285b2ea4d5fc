"""The thumbnails of a run folder, and those of them that a page holds. The folder may have come from anyone."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

FILE = "thumbnails.jsonl"
MOST_BYTES = 16 << 20  # of that file
MOST_IN_A_PAGE = 4 << 20
MOST_IN_A_ROW = 12  # shown of one prompt or turn
_JPEG = re.compile(r"/9j/[A-Za-z0-9+/]+={0,2}")  # in base64


def stored_thumbnails(folder: Path) -> dict[str, str]:
    """By name, the oldest first."""
    if not (path := folder / FILE).is_file():
        return {}
    with path.open("rb") as file:
        lines = file.read(MOST_BYTES).splitlines()
    found = {}
    for line in lines:
        with suppress(ValueError, RecursionError):
            match json.loads(line):
                case {"name": str(name), "jpeg": str(jpeg)}:
                    found[name] = jpeg
    return found


def embed(groups: list[dict[str, Any]], folder: Path) -> list[str]:
    """Returns the groups' thumbnails, and turns each name in their `pictures` into a place among those.

    The prompts' come first, and the run's two ends before its middle. One that is missing or has no room is left out.
    """
    ends_first = [group for pair in zip(reversed(groups), groups, strict=True) for group in pair][: len(groups)]
    completions = [completion for group in ends_first for completion in group["completions"]]
    turns = [turn for completion in completions for turn in completion.get("turns") or ()]
    records = [record for record in (*ends_first, *completions, *turns) if "pictures" in record]
    stored = stored_thumbnails(folder) if records else {}
    places: dict[str, int] = {}
    room = MOST_IN_A_PAGE
    for record in records:
        listed = record["pictures"][:MOST_IN_A_ROW] if isinstance(record["pictures"], list) else []
        jpegs = [stored.get(str(name), "") for name in listed]
        for jpeg in jpegs:
            if jpeg not in places and len(jpeg) <= room and _JPEG.fullmatch(jpeg):
                places[jpeg] = len(places)
                room -= len(jpeg)
        record["pictures"] = [places[jpeg] for jpeg in jpegs if jpeg in places]
    return list(places)
