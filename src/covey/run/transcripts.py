"""Messages as the text that a person reads in a log."""

from collections.abc import Mapping
from typing import Any

from covey.run.files import to_json


def text_of(message: Mapping[str, Any]) -> str:
    """Its reasoning, its content and its tool calls, each from a new line."""
    reasoning = message.get("reasoning_content") or message.get("thinking")
    content = message.get("content")
    parts = [f"<think>{_as_text(reasoning)}</think>"] if reasoning else []
    parts += map(_block, content if isinstance(content, list) else [content])
    parts += map(_call, message.get("tool_calls") or ())
    return "\n".join(filter(None, parts))


def _block(block: Any) -> str:
    return _as_text(block.get("text", block) if isinstance(block, Mapping) else block)


def _call(call: Any) -> str:
    match call:
        case {"function": {"name": name, **rest}} | {"name": name, **rest}:
            return f"{name}({_as_text(rest.get('arguments') or None)})"
    return _as_text(call)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else to_json(value, ascii_only=False)
