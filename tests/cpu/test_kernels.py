"""Each kernel in C against torch."""

import copy
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from covey import trials
from covey.cpu import blocks, build, forest_attention, linear
from covey.cpu.linear import _by_torch, _checked_product, few_rows_linear
from covey.functional._tile import CpuTile, check_tile
from covey.generate.cpu_decode import attention_kernel
from covey.generate.draws import Filters, draw
from covey.generate.paged_attention import check_kernel, plain_kernel
from covey.models.attention import Layer
from covey.models.blocks import Blocks
from covey.models.forest import Forest
from covey.models.forest_attention import ForestAttention
from covey.models.formulas import SILU
from tests import tiny
from tests.generate.test_generators import ids_of, paged, sample

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="no compiler")


def assert_same_function(ours, theirs, *inputs, tolerance=2e-5):
    """`theirs` runs in fp64."""
    results = []
    for function, dtype in ((ours, torch.float32), (theirs, torch.float64)):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = function(*leaves)
        upstream = torch.arange(out.numel(), dtype=dtype).view(out.shape).cos()
        results.append([x.float() for x in (out, *torch.autograd.grad(out, leaves, upstream))])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@given(st.integers(1, 140), st.integers(1, 10), st.sampled_from([1, 4, 8]), st.integers(1, 100), st.booleans())
def test_it_is_a_linear_layer_for_any_shape(rows, size, multiple, outputs, biased):
    torch.manual_seed(0)
    x = torch.randn(1, size * multiple, rows).mT
    weight = torch.randn(outputs, size * multiple)
    bias = torch.randn(outputs) if biased else None
    for out in (few_rows_linear(weight, bias)(x), _by_torch(x, weight, bias)):
        torch.testing.assert_close(out, F.linear(x, weight, bias), atol=1e-4, rtol=0)

    x, weight, bias = (None if each is None else each.bfloat16() for each in (x, weight, bias))
    rounded_once = F.linear(x.float(), weight.float(), None if bias is None else bias.float())
    torch.testing.assert_close(few_rows_linear(weight, bias)(x).float(), rounded_once, atol=0.1, rtol=2**-7)


