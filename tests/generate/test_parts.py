"""The plan of a decode step's attention on a GPU."""

from collections import Counter

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from covey.generate.parts import Table


def parts_of(pages):
    """Each part's places in the table, and its rows."""
    parts = Table.of(pages, torch.device("cpu"), in_parts=True).parts
    rows, slots, edges = (x.tolist() for x in parts[1:])
    found = [(range(a, b), rows[first : first + count]) for a, b, first, count in parts.extents.tolist() if count]
    for row in range(len(pages)):
        own = [slot for slot in range(sum(len(sharers) for _, sharers in found)) if rows[slot] == row]
        assert slots[edges[row] : edges[row + 1]] == own
    return found


def grown(script):
    """Each row takes the start of an earlier one, adds pages of its own, and has lost some to a window."""
    tables, count = [[]], 0
    for parent, shared, own, _ in script:
        tables.append(tables[parent % len(tables)][:shared] + list(range(count + 1, count + 1 + own)))
        count += own
    pages = np.zeros((len(script), 1 + max(map(len, tables))), dtype=np.int64)
    for row, table, (*_, lost) in zip(pages, tables[1:], script, strict=True):
        row[lost : len(table)] = table[lost:]
    return pages


rows = st.tuples(st.integers(0, 40), st.integers(0, 60), st.integers(0, 40), st.sampled_from([0, 0, 0, 1, 7]))


@given(st.lists(rows, min_size=1, max_size=40))
@example([(row, 99, 1, 0) for row in range(30)])  # so deep a tree that its runs do not fit
@example([(0, 0, 3000, 0)] + [(1, 3000, 1, 0)] * 39)
@example([(0, 0, 0, 0)])
def test_each_row_reads_each_of_its_pages_once_in_a_plan_of_fixed_shape(script):
    pages = grown(script)
    read = np.zeros_like(pages)
    for places, sharers in parts_of(pages):
        assert (pages[sharers][:, places] == pages[sharers[0], places]).all()
        read[np.ix_(sharers, places)] += 1
    assert (read == (pages != 0)).all()
    tables = [Table.of(each, torch.device("cpu"), in_parts=True) for each in (pages, 0 * pages)]
    assert [x.shape for x in tables[0].tensors()] == [x.shape for x in tables[1].tensors()]


def test_siblings_read_their_prompt_once_and_groups_their_system_prompt():
    group = [(1, 20, 30, 0)] + [(-1, 45, 9, 0)] * 3
    pages = grown([(0, 0, 20, 0), *group, *group])
    reads = Counter(page for places, sharers in parts_of(pages) for page in pages[sharers[0], places])
    assert set(reads.values()) == {1}


def test_one_long_row_is_cut_so_that_it_fills_a_chip():
    assert [len(places) for places, _ in parts_of(grown([(0, 0, 512, 0)]))] == [8] * 64
