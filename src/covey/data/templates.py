"""Applies a chat template to messages of plain text, also where it reads only lists of typed parts."""

import functools
from collections.abc import Sequence
from typing import Any

from covey.trace import Message

_MARK = "\ue000\ue001"  # two characters, so that a loop over a string's characters does not write it
_TRIALS = {  # the chat in which each role is tried. The user is first, as each of the others needs one
    "user": ("user",),
    "system": ("system", "user"),
    "developer": ("developer", "user"),
    "assistant": ("user", "assistant"),
    "tool": ("user", "assistant", "tool"),
}


def rendered(tokenizer: Any, messages: Sequence[Message], **options: Any) -> str:
    template = options.get("chat_template") or getattr(tokenizer, "chat_template", None)
    if isinstance(template, dict):  # several, by name
        template = tokenizer.get_chat_template(tools=options.get("tools"))
    roles = _roles_that_need_parts(tokenizer, template) if template else frozenset()
    return str(tokenizer.apply_chat_template(_with_parts(messages, roles), **options | {"tokenize": False}))


def _with_parts(messages: Sequence[Message], roles: frozenset[str]) -> list[Message]:
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if message.get("role") in roles and isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


@functools.lru_cache(maxsize=8)
def _roles_that_need_parts(tokenizer: Any, template: str) -> frozenset[str]:
    """Those whose text the template writes only if it comes as a part. Many drop a string without a word."""

    def shows_text(role: str, typed: frozenset[str]) -> bool:
        chat = [{"role": each, "content": _MARK if each == role else "?"} for each in _TRIALS[role]]
        try:
            return _MARK in tokenizer.apply_chat_template(
                _with_parts(chat, typed), chat_template=template, tokenize=False
            )
        except Exception:  # a template is a program, and may raise anything
            return False

    roles: frozenset[str] = frozenset()
    for role in _TRIALS:
        if not shows_text(role, roles) and shows_text(role, roles | {role}):
            roles |= {role}
    return roles
