"""An agent is a coroutine that plays one episode on a generator, and returns its trace."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from covey.errors import UsageError
from covey.generate.protocol import Key, Request, Writer
from covey.generate.text import StopStrings, decoded
from covey.pictures import PictureToken, plain_ids
from covey.trace import Ending, Lease, Prompt, Segment, Trace, Turn


@dataclass(frozen=True)
class Rules:
    """What ends a turn and an episode, for all the episodes of a run."""

    tokenizer: Any
    stop_ids: Sequence[int]
    max_tokens: int  # in a completion, replies included
    max_turn_tokens: int | None = None  # in one turn of the policy
    context: int | None = None  # the most tokens in a prompt with its completion
    vocab_size: int | None = None  # the model's
    stop_strings: StopStrings | None = None

    def unknown_id(self, ids: Sequence[int]) -> int | None:
        """One that the model lacks. It needs no embedding for a picture's placeholder."""
        largest = max((token for token in ids if not isinstance(token, PictureToken)), default=0)
        return largest if self.vocab_size and largest >= self.vocab_size else None


class Episode:
    """What an agent acts through. It holds the tokens so far, and keeps them within the length limits."""

    def __init__(self, prompt: Prompt, key: Key, generator: Writer, rules: Rules) -> None:
        self.key = key
        self.generator = generator
        self.rules = rules
        self.lease: Lease | None = None  # set it as soon as there is one: the sampler ends it, whatever happens
        self.begin(prompt)

    def begin(self, prompt: Prompt) -> None:
        """Starts afresh from this prompt."""
        if unknown := self.rules.unknown_id(prompt.ids):
            raise UsageError(f"A prompt has the token id {unknown}, which the model lacks. Check the tokenizer.")
        self.prompt = prompt
        self.root = self.last = Segment(tuple(prompt.ids))
        self.segments: list[Segment] = []
        self.turns: list[Turn] = []
        self.length = 0
        self.finished = False  # the last turn ended by itself, and no reply has been left out for lack of room
        self.was_capped = False  # the last turn reached `max_turn_tokens`. It is not finished, but may be answered
        self.ending: Ending | None = None  # why it ended, if it goes no further

    @property
    def room(self) -> int:
        """The tokens that may still follow the last segment."""
        return self._room_after(self.last, self.length)

    def _room_after(self, segment: Segment, length: int) -> int:
        longest = len(self.root.ids) + self.rules.max_tokens  # of any one branch, which caches are sized for
        return min(self.rules.max_tokens - length, min(longest, self.rules.context or longest) - len(segment.path()))

    async def write(self) -> Segment:
        """The policy's next turn."""
        rules = self.rules
        limit = min(self.room, rules.max_turn_tokens or self.room)
        request = Request(self.last, limit, self.key, self.length, rules.stop_strings)
        self._append(await self.generator.generate(request))
        ids = self.last.ids
        self.finished = self.is_at_stop_token or bool(request.stop_in(ids, first=len(ids) - 1))
        self.was_capped = not self.finished and len(ids) == rules.max_turn_tokens
        self.ending = None if self.finished else Ending.TURN_LENGTH if self.was_capped else Ending.LENGTH
        return self.last

    @property
    def is_at_stop_token(self) -> bool:
        return self.last.ids[-1] in self.rules.stop_ids

    def read(self, ids: Sequence[int]) -> bool:
        """Shows the policy a reply. If that would leave it no room to go on, the episode is cut off: False."""
        return self.follow(Segment(tuple(ids), parent=self.last))

    def follow(self, context: Segment) -> bool:
        """The same for a context with any parent. Only its own ids count towards the completion's length."""
        if self._room_after(context, self.length + len(context.ids)) <= 0:
            self.finished = self.was_capped = False
            self.ending = Ending.NO_ROOM
            return False
        if context.ids:
            self._append(context)
        else:
            self.last = context.parent or self.last
        return True

    def _append(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.last = segment
        self.length += len(segment.ids)

    def text_of(self, ids: Sequence[int]) -> str:
        return decoded(self.rules.tokenizer, ids, skip_special_tokens=True)

    def trace(
        self, counts: Mapping[str, float] | None = None, rewards: Mapping[str, float | None] | None = None
    ) -> Trace:
        # Every row of a batch has a token, so one that failed before its first gets one that is not the policy's.
        segments = tuple(self.segments) or (Segment(tuple(plain_ids(self.root.ids[-1:])), parent=self.root),)
        return Trace(
            segments,
            self.text_of([token for segment in self.segments for token in segment.ids]),
            self.finished,
            tuple(self.turns),
            counts=dict(counts or {}),
            rewards=dict(rewards or {}),
            content=self.prompt.content,
            ending=self.ending,
            lease=self.lease,
        )


Agent = Callable[[Episode], Coroutine[Any, Any, Trace]]
"""It raises EpisodeError if a user's code fails, which costs that episode. Any other error ends the run."""


async def single_turn(episode: Episode) -> Trace:
    await episode.write()
    return episode.trace()
