"""The pictures of the rollouts that a checkpoint holds: their very pixels, and their places among the ids."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from covey.pictures import Pictures, PictureToken, plain_ids

_PREFIX = "pictures/"
_SETS = f"{_PREFIX}sets"


class PictureWriter:
    """Is shown all the ids that a checkpoint stores, and then has the tensors of their pictures."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[bytes, str], int] = {}
        self._sets: list[Pictures] = []
        self._counts: Counter[int] = Counter()  # of each set's placeholders

    def stored(self, name: str, ids: Sequence[int]) -> dict[str, Any]:
        """The plain ids under that name, and under `pictures` their runs of placeholders, if there are any."""
        runs: list[dict[str, int]] = []
        for place, token in enumerate(ids):
            if not isinstance(token, PictureToken):
                continue
            if token.index and ids[place - 1] == token - 1:
                runs[-1]["length"] += 1
            else:
                runs.append({"start": place, "length": 1, "set": self._number_of(token.pictures), "index": token.index})
        for run in runs:
            self._counts[run["set"]] = max(self._counts[run["set"]], run["index"] + run["length"])
        return {name: plain_ids(ids)} | ({"pictures": runs} if runs else {})

    def _number_of(self, pictures: Pictures) -> int:
        key = (pictures.digest, pictures.text)
        if key not in self._numbers:
            self._numbers[key] = len(self._sets)
            self._sets.append(pictures)
        return self._numbers[key]

    def tensors(self) -> dict[str, Any]:
        pixels: dict[str, Any] = {}
        sets = []
        for number, pictures in enumerate(self._sets):
            names = [f"{_PREFIX}{pictures.digest.hex()}/{place}" for place in range(len(pictures.images))]
            sets.append({"text": pictures.text, "images": names, "placeholders": self._counts[number]})
            for name, image in zip(names, pictures.images, strict=True):
                if name not in pixels:
                    pixels[name] = torch.from_numpy(np.array(image))
        return pixels | ({_SETS: sets} if sets else {})


class PictureReader:
    """tensors: a checkpoint's."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._sets: list[Pictures] = []
        sets = tensors.get(_SETS, [])
        self._counts = [each["placeholders"] for each in sets]
        if sets:
            from PIL import Image

            images = {name: Image.fromarray(tensors[name].numpy()) for each in sets for name in each["images"]}
            self._sets = [Pictures([images[name] for name in each["images"]], each["text"]) for each in sets]

    def fits(self, placeholders_of: Callable[[Pictures], int]) -> bool:
        """Whether each set would come to as many placeholders as it did."""
        return list(map(placeholders_of, self._sets)) == self._counts

    def ids(self, name: str, saved: Mapping[str, Any]) -> list[int]:
        """From what `PictureWriter.stored` gave."""
        ids = list(saved[name])
        for run in saved.get("pictures", ()):
            for offset in range(run["length"]):
                place = run["start"] + offset
                ids[place] = PictureToken(ids[place], self._sets[run["set"]], run["index"] + offset)
        return ids
