"""How one chat template writes an assistant's turn, found by having it write known ones and reading them back."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from covey.data.templates import rendered
from covey.rollout.call_formats import CALL_FORMATS, NINE_DIGITS, CallFormat
from covey.rollout.turns import MALFORMED, REASONING_FORMATS, ReasoningFormat, checked_calls, read_turn
from covey.trace import Message

MARK = "\ue000"  # a character that no template writes
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
QUESTION = {"role": "user", "content": "?"}
_PROPERTIES = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "When."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOL = {"type": "function", "function": {"name": "foretell", "description": "Foretells.", "parameters": _PARAMETERS}}
_CALL = {"type": "function", "function": {"name": "foretell", "arguments": {"city": "Oslo", "days": 2}}}


class Dialect:
    """Renders chats for a ChatFormat, and knows the template's habits. Each costs a few renderings to find, once."""

    def __init__(self, tokenizer: Any, template_options: dict[str, Any], stop_texts: Sequence[str]) -> None:
        self.tokenizer = tokenizer
        self.template_options = template_options
        self.stop_texts = stop_texts

    def render(self, messages: Sequence[Message], tools: Sequence[Any] | None, **options: Any) -> str:
        given = {"tools": list(tools)} if tools else {}
        return rendered(self.tokenizer, messages, **self.template_options | given | options)

    def fitted(self, messages: Sequence[Message]) -> list[Message]:
        """Copies, with the fields that this template looks for, and without the empty ones of OpenAI's API."""
        chat = [self._tidy(message) for message in messages]
        if any("tool_calls" in message for message in chat) and self.calls and self.calls.call_id:
            _number_calls(chat, self.calls.call_id)
        return chat

    def _tidy(self, message: Message) -> Message:
        tidy: Message = {"content": ""} | {key: value for key, value in message.items() if value is not None}
        if calls := tidy.pop("tool_calls", None):
            tidy["tool_calls"] = [_tidy_call(call) for call in calls]
        thought = next((tidy[field] for field in _REASONING_FIELDS if tidy.get(field)), None)
        if thought and (reasoning := self.reasoning):
            tidy[reasoning.field] = thought
            if calls and reasoning.lead and isinstance(tidy["content"], str) and tidy["content"]:
                tidy |= {reasoning.field: f"{thought}\n\n{tidy['content']}", "content": ""}  # there is room for one
        return tidy

    def _trial(self, *turns: Message, tools: Sequence[Any] | None = (_TOOL,), prompts: bool = False) -> str:
        try:
            return self.render([QUESTION, *turns], tools, add_generation_prompt=prompts, continue_final_message=False)
        except Exception:  # a template is a program, and may raise anything
            return ""

    def _turn(self, message: Message) -> str:
        """What the template writes for it after the generation prompt, or after as much of that as it keeps."""
        whole = self._trial({"role": "assistant", "content": ""} | message)
        before = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([whole, self._trial(prompts=True)]))
        return whole[len(before) :]

    @cached_property
    def opening(self) -> str:
        """What comes before the text of the last turn."""
        return self._turn({"content": MARK}).partition(MARK)[0]

    @cached_property
    def closing(self) -> str:
        """What follows the text of the last turn."""
        return self._trial({"role": "assistant", "content": MARK}, tools=None).partition(MARK)[2]

    @cached_property
    def shows_tools(self) -> bool:
        return "foretell" in self._trial(prompts=True)

    @cached_property
    def shows_results(self) -> bool:
        return "Sleet" in self._exchange({"tool_calls": [_CALL]})

    @cached_property
    def takes_calls_as_text(self) -> bool:
        """Whether it makes the same of a call that is in a message's content."""
        text = self._turn_with_call(None)
        if self.calls and (found := re.search(self.calls.opens, text)):
            text = text[found.start() :]
        return self._exchange({"content": text}) == self._exchange({"tool_calls": [_CALL]})

    def _exchange(self, turn: Message) -> str:
        """Twice, as some templates write the first in a way of its own."""
        result = {"role": "tool", "name": "foretell", "content": "Sleet"}
        return self._trial(*self.fitted([{"role": "assistant"} | turn, result] * 2), prompts=True)

    @cached_property
    def reasoning(self) -> ReasoningFormat | None:
        """None if the template has no field for reasoning, which then stays in the content."""
        for field in _REASONING_FIELDS:
            turn = {"role": "assistant", "content": "", field: MARK}
            texts = self._trial(turn | {"content": "!"}) + self._trial(turn | {"tool_calls": [_CALL]})
            for known in REASONING_FORMATS:
                if found := re.search(rf"{re.escape(known.opens)}(\s*){MARK}\s*{re.escape(known.closes)}", texts):
                    return replace(known, is_padded=bool(found[1]), field=field)
        return None

    @cached_property
    def written_calls(self) -> CallFormat | None:
        """The format in which the template writes a message's `tool_calls`."""
        for known in CALL_FORMATS:
            for call_id in [known.call_id] if known.call_id else [None, NINE_DIGITS]:
                with suppress(*MALFORMED):
                    message = read_turn(self.tokenizer, self._turn_with_call(call_id), self.reasoning, known)
                    if checked_calls(message["tool_calls"], [_TOOL]) == [_CALL]:
                        return replace(known, call_id=call_id)
        return None

    @cached_property
    def drops_calls(self) -> bool:
        """Some templates ignore `tool_calls`, and expect the calls in the content."""
        return self.written_calls is None and "Oslo" not in self._turn_with_call(NINE_DIGITS)

    @cached_property
    def calls(self) -> CallFormat | None:
        """For a template that writes no calls: the format that it tells the model of, or that there are tokens for."""
        if not self.drops_calls:
            return self.written_calls
        texts = [self._trial(prompts=True), str(self.tokenizer.chat_template)]
        texts += [" ".join(self.tokenizer.get_added_vocab())] if self.shows_tools else []
        return next((known for text in texts for known in CALL_FORMATS if re.search(known.opens, text)), None)

    def _turn_with_call(self, call_id: str | None) -> str:
        """What a model would write for the known call, without its stop token."""
        call = _CALL | ({"id": call_id.format(name="foretell", number=0)} if call_id else {})
        text = self._turn({"tool_calls": [call]}).removesuffix(self.closing).rstrip()
        for stop in self.stop_texts:
            text = text.removesuffix(stop)
        return self.reasoning.lead + text if self.reasoning else text


def _tidy_call(call: Message) -> Message:
    function = dict(call.get("function") or call)
    if isinstance(arguments := function.get("arguments"), str):
        with suppress(ValueError, RecursionError):
            function["arguments"] = json.loads(arguments or "{}")
    return {"type": "function", **call, "function": function}


def _number_calls(chat: list[Message], form: str) -> None:
    """Gives the calls ids of that form. A result gets its own call's, or else that of the next with no result."""
    number = 0
    unanswered: list[tuple[Any, str]] = []
    for message in chat:
        if message["role"] == "assistant":
            unanswered = []
        for call in message.get("tool_calls", ()):
            unanswered.append((call.get("id"), form.format(name=call["function"].get("name"), number=number)))
            call["id"] = unanswered[-1][1]
            number += 1
        if message["role"] == "tool" and unanswered:
            at = next((at for at, (old, _) in enumerate(unanswered) if old == message.get("tool_call_id")), 0)
            message["tool_call_id"] = unanswered.pop(at)[1]
