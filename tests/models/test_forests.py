"""Random forests, against one unpadded sequence at a time."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.models import attention_tiles, forest_attention, varlen
from covey.models.attention import Layer
from covey.models.forest import Forest, Reading
from covey.models.forest_attention import ForestAttention, check_varlen
from tests import plain, tiny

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
    monkeypatch.setattr(attention_tiles.CpuFlashKernel, "_batched", staticmethod(lambda x: 2 * x.transpose(0, 1)[None]))
    assert not attention_tiles._cpu_flash_works.__wrapped__() and "failed its check" in said.text


def flash_varlen(query, key, value, query_edges, key_edges, most_queries, most_keys, *, scale, window_size, enable_gqa):
    """What torch's variable-length attention computes, spelt out."""
    out = []
    for i in range(len(query_edges) - 1):
        q = query[query_edges[i] : query_edges[i + 1]]
        k, v = (x[key_edges[i] : key_edges[i + 1]].repeat_interleave(2, 1) for x in (key, value))
        assert len(q) <= most_queries and len(k) <= most_keys
        back = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
        hidden = (back < -window_size[1]) | ((back > window_size[0]) & (window_size[0] >= 0))
        weights = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(hidden, -torch.inf).softmax(-1)
        out.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(out)


def test_the_single_call_layout_equals_the_tiles_and_its_check_can_fail():
    check_varlen(flash_varlen, torch.device("cpu"), torch.float32, 8)
    with pytest.raises(AssertionError):
        check_varlen(
            lambda *a, **k: flash_varlen(*a, **k | {"window_size": (-1, 0)}), torch.device("cpu"), torch.float32, 8
        )


@given(forests(), st.sampled_from([None, 5]), st.integers(0, 3))
def test_flash_calls_copy_a_bounded_number_of_keys_and_keep_none(sequences, window, past):
    layout = ForestAttention(forest := Forest(sequences), torch.device("cpu"), start=past)
    query, _, _ = attention_inputs(len(forest))
    _, key, value = attention_inputs(past + len(forest))
    layer, copied, kept = Layer(torch.nn.Identity(), 0.5, window), [], []

    def kernel(query, key, *rest, **options):
        copied.append(len(key))
        return flash_varlen(query, key, *rest, **options)

    def with_gradients(out):
        return out, *torch.autograd.grad(out, (query, key, value), query.detach())

    noted = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
    with mock.patch.object(varlen, "_KEYS_PER_CALL", 30), noted:
        out = layout.attend_by_paths(kernel, layer, query, key, value)
    assert max(copied) <= max(30, past + max(map(len, sequences)))
    assert sum(copied) <= sum(past + len(ids) for ids in sequences)
    inputs = {x.untyped_storage().data_ptr() for x in (query, key, value)}
    assert len(copied) == 1 or {x.untyped_storage().data_ptr() for x in kept if x.numel()} <= inputs
    torch.testing.assert_close(with_gradients(out), with_gradients(layout.attend_by_tiles(layer, query, key, value)))
