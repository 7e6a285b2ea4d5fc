"""The trackers that `report_to` names, which are transformers' callbacks, and their table of completions."""

import importlib
import numbers
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.integrations import TensorBoardCallback, WandbCallback, get_reporting_integration_callbacks

from covey.errors import UsageError
from covey.models.overrides import overridden
from covey.parallel.world import World
from covey.run import files

_WITH_TABLES = {"WandbCallback": "wandb", "TrackioCallback": "trackio"}


def trackers(names: list[str], logging_dir: str | None) -> list[Any]:
    try:
        made = [tracker() for name in names if name != "none" for tracker in get_reporting_integration_callbacks(name)]
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"report_to: {error}") from error
    for tracker in made:
        if logging_dir and isinstance(tracker, TensorBoardCallback):
            tracker.logging_dir = logging_dir
    return made


def _logging_the_model(callbacks: list[Any]) -> list[Any]:
    """Those that WANDB_LOG_MODEL has told to."""
    return [each for each in callbacks if isinstance(each, WandbCallback) and each._log_model.is_enabled]


@contextmanager
def final_model_withheld(callbacks: list[Any]) -> Iterator[None]:
    """For `on_train_end`, where the callback would build a Trainer of transformers to save the model with."""
    with overridden("_log_model", [(each, type(each._log_model)("false")) for each in _logging_the_model(callbacks)]):
        yield


def log_final_model(callbacks: list[Any], world: World, config: Any, write: Callable[[Path], None]) -> None:
    """Under the name and the alias that the callback would give it. write: which every process must call."""
    if not world.max(bool(_logging_the_model(callbacks))):
        return
    import wandb

    def log(folder: str) -> None:
        if (run := wandb.run) is None:  # a callback has finished it
            return
        figures = {name: x for name, x in dict(run.summary).items() if isinstance(x, numbers.Number) and name[0] != "_"}
        name = run.id if config.run_name in (None, config.output_dir) else run.name
        artifact = wandb.Artifact(f"model-{name}", type="model", metadata=figures | {"final_model": True})
        artifact.add_dir(folder)
        run.log_artifact(artifact, aliases=["final_model"])

    with tempfile.TemporaryDirectory() as folder:  # output_dir also holds prompts and checkpoints
        write(Path(folder))
        world.on_main(lambda: log(folder))


def log_completions(callbacks: list[Any], step: int, groups: list[dict[str, Any]], one_per_prompt: bool) -> None:
    """To each of the callbacks that is a tracker with tables."""
    classes = {cls.__name__ for callback in callbacks for cls in type(callback).__mro__}
    for name in sorted(classes & _WITH_TABLES.keys()):
        import pandas

        rows = [
            {"step": step, "prompt": _cell(row.get("prompt", group["prompt"])), "completion": row["text"]}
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
