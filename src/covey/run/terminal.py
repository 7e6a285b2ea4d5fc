"""The progress bar, and tables."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from covey.console import is_main_process, log, printable
from covey.run.transcripts import joined, text_of


def show_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Any]], lines: bool = False) -> None:
    def cell(value: Any) -> Text:
        return Text(f"{value:.4g}" if isinstance(value, float) else printable(str(value)))

    table = Table(title=cell(title), show_lines=lines)
    for column in columns:
        table.add_column(cell(column), overflow="fold")
    for row in rows:
        table.add_row(*map(cell, row))
    if is_main_process():
        with tqdm.external_write_mode():
            Console(file=sys.stdout).print(table)


def completion_rows(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {"prompt": row.get("prompt", group["prompt"]), "completion": row["text"], "score": row["reward"]}
        | {name: row[name] for name in ("turns", "failure") if name in row}
        for group in records
        for row in group["completions"]
    ]


def show_completions(title: str, rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> tuple[str, str, Any]:
        prompt = row["prompt"]
        if not isinstance(prompt, str):
            prompt = "\n".join(f"{message['role']}: {text_of(message)}" for message in prompt)
        completion = _abridged("\n".join(map(_turn_line, row.get("turns", ()))) or row["completion"])
        if "failure" in row:
            return _abridged(prompt), f"{completion}\n[failed: {_abridged(row['failure'])}]".lstrip(), "failed"
        return _abridged(prompt), completion, row["score"]

    shown = 2 if all(_is_missing(row["score"]) and "failure" not in row for row in rows) else 3
    show_table(title, ("prompt", "completion", "score")[:shown], (cells(row)[:shown] for row in rows), lines=True)


def _is_missing(score: float | None) -> bool:
    return score is None or math.isnan(score)


def _turn_line(turn: dict[str, Any]) -> str:
    reward = f" ({turn['reward']:+.3g})" if turn["reward"] else ""
    return f"{turn['role']}{reward}: {joined(turn.get('reasoning', ''), turn['text'], turn.get('calls', ()))}"


def _abridged(text: str) -> str:
    return text if len(text) <= 600 else f"{text[:300]} [...] {text[-300:]}"


class ProgressBar:
    """Without a bar, each log is a line."""

    def __init__(self, start: int, total: int, enabled: bool) -> None:
        self.enabled = enabled
        self.bar = tqdm(
            initial=start, total=total, desc="Training", unit="step", disable=not enabled, dynamic_ncols=True
        )

    def step(self, metrics: dict[str, float]) -> None:
        if shown := {name: f"{metrics[name]:.3g}" for name in ("reward", "divergence") if name in metrics}:
            self.bar.set_postfix(shown, refresh=False)
        self.bar.update()

    def logged(self, line: dict[str, float]) -> None:
        if not self.enabled:
            names = ("reward", "divergence", "kl", "entropy", "loss")
            shown = [f"{name} {line[name]:.4g}" for name in names if name in line]
            log.info(f"Step {line['step']}: {', '.join(shown)}")

    def close(self) -> None:
        self.bar.close()
