"""The records of a rollout. None changes once it is made: each stage of the loop returns new ones."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

Message = dict[str, Any]
Score = float | list[float] | None  # for the completion, for each of its tokens, or none
Ids = tuple[int, ...]

TEACHER_COLUMN = "teacher_id"  # picks a row's teacher, where there are several
LONE = ""  # the name of a teacher that is in no dict


@dataclass(frozen=True)
class Prompt:
    """One dataset row, ready to be sampled from."""

    ids: list[int]
    content: str | list[Message]  # what reward functions get as `prompts`
    columns: dict[str, Any] = field(default_factory=dict)  # the row's other columns

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.content, str)


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of tokens by one author, after those of its parent. Ids are never decoded and encoded again."""

    ids: Ids
    parent: "Segment | None" = field(default=None, repr=False)
    by_policy: bool = False  # if not, it is a prompt or a reply: context, with no loss
    logprobs: tuple[float, ...] | None = None  # the generator's, if it gave any
    entropy: tuple[float, ...] | None = None

    def path(self) -> Ids:
        """Every token from the root to the end of this segment."""
        lineage = [self]
        while (parent := lineage[-1].parent) is not None:
            lineage.append(parent)
        return tuple(token for segment in reversed(lineage) for token in segment.ids)


@dataclass(frozen=True)
class Branch:
    """A path from a root to a leaf of a trace. The tokens from `start` on are those that it adds to the trace."""

    ids: Ids
    start: int


@dataclass(frozen=True)
class Turn:
    """One message of an episode, with the reward that the environment gave for it."""

    message: Message
    reward: float | None = None
    end: int | None = None  # of a turn by the policy: how many of the trace's tokens come up to its last
    chat: list[Message] | None = None  # that it answers, if an agent made that up in its own way


class Ending(Enum):
    """Why an episode of several turns ended, in the words of the log."""

    DONE = "The environment said that the game was over."
    NO_CALL = "The policy called no tool."
    UNREADABLE_CALL = "The policy's tool call could not be read."
    RETURNED = "The agent returned."
    MOST_TURNS = "It had all the replies that max_tool_calling_iterations allows."
    LENGTH = "It was cut off by max_completion_length, or by the end of the model's context."
    TURN_LENGTH = "The turn was cut off by max_turn_length."
    NO_ROOM = "The reply was too long for what was left of max_completion_length, or of the model's context."
    REFUSED = "The agent's next call was refused: it had met a limit on its tokens, its calls or its context."


class Lease(Protocol):
    """An episode's hold on its environment, which lasts until the reward functions have seen that."""

    @property
    def environment(self) -> Any: ...

    def end(self) -> Future[None]:
        """Closes the environment, or frees it for another episode. It is called once, from any thread.

        It does not block. The future always comes to an end, and holds no error.
        """


@dataclass(frozen=True)
class Trace:
    """One episode: all that followed a prompt, and how it ended. A single turn is the case with one segment.

    Each segment usually continues the one before. One that has another parent, or none, starts a branch, as when an
    agent rewrites its history. Whatever is per token follows the segments in order.
    """

    segments: tuple[Segment, ...]
    text: str
    finished: bool  # it ended by itself, not at a length limit
    turns: tuple[Turn, ...] = ()  # of a multi-turn episode
    columns: Mapping[str, Any] = field(default_factory=dict)  # passed on to reward functions
    counts: Mapping[str, float] = field(default_factory=dict)  # logged as means over episodes
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # its own, by name, beside those of its turns
    content: str | list[Message] | None = None  # of its prompt, if that is not its group's
    failure: str | None = None  # the cause, if it failed. It is then neither scored nor trained on
    ending: Ending | None = None  # if it is known
    lease: Lease | None = None  # only on the process that played it

    @property
    def ids(self) -> list[int]:
        return [token for segment in self.segments for token in segment.ids]

    @property
    def by_policy(self) -> list[bool]:
        return [segment.by_policy for segment in self.segments for _ in segment.ids]

    @property
    def length(self) -> int:
        return sum(len(segment.ids) for segment in self.segments)

    @property
    def policy_length(self) -> int:
        return sum(len(segment.ids) for segment in self.segments if segment.by_policy)

    @property
    def logprobs(self) -> list[float] | None:
        return self._per_token([segment.logprobs for segment in self.segments])

    @property
    def entropy(self) -> list[float] | None:
        return self._per_token([segment.entropy for segment in self.segments])

    @property
    def environment_reward(self) -> float | None:
        rewards = [turn.reward for turn in self.turns if turn.reward is not None]
        return sum(rewards) if rewards else None

    def messages(self) -> list[Message]:
        return [turn.message for turn in self.turns] or [{"role": "assistant", "content": self.text}]

    def branches(self) -> tuple[Branch, ...]:
        runs: list[list[Segment]] = []
        for segment in self.segments:
            if runs and segment.parent is runs[-1][-1]:
                runs[-1].append(segment)
            else:
                runs.append([segment])
        branches = []
        for run in runs:
            ids = run[-1].path()
            branches.append(Branch(ids, start=len(ids) - sum(len(segment.ids) for segment in run)))
        return tuple(branches)

    def _per_token(self, parts: list[tuple[float, ...] | None]) -> list[float] | None:
        """0 on replies. None unless every segment by the policy has its part."""
        values: list[float] = []
        for segment, part in zip(self.segments, parts, strict=True):
            if part is None and segment.by_policy:
                return None
            values += part or [0.0] * len(segment.ids)
        return values


