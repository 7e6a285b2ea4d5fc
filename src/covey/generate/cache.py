"""The paged KV cache: which pages each sequence has, which it shares, and how many there may be."""

import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil
import torch

from covey.footprint import CACHE_SHARE
from covey.generate.pages import NO_PAGE, PAGE, Content, Match, PagePool, contents_of, pages_for
from covey.generate.states import Snapshot, StateStore
from covey.memory import free_bytes
from covey.pictures import PictureToken

WindowSize = int | None  # a layer's sliding window, if it has one
Tables = dict[WindowSize, "array[int]"]  # a sequence's pages in each pool, in order


def default_budget(device: torch.device) -> int:
    """In bytes: most of what is free on a GPU, and otherwise a quarter of the machine's memory over its processes."""
    if device.type == "cuda":
        return int(CACHE_SHARE * free_bytes(device))
    return psutil.virtual_memory().total // 4 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _splits_picture(ids: Sequence[int], length: int) -> bool:
    return 0 < length < len(ids) and all(isinstance(token, PictureToken) for token in ids[length - 1 : length + 1])


@dataclass(frozen=True)
class Placement:
    """Where a new sequence lies in the cache, and what a prefill must add."""

    tables: Tables
    cached: int  # its first tokens, whose keys are there already
    writes_from: dict[WindowSize, int]  # in each pool. Its tokens before that lie in pages that it shares
    start: Snapshot | None = None  # the mixers' states after the cached tokens
    fork: int | None = None  # a later length at which it parts from an earlier sequence, so that others may too


@dataclass
class _Incoming:
    """What one pool has promised to the next prefill."""

    pages: dict[Content, int] = field(default_factory=dict)  # whole pages that it will fill
    sources: list[int] = field(default_factory=list)  # pages that hold the start of a new one
    targets: list[int] = field(default_factory=list)


