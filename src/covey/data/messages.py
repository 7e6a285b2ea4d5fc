"""What counts as a well-formed chat."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any

from covey.errors import UsageError
from covey.trace import Message

_SHAPE = '{"role": "user", "content": "..."}'
_PICTURE_TYPES = ("image", "image_url", "input_image")
_PICTURE_KEYS = ("image", "image_url", "url", "path", "base64", "data", "source")


class _Filler(enum.Enum):
    """Stands where Arrow gave an object a key that only other rows' objects have.

    It reads as None, since a stored run knows its prompts by the text of their repr.
    """

    NULL = None

    def __repr__(self) -> str:
        return "None"

    def __bool__(self) -> bool:
        return False


def with_fillers_marked(value: Any, feature: Any) -> Any:
    """A chat from Arrow. feature: its type in `datasets`, if known, where Json means that it is stored as written."""
    if type(feature).__name__ == "Json":
        return value
    if isinstance(value, list):
        return [with_fillers_marked(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) else {}
        return {
            key: _Filler.NULL if item is None else with_fillers_marked(item, fields.get(key))
            for key, item in value.items()
        }
    return value


def as_written(value: Any) -> Any:
    """A copy of a prompt, without the keys that Arrow added."""
    if type(value) is list:
        return [as_written(item) for item in value]
    if type(value) is dict:
        return {key: as_written(item) for key, item in value.items() if item is not _Filler.NULL}
    return value


def checked_messages(chat: Any, where: str) -> list[Message]:
    """A copy of the chat in which a content is text, or a list of parts if it has a picture."""
    if not isinstance(chat, (list, tuple)):
        raise UsageError(f"{where} has the prompt {chat!r:.60}. Give a string, or a list of messages like {_SHAPE}.")
    messages = [_checked(message, f"{where}, message {number}") for number, message in enumerate(chat, 1)]
    if not any(isinstance(content := each.get("content", ""), list) or content.strip() for each in messages):
        raise UsageError(f"{where} has an empty prompt. Fill it in, or delete the row.")
    return messages


def _checked(message: Any, where: str) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UsageError(f"{where} has no role: {message!r:.80}. Write it as {_SHAPE}.")
    # Templates test for a key's presence, and the APIs that chats are recorded from write None for what is absent.
    message = {key: value for key, value in message.items() if value is not None and value is not _Filler.NULL}
    content = message.get("content")
    if isinstance(content, list):
        parts = checked_parts(content, where)
        message["content"] = parts if any(map(is_slot, parts)) else text_in(parts)
    elif not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise UsageError(f"{where} has the content {content!r:.60}, not text. Write it as {_SHAPE}.")
    return message


def checked_parts(content: list[Any], where: str) -> list[dict[str, Any]]:
    """Each as {"type": "text", "text": ...} or {"type": "image"}, which has an "image" if the part held its own."""
    return [_checked_part(part, where) for part in content]


def _checked_part(part: Any, where: str) -> dict[str, Any]:
    given = _given(part)
    is_untyped = "image" in given and given.keys().isdisjoint(("type", "text"))
    if slot := as_slot(given | {"type": "image"} if is_untyped else given):
        return slot
    if not isinstance(given.get("text"), str) or given.get("type") in ("video", "audio"):
        raise UsageError(f"{where} has the part {part!r:.60}. Covey takes text and pictures, and no video or audio.")
    return {"type": "text", "text": given["text"]}


def _given(part: Any) -> dict[str, Any]:
    items = part.items() if isinstance(part, Mapping) else ()
    return {key: value for key, value in items if value is not None and value is not _Filler.NULL}


def as_slot(part: Any) -> dict[str, Any] | None:
    """A picture's part, from TRL's, OpenAI's, Anthropic's or MCP's spelling. None for anything else."""
    given = _given(part)
    if not (isinstance(kind := given.get("type"), str) and kind in _PICTURE_TYPES):
        return None
    value = next((given[key] for key in _PICTURE_KEYS if key in given), None)
    if type(value) is dict:
        value = as_written(value)
        value = value.get("url") or value.get("data") or value
    return {"type": "image"} if value is None else {"type": "image", "image": value}


def is_slot(part: Any) -> bool:
    """Whether it is a picture's, filled or not."""
    return isinstance(part, Mapping) and part.get("type") == "image"


def slots_in(messages: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part for content in contents for part in content if is_slot(part)]


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [slot["image"] for slot in slots_in(messages) if "image" in slot]


def text_in(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content if not is_slot(part))


def with_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
