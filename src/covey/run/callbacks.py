"""Users' callbacks, as transformers defines them."""

import json
from collections import defaultdict
from typing import Any

from transformers import EarlyStoppingCallback, TrainerState
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, ExportableState, TrainerControl

from covey.config.common import Output
from covey.console import log, warn_once
from covey.models.overrides import overridden
from covey.parallel.world import World

_FLAGS = ("should_log", "should_evaluate", "should_save", "should_epoch_stop", "should_training_stop")


def best_metric_of(output: Output) -> tuple[str | None, bool | None]:
    """The metric that ranks checkpoints, if any does, and whether more of it is better."""
    wants_best = output.load_best_model_at_end or output.save_strategy == "best"
    main = "reward" if output._learns_from_rewards else "loss"
    name = output.metric_for_best_model or (main if wants_best else None)
    if name is None or output.greater_is_better is not None:
        return name, output.greater_is_better
    return name, not name.endswith(("loss", "divergence", "/jsd") if output._has_teacher else "loss")


class Callbacks:
    """Tells them of events, and holds what they ask for. The first is transformers' own, which says what is due.

    config: the user's own object, which they may edit.
    """

    def __init__(
        self, callbacks: list[Any], config: Any, state: TrainerState, model: Any, tokenizer: Any, optimizer: Any
    ) -> None:
        self.handler = CallbackHandler([DefaultFlowCallback(), *callbacks], model, tokenizer, optimizer, None)
        self.config = config
        self.state = state
        self.control = TrainerControl()
        self._said: set[str] = set()

    def fire(self, event: str, *arguments: Any) -> None:
        name, greater_is_better = best_metric_of(self.config)
        with (  # EarlyStoppingCallback reads these two, and takes None to mean that less is better
            overridden("metric_for_best_model", [(self.config, name)] if name else []),
            overridden("greater_is_better", [(self.config, greater_is_better)] if name else []),
        ):
            self.control = getattr(self.handler, event)(self.config, self.state, self.control, *arguments)

    def agree(self, world: World) -> None:
        """What a callback has asked for on one process then holds for all."""
        for raised in world.gather([flag for flag in _FLAGS if getattr(self.control, flag)]):
            vars(self.control).update(dict.fromkeys(raised, True))

    def names(self) -> list[str]:
        """Of those that may steer the run, as transformers' own trackers and printers do not."""
        classes = [type(callback) for callback in self.handler.callbacks]
        return [
            cls.__name__ for cls in classes if cls is EarlyStoppingCallback or "transformers." not in cls.__module__
        ]

    def _exporting(self) -> dict[str, list[Any]]:
        by_class = defaultdict(list)
        for callback in self.handler.callbacks:
            if isinstance(callback, ExportableState):
                by_class[type(callback).__name__].append(callback)
        return by_class

    def exported(self) -> dict[str, list[Any]]:
        """By class, the state of each callback that has one to export."""
        states = {}
        for name, callbacks in self._exporting().items():
            try:
                states[name] = json.loads(json.dumps([callback.state() for callback in callbacks]))
            except Exception as error:  # no callback's state is worth the checkpoint
                warn_once(self._said, name, f"The state of {name} is not saved, as it cannot be made JSON: {error!r}")
        return states

    def restore(self, states: dict[str, list[Any]], with_args: bool) -> None:
        """Into the user's own objects. with_args: also what they were made with, which the script may have changed."""
        now = self.exported()
        for name, callbacks in self._exporting().items():
            for callback, then, present in zip(callbacks, states.get(name, ()), now.get(name, ()), strict=False):
                if with_args:
                    vars(callback).update(vars(type(callback).from_state(then)))
                elif then.get("args") != present.get("args"):
                    log.warning(
                        f"{name} had the args {then.get('args')}, and goes on with {present.get('args')}. "
                        "restore_callback_states_from_checkpoint=True brings those back too."
                    )
                for attribute, value in then.get("attributes", {}).items():
                    setattr(callback, attribute, value)
