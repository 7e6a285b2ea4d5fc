"""A chat's text as tokens. The text is always the template's, and its ids are the sampled ones wherever they fit."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from covey.data.encoding import bos_of
from covey.generate.text import decoded
from covey.models.forest import shared_length
from covey.pictures import has_pictures
from covey.rollout.gallery import Gallery
from covey.trace import Ids, Segment

_KEPT_APART = 3  # of the messages that a branch repeats, the last few, which the template may yet write another way
_LONGEST_GENERATION_PROMPT = 64  # tokens
_IN_NO_TEXT = "\ud800"  # half a character


@dataclass(frozen=True)
class _Spelling:
    """A segment ends where this text does, if that follows `base`."""

    base: Segment | None
    text: str


class Contexts:
    """Remembers what text each segment stands for, so that of a growing chat only the new end is tokenised."""

    def __init__(self, tokenizer: Any, end_markers: Collection[int], gallery: Gallery | None = None) -> None:
        self.gallery = gallery
        self.tokenizer = tokenizer
        self.end_markers = end_markers
        self._spellings: WeakKeyDictionary[Segment, _Spelling] = WeakKeyDictionary()
        self._bos = tuple(bos_of(tokenizer))

    def encode(self, text: str) -> Ids:
        return self.gallery.encode(text, self._encode_words) if self.gallery else self._encode_words(text)

    def _encode_words(self, text: str) -> Ids:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        return decoded(self.tokenizer, ids, clean_up_tokenization_spaces=False)

    def stand_in(self, root: Segment, whole_prompt: Callable[[], str], text: str) -> list[Segment]:
        """Lets a prompt's ids stand for its whole text of today, though they may be cut, or have yesterday's date.

        Returns the prompt without its last tokens, for a text that spells the generation prompt another way.
        """
        if root in self._spellings and text.startswith(self._spellings[root].text):
            return []
        whole = whole_prompt()
        self._spellings[root] = _Spelling(None, whole)
        for count in range(1, min(len(root.ids), _LONGEST_GENERATION_PROMPT)):
            tail = self._text_after(root.ids[-count - 1 : -count], root.ids[-count:])
            if whole.endswith(tail) and text.startswith(whole.removesuffix(tail)):
                head = Segment(root.ids[:-count])
                self._spellings[head] = _Spelling(None, whole.removesuffix(tail))
                return [head]
        return []

    def segment(self, text: str, sampled: Sequence[Segment], ending: Callable[[], str]) -> Segment:
        """Its own ids are those that are new to the episode. What it repeats is in parents made for the purpose.

        ending: gives a text that ends as this one does, from about the end of the policy's last turn.
        """
        known = _with_ancestors(sampled)
        base, text, ids = self._rest(text, known)
        parent, taken, repeated = _longest_run(base, ids, known)
        turns = [segment for segment in known if segment.by_policy]
        if turns and parent is not turns[-1]:
            repeated = max(repeated, self._history_in(ids, self.encode(ending()), taken))
        for end, length in self._cuts(ids, text, taken, repeated):
            parent = Segment(ids[taken:end], parent)
            taken = end
            if length is not None:
                self._spellings[parent] = _Spelling(base, text[:length])
        context = Segment(ids[taken:], parent)
        self._spellings[context] = _Spelling(base, text)
        return context

    def _rest(self, text: str, known: Sequence[Segment]) -> tuple[Segment | None, str, Ids]:
        """The segment that spells most of the start of the text, and what follows it, as text and as ids."""
        ends: dict[Segment | None, int] = {None: 0}
        for segment in known:
            spelling = self._spellings.get(segment) or self._spell(segment, text)
            if spelling.base in ends and text.startswith(spelling.text, ends[spelling.base]):
                ends[segment] = ends[spelling.base] + len(spelling.text)
        for base in reversed(sorted(filter(None, ends), key=ends.__getitem__)):  # noqa: C413 (of equals, the latest)
            rest = text[ends[base] :]
            ids = self._ids_after(self.decode(last_ids(base, 1)), rest)
            if ids is None and base.by_policy:  # its last token would merge with the next, but it was sampled
                ids = self._ids_after("\n", rest) or self.encode(rest)
            if ids is not None:
                return base, rest, ids
        ids = self.encode(text)
        return None, text, ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def _spell(self, segment: Segment, chat: str) -> _Spelling:
        text = self._text_after(last_ids(segment.parent, 1), segment.ids)
        if segment.parent is None and not chat.startswith(bos := self.decode(self._bos)):
            text = self.decode(segment.ids[len(self._bos) :]) if text.startswith(bos) else text
        # A picture's ids decode to the spelling of its placeholders, which a text may have without the picture.
        self._spellings[segment] = _Spelling(segment.parent, _IN_NO_TEXT if has_pictures(segment.ids) else text)
        return self._spellings[segment]

    def _text_after(self, before: Ids, ids: Ids) -> str:
        """Decoded alone, the first token could lose its leading space."""
        return self.decode(before + ids).removeprefix(self.decode(before))

    def _ids_after(self, before: str, text: str) -> Ids | None:
        """Encoded alone, it could gain a leading space, or keep one that the token before swallows."""
        first, ids = self.encode(before), self.encode(before + text)
        return ids[len(first) :] if first and ids[: len(first)] == first else None

    def _history_in(self, ids: Ids, ending: Ids, taken: int) -> int:
        """How many of the ids come up to the end of the policy's last turn, if that is beyond the first `taken`."""
        start = len(ids) - shared_length(ids[::-1], ending[::-1])
        if start <= taken or start == len(ids):
            return 0
        return next((at + 1 for at in range(start, len(ids)) if ids[at] in self.end_markers), start)

    def _cuts(self, ids: Ids, text: str, start: int, end: int) -> list[tuple[int, int | None]]:
        """Where to cut ids[start:end] into segments: in tokens, and in characters if that is known."""
        cuts: dict[int, int | None] = {}
        length = len(text)
        for at in reversed(range(start, len(ids))):
            if ids[at] in self.end_markers:
                marker = self.decode([ids[at]])
                length = text.rfind(marker, 0, length)
                if length < 0 or len(cuts) == _KEPT_APART:
                    break
                if at < end:
                    cuts[at + 1] = length + len(marker)
        if end > start:
            cuts.setdefault(end, None)
        return sorted(cuts.items())


def last_ids(segment: Segment | None, count: int) -> Ids:
    """The end of its path."""
    ids: Ids = ()
    while segment is not None and len(ids) < count:
        ids = segment.ids[len(ids) - count :] + ids
        segment = segment.parent
    return ids


def _with_ancestors(segments: Sequence[Segment]) -> list[Segment]:
    """Each once, and after its parent."""
    known: dict[Segment, None] = {}
    for last in segments:
        lineage = []
        segment: Segment | None = last
        while segment is not None and segment not in known:
            lineage.append(segment)
            segment = segment.parent
        known |= dict.fromkeys(reversed(lineage))
    return list(known)


def _longest_run(base: Segment | None, ids: Ids, known: Sequence[Segment]) -> tuple[Segment | None, int, int]:
    """The known segment that has most of the ids after `base`, how many, and how many any has before it differs."""
    ends = {base: 0}
    shared = 0
    for segment in known:
        if segment.parent in ends:
            start = ends[segment.parent]
            same = shared_length(segment.ids, ids[start : start + len(segment.ids)])
            if same == len(segment.ids):
                ends[segment] = start + same
            shared = max(shared, start + same)
    best = max(reversed(ends), key=ends.__getitem__)
    return best, ends[best], shared
