import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from covey.generate.cpu import kernels
from covey.generate.paged_attention import check_kernel, plain_kernel
from tests import tiny
from tests.generate.test_generators import ids_of, paged, sample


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
    assert kernels._linear_kernel() is not kernels._linear_by_torch
    assert kernels.attention_kernel(torch.float32, 3, 64, 64)


def test_a_machine_with_no_compiler_uses_torch(monkeypatch, said):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert kernels._linear_kernel.__wrapped__() is kernels._linear_by_torch and "C compiler" in said.text
    assert kernels.attention_kernel(torch.float32, 3, 64, 64) is None


@pytest.mark.skipif(not shutil.which("gcc"), reason="no compiler")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 64, 64), (7, 80, 80), (8, 128, 128), (1, 192, 128), (2, 16, 48)])
def test_the_attention_kernel_is_right_for_any_grouping_and_sizes(dtype, shape):
    check_kernel(kernels.attention_kernel(dtype, *shape), torch.device("cpu"), dtype, *shape)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_attention_kernel_samples_as_the_products_do(family):
    model, prompts = tiny.model(family, head_dim=32), [[4, 5, 6] * 30, [7]]
    ours = sample(model, prompts, 3, 30, rows=4)[0]
    theirs = sample(model, prompts, 3, 30, rows=4, generator=paged(find_kernel=plain_kernel))[0]
    assert ids_of(ours) == ids_of(theirs)
    torch.testing.assert_close([row.logprobs for row in ours], [row.logprobs for row in theirs], atol=1e-4, rtol=0)
