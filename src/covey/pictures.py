"""Pictures as tokens, so that all which compares ids tells two pictures apart, and computes one picture once.

A processor gives every picture the same placeholder id. Here each placeholder is a `PictureToken`: an int with a value
of its own, which knows its pictures. Forests, the cache and micro-batches take it for any other id. It is no id of the
vocabulary, so a tokenizer, a user or a file gets `plain_ids`. Nothing here imports Pillow.
"""

import functools
import hashlib
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

_FIRST_VALUE = 2**62  # above every vocabulary, and still an int64 with a digest added


class Pictures:
    """Those that go through the processor together: all of one prompt, or all of one reply.

    images: in order, each an upright RGB image of Pillow's.
    text: what the processor is given with them, with a slot for each.
    processed: what it made of the two, if the caller has that already.
    """

    def __init__(self, images: Sequence[Any], text: str, processed: Mapping[str, Any] | None = None) -> None:
        self.images = tuple(images)
        self.text = text
        self._processed = processed

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Another process gets the images alone, which are far smaller than their tensors."""
        return Pictures, (self.images, self.text)

    def __deepcopy__(self, _: object) -> "Pictures":
        return self

    @functools.cached_property
    def digest(self) -> bytes:
        """Of the pixels alone, so that two questions about one picture share it."""
        whole = hashlib.blake2b(digest_size=16)
        for image in self.images:
            whole.update(repr(image.size).encode())
            whole.update(image.tobytes())
        return whole.digest()

    def processed(self, processor: Any) -> Mapping[str, Any]:
        """The processor's output for one row, as tensors on the CPU. It is made once on each process."""
        if self._processed is None:
            self._processed = processor(
                text=[self.text], images=[list(self.images)], add_special_tokens=False, return_tensors="pt"
            )
        return self._processed

    def tensors(self, processor: Any) -> dict[str, Any]:
        """The model's arguments that describe the pictures, such as `pixel_values`."""
        processed = self.processed(processor)
        of_the_text = {"input_ids", "attention_mask", *token_types(processed)}
        return {name: value for name, value in processed.items() if name not in of_the_text}

    def marked(self, ids: Iterable[int], placeholders: Container[int]) -> list[int]:
        """The processor's ids for these pictures, with each placeholder as a `PictureToken`."""
        marked = list(ids)
        places = [place for place, token in enumerate(marked) if token in placeholders]
        for index, place in enumerate(places):
            marked[place] = PictureToken(marked[place], self, index)
        return marked


class PictureToken(int):
    """A placeholder that a picture's features take the place of. One that the policy draws is a plain int."""

    placeholder: int  # the id that the model is fed
    pictures: Pictures
    index: int  # among all the placeholders of those pictures

    def __new__(cls, placeholder: int, pictures: Pictures, index: int) -> "PictureToken":
        token = super().__new__(cls, _FIRST_VALUE + int.from_bytes(pictures.digest) % 2**61 + index)
        token.placeholder = placeholder
        token.pictures = pictures
        token.index = index
        return token

    def __reduce__(self) -> tuple[type, tuple[int, Pictures, int]]:
        return PictureToken, (self.placeholder, self.pictures, self.index)


def token_types(processed: Mapping[str, Any]) -> set[str]:
    """The names of a processor's outputs that give each token a kind, with 0 for text."""
    return {name for name in processed if name.endswith("token_type_ids")}


def has_pictures(ids: Iterable[int]) -> bool:
    return max(ids, default=0) >= _FIRST_VALUE


def plain_ids(ids: Iterable[int]) -> list[int]:
    """As the processor gave them."""
    return [token.placeholder if isinstance(token, PictureToken) else token for token in ids]


def pictures_in(ids: Iterable[int]) -> list[Pictures]:
    """In order, once for each time that they are shown."""
    return [token.pictures for token in ids if isinstance(token, PictureToken) and token.index == 0]
