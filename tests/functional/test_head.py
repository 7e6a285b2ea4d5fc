import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from covey import trials
from covey.config.algorithms import LOSS_TYPES
from covey.functional import _tile, chunked_grpo_loss, token_logprobs
from tests import plain

T = torch.tensor


def of_logits(logits, token, **options):
    return token_logprobs(T([[1.0]]), T(logits)[:, None], T([token]), **options)


def test_temperature_cap_and_scale():
    assert of_logits([2.0, 0], 0, temperature=0.5).item() == pytest.approx(-0.01815, abs=1e-5)
    assert of_logits([60.0, 30], 1, softcap=30).item() == pytest.approx(-6.0753, abs=1e-4)
    assert of_logits([8.0, 0], 1, logit_scale=1 / 8).item() == pytest.approx(-1.3133, abs=1e-4)
    assert of_logits([0.0] * 4, 1, return_entropy=True)[1].item() == pytest.approx(1.3863, abs=1e-4)


def test_a_shift_of_all_logits_changes_nothing():
    hidden, weight, tokens = torch.eye(9), torch.arange(13 * 9).view(13, 9).float().sin(), torch.full((9,), 12)
    expected = weight.T.log_softmax(-1)[:, 12]
    for shift in (0, -200):
        assert_close(token_logprobs(hidden, weight + shift, tokens, tile_tokens=4), expected, atol=3e-5, rtol=0)


def inputs(rows, length, size, vocabulary, seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    shapes = ((rows, length, size), (vocabulary, size), (vocabulary,))
    leaves = [torch.randn(shape, dtype=torch.float64).mul(0.6).to(dtype).requires_grad_() for shape in shapes]
    return leaves, torch.randint(vocabulary, (rows, length)), torch.rand(rows, length) < 0.7


def full(hidden, weight, bias, tokens, temperature=1.0, softcap=None, logit_scale=1.0):
    logits = (hidden.double() @ weight.double().T + bias.double()) * logit_scale
    logprobs = ((softcap * (logits / softcap).tanh() if softcap else logits) / temperature).log_softmax(-1)
    return logprobs.gather(-1, tokens[..., None])[..., 0], -(logprobs.exp() * logprobs).sum(-1)


SHAPING = {"temperature": [1.0, 0.6], "softcap": [None, 1.5], "logit_scale": [1.0, 0.3]}


@given(
    st.tuples(st.integers(1, 4), st.integers(1, 7), st.integers(1, 6), st.integers(2, 30), st.integers(0, 99)),
    st.integers(1, 9),
    st.fixed_dictionaries({name: st.sampled_from(values) for name, values in SHAPING.items()}),
)
def test_logprobs_entropy_and_gradients_match_full_logits(shape, tile, transform):
    leaves, tokens, mask = inputs(*shape)
    ours = token_logprobs(
        *leaves[:2], tokens, bias=leaves[2], mask=mask, return_entropy=True, tile_tokens=tile, **transform
    )
    theirs = [x * mask for x in full(*leaves, tokens, **transform)]
    upstream = [torch.randn_like(x) for x in ours]
    assert_close(list(ours), theirs)
    assert_close(torch.autograd.grad(ours, leaves, upstream), torch.autograd.grad(theirs, leaves, upstream))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("on_policy", [True, False])
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_loss_and_gradients_match_full_logits(loss_type, level, on_policy, dtype):
    leaves, tokens, mask = inputs(5, 6, 4, 17, dtype=dtype)
    now = full(*leaves, tokens, 0.8, 3.0)[0]
    # Offsets far from the clip's edges, so that rounding cannot put a token on the other side.
    old = now.detach() + (0 if on_policy else T([0.5, -0.5, 0.05, -0.05, 0.6])[:, None] * (1 + torch.rand(5, 6) / 5))
    ref, advantages = now.detach() + torch.randn(5, 6) * 0.3, T([1.0, 0.5, 0.0, -0.7, -2.0], dtype=torch.float64)
    rows = [
        plain.row_loss(now[i][m], old[i][m], ref[i][m], advantages[i], loss_type, 0.1, level)
        for i, m in enumerate(mask)
    ]
    expected = plain.average(rows, loss_type, 6)
    options = {
        "beta": 0.1,
        "loss_type": loss_type,
        "importance_sampling_level": level,
        "temperature": 0.8,
        "softcap": 3.0,
    }
    known = {"ref_logprobs": ref, "old_logprobs": None if on_policy else old, "bias": leaves[2]}
    loss, _ = chunked_grpo_loss(*leaves[:2], tokens, mask, advantages, tile_tokens=4, **known, **options)
    tolerance = 1e-10 if dtype == torch.float64 else 0.03
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance, abs=tolerance / 3)
    for ours, theirs in zip(*(torch.autograd.grad(2.5 * x, leaves) for x in (loss, expected)), strict=True):
        assert ours.dtype == dtype
        assert (ours - theirs).double().norm() <= tolerance * theirs.double().norm()


def test_entropy_mask_and_bonus():
    leaves, tokens, mask = inputs(4, 6, 4, 17)
    now, entropy = full(*leaves, tokens)
    kept, advantages = mask & (entropy >= entropy[mask].quantile(0.7)), torch.randn(4, dtype=torch.float64)
    expected = (-(now - now.detach()).exp() * advantages[:, None])[kept].sum() / mask.sum() - 0.2 * entropy[kept].mean()
    options = {"bias": leaves[2], "top_entropy_quantile": 0.3, "entropy_coef": 0.2, "tile_tokens": 5}
    loss, _ = chunked_grpo_loss(*leaves[:2], tokens, mask, advantages, **options)
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, leaves), torch.autograd.grad(expected, leaves))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_equal_rewards_or_no_tokens_give_zero_loss_and_gradient(loss_type, dtype):
    leaves, tokens, mask = inputs(3, 4, 4, 9, dtype=dtype)
    for mask_, advantages in ((mask, torch.zeros(3)), (mask & False, torch.ones(3))):
        loss, _ = chunked_grpo_loss(*leaves[:2], tokens, mask_, advantages, loss_type=loss_type)
        assert loss == 0
        assert all((grad == 0).all() for grad in torch.autograd.grad(loss, leaves[:2]))


