"""What counts as a well-formed chat."""

from collections.abc import Mapping
from typing import Any

from covey.errors import UsageError
from covey.trace import Message

_SHAPE = '{"role": "user", "content": "..."}'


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
    # Arrow gives every message the keys of all the others, as None, and templates test for a key's presence.
    message = {key: value for key, value in message.items() if value is not None}
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise UsageError(f"{where} holds an image or other content that is not text. Covey trains on text only.")
        message["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise UsageError(f"{where} has the content {content!r:.60}, not text. Write it as {_SHAPE}.")
    return message
