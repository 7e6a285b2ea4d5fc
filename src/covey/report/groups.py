"""The few groups of completions.jsonl that a page shows, cut to a bounded size."""

import itertools
import json
from pathlib import Path
from typing import Any, BinaryIO

from covey.report.folder import parse

MAX_TEXT = 3000  # characters shown of one prompt or completion
MAX_COMPLETIONS = 16  # shown of one group
MAX_TURNS = 20  # shown of one episode
MAX_CALLS = 8  # shown of one turn
_AT_EACH_END = 4  # groups
_BETWEEN = 8


def sample_groups(folder: Path) -> list[dict[str, Any]]:
    """The first and last groups of completions.jsonl and some evenly between, found by seeking."""
    path = folder / "completions.jsonl"
    if not path.exists():
        return []
    size = path.stat().st_size
    with path.open("rb") as file:
        starts = {_line_start(file, size * i // (_BETWEEN + 1)) for i in range(1, _BETWEEN + 1)}
        early = 0
        late = size
        for _ in range(_AT_EACH_END):
            late = _line_start(file, max(late - 1, 0))
            starts |= {early, late}
            early = file.seek(early) + len(file.readline())
        groups = []
        for start in sorted(starts):
            file.seek(start)
            if (group := parse(file.readline())).get("completions"):
                groups.append(_abridge(group) | {"at": start})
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
    shown = completion | {
        name: _text(completion[name]) for name in ("prompt", "failure", "ending") if name in completion
    }
    shown["extra"] = {name: _text(value, 200) for name, value in (completion.get("extra") or {}).items()}
    if turns := completion.get("turns"):
        return shown | {"text": "", "turns": _abridge_turns(turns)}
    return shown | {"text": _text(completion.get("text"))}


def _abridge_turns(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    limit = 2 * MAX_TEXT // min(len(turns), MAX_TURNS)
    branches = itertools.accumulate(("follows" in turn for turn in turns), initial=1)
    numbered: list[dict[str, Any]] = [
        turn | {"number": number, "branch": branch}
        for number, (turn, branch) in enumerate(zip(turns, list(branches)[1:], strict=True), 1)
    ]
    if len(turns) > MAX_TURNS:
        gap = {"role": "", "text": f"[… {len(turns) - MAX_TURNS:,} of {len(turns):,} turns left out …]"}
        numbered = [*numbered[: MAX_TURNS // 2], gap, *numbered[-(MAX_TURNS // 2) :]]
    return [_abridge_turn(turn, limit) for turn in numbered]


def _abridge_turn(turn: dict[str, Any], limit: int) -> dict[str, Any]:
    shown: dict[str, Any] = turn | {name: _text(turn[name], 200) for name in ("role", "name") if name in turn}
    shown |= {name: _text(turn[name], limit) for name in ("text", "reasoning") if name in turn}
    if calls := turn.get("calls"):
        shown["calls"] = [_text(call, max(200, limit // len(calls))) for call in calls[:MAX_CALLS]]
        if len(calls) > MAX_CALLS:
            shown["calls"].append(f"[… {len(calls) - MAX_CALLS:,} more calls …]")
    return shown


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
