"""Reads a run's description, and its metrics, which may be huge and still growing."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covey.errors import UsageError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Run:
    """What run.json says of a run folder."""

    folder: Path
    algorithm: str
    model: str
    config: dict[str, Any]
    versions: dict[str, str]
    given: dict[str, str] = field(default_factory=dict)  # the data, the rewards and the hooks
    changes: list[Any] = field(default_factory=list)
    defaults: dict[str, Any] | None = None  # of the options that have another value. The first release lacks it

    @property
    def has_teacher(self) -> bool:
        """If not, a metric called `divergence` is the user's own."""
        return self.algorithm == "distillation"


def read_run(folder: Path) -> Run:
    path = folder / "run.json"
    if not path.is_file():
        raise UsageError(f"{folder} is not a run folder: it has no run.json. Give a run's output_dir.")
    record = parse(path.read_bytes())
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}; this Covey reads up to {FORMAT_VERSION}. Upgrade it.")
    if not isinstance(version, int) or not isinstance(record.get("config"), dict):
        raise UsageError(f"{path} is damaged or not Covey's: it must be a JSON object with format_version and config.")
    return Run(
        folder,
        algorithm=str(record.get("algorithm", "")),
        model=str(record.get("model", "")),
        config=record["config"],
        versions=record.get("versions") or {},
        given=record.get("given") or {},
        changes=record.get("changes") or [],
        defaults=record.get("defaults"),
    )


def parse(text: bytes) -> dict[str, Any]:
    try:
        record = json.loads(text, parse_constant=lambda _: None)
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}


class MetricsTail:
    """Gives each line of metrics.jsonl once."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"
        self._offset = 0
        self._last = b""

    def rewritten(self) -> bool:
        """Whether lines already given are gone, as after a resume from an earlier checkpoint."""
        if not self._path.exists():
            return self._offset > 0
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._last))
            return file.read(len(self._last)) != self._last

    def batches(self) -> Iterator[list[dict[str, Any]]]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while texts := file.readlines(1 << 19):
                lines = [parse(text) for text in texts]
                unended = not texts[-1].endswith(b"\n")
                if unended and not lines[-1]:  # still being written
                    texts.pop()
                if texts:
                    self._offset = self._offset + sum(map(len, texts))
                    self._last = texts[-1]
                    yield [line for line in lines if isinstance(line.get("step"), int | float)]
                if unended:
                    return
