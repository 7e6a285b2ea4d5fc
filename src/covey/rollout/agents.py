"""An agent is a coroutine that plays one episode on a generator, and returns its trace."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from covey.generate.protocol import Generator, Key, Request
from covey.generate.text import StopStrings, decoded
from covey.trace import Prompt, Segment, Trace, Turn


class Episode:
    """What an agent acts through. It holds the tokens so far, and keeps them within the length limit."""

    def __init__(
        self,
        prompt: Prompt,
        key: Key,
        max_tokens: int,
        generator: Generator,
        stop_ids: Sequence[int],
        tokenizer: Any,
        stop_strings: StopStrings | None = None,
    ) -> None:
        self.prompt = prompt
        self.key = key
        self.max_tokens = max_tokens  # replies included
        self.generator = generator
        self.stop_ids = stop_ids
        self.tokenizer = tokenizer
        self.stop_strings = stop_strings
        self.segments: list[Segment] = []
        self.last = Segment(tuple(prompt.ids))
        self.length = 0
        self.finished = False  # the last turn ended by itself, and no reply has been left out for lack of room

    async def write(self) -> Segment:
        """The policy's next turn."""
        request = Request(self.last, self.max_tokens - self.length, self.key, self.length, self.stop_strings)
        self._append(await self.generator.generate(request))
        ids = self.last.ids
        self.finished = self.is_at_stop_token or bool(request.stop_in(ids, first=len(ids) - 1))
        return self.last

    @property
    def is_at_stop_token(self) -> bool:
        return self.last.ids[-1] in self.stop_ids

    def read(self, ids: Sequence[int]) -> bool:
        """Shows the policy a reply. If that would leave it no room to go on, the episode is cut off: False."""
        if self.length + len(ids) >= self.max_tokens:
            self.finished = False
            return False
        self._append(Segment(tuple(ids), parent=self.last))
        return True

    def _append(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.last = segment
        self.length += len(segment.ids)

    def text_of(self, ids: Sequence[int]) -> str:
        return decoded(self.tokenizer, ids, skip_special_tokens=True)

    def trace(self, turns: Sequence[Turn] = (), counts: Mapping[str, float] | None = None) -> Trace:
        text = self.text_of([token for segment in self.segments for token in segment.ids])
        return Trace(tuple(self.segments), text, self.finished, tuple(turns), counts=dict(counts or {}))


Agent = Callable[[Episode], Coroutine[Any, Any, Trace]]
AgentFactory = Callable[[Prompt, int], tuple[Prompt, list[Agent]]]
"""From a prompt and its group's size, to the prompt as the policy will see it and an agent for each sibling."""


async def single_turn(episode: Episode) -> Trace:
    await episode.write()
    return episode.trace()


def single_turns(prompt: Prompt, group_size: int) -> tuple[Prompt, list[Agent]]:
    return prompt, [single_turn] * group_size
