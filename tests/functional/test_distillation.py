import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from covey.functional import _divergence, chunked_distillation_loss
from covey.functional._distillation import Outputs
from covey.functional._head import Head
from covey.functional._loss import taught_loss
from covey.functional._objective import Objective, Targets
from tests import plain_distillation

T = torch.tensor
BETAS = [0.0, 0.3, 1.0]
TYPES = [torch.float64, torch.float32, torch.bfloat16]  # torch's own arithmetic, and the C kernel's two


def of_logits(ours, theirs, dtype=torch.float32, **options):
    """The divergence at one position, and its gradient with respect to the student's logits."""
    bias, their_bias = T(ours, dtype=dtype, requires_grad=True), T(theirs, dtype=dtype)
    hidden, weight, their_weight = (torch.zeros(size, 1, dtype=dtype) for size in (1, len(ours), len(theirs)))
    given = {"bias": bias, "teacher_bias": their_bias} | options
    loss, _ = chunked_distillation_loss(hidden, weight, hidden, their_weight, **given)
    return loss.item(), torch.autograd.grad(loss, bias)[0].tolist()


@pytest.mark.parametrize("dtype", TYPES[:2])
def test_worked_numbers(dtype):
    """s = (1/2, 1/2) and t = (9/10, 1/10), so their even mixture is (7/10, 3/10)."""
    even, skewed = [0.0, 0.0], [math.log(9), 0.0]
    expected = {1.0: (0.510826, -0.549306), 0.0: (0.368064, -0.4), 0.5: (0.101749, -0.105912)}
    for beta, (value, slope) in expected.items():
        found, grad = of_logits(even, skewed, dtype, beta=beta)
        assert [found, *grad] == pytest.approx([value, slope, -slope], abs=1e-6)
    # At a temperature of 2, t = (3/4, 1/4). The loss is not scaled back.
    assert of_logits(even, skewed, dtype, temperature=2.0)[0] == pytest.approx(0.143841, abs=1e-6)
    assert of_logits(skewed, skewed, dtype, beta=0.5)[0] == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("beta", [1 - 1e-9, 1 - 1e-7, 1e-50])
def test_a_beta_that_fp32_would_round_is_still_a_mixture(beta):
    found, exact = (of_logits([0.0, 0.0], [3.0, 0.0], dtype, beta=beta) for dtype in (torch.float32, torch.float64))
    assert found[0] == pytest.approx(exact[0], abs=1e-6)
    assert found[1] == pytest.approx(exact[1], rel=1e-4, abs=1e-12)


@pytest.mark.parametrize("temperature", [0.0, -1.0, math.nan])
def test_a_temperature_that_is_not_positive_is_refused(temperature):
    with pytest.raises(ValueError, match="must be above 0"):
        of_logits([0.0], [0.0], temperature=temperature)


@pytest.mark.parametrize("dtype", TYPES)
def test_tokens_that_cannot_occur(dtype):
    never = -math.inf
    for beta in BETAS:
        value, grad = of_logits([0.0, 1.0], [2.0, 0.0], dtype, beta=beta)
        assert of_logits([0.0, never, 1.0], [2.0, never, 0.0], dtype, beta=beta) == (value, [grad[0], 0, grad[1]])
    certain, even = [0.0, never], [0.0, 0.0]
    assert of_logits(certain, even, dtype, beta=1.0) == (pytest.approx(math.log(2)), [0, 0])
    assert of_logits(even, certain, dtype, beta=0.0) == (pytest.approx(math.log(2)), [-0.5, 0.5])
    assert of_logits(certain, certain[::-1], dtype, beta=0.5) == (pytest.approx(math.log(2)), [0, 0])
    assert of_logits(even, certain, dtype, beta=1.0)[0] == of_logits(certain, even, dtype, beta=0.0)[0] == math.inf


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("dtype", TYPES)
def test_a_logit_that_is_no_number_is_not_passed_over(dtype, beta):
    for pair in ([0.0, math.nan], [0.0, 0.0]), ([0.0, 0.0], [math.nan, 0.0]):
        assert math.isnan(of_logits(*pair, dtype, beta=beta)[0])


def model(tokens, width, vocabulary, dtype=torch.float32):
    shapes = (*tokens, width), (vocabulary, width), (vocabulary,)
    return [torch.randn(shape, dtype=torch.float64).mul(0.6).to(dtype).requires_grad_() for shape in shapes]


def logits(hidden, weight, bias, scale, cap, temperature):
    raw = (hidden.double() @ weight.double().T + bias.double()) * scale
    return (cap * (raw / cap).tanh() if cap else raw) / temperature


