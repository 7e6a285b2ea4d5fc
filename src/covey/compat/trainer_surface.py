"""The methods that scripts call on a trainer because transformers' Trainer has them. None takes part in a step."""

import functools
import json
import math
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey import keeping
from covey.arguments import listed
from covey.compat.overrides import NEVER_USED
from covey.config.common import TrainerConfig
from covey.run import files, hub
from covey.run.metrics import RunningMeans
from covey.run.run import Run
from covey.run.saving import save_text
from covey.run.snapshots import trainer_state_json
from covey.run.terminal import show_table
from covey.wiring.footprint import count_of


class TrainerSurface:
    """A base of every trainer."""

    args: TrainerConfig
    _run: Run

    if TYPE_CHECKING:

        def save_model(self, output_dir: str | Path | None = None) -> None: ...

    else:

        def __getattr__(self, name: str) -> Any:
            advice = f" In Covey, {NEVER_USED[name]}." if name in NEVER_USED else ""
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.{advice}")

    @property
    def _repository(self) -> str:
        assigned = vars(self).get("hub_model_id")
        named = self.args.hub_model_id if assigned == self._run.output.hub_model_id else assigned
        return named or self._output_dir.resolve().name

    @property
    def environments(self) -> list[Any] | None:
        """Under `environment_factory`, the instances of the latest rollout: one for each completion on this process."""
        return vars(self).get("environments", getattr(self._run.sampler.agent, "environments", None))

    @environments.setter
    def environments(self, own: Any) -> None:  # a subclass may have its own use for the word
        vars(self)["environments"] = own

    # Processes

    @functools.cached_property
    def accelerator(self) -> Any:
        """An `accelerate.Accelerator` for the same processes, for scripts that use its helpers."""
        from accelerate import Accelerator

        return Accelerator(cpu=self._run.world.device.type == "cpu")

    @property
    def is_fsdp_enabled(self) -> bool:
        return self._run.engine.name == "FSDP2"

    @property
    def is_deepspeed_enabled(self) -> bool:
        return self._run.engine.name.startswith("ZeRO")

    @property
    def is_in_train(self) -> bool:
        return self._run.open_folder is not None

    def is_world_process_zero(self) -> bool:
        return self._run.state.is_world_process_zero

    def is_local_process_zero(self) -> bool:
        return self._run.state.is_local_process_zero

    def end(self) -> None:
        """The last line of a script: it waits for the other processes, and leaves their group."""
        self._run.world.leave()

    # Callbacks

    @property
    def control(self) -> Any:
        return self._run.callbacks.control

    @control.setter
    def control(self, control: Any) -> None:
        self._run.callbacks.control = control

    def add_callback(self, callback: Any) -> None:
        self._run.callbacks.handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        """Removes and returns that callback, or the first of that class. None if there is none."""
        return self._run.callbacks.handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.pop_callback(callback)

    # The optimizer

    def get_learning_rates(self) -> list[float]:
        return [group["lr"] for group in self._run.engine.optimizer.param_groups]

    def get_num_trainable_parameters(self) -> int:
        return count_of(weight for name, weight in self._run.engine.trained.items() if name.startswith("policy."))

    # Logs

    @functools.cached_property
    def _metrics(self) -> dict[str, dict[str, list[float]]]:
        """Private in TRL, and used all the same: the mean of each list here joins the next log."""
        return {"train": defaultdict(list), "eval": defaultdict(list)}

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Sends a line to the history, the run folder and the callbacks. Covey's own lines come this way too."""
        prefix = "eval_" if any(name.startswith("eval_") for name in logs) else ""
        noted = RunningMeans()
        by_mode = [lists for lists in self._metrics.values() if isinstance(lists, dict)]  # a subclass may have its own
        for lists in by_mode:
            for name, values in lists.items():
                for value in values:
                    noted.add({prefix + name: math.nan if value is None else float(value)})
            lists.clear()
        self._run.logbook.write(logs | noted.means())

    def _send_to_log(self, logs: dict[str, Any]) -> None:
        """`log` may be an override or a patch. It may also be a subclass's own list or printer, which loses no line."""
        logbook = self._run.logbook
        before = logbook.lines_written
        if callable(self.log):
            self.log(logs)
        code = getattr(self.log, "__code__", None)
        hands_on = code is not None and "super" in code.co_names  # so it may drop a line at will
        if not hands_on and logbook.lines_written == before:
            TrainerSurface.log(self, logs)

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        show_table(f"{split} metrics", ("metric", "value"), sorted(metrics.items()))

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        """Writes SPLIT_results.json in output_dir. combined: and adds them to all_results.json."""
        self._write(f"{split}_results.json", files.to_json(metrics, indent=2))
        if combined and self.is_world_process_zero():
            path = self._output_dir / "all_results.json"
            earlier = json.loads(path.read_bytes()) if path.exists() and keeping.is_ours(path.parent, path) else {}
            self._write(path.name, files.to_json(earlier | metrics, indent=2))

    def save_state(self) -> None:
        self._write("trainer_state.json", trainer_state_json(self._run))

    @property
    def _output_dir(self) -> Path:
        return self._run.open_folder.path if self._run.open_folder else Path(self.args.output_dir)

    def _write(self, name: str, text: str) -> None:
        if self.is_world_process_zero():
            save_text(self._output_dir, name, text)

    # The Hub

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Writes README.md in output_dir."""
        run = self._run
        card = hub.model_card(
            name=model_name or self._output_dir.resolve().name,
            algorithm=run.algorithm.name,
            base=run.model_name,
            dataset=dataset_name,
            tags=listed(tags) + listed(getattr(self, "_tag_names", None)),
            adapter=hasattr(run.engine.network.policy.model, "peft_config"),
            config=run.output.to_dict(),
            state=run.state,
            teachers=[each.source for each in run.measurer.teachers.by_name.values()] if run.measurer.teachers else [],
        )
        self._write("README.md", card)

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        token: str | None = None,
        *,
        blocking: bool = True,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> str:
        """Saves the model and its card, and uploads those alone. It waits for that, whatever `blocking` says.

        card: for `create_model_card`.
        """
        self.save_model()
        self.create_model_card(**card)
        self._run.callbacks.fire("on_push_begin")
        return self._upload(self._output_dir, commit_message, token=token, revision=revision, private=private)

    def _upload(self, folder: Path, message: str, whole_as: str | None = None, **chosen: Any) -> str:
        args = self.args
        options: dict[str, Any] = {
            "token": args.hub_token,
            "revision": args.hub_revision,
            "private": args.hub_private_repo,
        }
        options |= {name: value for name, value in chosen.items() if value is not None}
        repository = self._repository
        signals = self._run.signals
        with signals.interruptible() if signals.alone else nullcontext():
            upload = functools.partial(hub.upload, folder, repository, message, whole_as, **options)
            url = self._run.world.on_main_unaided(f"{repository} {self._run.step}", upload)
        return url or repository

    def _upload_checkpoint(self, folder: Path) -> None:
        strategy = self.args.hub_strategy if self.args.push_to_hub else "end"
        message = f"Step {self._run.step}"
        if strategy != "end":
            self._upload(folder, message)
        if strategy in ("checkpoint", "all_checkpoints"):
            self._upload(folder, message, whole_as="last-checkpoint" if strategy == "checkpoint" else folder.name)
