"""The processor's output for a whole row, of which it has seen only the prompt, or each reply alone."""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from covey.errors import TrainingError
from covey.models.forest import shared_length
from covey.pictures import Pictures, PictureToken, pictures_in, plain_ids, token_types
from covey.trace import Ids

_UNSEEN = -1
_JOINED: weakref.WeakKeyDictionary[Pictures, Pictures] = weakref.WeakKeyDictionary()  # by the last of their parts


def all_pictures(ids: Ids) -> Pictures:
    """As if the processor had been given them together. A word parts those that the row does not have side by side."""
    first, *others = shown = pictures_in(ids)
    if not others:
        return first
    starts = [place for place, token in enumerate(ids) if isinstance(token, PictureToken) and token.index == 0]
    words = ["" if not start or isinstance(ids[start - 1], PictureToken) else "a" for start in starts]
    text = "".join(word + pictures.text for word, pictures in zip(words, shown, strict=True))
    images = tuple(image for pictures in shown for image in pictures.images)
    joined = _JOINED.get(shown[-1])
    if joined is None or (joined.text, joined.images) != (text, images):
        _JOINED.pop(shown[-2], None)  # the episode has gone on, and memory would grow with the square of its turns
        joined = _JOINED[shown[-1]] = Pictures(images, text)
    return joined


def for_row(ids: Ids, processed: Mapping[str, Any], placeholders: Collection[int]) -> tuple[dict[str, Any], list[int]]:
    """And the places of tokens that the processor never saw. Each is text, and attends across as the one before it."""
    sources = _sources(ids, processed["input_ids"][0].tolist(), placeholders)
    by_token = dict.fromkeys(token_types(processed), sources) | {"cross_attention_mask": np.maximum.accumulate(sources)}
    row = torch.tensor([plain_ids(ids)])
    arguments = {**processed, "input_ids": row, "attention_mask": torch.ones_like(row)}
    for name in by_token.keys() & processed.keys():
        then_zeros = torch.cat([processed[name], torch.zeros_like(processed[name][:, :1])], 1)
        arguments[name] = then_zeros[:, by_token[name]]
    return arguments, np.flatnonzero(sources == _UNSEEN).tolist()


def _sources(ids: Ids, theirs: list[int], placeholders: Collection[int]) -> np.ndarray:
    """For each token its place among the processor's: the placeholders, and as much around them as is alike."""
    own_places = [place for place, token in enumerate(ids) if isinstance(token, PictureToken)]
    their_places = [place for place, token in enumerate(theirs) if token in placeholders]
    if len(own_places) != len(their_places):
        raise TrainingError(
            f"An episode has {len(own_places)} tokens for its pictures, but the processor gives them "
            f"{len(their_places)} together, and this model must see them together."
        )
    sources = np.full(len(ids), _UNSEEN)
    sources[own_places] = their_places
    for own, other in zip(_gaps(own_places, len(ids)), _gaps(their_places, len(theirs)), strict=True):
        words = ids[own.start : own.stop]
        their_words = theirs[other.start : other.stop]
        ahead = shared_length(words, their_words) if own.start else 0
        behind = shared_length(words[::-1], their_words[::-1]) if own.stop < len(ids) else 0
        sources[own.start : own.start + ahead] = other[:ahead]
        sources[own.stop - behind : own.stop] = other[len(other) - behind :]
    return sources


def _gaps(places: list[int], length: int) -> list[range]:
    return [range(before + 1, after) for before, after in zip([-1, *places], [*places, length], strict=True)]