@dataclass(frozen=True)
class Group:
    """A prompt and its episodes, which are each other's siblings."""

    prompt: Prompt
    traces: tuple[Trace, ...]
    player: int | None = field(default=None, kw_only=True)  # the process that sampled it, and has its environments


class FailedScore(float):
    """What a judge gives for a completion that it failed on. To other callers it is NaN."""

    cause: str

    def __new__(cls, cause: str) -> "FailedScore":
        score = super().__new__(cls, "nan")
        score.cause = cause
        return score

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return FailedScore, (self.cause,)

    def _still_failed(self, *_: object) -> Any:
        """For a function that scales a judge's scores."""
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __neg__ = _still_failed


@dataclass(frozen=True)
class Scores:
    """What the reward functions made of one episode."""

    rewards: Mapping[str, Score]  # by function
    extra: Mapping[str, Any] = field(default_factory=dict)  # what they logged about it
    failure: str | None = None  # the cause, if one of them failed on it. It is then not trained on


@dataclass(frozen=True)
class ScoredGroup(Group):
    """A group, once the scorer has seen it."""

    scores: tuple[Scores, ...]  # one for each trace


def traces_of(groups: Sequence[Group]) -> list[Trace]:
    """The rows of a rollout: its episodes, group by group."""
    return [trace for group in groups for trace in group.traces]


def prompts_of(groups: Sequence[Group]) -> list[Prompt]:
    """One for each row, with the ids that it follows. An environment or a `rollout_func` may vary them in a group."""

    def own(prompt: Prompt, trace: Trace) -> Prompt:
        root = trace.segments[0].parent
        content = prompt.content if trace.content is None else trace.content
        return Prompt(prompt.ids if root is None else list(root.path()), content, prompt.columns)

    return [own(group.prompt, trace) for group in groups for trace in group.traces]


def segments_of(
    prompt: Sequence[int],
    ids: Sequence[int],
    by_policy: Sequence[bool],
    logprobs: Sequence[float] = (),
    entropy: Sequence[float] = (),
) -> tuple[Segment, ...]:
    """A flat completion, cut wherever its author changes. Log-probs and entropy count only if each token has one."""

    def part(values: Sequence[float], start: int, end: int) -> tuple[float, ...] | None:
        return tuple(values[start:end]) if len(values) == len(ids) else None

    starts = [at for at in range(len(ids)) if at == 0 or by_policy[at] != by_policy[at - 1]]
    segments = [Segment(tuple(prompt))]
    for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
        segment = Segment(
            tuple(ids[start:end]),
            parent=segments[-1],
            by_policy=bool(by_policy[start]),
            logprobs=part(logprobs, start, end),
            entropy=part(entropy, start, end),
        )
        segments.append(segment)
    return tuple(segments[1:])


def teacher_name(key: Any) -> str:
    """Teachers' ids are matched as text, since JSON has no other keys. A lone one's is None."""
    return LONE if key is None else str(key)
