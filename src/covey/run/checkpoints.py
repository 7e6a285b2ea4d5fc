"""Checkpoints on disk: whole or absent, checked when read, and made of JSON and safetensors alone."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from covey.errors import TrainingError, UsageError
from covey.parallel.world import World
from covey.run import files

FORMAT_VERSION = 2  # schema.py has what each version holds
MANIFEST = "checkpoint.json"
STATE = "covey_state.json"


def step_of(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((p for p in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", p.name)), key=step_of)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _discard(path: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint never bears a checkpoint's name."""
    shutil.rmtree(path.rename(path.with_name(f".{path.name}.old.partial")))


def _write_tensors(path: Path, state: dict[str, Any]) -> None:
    tensors = {}
    places = set()
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().contiguous()
            place = value.untyped_storage().data_ptr()
            tensors[name] = value.clone() if place in places else value  # safetensors refuses shared memory
            places.add(place)
    save_file(tensors, path, {"plain": json.dumps({name: x for name, x in state.items() if name not in tensors})})


def save(
    world: World, path: Path, write_model: Callable[[Path], None], state: Any, tensors: dict[str, Any] | None
) -> None:
    """tensors: this process's part, if it has one. The folder gets its name only once all of it is on disk."""
    draft = path.with_name(f".{path.name}.partial")

    def begin() -> None:
        for leftover in path.parent.glob(".checkpoint-*.partial"):
            shutil.rmtree(leftover)
        draft.mkdir(parents=True)

    def write_part() -> None:
        if tensors is not None:
            _write_tensors(part := draft / f"covey_state-{world.rank:05}.safetensors", tensors)
            files.sync(part)

    def finish() -> None:
        (draft / STATE).write_text(json.dumps(state, default=str), encoding="utf-8")
        found = sorted(file for file in draft.rglob("*") if file.is_file())
        digests = {file.relative_to(draft).as_posix(): _digest(file) for file in found}
        manifest = {"format_version": FORMAT_VERSION, "sha256": digests}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        for file in (*found, draft / MANIFEST, draft):
            files.sync(file)
        draft.rename(path)
        files.sync(path.parent)

    try:
        world.on_main(begin)
        write_model(draft)
        world.together(write_part)
        world.on_main(finish)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise TrainingError(f"Could not write {path}: {error}. Earlier checkpoints are whole.") from error


def prune(folder: Path, limit: int | None, best: str | None) -> None:
    for path in checkpoints_in(folder)[:-limit] if limit else ():
        if best is None or path.name != Path(best).name:
            _discard(path)


def verify(path: Path) -> None:
    """Raises unless the checkpoint is whole and of a format that this release reads."""
    if not path.is_dir():
        raise UsageError(f"There is no checkpoint at {path}.")
    siblings = checkpoints_in(path.parent)
    older = siblings[: siblings.index(path)] if path in siblings else siblings
    advice = f" An earlier one is {older[-1]}." if older else ""
    if not (path / MANIFEST).is_file():
        raise UsageError(f"{path} has no {MANIFEST}, so it is damaged or is not a Covey checkpoint.{advice}")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
        digests = dict(manifest["sha256"]) if version <= FORMAT_VERSION else {}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {MANIFEST} cannot be read.{advice}") from error
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}, from a newer Covey; this one reads {FORMAT_VERSION}. Upgrade.")
    for name in {STATE, *digests}:
        if not (path / name).is_file() or _digest(path / name) != digests.get(name):
            raise UsageError(f"{path} is damaged: {name} is missing or has changed.{advice}")


def version_of(path: Path) -> int:
    return int(json.loads((path / MANIFEST).read_bytes())["format_version"])


def read_state(path: Path) -> dict[str, Any]:
    return json.loads((path / STATE).read_bytes())


def is_final(path: Path) -> bool:
    """Whether the run had done all its steps. One that cannot be read might not have."""
    try:
        return bool(step_of(path) >= read_state(path)["trainer_state"]["max_steps"])
    except (OSError, ValueError, KeyError):
        return False


class SavedTensors(Mapping[str, Any]):
    """Read one at a time. Tensors that several processes hold rows of come back whole."""

    def __init__(self, path: Path, rank: int | None) -> None:
        """rank: read that process's own partition, and from the first only what it alone holds."""
        paths = sorted(path.glob("covey_state-*.safetensors"))
        self.parts = [safe_open(part, "pt") for part in (paths if rank is None else (paths[rank], paths[0]))]
        self.names = [set(part.keys()) for part in self.parts]
        self.plain = json.loads(self.parts[0].metadata()["plain"])
        self.joins = rank is None

    def __getitem__(self, name: str) -> Any:
        found = [part.get_tensor(name) for part, names in zip(self.parts, self.names, strict=True) if name in names]
        if not found:
            return self.plain[name]
        return torch.cat(found) if self.joins and found[0].dim() else found[0].clone()

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(set(self.plain).union(*self.names)))

    def __len__(self) -> int:
        return len(list(iter(self)))
