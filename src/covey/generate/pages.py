"""A pool of pages of keys and values (Kwon et al. 2023), with an index of the tokens that each page holds."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from covey.models.forest import shared_length
from covey.trace import Ids

PAGE = 16  # tokens
NO_PAGE = 0  # in a table. Page 0 belongs to no sequence, and takes the writes of a graph's spare rows


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Content(NamedTuple):
    """What a page holds: some tokens, after those that have this digest."""

    prefix: bytes
    ids: Ids


class Match(NamedTuple):
    page: int
    length: int  # how many of its first tokens are the ones looked for


def contents_of(ids: Sequence[int]) -> list[Content]:
    """A sequence, page by page."""
    digest = hashlib.blake2b(digest_size=16)
    contents = []
    for start in range(0, len(ids), PAGE):
        contents.append(Content(digest.digest(), tuple(ids[start : start + PAGE])))
        digest.update(array("q", contents[-1].ids))
    return contents


@dataclass(frozen=True)
class LayerPages:
    """One layer's part of every page. Keys lie transposed, so that a query meets a page's keys as vectors."""

    keys: Tensor  # [pages, heads, head size, PAGE]
    values: Tensor  # [pages, heads, PAGE, head size]

    def write(self, pages: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys[pages, :, :, offsets] = key
        self.values[pages, :, offsets] = value

    def write_newest(self, table: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> None:
        """One token per row of the table."""
        self.write(table.gather(1, positions[:, None] // PAGE)[:, 0], positions % PAGE, key, value)

    def read(self, pages: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        return self.keys[pages, :, :, offsets], self.values[pages, :, offsets]


class PagePool:
    """The pages of all layers that have one window. The cache owns one pool for each window that the model has.

    A page is counted by its users. One that has none is idle: it can still be found, until it is taken for other
    tokens. The pool grows only when no page is idle, so its size follows the tokens in use.
    """

    def __init__(self, window: int | None, growth: float) -> None:
        self.window = window
        self.growth = growth
        self.size = 0  # pages, beside page 0
        self.layers: dict[nn.Module, LayerPages] = {}
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle first
        self._index: dict[bytes, dict[Ids, int]] = {}
        self._contents: dict[int, Content] = {}

    @property
    def in_use(self) -> int:
        return self.size - len(self._idle)

    @property
    def page_bytes(self) -> int:
        return sum(layer.keys[0].nbytes + layer.values[0].nbytes for layer in self.layers.values())

    def first_page(self, position: int) -> int:
        """The place in a table of the oldest page that a query at this position sees."""
        return 0 if self.window is None else max(0, position - self.window + 1) // PAGE

    def layer(self, module: nn.Module, key: Tensor, value: Tensor) -> LayerPages:
        """A layer's tensors are made when its shapes are first seen."""
        if module not in self.layers:
            keys = key.new_zeros(1 + self.size, *key.shape[1:], PAGE)
            values = value.new_zeros(1 + self.size, value.shape[1], PAGE, value.shape[2])
            self.layers[module] = LayerPages(keys, values)
        return self.layers[module]

    def is_idle(self, page: int) -> bool:
        return page in self._idle

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NO_PAGE:
                self._users[page] -= 1
                if not self._users[page]:
                    self._idle[page] = None

    def allocate(self, limit: int) -> int:
        """A page with one user. The caller has made sure that fewer than `limit` are in use."""
        if not self._idle:
            self._grow(min(limit, max(self.size + 1, int(self.size * self.growth))))
        page = next(iter(self._idle))
        self.hold(page)
        self._unlist(page)
        return page

    def _grow(self, size: int) -> None:
        padding = (0, 0, 0, 0, 0, 0, 0, size - self.size)
        for module, old in self.layers.items():  # one at a time, so that only one is ever held twice
            self.layers[module] = LayerPages(F.pad(old.keys, padding), F.pad(old.values, padding))
        self._idle.update(dict.fromkeys(range(self.size + 1, size + 1)))
        self.size = size

    def copy(self, sources: list[int], targets: list[int]) -> None:
        for layer in self.layers.values():
            layer.keys[targets] = layer.keys[sources]
            layer.values[targets] = layer.values[sources]

    def publish(self, page: int, content: Content) -> None:
        """From now on the page can be found by these tokens."""
        self._unlist(page)
        self._contents[page] = content
        self._index.setdefault(content.prefix, {})[content.ids] = page

    def _unlist(self, page: int) -> None:
        content = self._contents.pop(page, None)
        if content is not None and self._index.get(content.prefix, {}).get(content.ids) == page:
            del self._index[content.prefix][content.ids]
            if not self._index[content.prefix]:
                del self._index[content.prefix]

    def find(self, content: Content) -> Match:
        """The page that holds the longest start of these tokens. Its length is 0 if there is none."""
        candidates = self._index.get(content.prefix, {})
        if content.ids in candidates:
            return Match(candidates[content.ids], len(content.ids))
        matches = (Match(page, shared_length(ids, content.ids)) for ids, page in candidates.items())
        return max(matches, key=lambda match: match.length, default=Match(NO_PAGE, 0))
