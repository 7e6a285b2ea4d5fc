"""A decode step's attention, cut into parts that a GPU runs side by side.

A part is a run of pages, with the rows that share it. So siblings read their prompt once (cascade attention, Ye et al.
2024), and a few long rows still fill the chip (Flash-Decoding, Dao et al. 2023). The tensors' shapes depend on the
number of rows alone, so a CUDA graph can take a new plan.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covey.generate.pages import NO_PAGE
from covey.gpu.forest_attention_plan import counted_off

_PARTS = 512  # that cutting aims for. Each is a program for each key head, and an H100 runs some 300 at once
_LEAST_PAGES = 8  # of a part that was cut off, as each has an output to write and to merge
_MOST_SHARERS = 16
_RUNS_PER_ROW = 4  # on average, that there is room for


class Parts(NamedTuple):
    """A slot holds one row's output for one part."""

    extents: Tensor  # [parts, 4]: its start and end in the table, its first slot, and its rows: 0 if it is spare
    rows: Tensor  # [slots]
    slots: Tensor  # [slots]: those of the first row, then those of the second
    edges: Tensor  # [rows + 1]: where each row's start among those


class Table(NamedTuple):
    """Where some rows' keys lie in one pool."""

    pages: Tensor  # [rows, pages]
    parts: Parts | None

    @classmethod
    def of(cls, pages: np.ndarray, device: torch.device, in_parts: bool) -> "Table":
        parts = Parts(*(torch.tensor(x, dtype=torch.int32, device=device) for x in _plan(pages))) if in_parts else None
        return cls(torch.tensor(pages, device=device), parts)

    def tensors(self) -> list[Tensor]:
        return [self.pages, *(self.parts or ())]


class _Runs(NamedTuple):
    """Stretches of the rows' pages. Those with one name are the same pages."""

    rows: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    names: np.ndarray


def _runs(pages: np.ndarray, shares: bool) -> _Runs:
    """Each row's pages, cut wherever the rows that hold them change."""
    count, width = pages.shape
    holders = np.broadcast_to(np.arange(1, count + 1)[:, None], pages.shape)
    if shares:
        of_page = np.bincount(pages.ravel()) * (count + 1)  # how many hold it, and any one of them
        of_page[pages] += holders
        holders = of_page[pages]
    holders = np.pad(holders * (pages != NO_PAGE), ((0, 0), (1, 1)))
    rows, edges = np.nonzero(holders[:, 1:] != holders[:, :-1])
    (held,) = holders[rows, edges + 1].nonzero()
    rows, starts, ends = rows[held], edges[held], edges[held + 1]
    return _Runs(rows, starts, ends - starts, (holders[rows, ends] * (width + 1) + starts) * (width + 1) + ends)


def _plan(pages: np.ndarray) -> list[np.ndarray]:
    """The fields of `Parts`."""
    most_runs = _RUNS_PER_ROW * len(pages)
    most_parts = most_runs + min(_PARTS, pages.size // _LEAST_PAGES)
    most_slots = most_runs + min(4 * _PARTS, pages.size // _LEAST_PAGES)
    used = pages[:, : np.flatnonzero(pages.any(0)).max(initial=0) + 1]
    runs = _runs(used, shares=True)
    if len(runs.rows) > most_runs:
        runs = _runs(used, shares=False)
    runs = _Runs(*(x[runs.names.argsort(kind="stable")] for x in runs))

    # A bundle is as many of the runs with one name as a part may have.
    _, among_sharers = counted_off(np.unique(runs.names, return_counts=True)[1])
    (firsts,) = (among_sharers % _MOST_SHARERS == 0).nonzero()
    sharers = np.diff(firsts, append=len(runs.rows))
    lengths = runs.lengths[firsts]

    longest = max(_LEAST_PAGES, -(-lengths.sum() // _PARTS), -(-runs.lengths.sum() // (4 * _PARTS)))
    longest += -longest % 4  # so that a kernel's blocks are whole
    bundles, numbers = counted_off(-(-lengths // longest))
    starts = runs.starts[firsts][bundles] + numbers * longest
    sizes = np.minimum(longest, lengths[bundles] - numbers * longest)

    counts = sharers[bundles]
    parts, among_rows = counted_off(counts)
    rows = runs.rows[firsts[bundles][parts] + among_rows]
    extents = np.stack([starts, starts + sizes, counts.cumsum() - counts, counts], 1)
    return [
        np.pad(extents[(-sizes).argsort(kind="stable")], ((0, most_parts - len(extents)), (0, 0))),  # the longest first
        np.pad(rows, (0, most_slots - len(rows))),
        np.pad(rows.argsort(kind="stable"), (0, most_slots - len(rows))),
        np.pad(np.bincount(rows, minlength=len(pages)).cumsum(), (1, 0)),
    ]
