"""What a tool or an environment returns, as a message's content: text, or parts with pictures among them."""

import os
import re
from collections.abc import Mapping, ValuesView
from typing import Any

from covey.data.images import is_encoded, is_picture, is_pillow_image, picture
from covey.data.limits import MAX_NESTING, PICTURE_FILE
from covey.data.messages import as_slot, is_slot
from covey.errors import EpisodeError, UsageError

Parts = list[dict[str, Any]]

CANNOT_SEE = (
    "this run takes text only. Pictures need a vision-language model, Pillow, and the model's processor: pass "
    "that as processing_class, and not its tokenizer."
)
NEEDS_A_CHAT = "pictures need chat prompts. Give lists of messages, or set as_chat=True."
_PRINTED_PICTURE = re.compile(r"<PIL\.[\w.]+ image mode=")


class BadPicture(EpisodeError):
    """It costs the episode. It is not told to the model, as a tool's error is, since the model cannot mend it."""


def text_of(content: Any) -> str | None:
    """Of a string or of text parts; otherwise None. Half a character, which no tokenizer takes, becomes `?`."""
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    return content.encode(errors="replace").decode() if isinstance(content, str) else None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def printed(reply: Any, source: str, can_see: bool) -> str:
    """Of a reply that is neither text nor parts. source: the function that returned it."""
    text = str(reply)
    if not isinstance(reply, str) and (_PRINTED_PICTURE.search(text) or (can_see and _holds_a_picture(reply))):
        raise BadPicture(f"{source} returned a picture inside {text:.80}. Return it alone, or in a list with texts.")
    return text


def _holds_a_picture(reply: Any) -> bool:
    level = {id(reply): reply}
    for _ in range(MAX_NESTING):
        if any(_picture_in(item) is not None for item in level.values()):
            return True
        below = (item.values() if isinstance(item, Mapping) else item for item in level.values())
        lists = (each for each in below if isinstance(each, list | tuple | ValuesView))
        level = {id(item): item for items in lists for item in items}
    return False


def parts_of(reply: Any, source: str, can_see: bool, prints_arrays: bool = False) -> Parts | None:
    """None if it has no picture. Each is checked and copied, so the function may go on drawing on its own.

    prints_arrays: in a run that cannot see, an array is just numbers, as bytes and addresses are just text there.
    """
    items = reply if isinstance(reply, list | tuple) else [reply]
    found = [_picture_in(item) for item in items]
    if not can_see:
        is_meant = any(is_slot(item) and "image" in item for item in items)
        if is_meant or any(is_pillow_image(value) or (hasattr(value, "ndim") and not prints_arrays) for value in found):
            raise UsageError(f"{source} returned a picture, but {CANNOT_SEE}")
        return None
    if all(value is None for value in found):
        return None
    return [
        _text_part(item, source) if value is None else picture_part(value, f"The reply from {source}")
        for item, value in zip(items, found, strict=True)
    ]


def _picture_in(item: Any) -> Any:
    """Outside a part, bytes and arrays count only if they can hardly be anything else."""
    is_model = hasattr(type(item), "model_fields")  # as MCP's client gives them
    if slot := as_slot(vars(item) if is_model else item):
        return slot.get("image", "")
    if isinstance(item, bytes | bytearray):
        return item if PICTURE_FILE.match(item) else None
    is_frame = is_picture(item) and getattr(item, "ndim", 0) == 3 and str(item.dtype).endswith("uint8")
    return item if is_pillow_image(item) or (is_frame and {3, 4} & {item.shape[0], item.shape[2]}) else None


def _text_part(item: Any, source: str) -> dict[str, Any]:
    item = vars(item) if hasattr(type(item), "model_fields") else item
    if (text := text_of([item] if isinstance(item, Mapping) else item)) is None:
        raise BadPicture(f"{source} returned {item!r:.80} beside a picture. Give only texts and pictures there.")
    return {"type": "text", "text": text}


def picture_part(value: Any, where: str) -> dict[str, Any]:
    """A string may have come from the model, so it is never taken for a path."""
    value = value.get("bytes") if isinstance(value, Mapping) and value.get("bytes") else value
    is_text = isinstance(value, str) and is_encoded(value.strip())
    if isinstance(value, Mapping) or not (is_text or isinstance(value, os.PathLike) or is_picture(value)):
        raise BadPicture(
            f"{where} has {value!r:.80} as a picture. Give a Pillow image, an array, a file's bytes, a pathlib.Path, "
            "base64 or a data: URL. Covey fetches no URL, and opens no path that is a string."
        )
    try:
        return {"type": "image", "image": picture(value, where)}
    except UsageError as error:
        raise BadPicture(str(error)) from error
