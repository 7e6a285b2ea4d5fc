import cProfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from covey.learn.batch import Batch
from covey.learn.microbatches import Microbatch, cut, siblings_in
from covey.trace import Branch
from tests import plain, tiny

tokens = st.lists(st.integers(0, 2), min_size=1, max_size=20).map(tuple)


def batch_of(prompts, completions):
    group_size = len(completions) // len(prompts)
    rows = [
        (Branch(prompts[row // group_size] + ids, len(prompts[row // group_size])),)
        for row, ids in enumerate(completions)
    ]
    mask = torch.arange(max(map(len, completions))) < torch.tensor([[len(ids)] for ids in completions])
    return Batch(rows, group_size, mask)


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 80), st.booleans(), st.integers(1, 9), st.data())
def test_microbatches_hold_every_row_once_within_the_budget(prompts, group_size, budget, shares, most, data):
    rows = prompts * group_size
    batch = batch_of([data.draw(tokens) for _ in range(prompts)], [data.draw(tokens) for _ in range(rows)])
    chosen = sorted(data.draw(st.sets(st.integers(0, rows - 1))))
    groups = siblings_in(batch, chosen)
    parts = cut(batch, groups, budget, most, shares)

    def size(rows):
        fed = [batch.rows[row][0].ids[:-1] for row in rows]
        return plain.distinct_prefixes(fed) if shares else len(fed) * max(map(len, fed))

    assert sorted(row for part in parts for row in part) == chosen
    for part in parts:
        assert (size(part) <= budget or len(part) == 1) and len(part) <= most
        assert Microbatch.of(batch, part, shares).tokens == size(part)
    for group in groups:
        if shares and size(group) <= budget and len(group) <= most:
            assert any(set(group) <= set(part) for part in parts)


def test_a_group_that_does_not_fit_is_split_evenly():
    batch = batch_of([(0,) * 10], [(sibling,) * 11 for sibling in range(6)])
    assert cut(batch, [range(6)], 60, None, True) == [[0, 1, 2], [3, 4, 5]]


def test_prompts_that_start_alike_share_a_microbatch():
    prompts = [(system,) * 50 + (question,) for question in range(3) for system in (7, 8)]
    parts = cut(batch_of(prompts, [(1, 1)] * 6), [[row] for row in range(6)], 60, None, True)
    assert parts == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize("one_group", [True, False])
def test_cutting_is_linear_in_the_rows(shares, one_group):
    def calls(rows):
        batch = batch_of([(row, 0) for row in range(1 if one_group else rows)], [(row, 1, 2) for row in range(rows)])
        with cProfile.Profile() as profile:
            cut(batch, siblings_in(batch, range(rows)), 32, None, shares)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(2000) < 11 * calls(200)


def test_a_system_prompt_is_computed_once_in_sampling_and_in_every_pass():
    system = "beef " * 12
    rows = tiny.rows([system + question for question in "abc"])
    trainer = tiny.sgd_trainer(train_dataset=rows, beta=0.1)
    rollouts = trainer.sample()
    metrics = trainer.update(rollouts)
    pairs = list(zip(rollouts.prompts, rollouts.completions, strict=True))
    in_sampling = len(system) + 3 + sum(len(row.ids) - 1 for _, row in pairs)
    in_a_pass = plain.distinct_prefixes(prompt.ids + row.ids[:-1] for prompt, row in pairs)
    assert metrics["tokens/computed"] == in_sampling + 2 * in_a_pass
