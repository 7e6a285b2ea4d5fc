"""The agent that calls tools: the chat format reads the policy's calls, and their results are the reply."""

import asyncio
import inspect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from covey.data.copies import own_copy
from covey.errors import UsageError
from covey.rollout.agents import Episode
from covey.rollout.callees import Callee
from covey.rollout.calls import CallError, Limit, WrongThread
from covey.rollout.chat import ChatFormat
from covey.rollout.instances import Instance
from covey.rollout.replies import Conversation
from covey.rollout.reply_parts import BadPicture, Parts, parts_of, printed, text_of
from covey.rollout.tool_arguments import as_hinted
from covey.trace import Ending, Message, Trace, Turn


@dataclass(frozen=True)
class Method:
    """An environment's, as a tool."""

    instance: Instance
    attribute: str

    @property
    def function(self) -> Any:
        return getattr(self.instance.environment, self.attribute)

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)


@dataclass(frozen=True)
class ToolAgent:
    """Lets the policy write, and answers its calls, until a turn has none. Whatever goes wrong is told to the model."""

    tools: Mapping[str, Callee]
    chat: ChatFormat
    max_replies: int | None
    limit: Limit
    methods_limit: Limit

    async def __call__(self, episode: Episode) -> Trace:
        return episode.trace(await self.play(episode, {}))

    async def play(self, episode: Episode, methods: Mapping[str, Method]) -> dict[str, float]:
        """Returns the episode's counts."""
        if not episode.prompt.is_chat:
            raise UsageError("Tools need chat prompts. Give lists of messages, or set as_chat=True.")
        functions = [tool.function for tool in self.tools.values()] + [each.function for each in methods.values()]
        conversation = Conversation(episode, self.chat, functions)
        counts = {"tools/call_frequency": 0.0, "tools/failures": 0.0, "tools/unreadable_frequency": 0.0}
        for replies_so_far in itertools.count():
            segment = await episode.write()
            message = self.chat.parse(segment, functions)
            without_calls = Ending.NO_CALL
            if message is None:  # a malformed call stays text
                without_calls = Ending.UNREADABLE_CALL
                counts["tools/unreadable_frequency"] += 1
                shown: Message = {"role": "assistant", "content": episode.text_of(segment.ids)}
                message = shown
            else:  # rewards get it as transformers' parser gives it, and the template as it was written
                shown = message | {"content": message["content"].strip()}
            episode.turns.append(Turn(shown, end=episode.length))
            calls = [call["function"] for call in message.get("tool_calls") or ()]
            if not (calls and (episode.finished or episode.was_capped)):
                episode.ending = episode.ending or without_calls
                break
            if replies_so_far == self.max_replies:
                episode.ending = Ending.MOST_TURNS
                break
            replies, failures = await self._answer(calls, methods)
            counts["tools/call_frequency"] += len(calls)
            counts["tools/failures"] += failures
            if not conversation.answer(message, replies):
                break
        return {"turns/mean": replies_so_far + 1} | counts

    async def _answer(self, calls: list[dict[str, Any]], methods: Mapping[str, Method]) -> tuple[list[Message], int]:
        """One turn's results, and how many failed.

        The calls run side by side. But an environment's plain methods take their turns on its thread, and its async
        ones come after them, as in TRL, so that two threads never work on one instance.
        """
        later = [at for at, call in enumerate(calls) if call["name"] in methods and methods[call["name"]].is_async]
        results: dict[int, Any] = {}
        for places in ([at for at in range(len(calls)) if at not in later], later):
            found = await asyncio.gather(*(self._call(calls[at], methods) for at in places), return_exceptions=True)
            results |= zip(places, found, strict=True)
            for result in found:
                is_told = isinstance(result, Exception) and not isinstance(
                    result, WrongThread | UsageError | BadPicture
                )
                if not (is_told or isinstance(result, str | list)):
                    raise result
        replies = [
            {"role": "tool", "name": call["name"], "content": _told(results[at])} for at, call in enumerate(calls)
        ]
        return replies, sum(isinstance(result, Exception) for result in results.values())

    async def _call(self, call: dict[str, Any], methods: Mapping[str, Method]) -> str | list[Any]:
        """The message's content. The tool gets a copy of its arguments, so the call stays in the chat as written."""
        name = call["name"]

        def with_own_pictures(result: Any) -> tuple[Any, Parts | None]:
            return result, parts_of(result, name, self.chat.can_see, prints_arrays=True)

        if method := methods.get(name):
            arguments = as_hinted(method.function, own_copy(call["arguments"]))
            called = method.instance.call(method.attribute, self.methods_limit, with_own_pictures, **arguments)
        elif tool := self.tools.get(name):
            called = tool.call(as_hinted(tool.function, call["arguments"]), self.limit, with_own_pictures)
        else:
            raise LookupError(f"there is no tool {name}; the tools are {', '.join([*self.tools, *methods])}")
        result, parts = await called
        is_text_parts = isinstance(result, list) and text_of(result) is not None
        return parts or (own_copy(result) if is_text_parts else printed(result, name, self.chat.can_see))


def _told(result: str | list[Any] | Exception) -> str | list[Any]:
    if isinstance(result, CallError):
        return f"Error: {result.told}"
    return f"Error: {type(result).__name__}: {result}" if isinstance(result, Exception) else result
