"""Rotary positions with several axes (Wang et al. 2024), in which a picture has a height and a width.

They are held as offsets from each token's place in its sequence. Text has one offset on all axes, which changes at each
picture. A table of offsets is [axes + 1, placeholders]: each placeholder's own, and last that of the text after it.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from covey.models.attention import Unsupported
from covey.pictures import Pictures, PictureToken
from covey.trace import Ids


def offset_table(position_ids: Tensor, is_placeholder: np.ndarray) -> np.ndarray:
    """From the model's positions for one row, [axes, 1, tokens]."""
    if position_ids.dim() != 3 or position_ids.is_floating_point():
        raise Unsupported("it gives pictures positions of its own kind")
    positions = position_ids[:, 0].cpu().numpy()
    positions = np.column_stack([positions, np.full(len(positions), positions.max() + 1)])  # for one more word
    offsets = positions - np.arange(positions.shape[1])
    placeholders = np.flatnonzero(is_placeholder)
    text = np.append(np.flatnonzero(~is_placeholder), len(is_placeholder))
    after = offsets[0, text[np.searchsorted(text, placeholders)]]
    if (offsets[:, text] != np.append(0, after)[np.searchsorted(placeholders, text)]).any():
        raise Unsupported("its positions of text do not simply go on from a picture")
    return np.vstack([offsets[:, placeholders], after])


def offsets_of(ids: Ids, table_of: Callable[[Pictures], np.ndarray]) -> np.ndarray:
    """[axes, tokens + 1], with that of the next token last. With no picture it has one axis."""
    places = [place for place, token in enumerate(ids) if isinstance(token, PictureToken)]
    columns = []
    start = after = 0  # the offset of the text before these pictures, and that after the last placeholder
    last = None
    for token in (ids[place] for place in places):
        assert isinstance(token, PictureToken)
        if last is None or token != last + 1:
            start = after
            table = table_of(token.pictures)
        columns.append(start + table[:, token.index])
        after = columns[-1][-1]
        last = token
    if not columns:
        return np.zeros((1, len(ids) + 1), dtype=np.int64)
    *own, of_text = np.stack(columns, 1)
    offsets = np.tile(np.append(0, of_text)[np.searchsorted(places, np.arange(len(ids) + 1))], (len(own), 1))
    offsets[:, places] = own
    return offsets
