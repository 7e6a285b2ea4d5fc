"""The records that pass between the stages of the loop."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass
class Prompt:
    """One dataset row, ready to be sampled from."""

    ids: list[int]
    content: str | list[Message]  # what reward functions get as `prompts`
    columns: dict[str, Any] = field(default_factory=dict)  # the row's other columns