class PagedCache:
    """Gives each sequence a table of pages. The scheduler owns it, and the decoder reads and writes the pages.

    Sequences share the whole pages of a common prefix, and copy the page in which they part. So any prefix that is
    here is found, to the token, but none that ends inside a picture, whose tokens may attend to each other both ways.
    A page that a sliding window has left behind is given back.

    max_tokens or max_bytes: the budget. It always has room for the one longest sequence that `expect` was told of.
    growth: the factor by which a pool grows when no page is free.
    states: if the model has mixers. A prefix then counts as cached only as far as they have a snapshot.
    """

    def __init__(
        self,
        windows: Sequence[WindowSize],
        max_tokens: int | None,
        max_bytes: int,
        growth: float,
        states: StateStore | None,
    ) -> None:
        # With no attention at all, empty pages still tell which prefixes have been seen.
        self.pools = {window: PagePool(window, growth) for window in windows or [None]}
        self.states = states
        self.max_tokens = max_tokens
        self.max_bytes = max_bytes
        self.longest = 0
        self._page_bytes = 0  # known after the first prefill
        self._incoming = {window: _Incoming() for window in self.pools}

    def expect(self, tokens: int) -> None:
        self.longest = max(self.longest, tokens)

    @property
    def limit(self) -> int:
        """The most pages in a pool. A sequence may need one more than its length, to copy from."""
        budget = pages_for(self.max_tokens) if self.max_tokens else self.max_bytes // max(self._page_bytes, 1)
        return max(budget, pages_for(self.longest) + 1)

    def place(self, ids: Sequence[int], reusable: int, spare: int) -> Placement | None:
        """Finds pages for a new sequence, or None if that would not leave `spare` pages free.

        reusable: how many of its first tokens need not be computed, if they are here.
        """
        contents = contents_of(ids)
        matches = {window: [pool.find(content) for content in contents] for window, pool in self.pools.items()}
        cached = self._cached_length(matches, reusable)
        while _splits_picture(ids, cached):
            picture_start = next(at for at in reversed(range(cached)) if not _splits_picture(ids, at))
            cached = self._cached_length(matches, picture_start)  # less, if a window has left those pages behind
        start = fork = None
        if self.states is not None:
            seen = cached // PAGE * PAGE  # rounded, so that contexts which part at nearly the same place agree
            while _splits_picture(ids, seen):
                seen += 1
            starts = self.states.starts_of(ids, cached)
            start = next(
                (each for each in starts if self._cached_length(matches, len(each.ids)) == len(each.ids)), None
            )
            cached = len(start.ids) if start else 0
            fork = seen if seen > cached and self.states.forks else None
        shared = {window: self._shareable(window, contents, matches[window], cached) for window in self.pools}
        for window, pool in self.pools.items():
            taken = len(contents) - pool.first_page(cached) - sum(not pool.is_idle(page) for page in shared[window])
            if pool.in_use + taken + 1 + spare > self.limit:
                return None

        tables = {}
        writes_from = {}
        for window, pool in self.pools.items():
            table = array("q", [NO_PAGE] * pool.first_page(cached) + shared[window])
            for page in shared[window]:
                pool.hold(page)
            writes_from[window] = max(cached, len(table) * PAGE)
            self._add_own_pages(window, table, contents, matches[window], cached)
            tables[window] = table
        return Placement(tables, cached, writes_from, start, fork)

    def _cached_length(self, matches: dict[WindowSize, list[Match]], reusable: int) -> int:
        """The longest prefix of which every pool has all that the next token sees."""
        length = reusable
        for window, found in matches.items():
            ends = [place * PAGE + match.length for place, match in enumerate(found) if match.length]
            holes = [place * PAGE + match.length for place, match in enumerate(found) if match.length < PAGE]
            length = min(length, holes[0] if window is None and holes else max(ends, default=0))
        for window, found in matches.items():
            places = range(self.pools[window].first_page(length), pages_for(length))
            if any(found[place].length < min(PAGE, length - place * PAGE) for place in places):
                return 0
        return length

    def _shareable(self, window: WindowSize, contents: list[Content], matches: list[Match], cached: int) -> list[int]:
        """Its first whole pages, as far as they are here already or come with the next prefill."""
        pages = []
        for place in range(self.pools[window].first_page(cached), len(contents)):
            if (place + 1) * PAGE <= cached:
                pages.append(matches[place].page)
            elif contents[place] in self._incoming[window].pages:
                pages.append(self._incoming[window].pages[contents[place]])
            else:
                break
        return pages

    def _add_own_pages(
        self, window: WindowSize, table: "array[int]", contents: list[Content], matches: list[Match], cached: int
    ) -> None:
        pool = self.pools[window]
        incoming = self._incoming[window]
        for place in range(len(table), len(contents)):
            starts_cached = place * PAGE < cached
            if starts_cached:
                pool.hold(matches[place].page)
                incoming.sources.append(matches[place].page)
            table.append(pool.allocate(self.limit))
            if starts_cached:
                incoming.targets.append(table[-1])
            if len(contents[place].ids) == PAGE:
                incoming.pages[contents[place]] = table[-1]

    def begin_prefill(self) -> None:
        """Makes the copies that the sequences placed since the last prefill need."""
        for window, incoming in self._incoming.items():
            if incoming.sources:
                self.pools[window].copy(incoming.sources, incoming.targets)
                self.pools[window].release(incoming.sources)
            self._incoming[window] = _Incoming()

    def publish(self, tables: Tables, ids: Sequence[int]) -> None:
        """Lets later sequences find these tokens, whose keys have been written."""
        self._page_bytes = self._page_bytes or sum(pool.page_bytes for pool in self.pools.values())
        contents = contents_of(ids)
        for window, table in tables.items():
            for page, content in zip(table, contents, strict=False):
                if page != NO_PAGE:
                    self.pools[window].publish(page, content)

    def extend(self, tables: Tables, tokens: int) -> bool:
        """Gives a sequence room for that many tokens in all. False if the budget has none."""
        for window, table in tables.items():
            while len(table) < pages_for(tokens):
                if self.pools[window].in_use >= self.limit:
                    return False
                table.append(self.pools[window].allocate(self.limit))
        return True

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """For a decode step that is only tried. The states that it advances are put back."""
        saved = [(x, x.clone()) for x in self.states.tensors()] if self.states else []
        try:
            yield
        finally:
            for x, copy in saved:
                x.copy_(copy)

    def slide(self, tables: Tables, position: int) -> None:
        """Gives back the pages that no query from this position on will see."""
        for window, table in tables.items():
            place = self.pools[window].first_page(position) - 1
            while place >= 0 and table[place] != NO_PAGE:
                self.pools[window].release([table[place]])
                table[place] = NO_PAGE
                place -= 1

    def release(self, tables: Tables) -> None:
        """The last pages go first, so that a prefix is the last to be taken for other tokens."""
        for window, table in tables.items():
            self.pools[window].release(reversed(table))
