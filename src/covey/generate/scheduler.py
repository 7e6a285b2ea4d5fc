"""Who decodes when: a finished row leaves the batch, and a waiting request takes its place."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from covey.generate.cache import PagedCache, Placement, Tables
from covey.generate.decoder import Decoder, Row
from covey.generate.draws import Draws
from covey.generate.graphs import STEPS, Graphs
from covey.generate.protocol import Job, Key
from covey.models.forest import shared_length

_PREFILL_TOKENS = 2048  # a pass that has this many takes no further context


class Scheduler:
    """Owns the cache and the rows while a paged generator serves.

    Episodes that are under way go before new ones, so that few hold pages at once. When the cache is full new episodes
    wait, then those between two turns lose their pages, and then the youngest row is set aside, to be computed again.
    None of that changes a sample, as a row's draws are its own.
    """

    def __init__(
        self, decoder: Decoder, new_cache: Callable[[], PagedCache], most_rows: int, graphs: Graphs | None
    ) -> None:
        self.decoder = decoder
        self.new_cache = new_cache
        self.most_rows = most_rows
        self.graphs = graphs
        self.stop_ids = set(decoder.stop_ids.tolist())
        self.cache = new_cache()
        self.waiting: deque[Row] = deque()
        self.live: list[Row] = []  # the oldest first
        self.resting: dict[Key, Tables] = {}  # the last turn of each episode that may go on
        self.tokens_computed = 0

    @property
    def unfinished(self) -> int:
        return len(self.waiting) + len(self.live)

    def add(self, job: Job) -> None:
        row = Row(job, list(job.request.context.path()), job.request.uniforms())
        self.cache.expect(len(row.ids) + row.room)
        if row.is_under_way:
            ahead = itertools.takewhile(lambda other: other.is_under_way, self.waiting)
            self.waiting.insert(len(list(ahead)), row)
        else:
            self.waiting.append(row)

    def forget(self, key: Key) -> None:
        self.cache.release(self.resting.pop(key, {}))
        if self.cache.states:
            self.cache.states.forget(key)

    def step(self, rows: int) -> None:
        """One prefill if a request can start, and otherwise a decode step. If it raises, it can be called again."""
        try:
            for row in [row for row in self.live if row.job.withdrawn]:
                self._leave(row)
                self.cache.release(row.tables)
            if placed := self._admit(rows):
                self._prefill(placed)
            elif self.live:
                self._decode()
        except BaseException:
            self._start_over()
            raise

    def _start_over(self) -> None:
        """With an empty cache. Every row keeps the tokens that it has drawn."""
        self.waiting.extendleft(reversed(self.live))
        self.live.clear()
        self.resting.clear()
        longest = self.cache.longest
        self.cache = self.new_cache()
        self.cache.expect(longest)
        if self.graphs:
            self.graphs.clear()
        if self.decoder.tapes:
            self.decoder.tapes.clear()
        self.decoder.network.kept.clear()

    def _admit(self, rows: int) -> list[tuple[Row, Placement]]:
        placed: list[tuple[Row, Placement]] = []
        tokens = 0
        rows = min(rows, self.cache.states.most_rows) if self.cache.states else rows
        while self.waiting and len(self.live) < rows:
            row = self.waiting[0]
            if row.job.withdrawn:
                self.waiting.popleft()
                continue
            shared = shared_length(placed[-1][0].ids, row.ids) if placed else 0
            if tokens >= _PREFILL_TOKENS and shared < len(row.ids):
                break
            if (placement := self._place(row)) is None:
                break
            tokens += len(row.ids) - max(shared, placement.cached)
            row.tables = placement.tables
            self.live.append(self.waiting.popleft())
            placed.append((row, placement))
        return placed

    def _place(self, row: Row) -> Placement | None:
        reusable = len(row.ids) - (row.next_logits is None)  # the last token gives the logits
        while (placement := self.cache.place(row.ids, reusable, spare=len(self.live))) is None:
            can_wait = self.live and not row.is_under_way
            if can_wait or not self._forget_oldest():
                return None
        self.forget(row.job.request.key)
        return placement

    def _forget_oldest(self) -> bool:
        if not self.resting:
            return False
        self.forget(next(iter(self.resting)))
        return True

    def _prefill(self, placed: list[tuple[Row, Placement]]) -> None:
        rows = [row for row, _ in placed]
        logits, computed = self.decoder.prefill(self.cache, placed)
        self.tokens_computed += computed
        for row in rows:
            row.next_logits = None
            self.cache.publish(row.tables, row.ids)
        last_logits = logits[-1].clone()
        for sibling in itertools.takewhile(lambda other: other.ids == rows[-1].ids, self.waiting):
            sibling.next_logits = last_logits
            sibling.shift = rows[-1].shift
        self._append(rows, self.decoder.draw_first(rows, logits))

    def _decode(self) -> None:
        graphs = self.graphs if self.graphs and self.graphs.usable else None
        steps = STEPS if graphs else 1
        self._make_room(steps)
        if not (rows := list(self.live)):
            return
        if self.cache.states:
            rows.sort(key=self.cache.states.rows.index)
        draws = graphs.decode(self.decoder, self.cache, rows, self.most_rows) if graphs else None
        if draws is None:
            width = max(len(table) for row in rows for table in row.tables.values())
            state = self.decoder.state(rows, steps=1, count=len(rows), width=width)
            self.decoder.network.kept.before_pass(len(rows), [row.ids for row in rows], np.arange(len(rows))[:, None])
            self.decoder.step(self.cache, state)
            draws = state.draws
        self.tokens_computed += len(rows) * draws.tokens.shape[1]
        self._append(rows, draws)

    def _make_room(self, steps: int) -> None:
        place = 0
        while place < len(self.live):
            row = self.live[place]
            if self.cache.extend(row.tables, len(row.ids) - 1 + min(steps, row.room)):
                place += 1
            elif not self._forget_oldest():
                youngest = self.live[-1]
                self._leave(youngest)
                self.cache.release(youngest.tables)
                self.waiting.appendleft(youngest)

    def _append(self, rows: Sequence[Row], draws: Draws) -> None:
        for row, tokens, logprobs, entropy in zip(rows, *(x.tolist() for x in draws), strict=False):
            stops = (at + 1 for at, token in enumerate(tokens) if token in self.stop_ids)
            count = min(next(stops, len(tokens)), row.room)
            until_string = row.tokens_until_stop_string(tokens[:count])
            count = until_string or count
            row.ids += tokens[:count]
            row.logprobs += logprobs[:count]
            row.entropy += entropy[:count]
            self.cache.slide(row.tables, position=len(row.ids) - 1)
            if until_string or row.ids[-1] in self.stop_ids or not row.room:
                self._finish(row, ran_on=count < len(tokens))

    def _finish(self, row: Row, ran_on: bool) -> None:
        """ran_on: the device took more steps than the row has tokens."""
        key = row.job.request.key
        if (states := self.cache.states) and states.forks and row.drawn > 1 and not ran_on:
            states.hold(key, states.snapshot_of(row, tuple(row.ids[:-1])))
        self._leave(row)
        self.cache.release(self.resting.pop(key, {}))
        self.resting[key] = row.tables
        row.job.answer(row.ids[-row.drawn :], row.logprobs, row.entropy)

    def _leave(self, row: Row) -> None:
        self.live.remove(row)
        if self.cache.states:
            self.cache.states.leave(row)
        self.cache.publish(row.tables, row.ids[:-1])
