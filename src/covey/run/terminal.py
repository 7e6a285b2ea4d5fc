"""The progress bar, and tables."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from covey.console import is_main_process, log, printable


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
        {"prompt": group["prompt"], "completion": row["text"], "score": row["reward"]}
        for group in records
        for row in group["completions"]
    ]


def show_completions(title: str, rows: list[dict[str, Any]]) -> None:
    def shown(text: Any) -> str:
        text = text if isinstance(text, str) else "\n".join(f"{turn['role']}: {turn.get('content')}" for turn in text)
        return text if len(text) <= 600 else f"{text[:300]} [...] {text[-300:]}"

    cells = ((shown(row["prompt"]), shown(row["completion"]), row["score"]) for row in rows)
    show_table(title, ("prompt", "completion", "score"), cells, lines=True)


class ProgressBar:
    """Without a bar, each log is a line."""

    def __init__(self, start: int, total: int, enabled: bool) -> None:
        self.enabled = enabled
        self.bar = tqdm(
            initial=start, total=total, desc="Training", unit="step", disable=not enabled, dynamic_ncols=True
        )

    def step(self, metrics: dict[str, float]) -> None:
        if "reward" in metrics:
            self.bar.set_postfix(reward=f"{metrics['reward']:.3g}", refresh=False)
        self.bar.update()

    def logged(self, line: dict[str, float]) -> None:
        if not self.enabled:
            shown = [f"{name} {line[name]:.4g}" for name in ("reward", "kl", "entropy", "loss") if name in line]
            log.info(f"Step {line['step']}: {', '.join(shown)}")

    def close(self) -> None:
        self.bar.close()
