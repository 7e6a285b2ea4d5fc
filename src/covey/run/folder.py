"""The run folder: who may write in it, and its logs. Only the main process uses this."""

import functools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from covey import keeping
from covey.checkpoint_names import checkpoints_in, named_as_checkpoints, step_of
from covey.console import log
from covey.errors import UsageError
from covey.parallel.world import World
from covey.report.folder import FORMAT_VERSION
from covey.report.thumbnails import FILE as THUMBNAILS
from covey.run import files, thumbnails
from covey.run.checkpoints import digest_of, digests_in, is_final
from covey.run.model_files import model_files, weight_files

_LOGS = ("run.json", "metrics.jsonl", "completions.jsonl", THUMBNAILS, "report.html")
_RESULTS = ("README.md", "trainer_state.json", "*_results.json")  # which a script may have asked for
_LOCK = ".lock"


@functools.cache
def versions() -> dict[str, str]:
    names = ("covey", "torch", "transformers", "accelerate", "peft", "numpy")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


class RunFolder:
    """output_dir: its lock, its logs, and the subfolders to which earlier work is moved."""

    def __init__(self, path: Path) -> None:
        self.working_directory = Path.cwd()  # which a reward may leave, to run an answer in a sandbox
        self.path = self.working_directory / path
        self.came_with_its_model = False  # the run had ended before this process opened it
        self._stamp: list[int] | None = None  # of run.json, when it was last known to be this run's

    def take_over(self) -> None:
        self._stamp = keeping.stamp_of(self.path / "run.json")

    def is_still_ours(self) -> bool:
        """Whether no other run has begun here since this one did."""
        return (self.path / "run.json").exists() and keeping.stamp_of(self.path / "run.json") == self._stamp

    def is_a_runs(self) -> bool:
        """Whether its run.json is Covey's, and so its logs are."""
        return {"format_version", "algorithm", "config"} <= self._description().keys()

    def _description(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / "run.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def holds_a_run(self) -> bool:
        """One that got as far as a logged step, a checkpoint or a model."""
        logged = self.is_a_runs() and any(step for _, step in _whole_lines(self.path / "metrics.jsonl"))
        return logged or bool(named_as_checkpoints(self.path) or weight_files(self.path))

    def holds_model(self, model: str) -> bool:
        folder = self.path.resolve()
        return bool(model) and Path(model).resolve() in (folder, *named_as_checkpoints(folder))

    def ended_at(self) -> int | None:
        """The step of its final model. A model that is here without one is from before the run was lengthened."""
        return self._description().get("ended_at") if weight_files(self.path) else None

    def refuse_if_taken(self, model: str) -> None:
        """A finished run may be set aside unasked. One that could go on may not, nor a model that is no run's."""
        if not self.holds_a_run():
            return
        held = None
        if not self.is_a_runs():
            held = "a model"
        elif self.holds_model(model):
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
        lock = FileLock(self.path / _LOCK, timeout=0)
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

    @contextmanager
    def borrowed(self, world: World, held: "RunFolder | None") -> Iterator[None]:
        """Locked, if it is any run's folder but the one that is held already. Every process must enter it."""
        with ExitStack() as stack:

            def lock() -> None:
                if (self.path / _LOCK).exists() and not (held and held.path.samefile(self.path)):
                    stack.enter_context(self.locked())

            world.on_main(lock)
            yield

    def set_aside(self) -> None:
        """Moves the run that is here to previous-N/."""
        if self.holds_a_run():
            previous = keeping.new_previous(self.path)
            beside = (path for pattern in (*_LOGS, *_RESULTS) for path in self.path.glob(pattern))
            ours = [path for path in beside if path.name in _LOGS or keeping.is_ours(self.path, path)]
            keeping.move_into(previous, [*ours, *model_files(self.path), *named_as_checkpoints(self.path)])
            log.warning(f"The earlier run in {self.path} was moved to {previous}.")

    def move_foreign_logs(self) -> None:
        if not self.is_a_runs():
            keeping.move_aside(self.path, [path for name in _LOGS if os.path.lexists(path := self.path / name)])

    def rewind(self, step: int, history: list[dict[str, Any]], checkpoint: Path | None) -> None:
        """Makes the folder stand as it did at a step. Whatever the run did later goes to previous-N/.

        checkpoint: that step's, if the run resumes from one in this folder.
        """
        metrics = self.path / "metrics.jsonl"
        completions = self.path / "completions.jsonl"
        later = [path for path in named_as_checkpoints(self.path) if step_of(path) > step]
        if checkpoint is not None and not self._adopt_model_of(checkpoint):
            later += model_files(self.path)
        if later or sum(1 for _ in _whole_lines(metrics)) > len(history):
            previous = keeping.new_previous(self.path)
            keeping.move_into(previous, later)
            for path in filter(Path.exists, (metrics, self.path / "run.json", self.path / THUMBNAILS)):
                shutil.copy(path, previous)
            files.replace(previous / completions.name, (line for line, at in _whole_lines(completions) if at > step))
            log.info(f"What the run did after step {step} is kept in {previous}.")
        files.replace(completions, (line for line, at in _whole_lines(completions) if at <= step))
        files.replace(metrics, (files.to_json(line) + "\n" for line in history))

    def _adopt_model_of(self, checkpoint: Path) -> bool:
        """Whether the model here, if any, only repeats the checkpoint's, so that the next may take its place."""
        digests = digests_in(checkpoint)
        copies = [path for path in model_files(self.path) if digest_of(path) == digests.get(path.name)]
        if not set(weight_files(self.path)) <= set(copies):
            return False
        keeping.note_as_ours(self.path, [path for path in copies if not path.is_symlink()])
        return True

    def describe(self, **entries: Any) -> None:
        run = {"format_version": FORMAT_VERSION, **entries, "versions": versions()}
        run = json.loads(files.to_json(run, strict=False), parse_constant=str)  # JSON has no Infinity, so it is text
        files.replace(self.path / "run.json", [files.to_json(run, indent=2), "\n"])
        self.take_over()

    def write_completions(self, step: int, split: str, groups: list[dict[str, Any]]) -> None:
        named = thumbnails.filed(groups, self.path)
        files.append(self.path / "completions.jsonl", ({"step": step, "split": split} | group for group in named))

    def write_metrics(self, line: dict[str, Any]) -> None:
        files.append(self.path / "metrics.jsonl", [line])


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
