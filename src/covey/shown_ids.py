"""The ids of pictures as a loop by hand gets them: the processor's own, which keep their pictures through any edit."""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Any

from covey.errors import UsageError
from covey.pictures import PictureToken, plain_ids


class Placeholder(int):
    """Equal to the processor's id. It remembers what it stands for, in whichever list it is put."""

    token: int  # a PictureToken, or the id itself if the policy drew it or a text held it
    gap: int  # how far on the next of the same pictures comes, or 0 after the last

    def __new__(cls, token: int, gap: int = 0) -> "Placeholder":
        shown = super().__new__(cls, *plain_ids([token]))
        shown.token = token
        shown.gap = gap
        return shown

    def __reduce__(self) -> tuple[Any, ...]:
        return Placeholder, (self.token, self.gap)


def shown(ids: Sequence[int], placeholders: Container[int]) -> list[int]:
    """placeholders: the run's, of which one on text has none."""
    if not placeholders:
        return list(ids)
    places = [place for place, token in enumerate(ids) if isinstance(token, PictureToken)]
    gaps = {place: later - place for place, later in itertools.pairwise(places) if ids[later] == ids[place] + 1}
    return [
        Placeholder(token, gaps.get(place, 0)) if isinstance(token, PictureToken) or token in placeholders else token
        for place, token in enumerate(ids)
    ]


def restored(ids: Sequence[int], written: Iterable[bool], placeholders: Container[int], where: str) -> list[int]:
    """With each picture as the loop knows it. written: for each id, whether it is the policy's."""
    if not (placeholders or any(isinstance(token, Placeholder) for token in ids)):
        return list(ids)
    tokens = [token.token if isinstance(token, Placeholder) else token for token in ids]
    due: dict[int, int] = {}  # the place and the value of the next token of a picture that has begun
    for place, (given, token, is_policys) in enumerate(zip(ids, tokens, written, strict=False)):
        if isinstance(token, PictureToken) and isinstance(given, Placeholder):
            if not placeholders:
                raise UsageError(f"{where} has a picture, but this trainer takes text only.")
            if is_policys:
                raise UsageError(f"{where} marks a picture's token, at {place}, as `written`. A picture has no loss.")
            if due != ({place: token} if token.index else {}):
                raise _broken(where, place)
            due = {place + given.gap: token + 1} if given.gap else {}
        elif token in placeholders and not (is_policys or isinstance(given, Placeholder)):
            raise UsageError(
                f"{where} has a picture's placeholder, at {place}, that did not come from sample(), so its picture is "
                "not known. Edit the ids as lists: a tensor, an array and JSON lose the pictures."
            )
    if due:
        raise _broken(where, min(due))
    return tokens


def _broken(where: str, place: int) -> UsageError:
    return UsageError(
        f"{where} has been edited inside a picture, near {place}. Keep or remove all of a picture's ids. Those of a "
        "prompt's pictures go together, with all that lies between them."
    )