def test_rows_in_fp32_are_rounded_as_autocast_rounds_them():
    torch.manual_seed(0)
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 2 - 2**-9]).repeat(2, 8)
    x, identity = torch.cat([torch.randn(7, 32), ties]), torch.eye(32, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert few_rows_linear(identity, None)(x).equal(x.bfloat16())


def test_a_row_of_a_product_does_not_depend_on_the_others():
    torch.manual_seed(0)
    x, layer = torch.randn(37, 64), few_rows_linear(torch.randn(50, 64), None)
    assert _checked_product(torch.float32) and layer(x).equal(torch.cat([layer(row) for row in x.split(1)]))


@given(st.integers(1, 9), st.sampled_from([1, 7, 16, 35, 20_001]), st.sampled_from([1, 0.3, -40]), st.booleans())
def test_softmax_with_its_logprobs_and_entropy(rows, size, scale, in_place):
    torch.manual_seed(0)
    x = 3 * torch.randn(rows, size) - 20
    x[:, 1::5] = -torch.inf * scale  # as a filter leaves them
    expected = torch.distributions.Categorical(logits=x.double() * scale)
    first = x[:, 0] * scale
    out = x if in_place else torch.empty_like(x)
    found = blocks.softmax(x, out, scale)
    ours = out, found.logprobs(first), found.entropy
    theirs = expected.probs, expected.logits[:, 0], expected.entropy()
    torch.testing.assert_close(ours, theirs, atol=2e-5 * max(abs(scale), 1), rtol=1e-5, check_dtype=False)


@pytest.mark.parametrize("size", [1, 35, 20_001])
def test_softmax_in_bf16_is_that_in_fp32_rounded_once(size):
    torch.manual_seed(0)
    x, factors = (3 * torch.randn(4, size)).bfloat16(), torch.randn(4)
    wide, from_half = torch.empty(2, 4, size)
    expected = blocks.softmax(x.float(), wide, 0.7, factors)
    torch.testing.assert_close(wide, factors[:, None] * (0.7 * x.float()).softmax(-1))
    torch.testing.assert_close(blocks.softmax(x, from_half, 0.7, factors), expected, rtol=0, atol=0)
    blocks.softmax(x, x, 0.7, factors)
    assert from_half.equal(wide) and x.equal(wide.bfloat16())


@pytest.mark.parametrize(
    ("file", "kernel", "find"),
    [
        (blocks, "softmax", lambda: blocks.are_built.__wrapped__()),
        (forest_attention, "forward", lambda: forest_attention._tried_kernels.__wrapped__(16)),
        (forest_attention, "backward", lambda: forest_attention._tried_kernels.__wrapped__(16)),
        (linear, "linear", lambda: _checked_product.__wrapped__(torch.float32)),
    ],
)
def test_a_kernel_that_misreads_its_input_is_not_used(file, kernel, find, monkeypatch, said):
    def library(*name, **constants):
        kernels = copy.copy(build.library(*name, **constants))
        right = getattr(kernels, kernel)
        setattr(kernels, kernel, lambda x, *rest: right(x.roll(1), *rest))
        return kernels

    monkeypatch.setattr(trials, "outcomes", {})
    assert find() and list(trials.outcomes.values()) == [None]
    monkeypatch.setattr(file, "library", library)
    assert not find() and "failed its check" in said.text and "Tensor-likes are not" in said.text


def test_a_tile_and_a_draw_by_that_kernel_are_the_plain_ones():
    check_tile(CpuTile(), torch.device("cpu"))
    torch.manual_seed(0)
    logits, uniforms = 4 * torch.randn(50, 333), torch.rand(50)
    for filtered in (logits, Filters(top_k=5)(logits)):
        torch.testing.assert_close(draw(logits, filtered, uniforms), draw(logits, filtered, uniforms, is_traced=True))


def test_a_number_that_is_not_finite_comes_out_so():
    bad = torch.tensor([torch.nan, torch.inf])
    for dtype in blocks.TYPES:
        assert not Blocks(blocks, bad.device).gated(bad.to(dtype), torch.ones(2, dtype=dtype), SILU).isfinite().any()
    assert blocks.softmax(torch.stack([bad, torch.ones(2)], 1), None).logprobs(torch.ones(2)).isnan().all()


@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 1), st.integers(1, 40)), min_size=1, max_size=4), min_size=1, max_size=6
    ),
    st.sampled_from([(1, 1, 16), (2, 3, 16), (1, 7, 64), (3, 40, 16)]),
    st.sampled_from([{}, {"window": 5}, {"window": 60}, {"window": 9, "chunked": True}]),
    st.sampled_from([(0, 0), (3, 3), (70, 100)]),
    st.booleans(),
)
def test_attention_over_any_forest_and_its_gradient(runs, shape, reach, cached, has_sinks):
    torch.manual_seed(0)
    forest = Forest([tuple(token for token, count in row for _ in range(count)) for row in runs])
    (key_heads, group, size), (past, start) = shape, cached
    visible = torch.zeros(len(forest), past + len(forest), dtype=torch.bool)
    for path in forest.paths:
        places = [*range(past), *(past + path)]
        for depth, token in enumerate(path):
            position, window = start + depth, reach.get("window", 10**6)
            seen = position % window + 1 if "chunked" in reach else window
            visible[token, places[: past + depth + 1][-seen:]] = True

    def plain(query, key, value, sinks=None):
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
        scores = (0.3 * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(~visible, -torch.inf)
        if has_sinks:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)

    def ours(query, key, value, sinks=None):
        layout = ForestAttention(forest, torch.device("cpu"), start)
        layout.attend_by_tiles = None
        return layout.attend(Layer(None, 0.3, sinks=sinks, **reach), query, key, value)

    inputs = [torch.randn(len(forest), key_heads * group, size), *torch.randn(2, past + len(forest), key_heads, size)]
    assert_same_function(ours, plain, *inputs, *[torch.randn(key_heads * group)] * has_sinks, tolerance=2e-4)


