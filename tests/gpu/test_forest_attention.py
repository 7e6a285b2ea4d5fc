"""Attention over a forest on CUDA, by the kernels and by the tiles that stand in for them."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from covey import trials
from covey.models import forest_attention
from covey.models.attention import Layer
from covey.models.forest import Forest
from covey.models.forest_attention import ForestAttention
from covey.models.fused_variants import FUSED, FusedVariant, check_fused
from tests import plain_attention
from tests.gpu.guard import no_waiting

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)


def groups(prompt, completion, siblings=3, prompts=1):
    return Forest([(p,) * prompt + (s,) * (completion + s) for p in range(prompts) for s in range(siblings)])


def inputs_for(forest, dtype=torch.bfloat16, **options):
    return [x.to(CUDA, dtype).requires_grad_() for x in plain_attention.random_inputs(len(forest), **options)]


class Watching(TorchDispatchMode):
    """Notes each of torch's ops that is no view, with the size of its largest result."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.sizes = []
        self.uploads = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = operation(*args, **kwargs or {})
        made = [x for x in tree_leaves(out) if isinstance(x, torch.Tensor) and x.is_cuda]
        if made and not operation.is_view:
            self.names.append(operation.overloadpacket.__name__)
            self.sizes.append(max(x.numel() for x in made))
            self.uploads += any(isinstance(x, torch.Tensor) and x.is_cpu for x in args)
        return out


@pytest.mark.parametrize(
    ("dtype", "tolerance", "shape", "options"),
    [
        (torch.bfloat16, 0.03, {"size": 128, "key_heads": 1, "group": 3}, {}),
        (torch.bfloat16, 0.03, {"size": 192, "value_size": 128, "group": 1}, {"window": 150, "chunked": True}),
        (torch.float16, 0.004, {"size": 80, "sinks": True, "past": 70}, {"softcap": 3.0, "window": 200, "start": 70}),
        (torch.float32, 2e-5, {"size": 64, "key_heads": 1}, {}),
    ],
)
def test_the_kernels_give_plain_attention_and_its_gradients(dtype, tolerance, shape, options):
    forest = groups(170, 40)
    errors = plain_attention.errors(forest, inputs_for(forest, dtype, **shape), "attend_fused", scale=0.15, **options)
    assert errors.max() < tolerance


def test_fp32_is_cut_to_tf32_only_if_torch_is_told_to():
    forest = groups(20, 5)
    inputs = inputs_for(forest, torch.float32)
    exact = plain_attention.errors(forest, inputs).max()
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert exact < 1e-5 < plain_attention.errors(forest, inputs).max() < 0.01
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("way", ["attend_fused", "attend_by_tiles"])
def test_scores_of_80_000_stay_in_fp32(way, dtype):
    forest = groups(140, 10)
    inputs = plain_attention.with_huge_scores(plain_attention.random_inputs(len(forest), size=64), scale=0.125)
    with torch.autocast("cuda", torch.bfloat16):
        errors = plain_attention.errors(forest, [x.to(CUDA, dtype) for x in inputs], way, scale=0.125)
    out, d_query, d_key, d_value = errors
    assert max(out, d_key, d_value) < 0.1  # a card's sum of 64 products strays by a few times 1/128 here, bf16 by 256
    assert d_query < 0.1 or dtype == torch.bfloat16  # as in any flash attention, the output's rounding meets the bias


@pytest.mark.parametrize("spoiled", plain_attention.SPOILED)
@pytest.mark.parametrize("way", ["attend_fused", "attend_by_tiles"])
def test_no_number_that_is_not_finite_is_hidden(way, spoiled):
    assert plain_attention.hidden_faults(groups(2, 1), spoiled, way, torch.bfloat16, CUDA) == 0


