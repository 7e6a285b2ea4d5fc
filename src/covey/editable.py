"""Rollouts as a loop by hand gets them: its own to read and to edit.

The loop's own records do not change, so these are copies, and `score()` and `update()` read them afresh.
"""

import copy
import itertools
import weakref
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from covey import trace
from covey.data.copies import own_copy
from covey.errors import UsageError
from covey.rollout.desk import Desk
from covey.rollout.sampler import Sampler
from covey.shown_ids import restored, shown
from covey.trace import Lease, Message, Score, ScoredGroup, Scores, Segment, Trace, Turn, prompts_of


@dataclass
class Prompt:
    ids: list[int]
    content: str | list[Message]  # what reward functions get as `prompts`
    columns: dict[str, Any] = field(default_factory=dict)  # the row's other columns


class _Hold:
    """Keeps an episode's environment open until `update()`, or until its completion is thrown away."""

    def __init__(self, lease: Lease, desk: Desk) -> None:
        self.lease = lease
        self.end = weakref.finalize(self, desk.end, [lease])

    def __deepcopy__(self, memo: Any) -> "_Hold":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@dataclass(frozen=True)
class _Played:
    """What a completion's own fields do not show of its episode."""

    turns: tuple[Turn, ...] = ()
    forks: dict[int, trace.Ids] = field(default_factory=dict)  # where a branch starts, the tokens that it follows
    rewards: dict[str, float | None] = field(default_factory=dict)
    content: str | list[Message] | None = None  # of its prompt, if that is not its group's
    ending: trace.Ending | None = None


@dataclass
class Completion:
    """What followed a prompt. The first four lists have one entry per token."""

    ids: list[int] = field(default_factory=list)
    written: list[bool] = field(default_factory=list)  # by the policy, not by a tool or an environment
    logprobs: list[float] = field(default_factory=list)  # the generator's; empty if it gave none
    entropy: list[float] = field(default_factory=list)  # likewise
    finished: bool = False  # it ended by itself, not at a length limit
    text: str = ""
    messages: list[Message] = field(default_factory=list)  # the turns of a multi-turn chat
    columns: dict[str, Any] = field(default_factory=dict)  # passed on to reward functions
    counts: dict[str, float] = field(default_factory=dict)  # logged as means over completions
    environment_reward: float | None = None
    rewards: dict[str, Score] = field(default_factory=dict)  # by function, once it is scored
    extra: dict[str, Any] = field(default_factory=dict)  # what reward functions logged about it
    _prompt_ids: list[int] | None = field(default=None, repr=False)  # if a rollout_func gave others than its group's
    failure: str | None = None  # the cause, if the episode failed. It is then neither scored nor trained on
    _judges_failure: str | None = field(default=None, repr=False)
    _played: _Played = field(default=_Played(), repr=False, compare=False)
    _hold: _Hold | None = field(default=None, repr=False, compare=False)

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
    _player: int | None = field(default=None, repr=False, compare=False)  # the process that has its environments


@dataclass
class Rollouts:
    """Groups of one size. A row is one completion, counted through the groups in order."""

    groups: list[Group]
    _logged: dict[str, float] = field(default_factory=dict, repr=False, compare=False)  # by the reward functions
    _penalty_is_in: bool = field(default=False, repr=False, compare=False)  # of rewards that were passed to update()

    @property
    def group_size(self) -> int:
        return len(self.groups[0].completions)

    @property
    def completions(self) -> list[Completion]:
        return [completion for group in self.groups for completion in group.completions]

    @property
    def prompts(self) -> list[Prompt]:
        """One per row."""
        return [_prompt_of(group.prompt, row) for group in self.groups for row in group.completions]


def _prompt_of(shared: Prompt, row: Completion) -> Prompt:
    own = shared if row._prompt_ids is None else replace(shared, ids=row._prompt_ids)
    return own if row._played.content is None else replace(own, content=row._played.content)


