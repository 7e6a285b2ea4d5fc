"""The run folder: who may write in it, and its logs. Only the main process uses this."""

import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from covey.console import log
from covey.errors import UsageError
from covey.report.folder import FORMAT_VERSION
from covey.run import files
from covey.run.checkpoints import checkpoints_in, is_final, step_of

_LOGS = ("run.json", "metrics.jsonl", "completions.jsonl", "report.html")
_MODEL = ("*.safetensors", "*.safetensors.index.json", "config.json", "adapter_config.json", "generation_config.json")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def versions() -> dict[str, str]:
    names = ("covey", "torch", "transformers", "accelerate", "peft", "numpy")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


class RunFolder:
    """output_dir: its lock, its logs, and the subfolders to which earlier work is moved."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def holds_a_run(self) -> bool:
        """One that got as far as a logged step, a checkpoint or a model."""
        logged = any(step for _, step in _whole_lines(self.path / "metrics.jsonl"))
        return logged or bool(checkpoints_in(self.path)) or any(self.path.glob("*.safetensors"))

    def refuse_if_taken(self, model: str) -> None:
        """A finished run may be set aside unasked. One that could go on may not, nor a model that is no run's."""
        if not self.holds_a_run():
            return
        held = None
        if not (self.path / "run.json").exists():
            held = "a model"
        elif model and Path(model).resolve() in (self.path.resolve(), *checkpoints_in(self.path.resolve())):
            held = "the model that this run starts from"
        elif (saved := checkpoints_in(self.path)) and not is_final(saved[-1]):
            held = "an unfinished run, which resume_from_checkpoint=True goes on with"
        if held:
            raise UsageError(
                f"{self.path} already holds {held}. Choose another output_dir, or set overwrite_output_dir=True to "
                "move it to a subfolder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise UsageError(f"Another run is writing to {self.path}. Choose another output_dir.") from error
        except OSError as error:
            raise UsageError(f"Cannot write to output_dir {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def _new_previous(self) -> Path:
        folder = next(path for n in itertools.count(1) if not (path := self.path / f"previous-{n}").exists())
        folder.mkdir()
        return folder

    def set_aside(self) -> None:
        """Moves the run that is here to previous-N/."""
        if self.holds_a_run():
            folder = self._new_previous()
            named = {path for pattern in (*_LOGS, *_MODEL, *_TOKENIZER) for path in self.path.glob(pattern)}
            for path in (*named, *checkpoints_in(self.path)):
                path.rename(folder / path.name)
            log.warning(f"The earlier run in {self.path} was moved to {folder}.")

    def rewind(self, step: int, history: list[dict[str, Any]]) -> None:
        """Makes the logs end where a checkpoint does. If the run had got further, that part goes to previous-N/."""
        metrics = self.path / "metrics.jsonl"
        completions = self.path / "completions.jsonl"
        later = [path for path in checkpoints_in(self.path) if step_of(path) > step]
        if later or sum(1 for _ in _whole_lines(metrics)) > len(history):
            folder = self._new_previous()
            for path in later:
                path.rename(folder / path.name)
            for path in filter(Path.exists, (metrics, self.path / "run.json")):
                shutil.copy(path, folder)
            files.replace(folder / completions.name, (line for line, at in _whole_lines(completions) if at > step))
            log.info(f"What the run did after step {step} is kept in {folder}.")
        files.replace(completions, (line for line, at in _whole_lines(completions) if at <= step))
        files.replace(metrics, (files.to_json(line) + "\n" for line in history))

    def describe(self, algorithm: str, model: str, config: dict[str, Any]) -> None:
        run = {"format_version": FORMAT_VERSION, "algorithm": algorithm, "model": model, "config": config}
        files.replace(self.path / "run.json", [files.to_json(run | {"versions": versions()}, indent=2), "\n"])
        for name in ("metrics.jsonl", "completions.jsonl"):
            (self.path / name).touch()

    def write(self, metrics: dict[str, Any], split: str, groups: list[dict[str, Any]]) -> None:
        files.append(self.path / "completions.jsonl", ({"step": metrics["step"], "split": split} | g for g in groups))
        files.append(self.path / "metrics.jsonl", [metrics])


def _whole_lines(path: Path) -> Iterator[tuple[str, int]]:
    """Each line with its step, but for one that a kill tore."""
    if path.exists():
        with path.open(encoding="utf-8", errors="replace") as file:
            for line in file:
                try:
                    if line.endswith("\n"):
                        yield line, json.loads(line)["step"]
                except (ValueError, KeyError, TypeError):
                    continue
