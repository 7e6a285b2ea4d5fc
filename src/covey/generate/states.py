"""The recurrent states of the paged generator: one for each live row, and snapshots that later contexts go on from.

Keys can be found for any prefix, but a state only where one was taken: at the end of a context, at the end of a turn,
and where a context was seen to part from an earlier one.
"""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from covey.generate.protocol import Key
from covey.models.recurrence import State
from covey.trace import Ids

States = dict[nn.Module, State]  # of every mixer

_RECENT = 8  # snapshots that are kept though no episode holds them


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The states after some tokens. Nothing writes to it."""

    ids: Ids
    states: States


class StateStore:
    """The paged cache owns one if the model has mixers. Two thirds of its states are for live rows.

    The live rows' states lie side by side with no gap, so that a decode step works on them where they are.
    forks: whether the mixers can go on from a state for several tokens. If not, a context is found whole or not at all.
    """

    def __init__(self, most_states: int, forks: bool) -> None:
        self.most_rows = max(1, 2 * most_states // 3)
        self.forks = forks
        self.rows: list[Hashable] = []  # by slot
        self.live: States = {}
        self.slots = 0
        self._held: dict[Key, list[Snapshot]] = {}  # by episode, the oldest first
        self._recent: deque[Snapshot] = deque(maxlen=_RECENT)

    def starts_of(self, ids: Sequence[int], longest: int) -> list[Snapshot]:
        """The snapshots that those tokens can go on from, the longest first."""
        shortest = 1 if self.forks else len(ids)
        found = [
            snapshot
            for snapshot in self._snapshots()
            if shortest <= (length := len(snapshot.ids)) <= longest
            and snapshot.ids[-1] == ids[length - 1]
            and snapshot.ids == tuple(ids[:length])
        ]
        return sorted(found, key=lambda snapshot: -len(snapshot.ids))

    def _snapshots(self) -> list[Snapshot]:
        return list(dict.fromkeys([*self._recent, *(snapshot for held in self._held.values() for snapshot in held)]))

    def remember(self, snapshot: Snapshot) -> None:
        """For any context that may come soon."""
        if snapshot in self._recent:
            self._recent.remove(snapshot)
        self._recent.append(snapshot)

    def hold(self, key: Key, snapshot: Snapshot) -> None:
        """For that episode's next turn."""
        self._held.setdefault(key, []).append(snapshot)
        while len(self._snapshots()) > max(1, self.most_rows // 2):
            if self._recent:
                self._recent.popleft()
            else:
                self.forget(next(iter(self._held)))

    def forget(self, key: Key) -> None:
        self._held.pop(key, None)

    def join(self, rows: Sequence[Hashable], snapshots: Sequence[Snapshot]) -> None:
        """Gives each row a slot, with a copy of its snapshot."""
        if not self.live:
            self.live = {
                module: {name: x.new_zeros(self.slots, *x.shape) for name, x in state.items()}
                for module, state in snapshots[0].states.items()
            }
        self.reserve(len(self.rows) + len(rows))
        for row, snapshot in zip(rows, snapshots, strict=True):
            for slots, x in zip(_tensors(self.live), _tensors(snapshot.states), strict=True):
                slots[len(self.rows)] = x
            self.rows.append(row)

    def reserve(self, slots: int) -> None:
        if slots > self.slots:
            for state in self.live.values():  # one at a time, so that only one is ever held twice
                state |= {name: F.pad(x, (0, 0) * (x.ndim - 1) + (0, slots - self.slots)) for name, x in state.items()}
            self.slots = slots

    def snapshot_of(self, row: Hashable, ids: Ids) -> Snapshot:
        slot = self.rows.index(row)
        states = {module: {name: x[slot].clone() for name, x in state.items()} for module, state in self.live.items()}
        return Snapshot(ids, states)

    def leave(self, row: Hashable) -> None:
        """The last row takes its slot."""
        slot = self.rows.index(row)
        last = self.rows.pop()
        if last is not row:
            self.rows[slot] = last
            for slots in _tensors(self.live):
                slots[slot] = slots[len(self.rows)]

    def tensors(self) -> list[Tensor]:
        """All that a decode step advances."""
        return list(_tensors(self.live))


def _tensors(states: States) -> Iterator[Tensor]:
    return (x for state in states.values() for x in state.values())
