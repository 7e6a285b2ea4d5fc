"""The records that pass between the stages of the loop."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Score = float | list[float] | None  # for the completion, for each of its tokens, or none


@dataclass
class Prompt:
    """One dataset row, ready to be sampled from."""

    ids: list[int]
    content: str | list[Message]  # what reward functions get as `prompts`
    columns: dict[str, Any] = field(default_factory=dict)  # the row's other columns


@dataclass
class Completion:
    """What followed a prompt. The lists have one entry per token, and the ids are never decoded and encoded again."""

    ids: list[int] = field(default_factory=list)
    written: list[bool] = field(default_factory=list)  # by the policy, not by a tool or an environment
    logprobs: list[float] = field(default_factory=list)  # the sampler's; empty if it gave none
    entropy: list[float] = field(default_factory=list)  # likewise
    finished: bool = False  # it ended by itself, not at a length limit
    text: str = ""
    messages: list[Message] = field(default_factory=list)  # the turns of a multi-turn chat
    columns: dict[str, Any] = field(default_factory=dict)  # passed on to reward functions
    counts: dict[str, float] = field(default_factory=dict)  # logged as means over completions
    environment_reward: float | None = None
    rewards: dict[str, Score] = field(default_factory=dict)  # by function
    extra: dict[str, Any] = field(default_factory=dict)  # what reward functions logged about it

    def as_messages(self) -> list[Message]:
        return self.messages or [{"role": "assistant", "content": self.text}]

    def add_turn(self, ids: list[int], logprobs: Sequence[float] = (), entropy: Sequence[float] = ()) -> None:
        self.ids += ids
        self.written += [True] * len(ids)
        self.logprobs += logprobs
        self.entropy += entropy

    def add_reply(self, ids: list[int]) -> None:
        self.ids += ids
        self.written += [False] * len(ids)
        for known in (self.logprobs, self.entropy):
            known += [0.0] * len(ids) if known else []


@dataclass
class Group:
    prompt: Prompt
    completions: list[Completion]


@dataclass
class Rollouts:
    """Groups of one size. A row is one completion, counted through the groups in order."""

    groups: list[Group]

    @property
    def group_size(self) -> int:
        return len(self.groups[0].completions)

    @property
    def completions(self) -> list[Completion]:
        return [completion for group in self.groups for completion in group.completions]

    @property
    def prompts(self) -> list[Prompt]:
        """One per row."""
        return [group.prompt for group in self.groups for _ in group.completions]
