"""A text with its pictures as ids, by the processor, and how many those will be without running it."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from covey.console import warn_once
from covey.errors import UsageError
from covey.pictures import Pictures

_FIRST_DISGUISE = 0x10FFF0  # the last few characters for private use
_TRIALS = 6  # the sizes at which a processor's own count is held to what it really makes

Size = tuple[int, int]


class PictureEncoder:
    """Owns a run's processor, for the prompts and for replies.

    placeholders: the ids that a picture's features take the place of.
    is_in_case: nothing says that a picture will come, so the run does without it sooner than pay or fail.
    """

    def __init__(self, processor: Any, placeholders: Iterable[int], is_in_case: bool = False) -> None:
        self.is_in_case = is_in_case
        self.processor = processor
        self.placeholders = frozenset(placeholders)
        self.tokenizer = tokenizer = processor.tokenizer
        if not getattr(processor, "image_token", None) or not self.placeholders:
            raise UsageError(f"{type(processor).__name__} has no token for a picture, so Covey cannot place one.")
        self.slot = str(processor.image_token)  # what a chat template writes for a picture
        others = (getattr(processor, f"{kind}_token", None) for kind in ("video", "audio"))
        spellings = {self.slot, *tokenizer.convert_ids_to_tokens(list(self.placeholders)), *filter(None, others)}
        longest_first = sorted(map(str, filter(None, spellings)), key=lambda each: (-len(each), each))
        self._disguises = {spelling: chr(_FIRST_DISGUISE + place) for place, spelling in enumerate(longest_first)}
        self._spellings = {disguise: spelling for spelling, disguise in self._disguises.items()}
        self._said: set[str] = set()
        self._by_size: dict[Size, int] = {}
        self._by_kind: dict[Hashable, int] = {}
        self._offsets: set[int | None] = set()  # of the real lengths from the processor's own counts
        self._kinds_hold = True

    def hidden(self, value: Any) -> Any:
        """A copy of some messages in which no text spells a placeholder, so that only the template writes slots."""
        if isinstance(value, str):
            for spelling, disguise in self._disguises.items():
                value = value.replace(spelling, disguise) if spelling in value else value
        elif isinstance(value, list):
            return [self.hidden(item) for item in value]
        elif isinstance(value, dict):
            return {key: self.hidden(item) for key, item in value.items()}
        return value

    def shown(self, text: str) -> str:
        for disguise, spelling in self._spellings.items():
            text = text.replace(disguise, spelling)
        return text

    def check_slots(self, text: str, count: int, where: str) -> None:
        if (slots := text.count(self.slot)) != count:
            raise UsageError(
                f"{where} has {count} pictures, but the chat template wrote {slots} slots ({self.slot}) for them. "
                "Most templates show pictures only in a user's message. If only the processor's own template shows "
                "them, pass the processor as processing_class."
            )
        if self.shown(text) != text:
            advice = 'is a plain token to the model. To place a picture, write a part {"type": "image"}.'
            warn_once(self._said, "spelt", f"{where} spells a picture's placeholder in its text, where it {advice}")

    def encode(self, text: str, images: Sequence[Any], where: str) -> list[int]:
        """Marked ids, with no BOS. text: rendered from `hidden` messages, with a slot for each of the RGB images."""
        if not images:
            return self.tokenizer(self.shown(text), add_special_tokens=False, verbose=False)["input_ids"]
        self.check_slots(text, len(images), where)
        # The processor would count a spelt placeholder as a slot, so it is given an EOS there, which is swapped back.
        eos = self.tokenizer.eos_token
        either = re.compile("|".join([re.escape(eos), *self._spellings]))
        meant = iter(either.findall(text))
        pictures = Pictures(images, either.sub(lambda _: eos, text))
        try:
            ids = pictures.processed(self.processor)["input_ids"][0].tolist()
        except Exception as error:  # such as for a picture that is too narrow
            sizes = ", ".join(f"{image.width} x {image.height}" for image in images)
            raise UsageError(f"{where} has pictures of {sizes}, which the processor refuses: {error!s:.300}") from error
        if self.placeholders.isdisjoint(ids):
            raise UsageError(f"{where} got none of the model's image tokens from the processor. Use the model's own.")
        marked = []
        for token in pictures.marked(ids, self.placeholders):
            spelling = self._spellings.get(next(meant, eos)) if token == self.tokenizer.eos_token_id else None
            marked += self.encode(spelling, (), where) if spelling else [token]
        return marked

    def added_by(self, size: Size, where: str) -> int:
        """How many tokens a picture of that size adds to its slot. Those beside it may merge, and so be a few less.

        A processor takes up to a second, so it is tried on a few sizes, and then as far as its own count is unsure.
        """
        if size not in self._by_size:
            count, kind = self._own_count(size)
            has_been_tried = len(self._by_size) >= _TRIALS and self._kinds_hold
            if has_been_tried and kind in self._by_kind:
                added = self._by_kind[kind]
            elif has_been_tried and count and len(self._by_kind) >= _TRIALS and (offset := self._only_offset()):
                added = count + offset[0]
            else:
                added = self._measured(size, where)
                self._kinds_hold &= self._by_kind.setdefault(kind, added) == added
                self._offsets.add(count and added - count)
            self._by_size[size] = added
        return self._by_size[size]

    def _only_offset(self) -> list[int]:
        return [offset for offset in self._offsets if offset is not None] if len(self._offsets) == 1 else []

    def _own_count(self, size: Size) -> tuple[int | None, Hashable]:
        """The tokens that the processor tells vLLM to expect, and all that it tells. Not each can, nor is right."""
        try:
            told = self.processor._get_num_multimodal_tokens(image_sizes=[size[::-1]])
            return int(told.num_image_tokens[0]), (repr(told), size[0] > size[1])  # a row of tiles may have an end
        except Exception:
            return None, size

    def _measured(self, size: Size, where: str) -> int:
        from PIL import Image

        return len(self.encode(self.slot, [Image.new("RGB", size)], where)) - len(self.encode(self.slot, (), where))
