"""The trackers that `report_to` names, which are transformers' callbacks, and their table of completions."""

import importlib
import os
from typing import Any

from transformers.integrations import TensorBoardCallback, get_reporting_integration_callbacks

from covey.errors import UsageError
from covey.run import files

_WITH_TABLES = {"WandbCallback": "wandb", "TrackioCallback": "trackio"}


def trackers(names: list[str], logging_dir: str | None) -> list[Any]:
    if "wandb" in names and os.environ.get("WANDB_LOG_MODEL", "false").lower() != "false":
        raise UsageError("WANDB_LOG_MODEL needs transformers' Trainer. Unset it, and log the folder in on_save.")
    try:
        made = [tracker() for name in names if name != "none" for tracker in get_reporting_integration_callbacks(name)]
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"report_to: {error}") from error
    for tracker in made:
        if logging_dir and isinstance(tracker, TensorBoardCallback):
            tracker.logging_dir = logging_dir
    return made


def log_completions(callbacks: list[Any], step: int, groups: list[dict[str, Any]], one_per_prompt: bool) -> None:
    """To each of the callbacks that is a tracker with tables."""
    classes = {cls.__name__ for callback in callbacks for cls in type(callback).__mro__}
    for name in sorted(classes & _WITH_TABLES.keys()):
        import pandas

        rows = [
            {"step": step, "prompt": _cell(group["prompt"]), "completion": row["text"]}
            | row["rewards"]
            | {column: _cell(value) for column, value in row["extra"].items()}
            | {"advantage": row["advantage"]}
            for group in groups
            for row in group["completions"][: 1 if one_per_prompt else None]
        ]
        tracker = importlib.import_module(_WITH_TABLES[name])
        tracker.log({"completions": tracker.Table(dataframe=pandas.DataFrame(rows))})


def _cell(value: Any) -> str:
    """Text, since a table refuses a column of mixed types."""
    return value if isinstance(value, str) else files.to_json(value, ascii_only=False)
