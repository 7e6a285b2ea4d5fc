"""What a reward function is given and gives back."""

from collections.abc import Callable, Sequence

from covey.trace import Message

Text = str | list[Message]  # a prompt or a completion
Reward = Callable[..., Sequence[float | None]]

NOT_COLUMNS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


def answer_text(completion: Text) -> str:
    """The completion itself, or its last assistant message."""
    if isinstance(completion, str):
        return completion
    return next((m.get("content") or "" for m in reversed(completion) if m.get("role") == "assistant"), "")


def first_text(completion: Text) -> str:
    """The completion itself, or its first message, which is what TRL's rewards read."""
    return completion if isinstance(completion, str) else completion[0].get("content") or ""
