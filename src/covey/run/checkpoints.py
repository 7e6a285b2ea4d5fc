"""Checkpoints on disk: whole or absent, checked when read, and made of JSON and safetensors alone."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from covey import keeping
from covey.checkpoint_names import checkpoints_in, step_of
from covey.errors import TrainingError, UsageError
from covey.parallel.world import World
from covey.run import files
from covey.run.model_files import in_order_of_arrival, model_files

FORMAT_VERSION = 2  # schema.py has what each version holds
MANIFEST = "checkpoint.json"
STATE = "covey_state.json"
_OFTEN_WRITTEN_AGAIN = {"generation_config.json", "trainer_state.json"}  # by callbacks. No resume reads them


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def discard(path: Path) -> None:
    """Removes the files that Covey wrote there, and no others. What is left is never taken for a checkpoint."""
    try:
        digests = digests_in(path)
    except (OSError, ValueError, KeyError, TypeError):
        return
    written = (path / MANIFEST).stat().st_mtime_ns

    def is_as_written(file: Path) -> bool:
        name = file.relative_to(path).as_posix()
        if file.is_symlink() or name not in digests:
            return name == MANIFEST
        return max(file.stat().st_mtime_ns, file.stat().st_ctime_ns) < written or digest_of(file) == digests[name]

    found = [file for file in path.rglob("*") if file.is_symlink() or not file.is_dir()]
    ours = list(filter(is_as_written, found))
    if len(ours) == len(found):
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.old.partial")))
        return
    for file in sorted(ours, key=lambda file: not file.name.startswith("covey_state")):
        file.unlink()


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
        (draft / STATE).write_text(files.to_json(state, strict=False), encoding="utf-8")
        found = sorted(file for file in draft.rglob("*") if file.is_file())
        digests = {file.relative_to(draft).as_posix(): digest_of(file) for file in found}
        manifest = {"format_version": FORMAT_VERSION, "sha256": digests}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        for file in (*found, draft / MANIFEST, draft):
            files.sync(file)
        if path.is_dir():  # a callback has put files there
            names = sorted(in_order_of_arrival(draft), key=lambda name: name.name.startswith("covey_state"))
            keeping.install(draft, names, path, outdated=model_files(path))
            shutil.rmtree(draft)
        else:
            keeping.move_aside(path.parent, [path] if os.path.lexists(path) else [])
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
    """One that the user has moved elsewhere, and linked back, is theirs."""
    here = [path for path in checkpoints_in(folder) if not path.is_symlink()]
    for path in here[:-limit] if limit else ():
        if best is None or path.name != Path(best).name:
            discard(path)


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
    for name in {STATE, *digests} - _OFTEN_WRITTEN_AGAIN:
        if not (path / name).is_file() or digest_of(path / name) != digests.get(name):
            raise UsageError(f"{path} is damaged: {name} is missing or has changed.{advice}")


def digests_in(path: Path) -> dict[str, str]:
    return dict(json.loads((path / MANIFEST).read_bytes())["sha256"])


def version_of(path: Path) -> int:
    return int(json.loads((path / MANIFEST).read_bytes())["format_version"])


def read_state(path: Path) -> dict[str, Any]:
    return json.loads((path / STATE).read_bytes())


def is_final(path: Path) -> bool:
    """Whether the run had done all its steps. One that cannot be read might not have."""
    try:
        state = read_state(path)
        return bool(step_of(path) >= state["trainer_state"]["max_steps"]) and not state.get("due")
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
