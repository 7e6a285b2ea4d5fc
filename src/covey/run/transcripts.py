"""Messages as the text that a person reads in a log."""

from collections.abc import Mapping, Sequence
from typing import Any

from covey.data.images import is_pillow_image
from covey.data.messages import images_in, is_slot
from covey.run.files import PICTURE, to_json


def text_of(message: Mapping[str, Any]) -> str:
    """Its reasoning, its content and its tool calls, each from a new line."""
    return joined(reasoning_of(message), content_of(message), calls_of(message))


def joined(reasoning: str, content: str, calls: Sequence[str]) -> str:
    return "\n".join(filter(None, [reasoning and f"<think>{reasoning}</think>", content, *calls]))


def reasoning_of(message: Mapping[str, Any]) -> str:
    return _as_text(message.get("reasoning_content") or message.get("thinking"))


def content_of(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    return "\n".join(filter(None, map(_block, content if isinstance(content, list) else [content])))


def calls_of(message: Mapping[str, Any]) -> list[str]:
    return list(map(_call, message.get("tool_calls") or ()))


def pictures_of(chat: Any) -> dict[str, list[Any]]:
    """A record's entry for the pictures in these messages, if they have any. A loop by hand may put anything there."""
    messages = [message for message in chat if isinstance(message, Mapping)] if isinstance(chat, list) else []
    found = list(filter(is_pillow_image, images_in(messages)))
    return {"pictures": found} if found else {}


def _block(block: Any) -> str:
    if is_slot(block):
        return PICTURE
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
