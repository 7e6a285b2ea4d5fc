"""Reads a run folder, whose files may be huge and still growing, in bounded memory."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from covey.errors import UsageError

FORMAT_VERSION = 1
MAX_TEXT = 3000  # characters shown of one prompt or completion
MAX_COMPLETIONS = 16  # shown of one group
MAX_TURNS = 20  # shown of one episode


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

    @property
    def has_teacher(self) -> bool:
        """If not, a metric called `divergence` is the user's own."""
        return self.algorithm == "distillation"


def read_run(folder: Path) -> Run:
    path = folder / "run.json"
    if not path.is_file():
        raise UsageError(f"{folder} is not a run folder: it has no run.json. Give a run's output_dir.")
    record = _parse(path.read_bytes())
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {version}; this Covey reads up to {FORMAT_VERSION}. Upgrade it.")
    if not isinstance(version, int) or not isinstance(record.get("config"), dict):
        raise UsageError(f"{path} is damaged or not Covey's: it must be a JSON object with format_version and config.")
    algorithm = str(record.get("algorithm", ""))
    model = str(record.get("model", ""))
    versions = record.get("versions") or {}
    return Run(
        folder, algorithm, model, record["config"], versions, record.get("given") or {}, record.get("changes") or []
    )


def _parse(text: bytes) -> dict[str, Any]:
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
                lines = [_parse(text) for text in texts]
                unended = not texts[-1].endswith(b"\n")
                if unended and not lines[-1]:  # still being written
                    texts.pop()
                if texts:
                    self._offset = self._offset + sum(map(len, texts))
                    self._last = texts[-1]
                    yield [line for line in lines if isinstance(line.get("step"), int | float)]
                if unended:
                    return


def sample_groups(folder: Path, ends: int = 4, between: int = 8) -> list[dict[str, Any]]:
    """The first and last groups of completions.jsonl and some evenly between, found by seeking."""
    path = folder / "completions.jsonl"
    if not path.exists():
        return []
    size = path.stat().st_size
    with path.open("rb") as file:
        starts = {_line_start(file, size * i // (between + 1)) for i in range(1, between + 1)}
        early = 0
        late = size
        for _ in range(ends):
            late = _line_start(file, max(late - 1, 0))
            starts |= {early, late}
            early = file.seek(early) + len(file.readline())
        groups = []
        for start in sorted(starts):
            file.seek(start)
            if (group := _parse(file.readline())).get("completions"):
                groups.append(_abridge(group))
    return groups


def _line_start(file: BinaryIO, position: int) -> int:
    while position > 0:
        block = file.seek(max(0, position - (1 << 14)))
        if (newline := file.read(position - block).rfind(b"\n")) >= 0:
            return block + newline + 1
        position = block
    return 0


def _abridge(group: dict[str, Any]) -> dict[str, Any]:
    ranked = sorted(group["completions"], key=lambda c: (c.get("reward") is None, -(c.get("reward") or 0)))
    total = len(ranked)
    del ranked[MAX_COMPLETIONS // 2 : -(MAX_COMPLETIONS // 2)]
    completions = [_abridge_completion(completion) for completion in ranked]
    return {**group, "prompt": _text(group.get("prompt")), "completions": completions, "total": total}


def _abridge_completion(completion: dict[str, Any]) -> dict[str, Any]:
    shown = completion | {name: _text(completion[name]) for name in ("prompt", "failure") if name in completion}
    shown["extra"] = {name: _text(value, 200) for name, value in (completion.get("extra") or {}).items()}
    if turns := completion.get("turns"):
        return shown | {"text": "", "turns": _abridge_turns(turns)}
    return shown | {"text": _text(completion.get("text"))}


def _abridge_turns(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    limit = 2 * MAX_TEXT // min(len(turns), MAX_TURNS)
    if len(turns) > MAX_TURNS:
        gap = {"role": "", "text": f"[… {len(turns) - MAX_TURNS:,} of {len(turns):,} turns left out …]"}
        turns = [*turns[: MAX_TURNS // 2], gap, *turns[-(MAX_TURNS // 2) :]]
    return [turn | {"role": _text(turn.get("role"), 200), "text": _text(turn.get("text"), limit)} for turn in turns]


def _joined(content: Any) -> Any:
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return content
    return "\n".join("[picture]" if part.get("type") == "image" else _text(part.get("text", part)) for part in content)


def _text(value: Any, limit: int = MAX_TEXT) -> str:
    """Any logged value as text. A long one loses its middle, since the answer is usually at the end."""
    if isinstance(value, list) and value and all(isinstance(m, dict) and "role" in m for m in value):
        value = "\n".join(f"{m['role']}: {_text(_joined(m.get('content')))}" for m in value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[… {len(text) - limit:,} characters left out …]\n{text[-(limit // 2) :]}"
