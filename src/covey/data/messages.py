"""What counts as a well-formed chat."""

import enum
from collections.abc import Mapping
from typing import Any

from covey.errors import UsageError
from covey.trace import Message

_SHAPE = '{"role": "user", "content": "..."}'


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
    """A copy of the chat in which every content is text."""
    if not isinstance(chat, (list, tuple)):
        raise UsageError(f"{where} has the prompt {chat!r:.60}. Give a string, or a list of messages like {_SHAPE}.")
    messages = [_checked(message, f"{where}, message {number}") for number, message in enumerate(chat, 1)]
    if not any(message.get("content", "").strip() for message in messages):
        raise UsageError(f"{where} has an empty prompt. Fill it in, or delete the row.")
    return messages


def _checked(message: Any, where: str) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UsageError(f"{where} has no role: {message!r:.80}. Write it as {_SHAPE}.")
    # Templates test for a key's presence, and the APIs that chats are recorded from write None for what is absent.
    message = {key: value for key, value in message.items() if value is not None and value is not _Filler.NULL}
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise UsageError(f"{where} holds an image or other content that is not text. Covey trains on text only.")
        message["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise UsageError(f"{where} has the content {content!r:.60}, not text. Write it as {_SHAPE}.")
    return message
