"""The tiled head on CUDA."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from covey.functional import chunked_distillation_loss, token_logprobs
from covey.functional._divergence import by_torch, divergence_maths
from covey.functional._head import Head
from covey.functional._loss import head_loss
from covey.functional._objective import Objective, Targets
from covey.functional._tile import LogitTransform, TorchTile, tile_maths
from tests import plain_distillation
from tests.gpu.guard import no_waiting

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)


def inputs(vocabulary, dtype, tokens=10, size=16):
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, size), (vocabulary, size), (vocabulary,)
    leaves = [torch.randn(shape, generator=generator).mul(0.5).to(dtype).to(CUDA, torch.float32) for shape in shapes]
    return [x.requires_grad_() for x in leaves], torch.randint(vocabulary, (tokens,), generator=generator).to(CUDA)


@pytest.mark.parametrize("vocabulary", [4160, 4161])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02), (torch.float16, 0.003)]
)
def test_logprobs_entropy_and_small_gradients_are_those_of_full_logits(dtype, tolerance, vocabulary):
    assert not isinstance(tile_maths(CUDA, dtype), TorchTile)
    (hidden, weight, bias), tokens = leaves, _ = inputs(vocabulary, dtype)
    options = {"bias": bias, "softcap": 3.0, "temperature": 0.8, "return_entropy": True, "tile_tokens": 3}
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        ours = token_logprobs(hidden, weight, tokens, **options)
    logprobs = (3 * ((hidden.double() @ weight.double().T + bias) / 3).tanh() / 0.8).log_softmax(-1)
    theirs = logprobs.gather(1, tokens[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)
    results = ([*out, *torch.autograd.grad(1e-9 * (out[0] - out[1]).sum(), leaves)] for out in (ours, theirs))
    for found, true in zip(*results, strict=True):
        assert (found - true).double().norm() < tolerance * true.double().norm()


@pytest.mark.parametrize(("beta", "cap"), [(0.0, 3.0), (0.3, None), (1.0, None), (1.0, 3.0)])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03), (torch.float16, 0.004)]
)
def test_the_divergence_and_its_small_gradients_are_those_of_full_logits(dtype, tolerance, beta, cap):
    assert divergence_maths(CUDA, dtype, dtype) is not by_torch
    (hidden, weight, bias), _ = leaves, _ = inputs(4161, dtype, tokens=5)
    (their_hidden, their_weight, _), _ = inputs(4130, dtype, tokens=5, size=24)
    options = {"beta": beta, "bias": bias, "softcap": cap, "temperature": 0.8, "tile_tokens": 3}
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        ours, _ = chunked_distillation_loss(hidden, weight, their_hidden, their_weight, **options)
    logits = hidden.double() @ weight.double().T + bias
    logits = cap * (logits / cap).tanh() if cap else logits
    theirs = plain_distillation.divergence(logits / 0.8, their_hidden.double() @ their_weight.double().T / 0.8, beta)
    results = ([loss, *torch.autograd.grad(1e-9 * loss, leaves)] for loss in (ours, theirs.mean()))
    for found, true in zip(*results, strict=True):
        assert (found - true).double().norm() < tolerance * true.double().norm()


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1.0), (torch.float16, 2048.0)])
def test_the_weights_gradient_is_summed_in_fp32(dtype, size):
    """Each of 257 tokens adds half of `size`. That sum has too many digits for bf16, and is too large for fp16."""
    hidden = torch.full((257, 8), size, device=CUDA)
    weight = torch.zeros(2, 8, device=CUDA, requires_grad=True)
    with torch.autocast("cuda", dtype):
        token_logprobs(hidden, weight, torch.zeros(257, dtype=torch.long, device=CUDA)).sum().backward()
    torch.testing.assert_close(weight.grad[0], torch.full((8,), 128.5 * size, device=CUDA), rtol=1e-6, atol=0)


def test_a_tile_takes_three_aligned_products_no_other_pass_over_the_weight_and_no_wait():
    (hidden, weight, _), tokens = inputs(1001, torch.bfloat16)
    ones = torch.ones(len(tokens), device=CUDA)
    targets = Targets(row=0 * tokens, advantages=ones, weight=ones, old=-7 * ones, ref=-7 * ones)

    class Passes(TorchDispatchMode):
        products = others = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            out = operation(*args, **kwargs or {})
            if operation.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                assert all(max(x.stride()) % 8 == 0 for x in (*args, out) if isinstance(x, torch.Tensor))
                self.products += 1
            elif isinstance(out, torch.Tensor) and out.numel() == weight.numel() and not operation.is_view:
                self.others += 1
            return out

    def loss(tile_tokens):
        with torch.autocast("cuda", torch.bfloat16):
            head_loss(Head(weight, tile_tokens=tile_tokens), hidden, tokens, targets, Objective(beta=0.1))

    loss(10)  # the trials
    with no_waiting(), Passes() as passes:
        loss(2)
    assert (passes.products, passes.others) == (3 * 5, 2)  # the weight is cast once, and its gradient zeroed


def test_a_logit_that_is_no_number_is_not_passed_over():
    raw = torch.tensor([[0.0, torch.nan, 1.0], [0.0, -torch.inf, 0.0]], device=CUDA)
    tokens = torch.zeros(2, dtype=torch.long, device=CUDA)
    logprobs, _ = tile_maths(CUDA, torch.float32).forward(raw, tokens, LogitTransform(), False)
    torch.testing.assert_close(logprobs.cpu(), torch.tensor([torch.nan, 0.5]).log(), equal_nan=True)
