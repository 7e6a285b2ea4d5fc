"""What holds for the small operations on either device. tests/cpu and tests/gpu each run it on their own kernels."""

import copy
import gc
import weakref
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import checkpoint
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from covey.models import block_trials, formulas
from covey.models.casts import cast_once
from covey.models.fused import add_before_norm, fused_blocks

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


class Operators(TorchDispatchMode):
    """Notes each one that touches memory."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if not (op.is_view or "empty" in name or name in ("_unsafe_view", "promote_types")):
            self.names.append(name)
        return op(*args, **kwargs or {})


def assert_rounded(ours, exact):
    """To the last place of its type, beside what fp32 loses in a sum."""
    scale = float(exact.detach().abs().max())
    relative = max(torch.finfo(ours.dtype).eps, 1e-5)
    torch.testing.assert_close(ours.cpu().double(), exact, rtol=relative, atol=1e-5 * scale)


def assert_same_function(ours, plain, *inputs):
    """In values and gradients. `plain` runs in fp64."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    outs, expected = ours(*leaves), plain(*wide)
    upstream = [torch.randn(out.shape).to(out) for out in outs]
    grads = torch.autograd.grad(outs, leaves, upstream)
    expected_grads = torch.autograd.grad(expected, wide, [x.cpu().double() for x in upstream])
    for found, exact in zip((*outs, *grads), (*expected, *expected_grads), strict=True):
        assert_rounded(found, exact)


def plain_norm(x, weight, offset=0.0, eps=0.01):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (offset + weight)


