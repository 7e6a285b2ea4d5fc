"""Sampled ids as text, and the strings in it that end a turn."""

from collections.abc import Sequence
from typing import Any

from covey.pictures import plain_ids

_BROKEN = "\ufffd"  # what part of a character decodes to
_LONGEST_CHARACTER = 4  # bytes


def decoded(tokenizer: Any, ids: Sequence[int], **options: Any) -> str:
    """A model may have rows for ids that its tokenizer lacks. A fast tokenizer leaves those out, and others raise."""
    ids = plain_ids(ids)
    known = ids if getattr(tokenizer, "is_fast", False) else filter(len(tokenizer).__gt__, ids)
    return tokenizer.decode(list(known), **options)


def id_count(tokenizer: Any) -> int:
    """One more than its highest id."""
    return max(tokenizer.get_vocab().values()) + 1


class StopStrings:
    """A turn ends with the token that completes one of the strings. Only the turn's own tokens count."""

    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        self.strings = list(strings)
        self.tokenizer = tokenizer
        self.id_count = id_count(tokenizer)
        # A token is at least a byte. One more is read, as a text's first token may lose its leading space.
        self.window = max(len(string.encode()) for string in strings) + 1

    def reached(self, ids: Sequence[int], end: int) -> bool:
        """Whether there is one in the last few tokens of ids[:end]. The cost does not grow with the turn."""
        tail: list[int] = []
        for at in reversed(range(end)):
            if ids[at] < self.id_count:
                tail.insert(0, ids[at])
            if len(tail) == self.window + _LONGEST_CHARACTER:
                break
        # Some tokenizers lose a whole run of byte tokens if it starts inside a character.
        for start in range(min(_LONGEST_CHARACTER, len(tail))):
            text = self.tokenizer.decode(tail[start:], clean_up_tokenization_spaces=False)
            if any(string in text for string in self.strings):
                return True
            if not text.startswith(_BROKEN):
                break
        return False