def test_token_mean_does_not_depend_on_the_split():
    (hidden, weight, _), tokens, _ = inputs(2, 3, 4, 9)
    mask, advantages = T([[1, 0, 0], [1, 1, 1]]), T([-1.0, 0])
    whole = chunked_grpo_loss(hidden, weight, tokens, mask, advantages)[0]
    parts = [
        chunked_grpo_loss(hidden[[i]], weight, tokens[[i]], mask[[i]], advantages[[i]], num_items_in_batch=4)[0]
        for i in (0, 1)
    ]
    assert whole == sum(parts) == 0.25
    assert_close(torch.autograd.grad(whole, weight), torch.autograd.grad(sum(parts), weight))
    assert chunked_grpo_loss(hidden, weight, tokens, T([[1, 1, 0], [0, 0, 0]]), T([-1.0, 5]))[0] == 1


@pytest.mark.parametrize(("unbiased", "slope"), [(True, 0.22181), (False, 0.3)])
def test_kl_and_its_gradient(unbiased, slope):
    logits, tokens = T([0.8, 0.2]).log().requires_grad_(), T([[0], [0], [0], [0], [1]])  # in the policy's proportions
    options = {"ref_logprobs": torch.full((5, 1), 0.5).log(), "beta": 1.0, "use_bias_correction_kl": unbiased}
    loss, metrics = chunked_grpo_loss(
        torch.ones(5, 1, 1), logits[:, None], tokens, torch.ones(5, 1), torch.zeros(5), **options
    )
    assert loss.item() == pytest.approx(metrics["kl"].item()) == pytest.approx(0.19274, abs=1e-5)
    assert torch.autograd.grad(loss, logits)[0][0].item() == pytest.approx(slope, abs=1e-5)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_a_huge_ratio_stays_finite_and_a_masked_one_has_no_effect(loss_type):
    (hidden, weight, _), tokens, _ = inputs(1, 2, 4, 9, dtype=torch.float32)

    def outcome(old, ref, mask):
        options = {"old_logprobs": T([old]), "ref_logprobs": T([ref]), "beta": 0.1, "loss_type": loss_type}
        loss, _ = chunked_grpo_loss(hidden, weight, tokens, T([mask]), T([-1.0]), **options)
        return torch.cat([loss[None], torch.autograd.grad(loss, weight)[0].flatten()])

    assert outcome([-2.0, -102], [-2.0, 100], [1, 1]).isfinite().all()
    assert torch.equal(outcome([-2.0, -102], [-2.0, torch.nan], [1, 0]), outcome([-2.0, -2], [-2.0, -2], [1, 0]))


def test_half_precision_gives_fp32_logprobs_and_keeps_small_gradients():
    (hidden, weight, _), tokens, mask = inputs(2, 5, 8, 50, dtype=torch.float32)
    assert token_logprobs(hidden.bfloat16(), weight.bfloat16(), tokens).dtype == torch.float32
    grads = []
    for enabled in (True, False):
        with torch.autocast("cpu", torch.float16, enabled):
            loss = chunked_grpo_loss(hidden, weight, tokens, mask, T([1e-9, -1e-9]))[0]
        grads.append(torch.autograd.grad(loss, weight)[0])
    assert (grads[0] - grads[1]).norm() < 0.01 * grads[1].norm()


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and not func.is_view and not any(out is x for x in args):
            self.elements = max(self.elements, out.numel())
        return out


@pytest.mark.parametrize("length", [10, 100])
def test_a_frozen_head_takes_two_products_over_unmasked_tokens_and_one_tile_of_memory(length):
    (hidden, weight, _), tokens, mask = inputs(4, length, 8, 1000)
    weight = weight.detach()
    with Largest() as largest, FlopCounterMode(display=False) as flops:
        chunked_grpo_loss(hidden, weight, tokens, mask, torch.ones(4), tile_tokens=4)[0].backward()
    assert largest.elements == 4 * 1000
    assert flops.get_total_flops() == 2 * (2 * mask.sum() * 8 * 1000)


def test_bad_arguments_are_named():
    (hidden, weight, _), tokens, mask = inputs(2, 3, 4, 9)
    for options, message in (
        ({"beta": 0.1}, "ref_logprobs"),
        ({"loss_type": "x"}, "dapo"),
        ({"epsilom": 1}, "epsilon"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            chunked_grpo_loss(hidden, weight, tokens, mask, torch.ones(2), **options)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        token_logprobs(hidden, weight, tokens - 100)


def test_it_needs_no_transformers():
    code = "import sys, covey.functional; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_wrong_kernel_on_a_cpu_is_not_used(monkeypatch, said):
    monkeypatch.setattr(trials, "outcomes", {})
    monkeypatch.setattr(_tile.blocks, "are_built", lambda: True)
    monkeypatch.setattr(_tile.CpuTile, "forward", _tile.TorchTile.forward)
    monkeypatch.setattr(_tile.CpuTile, "backward", lambda *_: None)
    assert type(_tile.tile_maths.__wrapped__(torch.device("cpu"), torch.float32)) is _tile.TorchTile
    assert trials.outcomes["The C kernel for the head"] and "failed its check" in said.text
