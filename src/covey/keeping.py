"""Putting files in a folder that may hold other people's. What Covey did not write is moved aside, never lost."""

import filecmp
import itertools
import json
import os
from collections.abc import Iterable
from pathlib import Path

from covey.console import log

LEDGER = ".covey-files.json"  # the size and time of each file that Covey may replace, which any edit changes


def new_previous(folder: Path) -> Path:
    previous = next(path for n in itertools.count(1) if not os.path.lexists(path := folder / f"previous-{n}"))
    previous.mkdir()
    return previous


def move_into(previous: Path, paths: Iterable[Path]) -> None:
    """The paths lie in the folder above `previous`, and keep their places relative to it."""
    for path in paths:
        target = previous / path.relative_to(previous.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():  # a relative link would point elsewhere from there
            target.symlink_to(path.resolve())
            path.unlink()
        else:
            path.rename(target)


def move_aside(folder: Path, foreign: list[Path]) -> None:
    if foreign:
        previous = new_previous(folder)
        move_into(previous, foreign)
        names = ", ".join(sorted(path.name for path in foreign))
        log.warning(f"{folder} held {names}, which Covey had not written as they were. They are now in {previous}.")


def keep_unless_marked(path: Path, mark: bytes) -> None:
    """Makes room for a file of a kind that Covey knows as its own by a mark near its start."""
    if path.is_file():
        with path.open("rb") as file:
            is_ours = mark in file.read(4096)
        if path.stat().st_size and not is_ours:
            move_aside(path.parent, [path])


def stamp_of(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _ledger(folder: Path) -> dict[str, list[int]]:
    try:
        return dict(json.loads((folder / LEDGER).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def is_ours(folder: Path, path: Path) -> bool:
    return _ledger(folder).get(path.relative_to(folder).as_posix()) == stamp_of(path)


def note_as_ours(folder: Path, paths: Iterable[Path]) -> None:
    stamps = {path.relative_to(folder).as_posix(): stamp_of(path) for path in paths}
    draft = folder / f"{LEDGER}.partial"
    draft.write_text(json.dumps(_ledger(folder) | stamps), encoding="utf-8")
    draft.replace(folder / LEDGER)


def install(
    draft: Path, names: list[Path], folder: Path, outdated: Iterable[Path] = (), keep_all: bool = False
) -> list[Path]:
    """Moves the named files from `draft` to `folder`, in order, and returns those that it put there.

    All that they replace, and the `outdated` files too, go first, so that old and new are never there together.
    keep_all: even Covey's own are moved aside.
    """
    old = {path for path in (*(folder / name for name in names), *outdated) if os.path.lexists(path)}
    ours = {path for path in old if not keep_all and is_ours(folder, path)}
    foreign = sorted(old - ours)
    if not all(_is_same(path, draft / path.relative_to(folder)) for path in foreign):
        move_aside(folder, foreign)
    for path in ours:
        path.unlink()
    wanted = [name for name in names if not os.path.lexists(folder / name)]
    for name in wanted:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).rename(folder / name)
    return [folder / name for name in wanted]


def _is_same(first: Path, second: Path) -> bool:
    if not (first.is_file() and second.is_file()):
        return False
    filecmp.clear_cache()
    return filecmp.cmp(first, second, shallow=False)
