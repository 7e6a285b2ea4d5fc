import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from covey.sampling.cpu import kernels
from tests import tiny
from tests.sampling.test_sampler import ids_of, sample


@given(st.integers(1, 70), st.integers(1, 40), st.integers(1, 100), st.booleans())
def test_it_is_a_linear_layer_for_any_shape(rows, size, outputs, biased):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(1, size, rows).mT,
        torch.randn(outputs, size),
        torch.randn(outputs) if biased else None,
    )
    for out in (kernels.linear(weight, bias, x), kernels._linear_by_torch(x, weight, bias)):
        torch.testing.assert_close(out, F.linear(x, weight, bias), atol=1e-4, rtol=0)


@pytest.mark.skipif(not shutil.which("gcc"), reason="no compiler")
def test_it_builds_where_there_is_a_compiler():
    assert kernels._linear_kernel() is not kernels._linear_by_torch and kernels.attention_kernel(64)


def test_a_machine_with_no_compiler_uses_torch(monkeypatch, said):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert kernels._linear_kernel.__wrapped__() is kernels._linear_by_torch and "C compiler" in said.text
    assert kernels.attention_kernel.__wrapped__(64) is None


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_attention_kernel_samples_as_the_products_do(family, monkeypatch):
    model, prompts = tiny.model(family, head_dim=32), [[4, 5, 6] * 30, [7]]
    ours = sample(model, prompts, 3, 30, rows=4)[0]
    monkeypatch.setattr(kernels, "attention_kernel", lambda size: None)
    theirs = sample(model, prompts, 3, 30, rows=4)[0]
    assert ids_of(ours) == ids_of(theirs)
    torch.testing.assert_close([row.logprobs for row in ours], [row.logprobs for row in theirs], atol=1e-4, rtol=0)