@given(
    seed=st.integers(0, 999),
    beta=st.sampled_from([0.0, 0.01, 0.5, 0.9, 1.0]),
    sizes=st.tuples(st.integers(9, 70), st.integers(9, 70)),
    caps=st.sampled_from([(None, None), (None, None), (2.0, None), (None, 3.0)]),
    scales=st.tuples(st.sampled_from([1.0, 0.5]), st.sampled_from([1.0, 3.0])),
    temperature=st.sampled_from([1.0, 0.7, 2.0]),
    tile_tokens=st.sampled_from([None, 1, 4]),
)
@pytest.mark.parametrize(("dtype", "tolerance"), list(zip(TYPES, [1e-12, 2e-5, 0.04], strict=True)))
def test_loss_and_gradients_are_those_of_full_logits(
    dtype, tolerance, seed, beta, sizes, caps, scales, temperature, tile_tokens
):
    torch.manual_seed(seed)
    ours, theirs = model((3, 5), 6, sizes[0], dtype), model((3, 5), 9, sizes[1], dtype)
    mask = torch.rand(3, 5) < 0.7
    mask[0, 0] = True
    options = {"bias": ours[2], "logit_scale": scales[0], "softcap": caps[0], "tile_tokens": tile_tokens}
    options |= {"teacher_bias": theirs[2], "teacher_logit_scale": scales[1], "teacher_softcap": caps[1]}
    loss, each = chunked_distillation_loss(*ours[:2], *theirs[:2], mask, beta=beta, temperature=temperature, **options)
    whole = (logits(*leaves, *own, temperature) for leaves, *own in zip((ours, theirs), scales, caps, strict=True))
    expected = plain_distillation.divergence(*whole, beta) * mask
    mean = expected.sum() / mask.sum()
    (3 * loss).backward()
    found = loss, each, *(x.grad for x in ours)
    for x, true in zip(found, (mean, expected, *torch.autograd.grad(3 * mean, ours)), strict=True):
        assert (x.double() - true).norm() <= tolerance * true.double().norm() + tolerance / 100
    assert not each.requires_grad and all(x.grad is None for x in theirs)


def test_a_step_in_parts_sums_to_the_whole_and_no_token_gives_zero():
    torch.manual_seed(0)
    (hidden, weight, _), (their_hidden, their_weight, _) = model((10,), 4, 20), model((10,), 4, 20)

    def loss(part, *mask, **options):
        return chunked_distillation_loss(hidden[part], weight, their_hidden[part], their_weight, *mask, **options)[0]

    parts = [loss(part, num_items_in_batch=10) for part in (slice(3), slice(3, None))]
    assert_close(sum(parts), loss(slice(None)))
    (nothing := loss(slice(None), torch.zeros(10))).backward()
    assert nothing == 0 and not weight.grad.any()


def test_wrong_arguments_are_refused():
    hidden, weight = torch.zeros(3, 4), torch.zeros(9, 4)
    with pytest.raises(ValueError, match="beta"):
        chunked_distillation_loss(hidden, weight, hidden, weight, beta=1.5)
    for wrong in ((hidden[:2], weight), (hidden, weight.T), (hidden, weight, torch.ones(2))):
        with pytest.raises(ValueError, match="Expected hidden"):
            chunked_distillation_loss(hidden, weight, *wrong)


@pytest.mark.parametrize("reward_coef", [0.0, 0.5])
@pytest.mark.parametrize(("trains_head", "products"), [(True, 3), (False, 2)])
def test_no_product_is_done_twice_and_no_tensor_holds_all_the_logits(trains_head, products, reward_coef, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # whose products are not counted
    (hidden, weight, _), (their_hidden, their_weight, _) = model((64,), 4, 500), model((64,), 7, 500)
    student = Outputs(Head(weight.requires_grad_(trains_head), tile_tokens=8), hidden)
    tokens, ones = torch.arange(64), torch.ones(64)
    objective = Objective("bnpo", divergence_beta=0.5, policy_coef=reward_coef)
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            out = operation(*args, **kwargs or {})
            sizes.extend([out.numel()] if isinstance(out, torch.Tensor) else [])
            return out

    def run():
        teacher = Outputs(Head(their_weight), their_hidden)
        taught_loss(student, teacher, tokens, Targets(0 * tokens, ones, ones), objective).loss.backward()

    run()  # the trials
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter, Sizes():
        run()
    assert counter.get_total_flops() == 2 * 64 * 500 * (products * 4 + 7)
    assert max(sizes) == 8 * 500


@pytest.mark.parametrize("types", [(torch.float32, torch.float32), (torch.float32, torch.bfloat16)])
def test_the_c_kernel_is_in_use_and_a_wrong_one_would_not_be(types):
    cpu = torch.device("cpu")
    assert _divergence.divergence_maths(cpu, *types) is _divergence._by_c

    def swapped(student, teacher, beta, *rest):
        return _divergence._by_c(student, teacher, 1 - beta, *rest)

    with pytest.raises(AssertionError):
        _divergence.check_divergence(swapped, cpu, *types)
