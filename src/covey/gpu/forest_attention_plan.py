"""Which blocks of queries meet which blocks of keys, and how that work is dealt to programs. It runs on the host."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_PROGRAMS = 512  # no program of the keys' gradient gets more than one part in this many of the work
_LEAST_VISITS = 4  # unless that is less than these, which take as long as writing its result


@dataclass(frozen=True)
class Schedule:
    """The work of one kernel. A task is one block's visits to blocks of the other side. All are int32."""

    tasks: Tensor  # [tasks, 4]: its block; where its visits start, where those that need a mask do, and where they end
    order: Tensor  # [tasks]: the longest first, so that the last to start are short
    visits: Tensor  # the blocks of the other side, and a spare entry, as the kernels read one ahead
    edges: Tensor  # [blocks + 1]: where each block's tasks start


class Plan:
    """One forest under one window, for all the layers that have it. The queries are those of the last keys.

    The query at place i sees the key at place j exactly if firsts[i] <= j <= i < ends[j].
    ends, positions: [keys]. oldest: [queries], the first position that each sees.
    """

    def __init__(self, ends: np.ndarray, positions: np.ndarray, oldest: np.ndarray, device: torch.device) -> None:
        self.device = device
        self._ends = ends
        self._firsts = _ancestors(positions, oldest)
        self.ends, self.firsts = self._send(self._ends, self._firsts)
        self._schedules: dict[tuple[int, ...], Schedule] = {}

    def by_queries(self, queries: int, keys: int) -> Schedule:
        """One task for each block of queries. The arguments are the blocks' sizes."""
        if (queries, keys) not in self._schedules:
            query_blocks, key_blocks, masked = self._meetings(queries, keys)
            blocks = -(-len(self._firsts) // queries)
            self._schedules[queries, keys] = self._deal(query_blocks, key_blocks, masked, blocks, most=len(masked))
        return self._schedules[queries, keys]

    def by_keys(self, queries: int, keys: int, key_heads: int) -> Schedule:
        """All its descendants see a prompt's block, so that one's visits are cut into several tasks."""
        if (queries, keys, key_heads) not in self._schedules:
            query_blocks, key_blocks, masked = self._meetings(queries, keys)
            blocks = -(-len(self._ends) // keys)
            most = max(_LEAST_VISITS, len(masked) * key_heads // _PROGRAMS)
            self._schedules[queries, keys, key_heads] = self._deal(key_blocks, query_blocks, masked, blocks, most)
        return self._schedules[queries, keys, key_heads]

    def _meetings(self, queries: int, keys: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each pair of blocks in which a key may be seen: the two blocks, and whether some key is hidden."""
        past = len(self._ends) - len(self._firsts)
        least_end, most_end = _extremes(self._ends, keys)
        least_first, most_first = _extremes(self._firsts, queries)

        # The subtrees of a block's keys make up one range of queries.
        first_block = np.maximum(np.arange(len(most_end)) * keys - past, 0) // queries
        key_blocks, steps = counted_off((most_end - 1 - past) // queries + 1 - first_block)
        query_blocks = first_block[key_blocks] + steps
        in_window = least_first[query_blocks] < (key_blocks + 1) * keys
        query_blocks = query_blocks[in_window]
        key_blocks = key_blocks[in_window]

        # A last block that is not whole fails one of these, so only masked visits need to mind the tensors' ends.
        first_query = past + query_blocks * queries
        is_before = (key_blocks + 1) * keys <= first_query + 1
        is_on_every_path = least_end[key_blocks] >= first_query + queries
        is_in_every_window = most_first[query_blocks] <= key_blocks * keys
        return query_blocks, key_blocks, ~(is_before & is_on_every_path & is_in_every_window)

    def _deal(self, own: np.ndarray, other: np.ndarray, masked: np.ndarray, blocks: int, most: int) -> Schedule:
        """Tasks of at most `most` visits. A block's visits with no mask come first."""
        counts = np.bincount(own, minlength=blocks)
        block_stops = counts.cumsum()
        first_masked = block_stops - np.bincount(own[masked], minlength=blocks)
        parts = -(-counts // most)
        block, part = counted_off(parts)
        starts = (block_stops - counts)[block] + part * most
        stops = np.minimum(starts + most, block_stops[block])
        tasks = np.stack([block, starts, first_masked[block].clip(starts, stops), stops], 1)
        order = np.argsort(starts - stops, kind="stable")
        visits = other[np.argsort(2 * own + masked, kind="stable")]
        return Schedule(*self._send(tasks, order, np.append(visits, 0), np.append(0, parts.cumsum())))

    def _send(self, *arrays: np.ndarray) -> list[Tensor]:
        """In one transfer, which the host does not wait for. Triton would compile again for another alignment."""
        padded = [np.pad(x.ravel(), (0, -x.size % 4)) for x in arrays]
        whole = torch.from_numpy(np.concatenate(padded, dtype=np.int32)).to(self.device, non_blocking=True)
        parts = whole.split([len(x) for x in padded])
        return [part[: x.size].view(x.shape) for part, x in zip(parts, arrays, strict=True)]


def _ancestors(positions: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each query, the place of the key on its path that has the wanted position, or 0 if that is at most the first.

    In depth-first order it is the last key with that position up to the query's own.
    """
    count = len(positions)
    cut = np.flatnonzero(wanted > positions[0])
    ranked = np.sort(positions * count + np.arange(count))
    places = np.zeros(len(wanted), dtype=np.int64)
    places[cut] = ranked[ranked.searchsorted(wanted[cut] * count + count - len(wanted) + cut, "right") - 1] % count
    return places


def _extremes(x: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most in each block."""
    starts = np.arange(0, len(x), size)
    return np.minimum.reduceat(x, starts), np.maximum.reduceat(x, starts)


def counted_off(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For [2, 3], whose each item is, [0, 0, 1, 1, 1], and its number among those, [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
