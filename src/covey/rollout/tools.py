"""The agent that calls tools: the tokenizer parses the policy's calls, and their results are the reply."""

import asyncio
import functools
import inspect
import itertools
import time
from collections.abc import Callable
from typing import Any

from covey.concurrency import in_thread, result_of
from covey.data.copies import own_copy
from covey.errors import UsageError
from covey.generate.text import decoded
from covey.rollout.agents import Episode
from covey.rollout.chat import ChatFormat
from covey.trace import Message, Segment, Trace, Turn

# For tokenizers that write calls as <tool_call>{json}</tool_call> but ship no response_template, as Qwen's do.
_TAGGED_JSON = {
    "defaults": {"role": "assistant"},
    "start_anchor": "assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}


class _TooLate(Exception):
    """A tool answered after its time was up."""


class ToolAgent:
    """Lets the policy write, and answers its calls, until a turn has none. Whatever goes wrong is told to the model."""

    def __init__(
        self, tools: list[Callable[..., Any]], chat: ChatFormat, max_replies: int | None, timeout: float
    ) -> None:
        self.tools = {tool.__name__: tool for tool in tools}
        self.chat = chat
        self.max_replies = max_replies
        self.timeout = timeout
        if len(self.tools) < len(tools):
            raise UsageError("Two tools have the same name, so the model could not tell them apart.")
        self.response_template = getattr(chat.tokenizer, "response_template", None)
        if self.response_template is None and "<tool_call>" not in str(chat.tokenizer.chat_template):
            raise UsageError(
                "This tokenizer does not say how its tool calls are written. Use a model whose chat template "
                "supports tools, set tokenizer.response_template, or pass an `environment`, which works with any model."
            )

    async def __call__(self, episode: Episode) -> Trace:
        if not episode.prompt.is_chat:
            raise UsageError("Tools need chat prompts. Give lists of messages, or set as_chat=True.")
        turns = episode.turns
        counts = {"tools/call_frequency": 0, "tools/failures": 0, "tools/unreadable_frequency": 0}
        for replies_so_far in itertools.count():
            segment = await episode.write()
            message = self._parse(segment)
            if message is None:  # a malformed call stays text
                counts["tools/unreadable_frequency"] += 1
                message = {"role": "assistant", "content": episode.text_of(segment.ids)}
            turns.append(Turn(message, end=episode.length))
            calls = [call["function"] for call in message.get("tool_calls") or ()]
            if not (calls and episode.finished) or replies_so_far == self.max_replies:
                break
            replies, failures = await self._answer(calls)
            counts["tools/call_frequency"] += len(calls)
            counts["tools/failures"] += failures
            if not episode.read(self.chat.after(message, replies, episode.is_at_stop_token)):
                break
            turns += map(Turn, replies)
        return episode.trace({"turns/mean": replies_so_far + 1} | counts)

    def _parse(self, segment: Segment) -> Message | None:
        tokenizer = self.chat.tokenizer
        text = decoded(tokenizer, segment.ids)
        try:
            if self.response_template is not None:
                prefix = decoded(tokenizer, segment.path()[: -len(segment.ids)])
                message = dict(tokenizer.parse_response(text, prefix=prefix))
            else:
                for stop in self.chat.stop_texts:
                    text = text.removesuffix(stop)
                message = dict(tokenizer.parse_response(text, _TAGGED_JSON, prefix=""))
            for call in message.get("tool_calls") or ():
                function = call["function"]
                call["function"] = {"name": str(function["name"]), "arguments": dict(function.get("arguments") or {})}
        except (ValueError, KeyError, TypeError, RecursionError):
            return None
        return message | {"content": message.get("content") or ""}

    async def _answer(self, calls: list[dict[str, Any]]) -> tuple[list[Message], int]:
        """Runs one turn's calls side by side. Returns their results, and how many failed."""
        deadline = time.monotonic() + self.timeout
        futures = [in_thread(functools.partial(self._call_by, deadline, call)) for call in calls]
        replies = []
        failures = 0
        for call, future in zip(calls, futures, strict=True):
            try:
                result = await result_of(future, timeout=deadline - time.monotonic())
            except (Exception, SystemExit) as error:
                is_late = isinstance(error, _TooLate) or not future.done()
                cause = f"no answer in {self.timeout:g} s" if is_late else f"{type(error).__name__}: {error}"
                result = f"Error: {cause}"
                failures += 1
            replies.append({"role": "tool", "name": call["name"], "content": str(result)})
        return replies, failures

    def _call_by(self, deadline: float, call: dict[str, Any]) -> Any:
        """The thread reads the clock itself, as the loop may be busy with the model when the time runs out."""
        result = self._call(call)
        if time.monotonic() > deadline:
            raise _TooLate
        return result

    def _call(self, call: dict[str, Any]) -> Any:
        """An async tool stays in its thread too, so that one which blocks can still time out."""
        if call["name"] not in self.tools:
            raise LookupError(f"there is no tool {call['name']}; the tools are {', '.join(self.tools)}")
        result = self.tools[call["name"]](**own_copy(call["arguments"]))  # the call stays in the chat as written
        return asyncio.run(result) if inspect.iscoroutine(result) else result
