"""Users' callbacks and trackers, as transformers defines them."""

from typing import Any

from transformers import TrainerState
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerControl

from covey.errors import UsageError
from covey.parallel.world import World

_FLAGS = ("should_log", "should_evaluate", "should_save", "should_training_stop")


def trackers(names: list[str]) -> list[Any]:
    try:
        return [tracker() for name in names if name != "none" for tracker in get_reporting_integration_callbacks(name)]
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"report_to: {error}") from error


class Callbacks:
    """Tells them of events, and holds what they ask for. The first is transformers' own, which says what is due.

    config: only handed on to them.
    """

    def __init__(
        self, callbacks: list[Any], config: Any, state: TrainerState, model: Any, tokenizer: Any, optimizer: Any
    ) -> None:
        self.handler = CallbackHandler([DefaultFlowCallback(), *callbacks], model, tokenizer, optimizer, None)
        self.config = config
        self.state = state
        self.control = TrainerControl()

    def fire(self, event: str, *arguments: Any) -> None:
        self.control = getattr(self.handler, event)(self.config, self.state, self.control, *arguments)

    def agree(self, world: World) -> None:
        """What a callback has asked for on one process then holds for all."""
        for raised in world.gather([flag for flag in _FLAGS if getattr(self.control, flag)]):
            vars(self.control).update(dict.fromkeys(raised, True))
