"""The device's side of the paged generator: the model calls that add tokens to sequences.

A decode step reads and writes tensors only, in fixed shapes, so it can be a CUDA graph. The host holds the truth about
every sequence, so a step that is repeated, or that runs on a finished row, harms no key. It does advance a recurrent
state: `Graphs` puts those back after its trial steps, and the scheduler takes no snapshot of one that ran on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from covey.generate.cache import PagedCache, Placement, Tables, WindowSize
from covey.generate.draws import Draws, Filters, draw
from covey.generate.layouts import Decode, Prefill
from covey.generate.paged_attention import KernelFinder
from covey.generate.parts import Table
from covey.generate.protocol import Job
from covey.generate.states import Snapshot, StateStore
from covey.generate.tapes import Tapes
from covey.models.inputs import Inputs
from covey.models.network import Network
from covey.trace import Ids


@dataclass(eq=False)
class Row:
    """A request under way. The cache has the keys of all its tokens but the last."""

    job: Job
    ids: list[int]  # the context, and what has been drawn
    uniforms: np.ndarray
    logprobs: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    tables: Tables = field(default_factory=dict)
    next_logits: Tensor | None = None  # if a sibling has computed them already
    shift: int = 0  # from a new token's place to its rotary position, where a picture takes fewer positions than tokens

    @property
    def drawn(self) -> int:
        return len(self.logprobs)

    @property
    def is_under_way(self) -> bool:
        """Whether its episode has begun."""
        return bool(self.job.request.offset or self.drawn)

    @property
    def room(self) -> int:
        return self.job.request.max_tokens - self.drawn

    def tokens_until_stop_string(self, new: list[int]) -> int | None:
        """How many of its next tokens it takes to complete one, if they do."""
        request = self.job.request
        if request.stop_strings is None:
            return None
        turn = self.ids[len(self.ids) - self.drawn :] + new
        length = request.stop_in(turn, first=self.drawn)
        return None if length is None else length - self.drawn


@dataclass(frozen=True)
class DecodeState:
    """All that some decode steps read and write, on the device."""

    ids: Tensor  # [rows]: the token to feed
    positions: Tensor  # [rows]: its place in the sequence
    shifts: Tensor | None  # [rows]: as in `Row`, if the model has any
    room: Tensor  # [rows]: the tokens still to draw; 0 once it is finished, and in a spare row
    step: Tensor  # [1]
    uniforms: Tensor  # [rows, steps]
    tables: dict[WindowSize, Table]
    seen: Tensor | None  # [rows, V]
    draws: Draws  # [rows, steps]

    def tensors(self) -> list[Tensor]:
        inputs = [self.ids, self.positions, self.room, self.step, self.uniforms]
        inputs += [x for table in self.tables.values() for x in table.tensors()]
        return inputs + [x for x in (self.shifts, self.seen) if x is not None]


@dataclass(frozen=True)
class Decoder:
    """Runs the policy against the cache, for the scheduler. It must be called under `Backbone.on_layouts`."""

    network: Network
    filters: Filters
    stop_ids: Tensor  # on the device
    find_kernel: KernelFinder
    tapes: Tapes | None = None  # on a CPU
    is_traced: bool = False  # its steps become graphs

    @property
    def device(self) -> torch.device:
        return self.stop_ids.device

    def prefill(self, cache: PagedCache, placed: Sequence[tuple[Row, Placement]]) -> tuple[Tensor, int]:
        """The raw logits that follow each row, and how many tokens that took."""
        cache.begin_prefill()
        logits = {row: row.next_logits for row, placement in placed if placement.cached == len(row.ids)}
        computed = 0
        snapshots: dict[Ids, Snapshot] = {}
        if rest := [(row, placement) for row, placement in placed if row not in logits]:
            prefill = Prefill(cache, [(tuple(row.ids), placement) for row, placement in rest], self.device)
            reads, which = np.unique([places[-1] for places in prefill.places], return_inverse=True)
            contexts = [row.ids for row, _ in rest]
            self.network.kept.before_pass(prefill.length, contexts, prefill.places)
            distinct = self.network.raw_logits(prefill.inputs(reads).showing(contexts, prefill.places))
            if sight := self.network.policy.sight:
                for row, _ in rest:
                    row.shift = sight.shift(row.ids)
            logits |= {row: distinct[index] for (row, _), index in zip(rest, which.tolist(), strict=True)}
            computed = prefill.length
            snapshots = prefill.snapshots
        if cache.states is not None:
            _seat(cache.states, placed, snapshots)
        return torch.stack([logits[row] for row, _ in placed]), computed  # type: ignore[misc]

    def draw_first(self, rows: Sequence[Row], raw: Tensor) -> Draws:
        """[rows, 1]."""
        uniforms = torch.as_tensor(np.array([row.uniforms[row.drawn] for row in rows]), device=self.device)
        seen = self.filters.seen([row.ids for row in rows], raw.shape[1], self.device)
        return Draws(*(x[:, None] for x in self._draw(raw, seen, uniforms)))

    def state(self, rows: Sequence[Row], steps: int, count: int, width: int) -> DecodeState:
        """For `count` rows, of which those past the given ones are spare, and tables of `width` pages."""
        numbers = np.zeros((4, count), dtype=np.int64)
        uniforms = np.zeros((count, steps), dtype=np.float32)
        tables = {window: np.zeros((count, width), dtype=np.int64) for window in rows[0].tables}
        for place, row in enumerate(rows):
            numbers[:, place] = row.ids[-1], len(row.ids) - 1, row.shift, row.room
            uniforms[place, : row.room] = row.uniforms[row.drawn : row.drawn + steps]
            for window, table in row.tables.items():
                tables[window][place, : len(table)] = table

        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values, device=self.device)

        ids, positions, shifts, room = tensor(numbers)
        sight = self.network.policy.sight
        held = [row.ids for row in rows] + [[]] * (count - len(rows))
        return DecodeState(
            ids,
            positions,
            shifts if sight and sight.has_axes else None,
            room,
            step=ids.new_zeros(1),
            uniforms=tensor(uniforms),
            tables={window: Table.of(table, self.device, ids.is_cuda) for window, table in tables.items()},
            seen=self.filters.seen(held, self.network.policy.config.vocab_size, self.device),
            draws=Draws(ids.new_zeros(count, steps), tensor(uniforms), tensor(uniforms)),
        )

    def step(self, cache: PagedCache, state: DecodeState) -> Tensor:
        """Draws one more token for each row, and returns its raw logits. A finished row stays where it is."""
        layout = Decode(cache, state.tables, state.positions, self.find_kernel)
        rotary = state.positions if state.shifts is None else state.positions + state.shifts
        if self.tapes:
            raw = self.tapes.raw_logits(self.network, state.ids, rotary, layout, steps_left=int(state.room.max()))
        else:
            raw = self.network.raw_logits(Inputs.all_read(state.ids, rotary, layout))
        draws = self._draw(raw, state.seen, state.uniforms.index_select(1, state.step)[:, 0])
        for kept, new in zip(state.draws, draws, strict=True):
            kept.index_copy_(1, state.step, new[:, None])
        if state.seen is not None:
            state.seen.scatter_(1, draws.tokens[:, None], True)

        goes_on = (state.room > 1) & (draws.tokens[:, None] != self.stop_ids).all(1)
        state.room.sub_(1).mul_(goes_on)
        state.ids.copy_(torch.where(goes_on, draws.tokens, state.ids))
        state.positions.add_(goes_on)
        state.step.add_(1)
        return raw

    def _draw(self, raw: Tensor, seen: Tensor | None, uniforms: Tensor) -> Draws:
        transform = self.network.logit_transform
        if self.filters == Filters() and transform.softcap is None:  # which needs no copy of the logits in fp32
            return draw(raw, raw, uniforms, self.is_traced, transform.slope)
        logits = transform(raw).float()
        return draw(logits, self.filters(logits, seen), uniforms, self.is_traced)


def _seat(store: StateStore, placed: Sequence[tuple[Row, Placement]], new: dict[Ids, Snapshot]) -> None:
    """Starts each row from the states after its context, and keeps the snapshots that may serve again."""
    starts = [placement.start for _, placement in placed if placement.start]
    snapshots = {snapshot.ids: snapshot for snapshot in starts} | new
    ends = [snapshots[tuple(row.ids)] for row, _ in placed]
    forks = [new[tuple(row.ids[: placement.fork])] if placement.fork else None for row, placement in placed]
    store.join([row for row, _ in placed], ends)
    for snapshot in (*starts, *filter(None, forks), ends[-1]):  # the last context may have siblings still waiting
        store.remember(snapshot)
    for (row, _), *own in zip(placed, forks, ends, strict=True):
        for snapshot in filter(None, own):
            store.hold(row.job.request.key, snapshot)
