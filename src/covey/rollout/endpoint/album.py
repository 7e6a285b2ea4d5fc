"""Pictures on their way to an agent and back, as the `data:` URLs that OpenAI's clients send."""

import base64
import hashlib
import io
from typing import Any
from weakref import WeakKeyDictionary

from covey.data.messages import images_in, is_slot
from covey.pictures import Pictures, pictures_in
from covey.rollout.endpoint.request import Refusal
from covey.rollout.reply_parts import CANNOT_SEE, BadPicture, picture_part
from covey.trace import Message, Prompt

MOST_PICTURES = 256  # in one request
MOST_PIXELS = 500_000_000  # of all those, as a small file may hold a large picture

_urls: WeakKeyDictionary[Pictures, list[str]] = WeakKeyDictionary()  # which siblings share


def sendable(prompt: Prompt) -> str | list[Message]:
    """Its content, with each picture as an `image_url` part. PNG loses nothing."""
    if isinstance(prompt.content, str) or not (images := images_in(prompt.content)):
        return prompt.content
    known = _urls.setdefault(found[0], []) if (found := pictures_in(prompt.ids)) else []
    known += map(_url_of, images[len(known) :])
    urls = iter(known)

    def sent(part: Any) -> Any:
        return {"type": "image_url", "image_url": {"url": next(urls)}} if is_slot(part) else part

    return [
        message | {"content": list(map(sent, message["content"]))} if images_in([message]) else message
        for message in prompt.content
    ]


def _url_of(image: Any) -> str:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


class Album:
    """One episode's pictures. Each is decoded once, however often the history is sent."""

    def __init__(self, can_see: bool) -> None:
        self._can_see = can_see
        self._images: dict[bytes, Any] = {}  # by their URLs' digests

    def opened(self, messages: list[Message]) -> list[Message]:
        """With an image in place of each URL."""
        urls = images_in(messages)
        if urls and not self._can_see:
            raise Refusal(f"The messages have a picture, but {CANNOT_SEE}", param="messages")
        if len(urls) > MOST_PICTURES:
            raise Refusal(f"A request may have at most {MOST_PICTURES} pictures.", param="messages")
        images: dict[bytes, Any] = {}

        def part_of(part: dict[str, Any], place: int) -> dict[str, Any]:
            if not is_slot(part):
                return part
            key = hashlib.blake2b(part["image"].encode(), digest_size=16).digest()
            if key not in images:
                images[key] = self._images.get(key) or _decoded(part["image"], f"messages.{place}")
            if sum(image.width * image.height for image in images.values()) > MOST_PIXELS:
                raise Refusal(f"A request's pictures may have at most {MOST_PIXELS:,} pixels.", param="messages")
            return {"type": "image", "image": images[key]}

        opened = [
            each | {"content": [part_of(part, place) for part in each["content"]]} if images_in([each]) else each
            for place, each in enumerate(messages)
        ]
        self._images |= images
        return opened


def _decoded(url: str, param: str) -> Any:
    try:
        return picture_part(url, param)["image"]
    except BadPicture as error:
        raise Refusal(str(error), "invalid_image", param) from error
