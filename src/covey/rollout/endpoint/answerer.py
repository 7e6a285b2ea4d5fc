"""From a call to the turns that answer it."""

import asyncio
import functools
import hashlib
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from covey.errors import EpisodeError, UsageError
from covey.generate.protocol import Key, Request
from covey.generate.text import StopStrings, decoded
from covey.rollout.agents import Episode
from covey.rollout.chat import ChatFormat
from covey.rollout.endpoint.album import Album
from covey.rollout.endpoint.request import ChatRequest, Refusal, TooLong
from covey.rollout.endpoint.response import Answer, Choice
from covey.rollout.endpoint.session import Call
from covey.trace import Ids, Message, Segment

_HELD_CALLS = 4  # whose cache is kept, for an agent that has other chats beside its main one
_LONGEST_CHARACTER = 4  # tokens


class Answerer:
    """Samples the answers to one episode's calls, on Covey's loop.

    context: the most tokens in a call with its answer.
    """

    def __init__(self, episode: Episode, chat: ChatFormat, context: int | None) -> None:
        self.error: Exception | None = None  # not the agent's, so it ends the run
        self._episode = episode
        self._rules = episode.rules
        self._chat = chat
        self._album = Album(chat.can_see)
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._asked: Counter[int] = Counter()  # the turns so far, by a checksum of their context
        self._held: list[dict[Key, Segment]] = []  # call by call, the oldest first

    def start(self, call: Call) -> None:
        """From any thread."""
        self._loop.call_soon_threadsafe(self._start, call)

    async def close(self) -> None:
        """Withdraws what is under way, and lets go of the cache."""
        for task in self._tasks:
            task.cancel()
        for held in self._held:
            self._forget(list(held))
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _start(self, call: Call) -> None:
        if not call.future.done():
            task = self._loop.create_task(self._answer(call))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            call.future.add_done_callback(lambda it: it.cancelled() and self._loop.call_soon_threadsafe(task.cancel))

    async def _answer(self, call: Call) -> None:
        unwanted: list[Key] = []
        try:
            has_developer_role = "developer" in str(self._rules.tokenizer.chat_template)
            messages = self._album.opened(call.request.chat(has_developer_role))
            context = self._context_of(call, messages)
            ids = context.path()
            room = self._room_after(ids, call)
            requests = self._requests(call, context, ids, room)
            unwanted = keys = [request.key for request in requests]
            turns = await asyncio.gather(*map(self._episode.generator.generate, requests))
            choices = [self._choice(call.request, *pair, room) for pair in zip(requests, turns, strict=True)]
            call.end(Answer(messages, context, choices))
            unwanted = self._hold(context, dict(zip(keys, turns, strict=True)))
        except Refusal as refusal:
            call.end(refusal)
        except Exception as error:
            self.error = error
        finally:
            self._forget(unwanted)

    def _context_of(self, call: Call, messages: list[Message]) -> Segment:
        sampled = [choice.segment for answer in call.earlier for choice in answer.choices]
        if _may_call_tools(call.request):
            try:
                self._chat.check_reads_tool_calls()
            except UsageError as error:
                raise Refusal(str(error), param="tools") from error
        try:
            return self._chat.context(messages, call.request.tools or None, sampled)
        except EpisodeError as error:
            raise Refusal(str(error), param="messages") from error

    def _room_after(self, context: Ids, call: Call) -> int:
        if not context:
            raise Refusal("The chat template makes no tokens of these messages.", param="messages")
        if unknown := self._rules.unknown_id(context):
            raise Refusal(f"The messages have the token id {unknown}, which the model lacks.", param="messages")
        if self._context and len(context) >= self._context:
            # Frameworks know this error by its code, or by these first words.
            message = (
                f"This model's maximum context length is {self._context} tokens. The messages have {len(context)}."
            )
            raise TooLong(message, "context_length_exceeded", "messages")
        return min(call.room, self._context - len(context)) if self._context else call.room

    def _requests(self, call: Call, context: Segment, ids: Ids, room: int) -> list[Request]:
        """A turn's draws follow from its context, so the order in which calls arrive does not change them."""
        asked = call.request
        limit = min([room, *self._limits_on_the_turn(asked)])
        stops = self._rules.stop_strings
        if asked.stop:
            stops = _stop_strings(self._rules.tokenizer, *asked.stop, *(stops.strings if stops else ()))
        checksum = zlib.crc32(array("q", ids))
        self._asked[checksum] += asked.n
        numbers = range(self._asked[checksum] - asked.n, self._asked[checksum])
        *group, sibling = self._episode.key  # which stays last, as vLLM counts siblings up from one seed
        offset = int(bool(call.earlier))  # an episode under way goes first
        return [Request(context, limit, (*group, checksum, number, sibling), offset, stops) for number in numbers]

    def _limits_on_the_turn(self, asked: ChatRequest) -> list[int]:
        return list(filter(None, (self._rules.max_turn_tokens, asked.max_tokens, asked.max_completion_tokens)))

    def _choice(self, asked: ChatRequest, request: Request, turn: Segment, room: int) -> Choice:
        has_stopped = turn.ids[-1] in self._rules.stop_ids or bool(request.stop_in(turn.ids, first=len(turn.ids) - 1))
        with_calls = self._chat.parse(turn, asked.tools) if has_stopped and _may_call_tools(asked) else None
        message = dict(with_calls or self._chat.parse(turn, None) or {})  # a malformed call stays text
        content = message["content"]
        message["content"] = content[
            : min((content.find(stop) for stop in asked.stop if stop in content), default=None)
        ]
        calls = message.pop("tool_calls", None) or []
        if calls := calls if asked.parallel_tool_calls else calls[:1]:
            message["tool_calls"] = [
                {"id": _call_id(request.key, place), "type": "function", "function": call["function"]}
                for place, call in enumerate(calls)
            ]
        return Choice(
            turn,
            message,
            finish_reason="tool_calls" if calls else "stop" if has_stopped else "length",
            is_cut_off=not has_stopped and len(turn.ids) == room and room not in self._limits_on_the_turn(asked),
            tokens=list(token_texts(self._rules.tokenizer, turn.ids)) if asked.logprobs else None,
        )

    def _hold(self, context: Segment, turns: dict[Key, Segment]) -> list[Key]:
        """Returns the keys that these turns displace: those of the call that they go on from, or of the oldest."""
        before = [key for held in self._held for key in held]
        others = [held for held in self._held if context.parent not in held.values()]
        self._held = [*others, turns][-_HELD_CALLS:]
        return [key for key in before if not any(key in held for held in self._held)]

    def _forget(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self._episode.generator.forget(key)


def _may_call_tools(request: ChatRequest) -> bool:
    return bool(request.tools) and request.tool_choice != "none"


@functools.lru_cache(maxsize=64)
def _stop_strings(tokenizer: Any, *strings: str) -> StopStrings:
    """Making one reads the whole vocabulary."""
    return StopStrings(strings, tokenizer)


def _call_id(key: Key, place: int) -> str:
    """A template may write it into the next context, so it is the same in every run. Mistral's wants 9 characters."""
    return hashlib.blake2b(repr((key, place)).encode()).hexdigest()[:9]


def token_texts(tokenizer: Any, ids: Ids) -> Iterator[str]:
    """What each token adds to the text. A character of several tokens comes whole with its last."""
    start = done = 0  # the tokens from `start` are decoded again, as a text's first may lose its leading space
    for end in range(1, len(ids) + 1):
        text = decoded(tokenizer, ids[start:end], clean_up_tokenization_spaces=False)
        if text.endswith("\ufffd") and end < len(ids) and end - done < _LONGEST_CHARACTER:
            yield ""
        else:
            yield text[len(decoded(tokenizer, ids[start:done], clean_up_tokenization_spaces=False)) :]
            start, done = done, end
