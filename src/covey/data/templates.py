"""Applies a chat template, and gives it each message's content and calls in the form that it reads."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from covey.data.messages import is_slot
from covey.trace import Message

_MARK = "\ue000\ue001"  # two characters, so that a loop over a string's characters does not write it
_TRIALS = {  # the chat in which each role is tried. The user is first, as each of the others needs one
    "user": ("user",),
    "system": ("system", "user"),
    "developer": ("developer", "user"),
    "assistant": ("user", "assistant"),
    "tool": ("user", "assistant", "tool"),
}


@dataclass(frozen=True)
class _Needs:
    """What a template asks of its messages."""

    needs_parts: frozenset[str] = frozenset()  # roles whose text must be a typed part. Many drop a string silently
    reads_parts: frozenset[str] = frozenset()  # those whose text may be
    arguments_as_text: bool = False

    def met(self, message: Message) -> Message:
        role, content = message.get("role"), message.get("content")
        if role in self.needs_parts and isinstance(content, str):
            message = message | {"content": _parts(content)}
        elif role not in self.reads_parts and isinstance(content, list) and not any(map(is_slot, content)):
            message = message | {"content": _text(content)}
        if self.arguments_as_text and message.get("tool_calls"):
            message = message | {"tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}
        return message


def rendered(tokenizer: Any, messages: Sequence[Message], **options: Any) -> str:
    template = options.get("chat_template") or getattr(tokenizer, "chat_template", None)
    if isinstance(template, dict):  # several, by name
        template = tokenizer.get_chat_template(tools=options.get("tools"))
    needs = _needs_of(tokenizer, template) if template else _Needs()
    return str(tokenizer.apply_chat_template(list(map(needs.met, messages)), **options | {"tokenize": False}))


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _text(parts: list[Any]) -> str:
    if all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    return json.dumps(parts, ensure_ascii=False, default=str)


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", {})
    if not isinstance(function.get("arguments"), Mapping):
        return call
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


@functools.lru_cache(maxsize=8)
def _needs_of(tokenizer: Any, template: str) -> _Needs:
    def trial(chat: list[Message], needs: _Needs) -> str:
        try:
            return tokenizer.apply_chat_template(list(map(needs.met, chat)), chat_template=template, tokenize=False)
        except Exception:  # a template is a program, and may raise anything
            return ""

    needs = _Needs()
    for role, roles in _TRIALS.items():
        chat = [{"role": each, "content": _MARK if each == role else "?"} for each in roles]
        with_parts = replace(needs, needs_parts=needs.needs_parts | {role}, reads_parts=needs.reads_parts | {role})
        of_text, of_parts = trial(chat, needs), trial(chat, with_parts)
        if _MARK in of_parts and _MARK not in of_text:
            needs = with_parts
        elif _MARK in of_parts and of_parts.split() == of_text.split():
            needs = replace(needs, reads_parts=with_parts.reads_parts)
    call = {"type": "function", "id": "0" * 9, "function": {"name": "f", "arguments": {"a": 1}}}
    turn: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
    chat = [{"role": "user", "content": "?"}, turn]
    as_text = replace(needs, arguments_as_text=True)
    fails = "{'a': 1}" in (text := trial(chat, needs)) or not text
    return as_text if fails and '{"a": 1}' in trial(chat, as_text) else needs
