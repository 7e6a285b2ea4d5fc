"""Prompts in training order, epoch after epoch. The order is a function of the seed, so a position is two numbers."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from covey.console import log
from covey.data.encoding import PromptEncoder
from covey.data.picture_rows import PICTURE_COLUMNS, holds_pixels, in_cell, with_digests
from covey.data.rows import Row, Rows, progress_bar
from covey.digests import digest, spelt
from covey.errors import UsageError
from covey.trace import Prompt

SHUFFLE_BUFFER = 1000
_SHUFFLE_BUFFER_OF_PICTURES = 100  # which a stream has often decoded already
_GIVE_UP_AFTER = 10_000  # a stream may be endless, so "all were skipped" cannot wait for its end


class PromptStream:
    """Draws prompts from rows. `size` and `lengths` cover the usable rows, and are None for a stream."""

    def __init__(self, rows: Rows, encoder: PromptEncoder, *, shuffle: bool, seed: int, progress: bool = True) -> None:
        self.rows = rows
        self.encoder = encoder
        self.shuffle = shuffle
        self.seed = seed
        self.buffer_size = _SHUFFLE_BUFFER_OF_PICTURES if encoder.finder.has_pictures else SHUFFLE_BUFFER
        self.size: int | None = None
        self.lengths: np.ndarray | None = None
        self.may_have_pictures = False  # in later rows, as a stream's first has an image column that is empty
        self.doubt = 0  # how many tokens longer than in `lengths` a prompt with pictures may be
        self.cut = self.skipped = 0  # rows, each counted once
        self._epoch = self._position = 0  # a stream's position counts skipped rows too
        self._order: tuple[int, np.ndarray] | None = None  # an epoch, and its row indices
        self._reader: Iterator[tuple[str, Row]] | None = None  # a stream's rows from the position on
        self._read = ("", "")  # digests of the prompts, and of the whole rows, that a stream has given in this epoch
        self._sums: Counter[str] = Counter()
        if rows.size is None:
            where, row = next(iter(rows))
            first = next(encoder.encode_many([(where, row)], rows.folder, checks_only=True)).prompt
            self.may_have_pictures = any(name in row and not in_cell(row[name]) for name in PICTURE_COLUMNS)
            self.fingerprint = hashlib.sha256(ascii(first and first.content).encode()).hexdigest()[:16]
            self._add_to_sums(first)
            if shuffle:
                log.info(
                    f"{rows.name} is a stream, and is read {self.buffer_size:,} rows ahead to be shuffled. If it "
                    "adapts to the run, as a curriculum does, set shuffle_dataset=False."
                )
        else:
            self._scan(progress)

    @property
    def epoch(self) -> float:
        """Epochs consumed. A stream counts whole passes, each once it has been restarted."""
        return self._epoch + (self._position / self.size if self.size else 0.0)

    @property
    def column_digests(self) -> dict[str, str]:
        """Of each column's values, each with its prompt, in any order. A stream's cover its first row."""
        return {name: f"{total % 2**64:016x}" for name, total in self._sums.items()}

    def _add_to_sums(self, prompt: Prompt | None) -> None:
        if prompt is not None:
            key = digest(spelt(prompt.content))
            self._sums["prompt"] += int(key, 16)
            for name, value in prompt.columns.items():
                self._sums[str(name)] += int(digest(key + spelt(value)), 16)

    def take(self, n: int) -> list[Prompt]:
        """The next n prompts, running on into the next epoch. They all have the same columns."""
        if self.size is not None:
            rows = [self.rows[self._next_index()] for _ in range(n)]
            return [encoded.prompt for encoded in self.encoder.encode_many(rows, self.rows.folder) if encoded.prompt]
        prompts = [self._next_streamed() for _ in range(n)]
        blank = {name: None for prompt in prompts for name in prompt.columns}
        return [Prompt(prompt.ids, prompt.content, blank | prompt.columns) for prompt in prompts]

    def each(self) -> Iterator[Prompt]:
        """Every usable row once, in the dataset's order. The position does not move."""
        rows = cut = skipped = 0
        for encoded in self.encoder.encode_many(self.rows, self.rows.folder):
            rows = rows + 1
            cut = cut + encoded.cut
            skipped = skipped + (encoded.prompt is None)
            if encoded.prompt:
                yield encoded.prompt
        if self.size is None:
            self._report(rows, cut, skipped)

    def end_epoch(self) -> None:
        self._epoch += 1
        self._position = 0
        self._reader = None
        self._read = ("", "")

    def state_dict(self) -> dict[str, Any]:
        counts = {"cut": self.cut, "skipped": self.skipped}
        return {"epoch": self._epoch, "position": self._position, "read": list(self._read), **counts}

    def go_on_from(self, other: "PromptStream") -> None:
        """Takes the place of a stream over the same rows, some of which may now be skipped that were not."""
        if other is not self:
            self.load_state_dict(other.state_dict())
            if self.size and self._position >= self.size:
                self.end_epoch()

    def resume(self, state: dict[str, Any]) -> None:
        """From a checkpoint's position. A stream is read up to it now, and must give the prompts that it gave then."""
        if self.size is not None:
            return self.load_state_dict(state)
        self.load_state_dict(state | {"position": 0, "read": ("", "")})
        self._reader = self._read_from_position()
        for where, row in islice(self._reader, state["position"]):
            self._note_read(where, row)
        prompts, rows = state.get("read", self._read)
        if self._position < state["position"] or prompts != self._read[0]:
            self.load_state_dict(state | {"epoch": 0, "position": 0, "read": ("", "")})
            raise UsageError(
                f"{self.rows.name} gives other prompts than it gave this run. Restore it, or set ignore_data_skip=True "
                "to go on from its start."
            )
        if rows != self._read[1]:
            log.warning(f"{self.rows.name} gives the same prompts as before, but other values in its other columns.")

    def _note_read(self, where: str, row: Row) -> None:
        prompts, rows = self._read
        shown = {name: row[name] for name in ("prompt", *PICTURE_COLUMNS) if name in row}
        asked = row.get("prompt", row.get("input_ids"))
        if self.encoder.pictures and holds_pixels(list(shown.values())):
            asked = with_digests(shown, where)
            row = row | asked
        self._read = digest(prompts + spelt(asked)), digest(rows + spelt(row))
        self._position += 1

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position. A stream gets there by reading its rows again, without tokenising them."""
        if (state["epoch"], state["position"]) != (self._epoch, self._position):
            self._epoch = state["epoch"]
            self._position = state["position"]
            self._reader = None
        if self.size is None:
            self._read = tuple(state["read"])
            self.cut = state["cut"]
            self.skipped = state["skipped"]

    def _scan(self, progress: bool) -> None:
        lengths = array("i")
        ordered = hashlib.sha256()
        with progress_bar(self.rows.as_stored(), "Checking prompts", self.rows.size, progress) as rows:
            for encoded in self.encoder.encode_many(rows, self.rows.folder, checks_only=True):
                ids = encoded.prompt.ids if encoded.prompt else []
                lengths.append(len(ids))
                # The text, not the ids: some chat templates hold today's date, and a resume may come days later.
                ordered.update(ascii(encoded.prompt and encoded.prompt.content).encode())
                self._add_to_sums(encoded.prompt)
                self.cut += encoded.cut
                self.doubt = max(self.doubt, encoded.doubt)
        self._usable = np.flatnonzero(lengths)
        self.lengths = np.asarray(lengths)[self._usable]
        self.size = len(self._usable)
        self.skipped = len(lengths) - len(self._usable)
        self.fingerprint = ordered.hexdigest()[:16]
        self._report(len(lengths), self.cut, self.skipped)

    def _report(self, rows: int, cut: int, skipped: int, so_far: str = "") -> None:
        name = self.rows.name
        limit = self.encoder.limits.max_prompt_length
        if skipped == rows and not so_far:
            raise UsageError(
                f"All {rows:,} prompts read from {name} are too long and were skipped. Raise max_prompt_length, "
                "or set it without overlong_prompts='skip' to cut them instead."
            )
        if cut:
            log.warning(f"{name}: cut {cut:,} of {rows:,} prompts{so_far} from the left, to {limit:,} tokens.")
        if skipped:
            log.warning(f"{name}: skipped {skipped:,} of {rows:,} prompts{so_far} as too long.")

    def _permutation(self, size: int, block: int = 0) -> np.ndarray:
        if not self.shuffle:
            return np.arange(size)
        # RandomState, unlike Generator, promises the same numbers in every NumPy release, and a resume relies on that.
        return np.random.RandomState([self.seed % 2**32, self._epoch, block]).permutation(size)

    def _next_index(self) -> int:
        if self._order is None or self._order[0] != self._epoch:
            self._order = self._epoch, self._usable[self._permutation(len(self._usable))]
        index = int(self._order[1][self._position])
        self._position += 1
        if self._position == self.size:
            self.end_epoch()
        return index

    def _read_from_position(self) -> Iterator[tuple[str, Row]]:
        width = self.buffer_size if self.shuffle else 1
        block, start = divmod(self._position, width)
        rows = islice(self.rows, block * width, None)
        while buffer := list(islice(rows, width)):
            yield from (buffer[index] for index in self._permutation(len(buffer), block)[start:])
            block = block + 1
            start = 0

    def _next_streamed(self) -> Prompt:
        while True:
            # Unset while it runs: a generator that raises is finished, and would pass for the end of an epoch.
            reader = self._reader or self._read_from_position()
            self._reader = None
            located = next(reader, None)
            if located is None:
                if not self._position:
                    raise UsageError(f"{self.rows.name} gave no rows when read again. Its __iter__ must restart it.")
                if not self._epoch:
                    self._report(self._position, self.cut, self.skipped)
                self.end_epoch()
                continue
            (encoded,) = self.encoder.encode_many([located], self.rows.folder)
            self._note_read(*located)
            self._reader = reader
            if not self._epoch and (encoded.cut or not encoded.prompt):
                self.cut = self.cut + encoded.cut
                self.skipped = self.skipped + (not encoded.prompt)
                count = self.cut + self.skipped
                if str(count).rstrip("0") == "1":  # the 1st, 10th, 100th...
                    self._report(self._position, self.cut, self.skipped, " so far" * (count < _GIVE_UP_AFTER))
            if encoded.prompt:
                return encoded.prompt