def test_attention_in_bf16_is_that_in_fp32_rounded(monkeypatch):
    monkeypatch.setattr("covey.cpu.products.has_matrix_unit", lambda: False)
    torch.manual_seed(0)
    forest = Forest([(1,) * 30 + (2,) * 9, (1,) * 30 + (3,) * 20])
    layout, results = ForestAttention(forest, torch.device("cpu")), []
    layout.attend_by_tiles = None
    *inputs, upstream = torch.randn(4, len(forest), 2, 16).bfloat16()
    for dtype in (torch.bfloat16, torch.float32):
        leaves = [x.to(dtype).requires_grad_() for x in map(torch.clone, inputs)]
        out = layout.attend(Layer(None, 0.3), *leaves)
        assert out.dtype == dtype
        results.append([x.float() for x in (out, *torch.autograd.grad(out, leaves, upstream.to(dtype)))])
    torch.testing.assert_close(*results, atol=0.01, rtol=2**-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 64, 64), (7, 80, 80), (8, 128, 128), (1, 192, 128), (2, 16, 48)])
def test_decode_attention_is_right_for_any_grouping_and_sizes(dtype, shape):
    check_kernel(attention_kernel(dtype, *shape), torch.device("cpu"), dtype, *shape)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_decode_attention_samples_as_the_products_do(family):
    model, prompts = tiny.model(family, head_dim=32), [[4, 5, 6] * 30, [7]]
    ours = sample(model, prompts, 3, 30, rows=4)[0]
    theirs = sample(model, prompts, 3, 30, rows=4, generator=paged(find_kernel=plain_kernel))[0]
    assert ids_of(ours) == ids_of(theirs)
    torch.testing.assert_close([row.logprobs for row in ours], [row.logprobs for row in theirs], atol=1e-4, rtol=0)


def run_elsewhere(monkeypatch, compiler, *tests):
    monkeypatch.setenv("CC", str(compiler))
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *tests]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-3000:]


def test_a_machine_with_no_compiler_is_told_so(monkeypatch, said):
    monkeypatch.setenv("CC", "no-such-compiler")
    build._say_once.cache_clear()
    assert build.library.__wrapped__("blocks") is None and "C compiler" in said.text
    assert "no-such-compiler" in said.text


@pytest.mark.skipif(not blocks.are_built(), reason="no compiler")
def test_the_compiler_may_have_arguments_and_its_complaint_is_shown(monkeypatch, said):
    compiler = os.environ.get("CC", "cc")
    monkeypatch.setenv("CC", f"{compiler} -pthread")
    assert build.library.__wrapped__("blocks") is not None
    monkeypatch.setenv("CC", f"{compiler} --no-such-flag")
    assert build.library.__wrapped__("blocks") is None and "--no-such-flag" in said.text


@pytest.mark.slow
def test_a_machine_with_no_compiler_trains_exactly(monkeypatch):
    run_elsewhere(monkeypatch, "no-such-compiler", "tests/cpu/test_fused.py", "-k", "trains_exactly")


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize("flags", ["-march=x86-64", "-march=x86-64 -DLANES=16"])
def test_they_are_right_at_either_width_with_no_special_instruction(flags, monkeypatch, tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(f'#!/bin/sh\nexec gcc "$@" {flags}\n')
    compiler.chmod(0o700)
    run_elsewhere(monkeypatch, compiler, __file__, "tests/cpu/test_blocks.py")


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize("source", sorted(Path(build.__file__).parent.glob("*.c")), ids=lambda path: path.stem)
@pytest.mark.parametrize(("cpu", "bf16"), [("haswell", 0), ("skylake-avx512", 0), ("cooperlake", 1)])
def test_they_build_for_other_cpus(source, cpu, bf16, tmp_path):
    constants = f"-DBF16={bf16} -DPAGE=16 -DSIZE=64 -DVALUE_SIZE=64 -DGROUP=3 -DHEADS=3".split()
    subprocess.run(["gcc", *build._FLAGS, f"-march={cpu}", *constants, source, "-o", tmp_path / "built"], check=True)