class BlockChecks:
    """A subclass gives its `device`, and in `launching` notes each launch of a kernel."""

    device: torch.device

    @pytest.fixture
    def blocks(self, request):
        torch.manual_seed(0)
        trials = block_trials.norms, block_trials.gates, block_trials.rotations
        found = [block_trials.blocks_for(self.device, trial) for trial in trials]
        assert all(found)
        given = getattr(request.node, "callspec", None)
        if given and FP16 in given.params.values() and FP16 not in found[0].kernels.TYPES:
            pytest.skip("these kernels take no fp16")
        return found[0]

    def random(self, *shape, dtype=FP32):
        return torch.randn(shape).to(self.device, dtype)

    def norm(self, kind=LlamaRMSNorm, dtype=FP32):
        module = kind(24, eps=0.01)
        nn.init.normal_(module.weight)
        return module.to(self.device, dtype)

    def autocast(self, dtype):
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    @contextmanager
    def launches(self):
        names = []
        with self.launching(names, _disable_current_modes), Operators(names):
            yield names

    @pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
    @pytest.mark.parametrize(("rows", "size"), [(1, 1), (70, 100), (3, 2100)])
    def test_the_norm_and_its_gradient(self, blocks, dtype, rows, size):
        assert_same_function(
            lambda x, weight: [blocks.rms_norm(x, weight, formulas.Norm(1.0, 0.01), dtype)],
            lambda x, weight: [plain_norm(x, weight, offset=1.0)],
            self.random(size, rows, dtype=dtype).T,
            self.random(size, dtype=dtype),
        )

    @pytest.mark.parametrize("heads_first", [False, True])
    def test_a_norm_by_head_takes_columns_of_a_product_with_no_copy(self, blocks, heads_first):
        x = self.random(1, 9, 100, dtype=BF16)[..., 16:88].view(1, 9, 3, 24)
        x, weight = x.transpose(1, 2) if heads_first else x, self.random(24)

        def ours(x, weight):
            return [blocks.rms_norm(x, weight, formulas.Norm(0.0, 0.01), FP32)]

        assert_same_function(ours, lambda *inputs: [plain_norm(*inputs)], x, weight)
        with torch.no_grad(), self.launches() as launched:
            ours(x, weight)
        assert launched == ["norm"]

    @pytest.mark.parametrize("kind", [LlamaRMSNorm, Gemma2RMSNorm, nn.RMSNorm])
    @pytest.mark.filterwarnings("ignore:Mismatch dtype")
    def test_a_norm_gives_the_type_that_its_module_does(self, blocks, kind):
        for of_input, of_weight, autocast in ((BF16, FP32, BF16), (FP32, BF16, None), (BF16, BF16, BF16)):
            module, x = self.norm(kind, of_weight), self.random(2, 24, dtype=of_input)
            with self.autocast(autocast):
                expected = module(x)
                with fused_blocks(module, self.device), self.launches() as launched:
                    found = module(x)
            torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
            assert launched == ["norm"]

    @pytest.mark.parametrize("half", [BF16, FP16])
    @pytest.mark.parametrize("uses", [1, 3, 5])
    def test_the_twin_is_free_and_its_gradients_add_in_fp32(self, blocks, half, uses):
        def ours(x, weight):
            with self.autocast(half), self.launches() as launched:
                out = blocks.rms_norm(x, weight, formulas.Norm(0.0, 0.01), FP32)
                twins = [cast_once(out, half) for _ in range(uses)]
            assert launched == ["norm"] and {twin.dtype for twin in twins} == {half}
            return [out, *twins]

        assert_same_function(ours, lambda *both: [plain_norm(*both)] * (1 + uses), self.random(5, 24), self.random(24))

    def test_a_hook_on_the_output_sees_the_gradient_of_its_twin(self, blocks):
        module = self.norm()
        with fused_blocks(module, self.device), self.autocast(BF16):
            out = module(self.random(2, 24))
        out.retain_grad()
        cast_once(out, BF16).sum().backward()
        assert out.grad.eq(1).all()

    def test_checkpointing_changes_no_bit_and_a_twin_goes_with_its_tensor(self, blocks):
        module, x, twins = self.norm(), self.random(5, 24).requires_grad_(), []

        def layer(x):
            out = module(x)
            twins.append(weakref.ref(cast_once(out, BF16).untyped_storage()))
            return cast_once(out, BF16) * cast_once(x, BF16).sin() * cast_once(out, BF16)

        with fused_blocks(module, self.device), self.autocast(BF16):
            outs = layer(x), checkpoint(layer, x, use_reentrant=False)
            gc.collect()  # Triton's interpreter leaves cycles
            assert twins[0]() is not None and twins[1]() is None
            plain, again = (torch.autograd.grad(out.sum(), (x, module.weight)) for out in outs)
        torch.testing.assert_close(again, plain, rtol=0, atol=0)

    @pytest.mark.parametrize(("stream", "half"), [(FP32, FP32), (FP32, BF16), (BF16, BF16), (FP16, FP16)])
    def test_a_sum_and_its_norm_are_one_launch(self, blocks, stream, half):
        module = self.norm(dtype=stream)
        residual, branch = self.random(1, 5, 24, dtype=stream), self.random(1, 5, 24, dtype=half)
        with fused_blocks(module, self.device), torch.no_grad(), self.autocast(None if half == stream else half):
            with self.launches() as launched:
                total = add_before_norm(module, residual, branch)
                out = module(total)
                twin = cast_once(out, half)
            assert launched == ["norm"]
            expected = module(residual + branch)
            found = total, out, twin
            torch.testing.assert_close(found, (residual + branch, expected, cast_once(expected, half)), rtol=0, atol=0)

    @pytest.mark.parametrize("change", ["sum", "weight", "hook", "other norm", "output", "gradient"])
    def test_a_norm_computed_ahead_is_not_used_once_it_is_stale(self, blocks, change):
        first, second = modules = nn.ModuleList([self.norm(), self.norm()])
        if change == "hook":
            first.register_forward_pre_hook(lambda module, _: module.weight.data.mul_(2).sum().item() and None)
        with fused_blocks(modules, self.device):
            with torch.no_grad():
                total = add_before_norm(first, self.random(3, 24), self.random(3, 24))
                edits = {"sum": lambda: total, "weight": lambda: first.weight, "output": lambda: first(total)}
                if change in edits:
                    edits[change]().add_(1)
            module = second if change == "other norm" else first
            with torch.set_grad_enabled(change == "gradient"):
                out = module(total)
        assert out.requires_grad == (change == "gradient")
        torch.testing.assert_close(out, plain_norm(total, module.weight))

    def test_a_sum_that_needs_a_gradient_or_has_no_fused_norm_is_a_plain_one(self, blocks):
        module, x = self.norm(), self.random(3, 24).requires_grad_()
        with fused_blocks(module, self.device):
            assert add_before_norm(module, x, x).requires_grad
            with torch.no_grad():
                assert add_before_norm(module, x, x[:1]).equal(x + x[:1])
        assert add_before_norm(module, x, x).equal(x + x)

    @pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
    @pytest.mark.parametrize(("rows", "size", "spread"), [(1, 1, 1), (70, 35, 60), (3, 2100, 1)])
    @pytest.mark.filterwarnings("ignore:overflow")
    def test_the_gate_and_its_gradient(self, blocks, dtype, rows, size, spread):
        gate, up = (spread * self.random(1, rows, 2 * size, dtype=dtype)).chunk(2, dim=-1)
        for known, plain in ((formulas.SILU, F.silu), (formulas.GELU_TANH, lambda x: F.gelu(x, approximate="tanh"))):
            assert_same_function(
                lambda gate, up, known=known: [blocks.gated(gate, up, known)],
                lambda gate, up, plain=plain: [plain(gate) * up],
                gate,
                up,
            )
        with torch.no_grad(), self.launches() as launched:
            blocks.gated(gate, up, formulas.SILU)
        assert launched == ["gated"]

    @pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
    @pytest.mark.parametrize(("tokens", "half", "rest"), [(1, 1, 0), (21, 32, 0), (5, 10, 43)])
    def test_rotary_positions_and_their_gradient(self, blocks, dtype, tokens, half, rest):
        cos, sin = self.random(2, 1, tokens, 2 * half)

        def plain(x):
            first, second, kept = x.split([half, half, rest], -1)
            turned = torch.cat([first, second], -1) * cos.cpu() + torch.cat([-second, first], -1) * sin.cpu()
            return torch.cat([turned, kept], -1)

        query = self.random(1, tokens, 5, 2 * half + rest, dtype=dtype)[:, :, 1:4].transpose(1, 2)
        key = self.random(1, 2, tokens, 2 * half + rest)
        assert_same_function(
            lambda *pair: blocks.rotated(*pair, cos, sin, dtype), lambda *pair: list(map(plain, pair)), query, key
        )

    def test_the_rotary_function_writes_the_type_of_autocast(self, blocks):
        attention = modeling_llama.LlamaAttention(modeling_llama.LlamaConfig(hidden_size=8, num_attention_heads=2), 0)
        query, key = self.random(1, 3, 6, 8, dtype=BF16).transpose(1, 2).split([4, 2], dim=1)
        arguments = query, key, *self.random(2, 1, 3, 8)
        expected = modeling_llama.apply_rotary_pos_emb(*(x.cpu().double() for x in arguments))
        with fused_blocks(attention, self.device), self.autocast(BF16), self.launches() as launched:
            found = modeling_llama.apply_rotary_pos_emb(*arguments)
        assert launched == ["rotate"] * (2 if self.device.type == "cpu" else 1)
        for ours, exact in zip(found, expected, strict=True):
            assert ours.dtype == BF16 and ours.transpose(1, 2).is_contiguous()
            assert_rounded(ours, exact)

    @pytest.mark.parametrize("kind", ["Qwen3", "Gemma3Text"])
    @pytest.mark.parametrize(("weights", "autocast"), [(FP32, None), (FP32, BF16), (BF16, None)])
    def test_a_model_is_as_close_to_exact_as_without_them(self, blocks, kind, weights, autocast):
        sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 16, "num_hidden_layers": 1, "vocab_size": 9}
        config = getattr(transformers, f"{kind}Config")(num_attention_heads=4, num_key_value_heads=2, **sizes)
        model = transformers.AutoModel.from_config(config).to(weights).eval()
        ids, upstream = torch.randint(1, 9, (1, 20)), torch.randn(1, 20, 32)

        def results(model):
            out = model(ids.to(model.device))[0]
            grads = torch.autograd.grad(out, list(model.parameters()), upstream.to(out))
            return torch.cat([(x / x.numel() ** 0.5).flatten().cpu().double() for x in (out.detach(), *grads)])

        exact = results(copy.deepcopy(model).double())
        with self.autocast(autocast):
            plain = results(model.to(self.device))
            with fused_blocks(model, self.device), self.launches() as launched:
                fused = results(model)
        assert {"norm", "norm_backward", "gated", "rotate"} <= set(launched)
        assert (fused - exact).norm() < 1.5 * (plain - exact).norm() + 1e-6 * exact.norm()

    @pytest.mark.parametrize(
        ("trial", "kernel"),
        [("norms", "norm"), ("norms", "norm_backward"), ("gates", "gated"), ("rotations", "rotate")],
    )
    def test_a_kernel_that_is_a_little_wrong_fails_its_trial(self, blocks, trial, kernel, monkeypatch):
        right = getattr(blocks.kernels, kernel)
        monkeypatch.setattr(blocks.kernels, kernel, lambda x, *rest, **named: right(x + 0.02, *rest, **named))
        with pytest.raises(AssertionError, match="not close"):
            getattr(block_trials, trial)(blocks)
