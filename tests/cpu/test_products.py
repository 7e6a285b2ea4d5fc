"""Products by oneDNN, on any CPU that has it, against plain ones."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig

from covey.cpu import products
from tests import plain, tiny
from tests.cpu.test_kernels import assert_same_function

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")

sizes = st.integers(1, 20)


@pytest.fixture(autouse=True, scope="module")
def by_onednn_in_small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "prefers_onednn", lambda: True)
        patch.setattr(products, "_BLOCK", 7)
        yield


def lying(layout, *shape):
    """Random numbers that lie in memory in one of four ways."""
    if layout == "transposed":
        return torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    if layout == "spaced":
        return torch.randn(*shape, 2)[..., 1]
    return torch.randn(shape[-1]).expand(shape) if layout == "repeated" else torch.randn(shape)


layouts = st.sampled_from(["dense", "transposed", "spaced", "repeated"])


@given(sizes, sizes, sizes, layouts, layouts, st.booleans())
def test_a_product_in_blocks_is_written_or_added(rows, inner, columns, of_a, of_b, add):
    torch.manual_seed(0)
    a, b, before = lying(of_a, rows, inner), lying(of_b, inner, columns), torch.randn(rows, columns)
    total = before.clone()
    products.multiply(a, b, total, add)
    torch.testing.assert_close(total, a @ b + add * before, atol=2e-5, rtol=0)


@given(sizes, sizes, sizes, layouts, layouts)
def test_a_wide_product_by_mkl_is_written_in_columns(rows, inner, columns, of_a, of_b):
    torch.manual_seed(0)
    a, b, buffer = lying(of_a, rows, inner), lying(of_b, inner, columns), torch.zeros(rows + 1, columns + 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "prefers_onednn", lambda: False)
        patch.setattr(products, "is_mkl_on_amd", lambda: True)
        patch.setattr(products, "_MKL_COLUMNS", 3)
        products.multiply(a, b, buffer[:rows, :columns])
    torch.testing.assert_close(buffer, F.pad(a @ b, (0, 1, 0, 1)), atol=2e-5, rtol=0)


@given(st.lists(sizes, min_size=1, max_size=4), sizes, layouts, layouts, st.none() | layouts, st.booleans())
def test_the_linear_layer_and_its_gradient(shape, outputs, of_x, of_weight, of_bias, is_transposed):
    torch.manual_seed(0)
    weight_shape = (shape[-1], outputs) if is_transposed else (outputs, shape[-1])
    assert_same_function(
        lambda x, weight, bias=None: products.linear(x, weight, bias, is_transposed),
        lambda x, weight, bias=None: F.linear(x, weight.T if is_transposed else weight, bias),
        lying(of_x, *shape),
        lying(of_weight, *weight_shape),
        *([lying(of_bias, outputs)] if of_bias else []),
        tolerance=5e-4,
    )


def test_the_gradient_of_a_sum_which_is_one_number_repeated():
    x, weight = torch.randn(1, 5, 3, requires_grad=True), torch.randn(4, 3, requires_grad=True)
    ours = torch.autograd.grad(products.linear(x, weight, None).sum(), (x, weight))
    torch.testing.assert_close(ours, torch.autograd.grad(F.linear(x, weight).sum(), (x, weight)))


@pytest.mark.parametrize("shape", [(3,), (5, 3), (2, 5, 3)])
def test_a_model_may_change_the_output_in_place(shape):
    assert_same_function(
        lambda x, weight: products.linear(x, weight, None).mul_(3),
        lambda x, weight: F.linear(x, weight) * 3,
        torch.randn(shape),
        torch.randn(4, 3),
    )


def test_turning_onednn_off_in_torch_is_honoured(monkeypatch):
    assert products.suits_onednn(torch.ones(2, 2))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not products.suits_onednn(torch.ones(2, 2))


@pytest.mark.parametrize(("kind", "lora"), [("gpt2", False), ("qwen2", False), ("llama", True)])
def test_a_step_is_exact(kind, lora):
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False) if lora else None
    trainer = tiny.sgd_trainer(model=tiny.model(kind), peft_config=adapter, max_completion_length=12)
    start = copy.deepcopy(trainer.model)
    rollouts = trainer.sample(["ab", "cabbage " * 9, "beefy " * 12])
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    with torch.profiler.profile() as profile:
        assert trainer.update(rollouts)["sampling/sampling_logp_difference/max"] < 1e-4
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, advantages))
