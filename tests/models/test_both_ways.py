"""Attention in which a picture's tokens see each other both ways, against one masked softmax."""

from unittest import mock

import pytest
import torch

from covey.models import forest_attention
from tests import plain_attention

CASES = [
    {},
    {"window": 3},
    {"window": 3, "past": 2, "start": 11},
    {"window": 40, "past": 5, "start": 5},
    {"softcap": 2.0},
    {"sinks": True},
]


@pytest.mark.parametrize("way", ["attend", "attend_by_tiles"])
@pytest.mark.parametrize("side", [4, 256])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_outputs_and_gradients_are_those_of_the_mask(way, side, case):
    options = dict(case)
    forest = plain_attention.forest_with_pictures()
    inputs = plain_attention.random_inputs(len(forest), options.pop("past", 0), sinks=options.pop("sinks", False))
    with mock.patch.multiple(forest_attention, _MERGED_TOKENS=side, _TILE_SIDE={"cpu": side}):
        assert plain_attention.errors(forest, inputs, way, both_ways=True, **options).max() < 1e-5


def test_words_whose_ids_count_up_are_no_picture():
    forest = plain_attention.forest_with_pictures()
    ahead = plain_attention.visible(forest, both_ways=True) & ~plain_attention.visible(forest)
    assert sorted(map(len, forest.pictures())) == [2, 9, 9, 9, 9]
    assert ahead.sum() == 1 + 4 * 36
    assert torch.equal(ahead, ahead.triu(1))
