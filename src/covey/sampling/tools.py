"""Tool calls as an episode: the tokenizer parses the policy's calls, and their results are the reply."""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

from covey.errors import UsageError
from covey.rollouts import Completion, Message, Prompt
from covey.sampling.episodes import Dialogue, Episode, in_thread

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


class ToolEpisodes:
    def __init__(self, tools: list[Callable[..., Any]], dialogue: Dialogue, rounds: int | None, timeout: float) -> None:
        self.tools = {tool.__name__: tool for tool in tools}
        self.dialogue, self.rounds, self.timeout = dialogue, rounds, timeout
        tokenizer = dialogue.tokenizer
        if len(self.tools) < len(tools):
            raise UsageError("Two tools have the same name, so the model could not tell them apart.")
        self.template = getattr(tokenizer, "response_template", None)
        if self.template is None and "<tool_call>" not in str(tokenizer.chat_template):
            raise UsageError(
                "This tokenizer does not say how its tool calls are written. Use a model whose chat template "
                "supports tools, set tokenizer.response_template, or pass an `environment`, which works with any model."
            )

    def __call__(self, prompt: Prompt, completions: list[Completion]) -> tuple[Prompt, list[Episode]]:
        if isinstance(prompt.content, str):
            raise UsageError("Tools need chat prompts. Give lists of messages, or set as_chat=True.")
        return prompt, [
            _ToolEpisode(self, self.dialogue, prompt, completion, self.rounds) for completion in completions
        ]

    def parse(self, ids: list[int], prefix: list[int]) -> Message:
        tokenizer = self.dialogue.tokenizer
        if self.template is not None:
            return dict(tokenizer.parse_response(ids, prefix=prefix))
        text = tokenizer.decode(ids)
        for stop in self.dialogue.stops:
            text = text.removesuffix(stop)
        return dict(tokenizer.parse_response(text, _TAGGED_JSON, prefix=""))

    def call(self, calls: list[dict[str, Any]], counts: dict[str, float]) -> list[Message]:
        """Runs one turn's calls side by side. Whatever goes wrong is told to the model."""
        deadline = time.monotonic() + self.timeout
        futures = [in_thread(lambda call=call: self._run(call)) for call in calls]  # type: ignore[misc]
        messages = []
        for call, future in zip(calls, futures, strict=True):
            try:
                result = future.result(max(0.0, deadline - time.monotonic()))
            except (Exception, SystemExit) as error:
                cause = f"{type(error).__name__}: {error}" if future.done() else f"no answer in {self.timeout:g} s"
                result = f"Error: {cause}"
                counts["tools/failures"] += 1
            counts["tools/call_frequency"] += 1
            messages.append({"role": "tool", "name": call["name"], "content": str(result)})
        return messages

    def _run(self, call: dict[str, Any]) -> Any:
        if call["name"] not in self.tools:
            raise LookupError(f"there is no tool {call['name']}; the tools are {', '.join(self.tools)}")
        result = self.tools[call["name"]](**call["arguments"])
        return asyncio.run(result) if inspect.iscoroutine(result) else result


class _ToolEpisode(Episode):
    environment: ToolEpisodes

    def read(self, ids: list[int]) -> Message:
        counts = self.completion.counts
        for name in ("tools/call_frequency", "tools/failures", "tools/unreadable_frequency"):
            counts.setdefault(name, 0)
        try:
            turn = self.environment.parse(ids, self.prompt.ids + self.completion.ids[: -len(ids)])
            for call in turn.get("tool_calls") or ():
                function = call["function"]
                call["function"] = {"name": str(function["name"]), "arguments": dict(function.get("arguments") or {})}
        except (ValueError, KeyError, TypeError, RecursionError):  # the model wrote a malformed call: it stays text
            counts["tools/unreadable_frequency"] += 1
            return super().read(ids)
        return turn | {"content": turn.get("content") or ""}

    def answer(self, turn: Message) -> Callable[[], Any] | None:
        calls = [call["function"] for call in turn.get("tool_calls") or ()]
        if not calls or self.replies_left == 0:
            return None
        return lambda: (self.environment.call(calls, self.completion.counts), None, False)
