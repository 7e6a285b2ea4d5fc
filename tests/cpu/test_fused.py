"""A model's parts are fused just where they compute the known formula."""

import copy

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.glm4 import modeling_glm4
from transformers.models.gpt_neox import modeling_gpt_neox
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb

from covey.cpu import blocks
from covey.models import formulas
from covey.models.fused import fused_blocks
from tests import families, plain, tiny


class CentredNorm(Gemma2RMSNorm):
    def _norm(self, x):
        return super()._norm(x - x.mean(-1, keepdim=True))


class DetachedNorm(Gemma2RMSNorm):
    def _norm(self, x):
        return x * (x.detach().square().mean(-1, keepdim=True) + self.eps).rsqrt()


class EpsOutsideNorm(Gemma2RMSNorm):
    def _norm(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)


def test_a_norm_is_known_by_what_it_computes():
    assert formulas.norm_of(LlamaRMSNorm(8, 1e-5)) == (0, 1e-5)
    assert formulas.norm_of(LlamaRMSNorm(8, 1e-6)) == (0, 1e-6)
    assert formulas.norm_of(Gemma2RMSNorm(8)) == (1, 1e-6)
    others = CentredNorm(8), DetachedNorm(8), EpsOutsideNorm(8), nn.LayerNorm(8, bias=False), Gemma2RMSNorm(0)
    assert not any(map(formulas.norm_of, others))


def test_an_activation_is_known_by_what_it_computes():
    names = "silu", "gelu_new", "gelu_pytorch_tanh", "gelu", "gelu_10", "quick_gelu", "relu"
    found = [formulas.activation_of(ACT2FN[name]) for name in names]
    assert found == [formulas.SILU, formulas.GELU_TANH, formulas.GELU_TANH, None, None, None, None]


class ScaledMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(2 * self.gate_proj(x)) * self.up_proj(x))


class SwappedMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


def test_an_mlp_is_known_by_its_calls():
    usual, swapped = LlamaMLP(tiny.config()), SwappedMLP(tiny.config())
    assert formulas.gated_mlp_of(usual).gate is usual.gate_proj
    assert formulas.gated_mlp_of(swapped).gate is swapped.up_proj
    assert formulas.gated_mlp_of(ScaledMLP(tiny.config())) is None
    usual.act_fn.register_forward_hook(lambda *_: None)
    assert formulas.gated_mlp_of(usual) is None


class ScaledNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) * self.scale[0]


@pytest.mark.parametrize("scale", [[1.0], {0: 1.0}, torch.ones(1), nn.Buffer(torch.ones(1)), (torch.ones(()),)])
def test_a_part_with_state_that_may_change_is_left_alone(scale):
    for held in ((1.0,), scale):
        norm, activation, mlp = ScaledNorm(8), nn.SiLU(), LlamaMLP(tiny.config())
        norm.scale = activation.scale = mlp.scale = held
        found = formulas.norm_of(norm), formulas.activation_of(activation), formulas.gated_mlp_of(mlp)
        assert [each is None for each in found] == [held is scale] * 3


class KeepingMLP(LlamaMLP):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


def test_an_mlp_that_keeps_something_is_left_alone():
    assert formulas.gated_mlp_of(KeepingMLP(tiny.config())) is None


def test_a_hook_on_every_module_reaches_the_activation():
    model, ids = tiny.model(), torch.tensor([[4, 5, 6]])
    halved = type(model.model.layers[0].mlp.act_fn)
    with nn.modules.module.register_module_forward_hook(lambda part, _, out: out / 2 if type(part) is halved else None):
        expected = model(ids).logits
        with fused_blocks(model, model.device):
            torch.testing.assert_close(model(ids).logits, expected)


def test_a_rotation_of_other_pairs_is_left_alone():
    assert formulas.turns_halves(apply_rotary_pos_emb, False)
    assert formulas.turns_halves(modeling_gpt_neox.apply_rotary_pos_emb, True)
    assert not formulas.turns_halves(modeling_glm4.apply_rotary_pos_emb, False)


@pytest.mark.skipif(not blocks.are_built(), reason="no compiler")
def test_a_pass_runs_none_of_the_small_operations_and_leaves_the_model_as_it_was(monkeypatch):
    model, ids = tiny.model("qwen3"), torch.tensor([[4, 5, 6]])
    expected = model(ids).logits
    with fused_blocks(model, model.device):
        model(ids)  # for the trials
        with torch.profiler.profile() as profile:
            torch.testing.assert_close(model(ids).logits, expected)
    assert {event.name for event in profile.events()}.isdisjoint({"aten::rsqrt", "aten::silu", "aten::neg"})
    monkeypatch.setattr(blocks, "library", None)
    assert model(ids).logits.equal(expected)


def test_a_forward_that_the_user_has_set_is_kept():
    model = tiny.model()
    model.model.norm.forward = F.relu
    with fused_blocks(model, model.device):
        assert model.model.norm.forward is F.relu


@pytest.mark.parametrize(
    ("kind", "options"),
    [("qwen3", {}), ("gpt_oss", {}), ("qwen3_5", {"gradient_checkpointing": True}), ("mistral", {"lora": True})],
)
def test_a_model_with_sizes_that_every_kernel_takes_trains_exactly(kind, options):
    model = families.model(kind, head_dim=16)
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False) if options.pop("lora", False) else None
    trainer = tiny.sgd_trainer(model=model, peft_config=adapter, max_completion_length=24, **options)
    start = copy.deepcopy(trainer.model)
    rollouts = trainer.sample(["ab", "cabbage " * 5, "cabbage " * 5 + "beef"])
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    assert trainer.update(rollouts)["sampling/sampling_logp_difference/max"] < 1e-4
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, advantages))


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bf16_on_a_cpu_without_its_instructions_says_that_it_will_be_slow(has_instructions, monkeypatch, said):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    tiny.trainer()
    assert "will be slow" not in said.text
    tiny.trainer(bf16=True)
    assert ("will be slow" in said.text) != has_instructions


def test_an_update_in_bf16_casts_a_weight_once_unless_that_would_cost_memory():
    casts, weights = [], []
    for checkpointing in (False, True):
        trainer = tiny.sgd_trainer(bf16=True, gradient_checkpointing=checkpointing, max_tokens_per_microbatch=40)
        trainer.update(trainer.sample())
        rollouts = trainer.sample()
        with torch.profiler.profile(record_shapes=True) as profile:
            trainer.update(rollouts)
        events = [(event.name, event.input_shapes[:1], event.input_dtypes[:1]) for event in profile.events()]
        casts.append(events.count(("aten::_to_copy", [[16, 32]], ["float"])))  # the keys' and values' of two layers
        weights.append(tiny.weights(trainer.model))
    assert casts[0] == 4 and casts[1] >= 16
    torch.testing.assert_close(*weights, rtol=0, atol=0)