def test_a_gradient_repeats_to_the_bit():
    forest = groups(130, 100)
    inputs = inputs_for(forest, key_heads=1)
    layout = ForestAttention(forest, CUDA)
    first, second = (torch.autograd.grad(layout.attend(Layer(None, 0.3), *inputs), inputs, inputs[0]) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_no_key_is_copied_for_a_sibling_and_the_plan_is_sent_once():
    forest = groups(512, 1, siblings=16)
    inputs = inputs_for(forest, key_heads=1, group=1)
    inputs = [torch.cat([x, x], -1).detach()[..., 16:].requires_grad_() for x in inputs]  # as from a fused projection
    assert forest_attention.fused_works(FusedVariant(CUDA, torch.bfloat16, 16, 16))
    layout = ForestAttention(forest, CUDA)
    for uploads in (4, 0):
        with no_waiting(), Watching() as watched:
            torch.autograd.grad(layout.attend(Layer(None, 0.3), *inputs), inputs, inputs[0])
        assert watched.uploads <= uploads
    assert set(watched.names) <= {"new_empty", "empty_like"}  # all the work is in the kernels
    assert max(watched.sizes) <= 3 * inputs[1].numel() < 16 * 512 * 16 / 4


@pytest.mark.parametrize("window", [None, 1024])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_visits_follow_the_visible_pairs_and_no_task_is_much_of_the_work(size, window):
    from covey.gpu.forest_attention import shapes_for
    from covey.gpu.forest_attention_plan import Plan

    forest = groups(2000, 1500, siblings=8, prompts=2)
    seen = (forest.positions + 1).clip(max=window).sum()
    plan = Plan(*ForestAttention(forest, CUDA)._rule(Layer(None, 1.0, window), past=0), CUDA)
    forward, _, backward = shapes_for(CUDA, torch.bfloat16, size)
    for shape, schedule in ((forward, plan.by_queries(*forward[:2])), (backward, plan.by_keys(*backward[:2], 2))):
        _, starts, masked_from, stops = schedule.tasks.cpu().T
        visits = stops - starts
        assert seen <= visits.sum() * shape.queries * shape.keys < (1.4 if window else 1.2) * seen
        assert (stops - masked_from).sum() < (0.45 if window else 0.2) * visits.sum()
        assert visits[schedule.order.cpu()].diff().max() <= 0
    assert visits.max() <= visits.sum() * 2 / 512  # of the keys' gradient, where all siblings see a prompt's block


@pytest.mark.parametrize("mode", ["checkpoint", "no_grad", "inference_mode"])
def test_the_first_use_may_be_inside_any_pass(mode):
    forest_attention.fused_works.cache_clear()
    trials.outcomes.pop(FUSED, None)
    forest = groups(5, 2)
    inputs = inputs_for(forest)
    layout = ForestAttention(forest, CUDA)
    layout.attend_by_tiles = None
    state = torch.get_rng_state(), torch.cuda.get_rng_state()
    with torch.autocast("cuda", torch.bfloat16):
        if mode == "checkpoint":
            checkpoint(layout.attend, Layer(None, 0.3), *inputs, use_reentrant=False).sum().backward()
        else:
            with getattr(torch, mode)():
                layout.attend(Layer(None, 0.3), *inputs)
    assert trials.outcomes[FUSED] is None
    assert all(map(torch.equal, state, (torch.get_rng_state(), torch.cuda.get_rng_state())))


def test_kernels_that_see_one_key_too_many_fail_their_check(monkeypatch):
    from covey.gpu import forest_attention_plan as plans

    ancestors = plans._ancestors
    monkeypatch.setattr(plans, "_ancestors", lambda positions, wanted: ancestors(positions, wanted - 1))
    with pytest.raises(AssertionError):
        check_fused(FusedVariant(CUDA, torch.bfloat16, 16, 16), ForestAttention)


@pytest.mark.parametrize(
    ("dtype", "size", "works"), [(torch.float32, 16, False), (torch.float32, 272, True), (torch.float64, 16, True)]
)
def test_tiles_take_what_the_kernels_cannot(dtype, size, works, monkeypatch):
    monkeypatch.setattr(forest_attention, "fused_works", lambda _: works)
    monkeypatch.setattr(ForestAttention, "attend_fused", None)
    forest = groups(9, 3)
    assert plain_attention.errors(forest, inputs_for(forest, dtype, size=size, value_size=8), window=4).max() < 1e-5


@pytest.mark.parametrize("options", [{"dropout": 0.1}, {"dropout": 0.1, "window": 100}])
def test_tiles_take_one_transfer_for_all_layers_no_wait_and_no_library_kernel(options):
    forest = Forest([*((0,) * 300 + (s,) * 20 for s in range(9)), (1, 2, 3), (1, 2, 4)])
    inputs = inputs_for(forest)
    layout = ForestAttention(forest, CUDA)
    with no_waiting(), Watching() as watched:
        for _ in range(2):
            torch.autograd.grad(layout.attend(Layer(None, 0.3, **options), *inputs), inputs, inputs[0])
    assert watched.uploads == 1
    assert "bmm" in watched.names and not [name for name in watched.names if "attention" in name]  # such as cuDNN's
