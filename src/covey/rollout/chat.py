"""Between a chat's messages and the policy's tokens, in both directions, by the tokenizer's own chat template."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from transformers.utils import get_json_schema

from covey.console import warn_once
from covey.data.templates import rendered
from covey.errors import EpisodeError, UsageError
from covey.generate.text import decoded
from covey.rollout.contexts import Contexts, last_ids
from covey.rollout.dialect import MARK, QUESTION, REASONING_FIELDS, Dialect
from covey.rollout.turns import (
    MALFORMED,
    MAX_TURN_CHARACTERS,
    REASONING_FORMATS,
    checked_calls,
    read_own_way,
    read_turn,
)
from covey.trace import Message, Prompt, Segment

Tools = Sequence[Any] | None  # functions, or their JSON schemas
_PREFIX_TOKENS = 1024  # of a turn's context, in which a response_template finds where the turn began


class ChatFormat:
    """Reads the policy's turns as messages, and writes chats as contexts. All the episodes of a run share one."""

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int], template_options: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.template_options = template_options
        self.stop_ids = frozenset(stop_ids)
        added = tokenizer.added_tokens_decoder
        special = {*tokenizer.all_special_ids, *(token for token in added if added[token].special)}
        self.contexts = Contexts(tokenizer, end_markers=self.stop_ids & special)
        self.special_texts = {token: self.contexts.decode([token]) for token in special}
        self.dialect = Dialect(tokenizer, template_options, [self.special_texts[i] for i in self.stop_ids & special])
        self._as_written: WeakKeyDictionary[Segment, tuple[Message, str]] = WeakKeyDictionary()
        self._said: set[str] = set()

    @cached_property
    def _own_fields(self) -> Sequence[str]:
        """Those that the tokenizer's response_template reads."""
        return list((getattr(self.tokenizer, "response_template", None) or {}).get("fields", ()))

    def check_reads_tool_calls(self) -> None:
        if "tool_calls" not in self._own_fields and self.dialect.calls is None:
            raise UsageError(
                "This tokenizer does not say how its tool calls are written. Use a model whose chat template "
                "supports tools, set tokenizer.response_template, or pass an `environment`, which works with any model."
            )
        if not self.dialect.shows_tools:
            message = "This chat template does not show the tools to the model. Describe them in the system prompt."
            warn_once(self._said, "tools not shown", message)

    def parse(self, turn: Segment, tools: Tools) -> Message | None:
        """The assistant's message, or None if a call is malformed. With no tools, whatever looks like one is text."""
        text = self.contexts.decode(turn.ids)
        try:
            message = self._read(turn, text, bool(tools))
            if "tool_calls" in message:
                message["tool_calls"] = checked_calls(message["tool_calls"], _schemas(tools))
        except MALFORMED:
            if tools:
                return None
            message = {"content": self._unclosed(turn, text)}
        message = {key: self._plain(turn, value) if isinstance(value, str) else value for key, value in message.items()}
        message = {"role": "assistant"} | {key: value for key, value in message.items() if value or key == "content"}
        if "tool_calls" in message and self.dialect.drops_calls:
            self._as_written[turn] = (_gist(message), self._unclosed(turn, text))
        return message

    def _read(self, turn: Segment, text: str, has_tools: bool) -> Message:
        if len(text) > MAX_TURN_CHARACTERS:
            raise ValueError("The turn is too long to read.")
        if self._own_fields and (not has_tools or "tool_calls" in self._own_fields):
            message = read_own_way(self.tokenizer, text, self.contexts.decode(last_ids(turn.parent, _PREFIX_TOKENS)))
            plain = self._plain(turn, self._unclosed(turn, text))
            if has_tools or "tool_calls" not in message:  # but with the white space that was sampled
                return message | ({"content": plain} if plain.strip() == message["content"] else {})
        reasoning = self.dialect.reasoning
        calls = self.dialect.calls if has_tools else None
        text = self._unclosed(turn, text)
        if reasoning:
            before = self.contexts.decode(last_ids(turn.parent, 8)).rstrip()
            text = (reasoning.opens if before.endswith(reasoning.opens) else reasoning.lead) + text
        if calls and calls.closes and turn.ids[-1] not in self.stop_ids:
            last = re.split(calls.opens, text)[1:][-1:]
            if last and not re.search(calls.closes, last[0]):
                raise ValueError("The turn was ended inside a call.")
        return read_turn(self.tokenizer, text, reasoning, calls)

    def _unclosed(self, turn: Segment, text: str) -> str:
        """Without the stop token, unless that is a word of the answer."""
        if turn.ids[-1] not in self.stop_ids:
            return text
        stop = self.contexts.decode(turn.ids[-1:])
        is_marker = turn.ids[-1] in self.special_texts or self.dialect.closing.rstrip() == stop.rstrip() != ""
        return text.removesuffix(stop) if is_marker else text

    def _plain(self, turn: Segment, text: str) -> str:
        """Without the special tokens that the policy wrote, but for those that set its reasoning apart."""
        kept = [tag for known in REASONING_FORMATS if not known.lead for tag in (known.opens, known.closes)]
        for token in sorted(self.special_texts.keys() & set(turn.ids)):
            if self.special_texts[token] not in kept:
                text = text.replace(self.special_texts[token], "")
        return text

    def context(
        self, messages: Sequence[Message], tools: Tools, sampled: Sequence[Segment], prompt: Prompt | None = None
    ) -> Segment:
        """What the policy must see to write the chat's next turn. It is the end of a path: its own ids are what is new.

        sampled: the episode's segments so far. The path goes through them as far as the template's text does.
        prompt: the row's, if the chat starts with its messages, and the first of `sampled` is or follows its ids.
        """
        schemas = _schemas(tools)
        chat = self._for_template(messages, sampled)
        opening = [] if prompt is None else chat[: len(prompt.content)]
        is_begun = bool(opening) and opening[-1]["role"] == "assistant"
        if is_begun and len(chat) > len(opening):
            chat[len(opening) - 1 : len(opening) + 1] = [_joined(opening[-1], chat[len(opening)])]
        text = self._render(chat, schemas)
        if opening:
            root = sampled[0].parent or sampled[0]
            sampled = [*self.contexts.stand_in(root, lambda: self._render(opening, schemas, is_begun), text), *sampled]
        return self.contexts.segment(text, sampled, lambda: self._ending(chat, schemas))

    def _render(self, chat: Sequence[Message], tools: Tools, goes_on: bool = False) -> str:
        try:
            text = self.dialect.render(chat, tools, add_generation_prompt=not goes_on, continue_final_message=goes_on)
        except Exception as error:  # a template is a program, and may raise anything
            raise EpisodeError(f"The chat template refused the chat: {type(error).__name__}: {error!s:.300}") from error
        return text.encode(errors="replace").decode()  # a tokenizer refuses half a character

    def _ending(self, chat: list[Message], tools: Tools) -> str:
        """The chat from its last assistant's turn on, with other text in that turn."""
        last = max((at for at, message in enumerate(chat) if message["role"] == "assistant"), default=None)
        if last is None:
            return ""
        turn: Message = chat[last] | {"content": MARK}
        if calls := turn.get("tool_calls"):
            turn["tool_calls"] = [call | {"function": call["function"] | {"arguments": {"a": MARK}}} for call in calls]
        try:
            return self._render([QUESTION, turn, *chat[last + 1 :]], tools).rpartition(MARK)[2]
        except EpisodeError:
            return ""

    def _for_template(self, messages: Sequence[Message], sampled: Sequence[Segment]) -> list[Message]:
        chat = [self._tidy(message) for message in messages]
        if not any("tool_calls" in message for message in chat):
            return chat
        if self.dialect.drops_calls:
            written = [self._as_written[segment] for segment in reversed(sampled) if segment in self._as_written]
            for message in (message for message in chat if "tool_calls" in message):
                gist = _gist(message)
                message["content"] = next((text for each, text in written if each == gist), message["content"])
        elif self.dialect.calls and self.dialect.calls.call_id:
            _number_calls(chat, self.dialect.calls.call_id)
        return chat

    def _tidy(self, message: Message) -> Message:
        """A copy without what OpenAI's API has and templates do not expect."""
        tidy: Message = {"content": ""} | {key: value for key, value in message.items() if value is not None}
        if calls := tidy.pop("tool_calls", None):
            tidy["tool_calls"] = [_tidy_call(call) for call in calls]
        thought = next((tidy[field] for field in REASONING_FIELDS if tidy.get(field)), None)
        if thought and (reasoning := self.dialect.reasoning):
            tidy[reasoning.field] = thought
            if calls and reasoning.lead and isinstance(tidy["content"], str) and tidy["content"]:
                tidy |= {reasoning.field: f"{thought}\n\n{tidy['content']}", "content": ""}  # there is room for one
        return tidy

    def after(self, turn: Message, replies: list[Message], is_closed: bool = True) -> list[int]:
        """What the chat template puts between the end of `turn` and the start of the next one."""
        chat = [QUESTION, turn]
        before = rendered(self.tokenizer, chat, **self.template_options)
        whole = rendered(self.tokenizer, chat + replies, add_generation_prompt=True, **self.template_options)
        end = max((stop for stop in self.stop_texts if stop in before), key=before.rfind, default=None)
        rest = whole.split(end, before.count(end))[-1] if end else whole[len(os.path.commonprefix([before, whole])) :]
        closing = self.dialect.closing if end is None else self.dialect.closing.rpartition(end)[0] + end
        return self.encode(rest if is_closed else closing + rest)

    @cached_property
    def stop_texts(self) -> list[str]:
        return [text for token in self.stop_ids if (text := decoded(self.tokenizer, [token]))]

    def encode(self, text: str) -> list[int]:
        return list(self.contexts.encode(text))


def _schemas(tools: Tools) -> list[Any]:
    return [get_json_schema(tool) if callable(tool) else tool for tool in tools or ()]


def _tidy_call(call: Message) -> Message:
    function = dict(call.get("function") or call)
    if isinstance(arguments := function.get("arguments"), str):
        with suppress(ValueError, RecursionError):
            function["arguments"] = json.loads(arguments or "{}")
    return {"type": "function", **call, "function": function}


def _gist(message: Message) -> Message:
    return {"content": message["content"], "calls": [call["function"].copy() for call in message["tool_calls"]]}


def _joined(begun: Message, turn: Message) -> Message:
    """A prompt's last message, and the turn that went on with it. A response_template may have read both already."""
    is_whole = turn["content"].startswith(begun["content"].strip())
    return begun | turn | {"content": turn["content"] if is_whole else begun["content"] + turn["content"]}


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
