"""Random forests, against one unpadded sequence at a time."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from covey import trials
from covey.gpu.forest_attention_plan import Plan
from covey.models import attention_tiles, forest_attention
from covey.models.attention import Layer
from covey.models.forest import Forest, Reading
from covey.models.forest_attention import ForestAttention
from tests import plain, plain_attention, tiny

cached_model = functools.cache(tiny.model)


@st.composite
def forests(draw, longest=24):
    """Each sequence starts as part of an earlier one does, so trees come in any depth, with twins and prefixes."""
    sequences = [()]
    for _ in range(draw(st.integers(1, 7))):
        earlier = draw(st.sampled_from(sequences))
        start = earlier[: draw(st.integers(0, len(earlier)) | st.just(len(earlier)))]
        rest = draw(st.lists(st.integers(0, 11), min_size=max(0, 2 - len(start)), max_size=longest))
        sequences.append((*start, *rest)[:100])
    return sequences[1:]


@contextlib.contextmanager
def tiles_of(merged, side):
    """Small limits, so that small forests meet every kind of tile."""
    with mock.patch.multiple(forest_attention, _MERGED_TOKENS=merged, _TILE_SIDE={"cpu": side}):
        yield


@given(forests())
def test_a_forest_holds_each_prefix_once_and_knows_its_ancestors(sequences):
    forest = Forest(sequences)
    assert len(forest) == plain.distinct_prefixes(sequences)
    for sequence, path in zip(sequences, forest.paths, strict=True):
        assert tuple(forest.ids[path]) == sequence and forest.positions[path].tolist() == list(range(len(sequence)))
        for depth, query in enumerate(path):
            assert [key for key in range(query + 1) if query < forest.subtree_ends[key]] == path[: depth + 1].tolist()


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "gemma2"])  # the last two have windows, one a soft cap
@settings(max_examples=25)
@given(sequences=forests(), merged=st.sampled_from([0, 6, 128]), side=st.sampled_from([7, 256]))
def test_logprobs_and_gradients_on_a_forest_are_the_plain_ones(family, sequences, merged, side):
    network = tiny.network(model := cached_model(family))
    readings = [Reading(ids[:-1], range(len(ids) - 1)) for ids in sequences]
    tokens = torch.tensor([token for ids in sequences for token in ids[1:]])
    weights = torch.randn(len(tokens), generator=torch.Generator().manual_seed(0))

    def with_gradients(logprobs):
        return logprobs, *torch.autograd.grad(logprobs @ weights, list(model.parameters()))

    with tiles_of(merged, side), network.running():
        ours = with_gradients(network.head().logprobs(network.read(readings)[0], tokens)[0])
    theirs = with_gradients(torch.cat([plain.logprobs(model, [ids[0]], [*ids[1:]]) for ids in sequences]))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-3)


def attention_inputs(tokens, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(tokens, heads, 4, generator=generator).to(dtype).requires_grad_() for heads in (2, 1, 1)]


def test_attention_dropout_is_unbiased_and_its_backward_pass_drops_the_same_weights():
    layout = ForestAttention(forest := Forest([(1, 2, 3, 4), (1, 2, 5), (6,)]), torch.device("cpu"))
    inputs = attention_inputs(len(forest))

    def attend(*inputs, seed=0, dropout=0.4):
        torch.manual_seed(seed)
        return layout.attend(Layer(torch.nn.Identity(), 0.5, dropout=dropout), *inputs)

    with tiles_of(merged=0, side=2):
        assert torch.autograd.gradcheck(attend, inputs)
        samples = torch.stack([attend(*inputs, seed=seed) for seed in range(400)])
    assert samples.std(0).median() > 0.3
    torch.testing.assert_close(samples.mean(0), attend(*inputs, dropout=0.0), atol=0.25, rtol=0)


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}, {"window": 700}, {"dropout": 0.1}])
def test_no_tensor_of_tokens_by_tokens_is_made_or_kept(options):
    trunk = (0,) * 1500
    forest = Forest([trunk + (1,) * 1500, trunk + (2,) * 1500])
    inputs = attention_inputs(len(forest), torch.float32)
    layout = ForestAttention(forest, torch.device("cpu"))

    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            out = operation(*args, **kwargs or {})
            self.elements = max(self.elements, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    kept = []
    with Largest() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            out = layout.attend(Layer(torch.nn.Identity(), 0.5, **options), *inputs)
        out.sum().backward()
    assert largest.elements <= 2 * 256 * 256 and sum(kept) < 30 * len(forest)


def test_the_fused_cpu_kernel_is_used_and_its_check_can_fail(monkeypatch, said):
    assert attention_tiles._cpu_flash_works()
    monkeypatch.setattr(trials, "outcomes", {})
    monkeypatch.setattr(attention_tiles.CpuFlashKernel, "_batched", staticmethod(lambda x: 2 * x.transpose(0, 1)[None]))
    assert not attention_tiles._cpu_flash_works.__wrapped__() and "failed its check" in said.text


reaches = st.sampled_from([{}, {"window": 1}, {"window": 11}, {"window": 9, "chunked": True}])
cached = st.sampled_from([(0, 0), (3, 3), (14, 30)])  # how many keys come before the forest, and its first position


@settings(max_examples=25)
@given(forests(), reaches, cached, st.sampled_from([None, 2.0]), st.sampled_from([0, 6, 128]))
def test_tiles_see_what_each_path_sees(sequences, reach, cached, softcap, merged):
    forest = Forest(sequences)
    past, start = cached
    inputs = [x.double() for x in plain_attention.random_inputs(len(forest), past, sinks=True)]
    with tiles_of(merged, side=7):
        assert plain_attention.errors(forest, inputs, "attend_by_tiles", start, softcap=softcap, **reach).max() < 1e-12


@pytest.mark.parametrize(("way", "value_size"), [("attend", 64), ("attend_by_tiles", 64), ("attend_by_tiles", 32)])
def test_scores_of_80_000_are_not_rounded_to_bf16(way, value_size):
    forest = Forest([(0,) * 300 + (1,) * 9, (0,) * 300 + (2,) * 9])
    inputs = plain_attention.random_inputs(len(forest), size=64, value_size=value_size)
    inputs = [x.bfloat16() for x in plain_attention.with_huge_scores(inputs, scale=0.125)]
    with torch.autocast("cpu", torch.bfloat16):
        out, _, d_key, d_value = plain_attention.errors(forest, inputs, way, scale=0.125)
    assert max(out, d_key, d_value) < 0.1  # fp32 has steps of 1/128 here, and bf16 of 512


@pytest.mark.parametrize("spoiled", plain_attention.SPOILED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("way", "value_size"), [("attend", 16), ("attend_by_tiles", 16), ("attend_by_tiles", 8)])
def test_attention_hides_no_number_that_is_not_finite(way, value_size, dtype, spoiled):
    for forest in (Forest([(1, 2, 3)]), Forest([(1, 2, 3), (1, 4)])):  # a causal tile, and a masked one
        assert plain_attention.hidden_faults(forest, spoiled, way, dtype, value_size=value_size) == 0


@given(forests(), reaches, cached, st.sampled_from([1, 2, 5, 8]), st.sampled_from([1, 3, 4]), st.booleans())
def test_a_gpu_plan_visits_each_seen_key_once_and_masks_all_that_need_it(
    sequences, reach, cached, queries, keys, by_keys
):
    forest, device = Forest(sequences), torch.device("cpu")
    past, start = cached
    seen = plain_attention.visible(forest, past, start, **reach).numpy()
    plan = Plan(*ForestAttention(forest, device, start)._rule(Layer(None, 1.0, **reach), past), device)
    query, key = past + torch.arange(len(forest))[:, None], torch.arange(past + len(forest))
    assert (((plan.firsts[:, None] <= key) & (key <= query) & (query < plan.ends)).numpy() == seen).all()

    schedule = plan.by_keys(queries, keys, key_heads=1) if by_keys else plan.by_queries(queries, keys)
    visited = 0 * seen
    edges, visits = schedule.edges.tolist(), schedule.visits.tolist()
    for task in schedule.order.tolist():
        block, first, masked_from, stop = schedule.tasks[task].tolist()
        assert edges[block] <= task < edges[block + 1]
        for visit in range(first, stop):
            row, column = (visits[visit], block) if by_keys else (block, visits[visit])
            part = slice(row * queries, (row + 1) * queries), slice(column * keys, (column + 1) * keys)
            visited[part] += 1
            assert (seen[part].sum() == queries * keys) == (visit < masked_from)
            assert seen[part].any() or reach
    assert (visited[seen] == 1).all()


@pytest.mark.parametrize("spread", [1, 100])
def test_the_tiles_gradient_is_right_also_with_pythias_scores(spread):
    """At the largest spread scores are around 50,000, and differ by a few units."""
    torch.manual_seed(0)
    shared = spread * torch.randn(24)
    inputs = [
        torch.randn(300, 2, 24) / spread + shared,
        torch.randn(300, 2, 24) / spread + shared,
        torch.randn(300, 2, 24),
    ]
    upstream = torch.randn(300, 2, 24)
    query, key, value = (x.double().requires_grad_() for x in inputs)
    scores = torch.einsum("qhd,khd->hqk", query, key) * 24**-0.5 + torch.full((300, 300), -torch.inf).triu(1)
    expected = torch.autograd.grad(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value), (query, key), upstream)

    inputs = [x.requires_grad_() for x in inputs]
    layout = ForestAttention(Forest([(0,) * 300]), torch.device("cpu"))
    found = torch.autograd.grad(layout.attend_by_tiles(Layer(None, 24**-0.5), *inputs), inputs[:2], upstream)
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() < 1e-3 * exact.norm()
