"""The checkpoints in a folder, by their names alone."""

import re
from pathlib import Path


def step_of(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def named_as_checkpoints(folder: Path) -> list[Path]:
    """Oldest first, whoever wrote them."""
    return sorted((p for p in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", p.name)), key=step_of)


def is_ours(path: Path) -> bool:
    return any(path.glob("covey_state*"))


def checkpoints_in(folder: Path) -> list[Path]:
    """Covey's own, oldest first."""
    return list(filter(is_ours, named_as_checkpoints(folder)))
