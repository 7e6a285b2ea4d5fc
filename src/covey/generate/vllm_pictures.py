"""A context with pictures, as vLLM takes it. Its own processor widens one slot for each into the placeholders."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from covey.errors import TrainingError
from covey.models.forest import shared_length
from covey.pictures import Pictures, PictureToken, pictures_in, plain_ids


@dataclass(frozen=True)
class Slots:
    """Undoes what the trainer's processor did to a context's pictures."""

    processor: Any

    @property
    def token(self) -> int:
        return self.processor.tokenizer.convert_tokens_to_ids(str(self.processor.image_token))

    def narrowed(self, context: Sequence[int]) -> list[int]:
        ids = plain_ids(context)
        for place, token in reversed(list(enumerate(context))):
            if isinstance(token, PictureToken) and token.index == 0:
                wide, narrow = self._both_ways(token.pictures)
                before = shared_length(wide, narrow)
                after = shared_length(wide[before:][::-1], narrow[before:][::-1])
                start = place - wide.index(token.placeholder)
                ids[start + before : start + len(wide) - after] = narrow[before : len(narrow) - after]
        return ids

    def _both_ways(self, pictures: Pictures) -> tuple[list[int], list[int]]:
        """The ids of their text: with placeholders, and with slots."""
        wide = pictures.processed(self.processor)["input_ids"][0].tolist()
        return wide, self.processor.tokenizer.encode(pictures.text, add_special_tokens=False)


def images_in(context: Sequence[int]) -> list[Any]:
    return [image for pictures in pictures_in(context) for image in pictures.images]


def as_url(image: Any) -> str:
    """With no loss."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def check_widened(context: Sequence[int], theirs: Sequence[int], advice: str) -> None:
    """vLLM must have sampled after the very ids that the trainer learns from."""
    if (ours := plain_ids(context)) != list(theirs):
        raise TrainingError(
            f"vLLM made {len(theirs)} tokens of a context with pictures and the trainer {len(ours)}, and they part "
            f"at token {shared_length(ours, theirs)}. Either a text before a picture holds the token that marks one, "
            f"or vLLM's processor differs from the trainer's. {advice}"
        )
