"""The Triton kernels of the update. Triton is set up once for a process, so each job runs in one of its own."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.functional._tile import LogitTransform
from covey.models.attention import Layer
from covey.models.forest import Forest
from covey.models.forest_attention import ForestAttention
from tests import plain_attention
from tests.engines.test_kernels import run_alone

pytestmark = pytest.mark.slow

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SHARED_KB = {80: 99, 89: 99, 90: 227}


def test_they_are_right_on_random_forests_in_the_interpreter():
    run_alone("tests.pretend", "-m", __name__, "interpret")


@pytest.mark.triton
def test_they_fit_each_card_and_are_built_once_for_all_lengths():
    run_alone(__name__, "build")


runs = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 3, 15, 16, 17, 40])), min_size=1, max_size=3)
blocks = st.tuples(st.sampled_from([16, 32]), st.sampled_from([16, 32]))


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(runs, min_size=1, max_size=4),
    heads=st.sampled_from([(1, 1), (2, 1), (1, 3), (2, 2)]),
    sizes=st.sampled_from([(16, 16), (4, 4), (24, 40), (40, 16), (256, 130)]),
    reach=st.sampled_from([{}, {}, {"window": 1}, {"window": 5}, {"window": 50}, {"window": 40, "chunked": True}]),
    cached=st.sampled_from([(0, 0), (0, 0), (3, 3), (32, 32), (60, 100)]),
    softcap=st.sampled_from([None, 2.0]),
    sinks=st.booleans(),
    dtype=st.sampled_from(list(TOLERANCE)),
    by_heads=st.booleans(),
    shapes=st.tuples(blocks, blocks, blocks),
)
def interpret(rows, heads, sizes, reach, cached, softcap, sinks, dtype, by_heads, shapes):
    """Blocks are small here, so that small forests meet every kind of visit."""
    from covey.gpu import forest_attention as fused

    forest = Forest([tuple(token for token, count in row for _ in range(count)) for row in rows])
    past, start = cached
    inputs = [x.to("cuda", dtype) for x in plain_attention.random_inputs(len(forest), past, *heads, *sizes, sinks)]
    if by_heads:
        inputs[:3] = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs[:3])
    small = fused.Shapes(*(fused.Shape(*shape, warps=4, stages=2) for shape in shapes))
    with mock.patch.object(fused, "shapes_for", lambda *_: small):
        errors = plain_attention.errors(forest, inputs, "attend_fused", start, sizes[0] ** -0.5, softcap, **reach)
    assert errors.max() < TOLERANCE[dtype], errors


def build():
    from covey.functional._triton import TritonTile
    from tests.engines.kernels import building, resources

    for card, dtype, size, softcap in (
        *((card, torch.bfloat16, size, None) for card in (89, 90) for size in (64, 128)),
        *((card, torch.bfloat16, 256, 50.0) for card in (89, 90)),
        (80, torch.float16, 80, None),
        *((80, torch.float32, size, None) for size in (64, 128, 256)),
    ):
        with building(card) as built, shapes_of(card):
            for tokens, past, heads in ((1, 0, (1, 1)), (256, 1, (2, 6)), (301, 16, (16, 1))):
                attend_and_back(tokens, past, heads, dtype, size, softcap)
        assert len(set(built)) == 4
        for kernel in set(built):
            _, spilled = resources(kernel)
            print(card, dtype, size, kernel.name, kernel.metadata.shared, spilled)
            assert kernel.metadata.shared <= 1024 * SHARED_KB[card] and spilled <= 400
            if kernel.name != "sum_kernel" and dtype != torch.float32:  # tensor cores, and loads that run ahead
                assert "mma" in kernel.asm["ptx"] and "cp.async.cg" in kernel.asm["ptx"]

    tokens, upstream = torch.zeros(4, dtype=torch.long), torch.zeros(4)
    with building(90) as built:
        for start in (0, 1):  # a tile of the head starts at any token
            raw = torch.zeros(4 - start, 151_936, dtype=torch.bfloat16)
            TritonTile().forward(raw, tokens[start:], LogitTransform(), True)
            TritonTile().backward(raw, tokens[start:], LogitTransform(), upstream[start:], upstream[start:])
    assert len(set(built)) == 2 and all(".v4." in kernel.asm["ptx"] for kernel in built)


@contextmanager
def shapes_of(card):
    from covey.gpu import forest_attention as fused

    choose = fused.shapes_for
    with (
        mock.patch.object(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=card // 10)),
        mock.patch.object(fused, "shapes_for", lambda _, *rest: choose(torch.device("cuda"), *rest)),
    ):
        yield


def attend_and_back(tokens, past, heads, dtype, size, softcap):
    inputs = plain_attention.random_inputs(tokens, past, *heads, size, sinks=bool(softcap))
    query, key, value, *sinks = (x.to(dtype).requires_grad_() for x in inputs)
    layout = ForestAttention(Forest([(0,) * tokens]), torch.device("cpu"), past)
    layer = Layer(None, 0.1, softcap=softcap, sinks=sinks[0] if sinks else None)
    layout.attend_fused(layer, query, key, value).sum().backward()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