def handed_out(groups: Sequence[trace.Group], sampler: Sampler) -> Rollouts:
    placeholders = sampler.placeholders

    def completion(episode: Trace, prompt: trace.Prompt) -> Completion:
        is_chat = not isinstance(episode.content or prompt.content, str)
        content = None if episode.content == prompt.content else copy.deepcopy(episode.content)
        turns = tuple(replace(turn, message=own_copy(turn.message)) for turn in episode.turns)
        return Completion(
            shown(episode.ids, placeholders),
            episode.by_policy,
            episode.logprobs or [],
            episode.entropy or [],
            episode.finished,
            episode.text,
            messages=[turn.message for turn in turns] if is_chat else [],
            columns=dict(episode.columns),
            counts=dict(episode.counts),
            environment_reward=episode.environment_reward,
            failure=episode.failure,
            _played=_Played(turns, _forks_of(episode), dict(episode.rewards), content, episode.ending),
            _hold=_Hold(episode.lease, sampler.desk) if episode.lease else None,
        )

    def copied(group: trace.Group) -> Group:
        ids = shown(group.prompt.ids, placeholders)
        prompt = Prompt(ids, copy.deepcopy(group.prompt.content), dict(group.prompt.columns))
        rows = [completion(episode, group.prompt) for episode in group.traces]
        for row, own in zip(rows, prompts_of([group]), strict=True):
            row._prompt_ids = None if own.ids == group.prompt.ids else shown(own.ids, placeholders)
        return Group(prompt, rows, group.player if sampler.has_turns else None)

    return Rollouts([copied(group) for group in groups])


def _forks_of(episode: Trace) -> dict[int, trace.Ids]:
    _, *others = branches = episode.branches()
    starts = itertools.accumulate(len(branch.ids) - branch.start for branch in branches)
    return {start: branch.ids[: branch.start] for start, branch in zip(starts, others, strict=False)}


def release(rollouts: Rollouts, sampler: Sampler) -> None:
    for row in rollouts.completions:
        if row._hold:
            row._hold.end()
    sampler.desk.wait_for_closing()


def taken_back(rollouts: Rollouts, placeholders: Container[int]) -> list[ScoredGroup]:
    """With whatever scores the completions hold. placeholders: the ids of pictures, in a run that takes those."""

    def prompt_ids(prompt: Prompt, place: int) -> list[int]:
        return restored(prompt.ids, itertools.repeat(False), placeholders, f"The prompt of group {place}")

    def episode(prompt: Prompt, row: Completion, place: int) -> Trace:
        written = itertools.chain(row.written, itertools.repeat(True))
        ids = restored(row.ids, written, placeholders, f"A completion of group {place}")
        turns = _turns_of(row)
        return Trace(
            _segments_of(prompt_ids(_prompt_of(prompt, row), place), replace(row, ids=ids)),
            row.text,
            row.finished,
            turns,
            row.columns,
            row.counts,
            rewards=row._played.rewards,
            content=row._played.content,
            failure=row.failure,
            ending=row._played.ending if turns is row._played.turns else None,
            lease=row._hold.lease if row._hold else None,
        )

    if len({len(group.completions) for group in rollouts.groups}) != 1:
        raise UsageError("The rollouts need at least one group, and the same number of completions in each.")
    return [
        ScoredGroup(
            trace.Prompt(prompt_ids(group.prompt, place), group.prompt.content, group.prompt.columns),
            tuple(episode(group.prompt, row, place) for row in group.completions),
            tuple(Scores(row.rewards, row.extra, row._judges_failure) for row in group.completions),
            player=group._player,
        )
        for place, group in enumerate(rollouts.groups)
    ]


def _segments_of(prompt_ids: list[int], row: Completion) -> tuple[Segment, ...]:
    written = row.written + [True] * (len(row.ids) - len(row.written))  # scoring does not read it
    logprobs, entropy = (values if len(values) == len(row.ids) else [] for values in (row.logprobs, row.entropy))
    contexts = {0: tuple(prompt_ids)} | {start: ids for start, ids in row._played.forks.items() if start < len(row.ids)}
    branches = itertools.starmap(slice, itertools.pairwise([*contexts, None]))
    return tuple(
        segment
        for context, own in zip(contexts.values(), branches, strict=True)
        for segment in trace.segments_of(context, row.ids[own], written[own], logprobs[own], entropy[own])
    )


def _turns_of(row: Completion) -> tuple[Turn, ...]:
    """With each reward on its own turn, unless the completion has been edited so that this is no longer known."""
    played = row._played.turns
    is_same_length = all((turn.end or 0) <= len(row.ids) for turn in played)
    is_same_reward = Trace((), "", True, played).environment_reward == row.environment_reward
    if played and is_same_length and is_same_reward and row.messages in ([], [turn.message for turn in played]):
        return played
    *earlier, last = row.as_messages()
    return (*map(Turn, earlier), Turn(last, row.environment_reward))
