"""Whatever changes a linear layer is sampled with and trained; and an adapter's folder loads whole."""

import copy
import types

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations

from covey import UsageError
from covey.models.backbone import Capability
from tests import plain, tiny

ON = {"target_modules": ["q_proj", "down_proj"]}


def adapted(config):
    return lambda model: peft.get_peft_model(model, config)


def with_weight_norm(model):
    for layer in (model.model.layers[0].mlp.up_proj, model.lm_head):
        parametrizations.weight_norm(layer)
    return model


def lora_with_a_hook_inside(model):
    model = peft.get_peft_model(model, peft.LoraConfig(**ON))
    model.model.model.layers[0].mlp.down_proj.lora_A["default"].register_forward_hook(lambda _, __, out: out.tanh() * 3)
    return model


class Doubled(nn.Module):
    """Gives its layer another weight for the length of a call."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return torch.func.functional_call(self.layer, {"weight": self.layer.weight * 2}, x)


def with_weights_swapped_in(model):
    mlp = model.model.layers[0].mlp
    mlp.down_proj = Doubled(mlp.down_proj)
    return model


def head_with_its_own_forward(model):
    model.lm_head.forward = types.MethodType(lambda self, x: 2 * x @ self.weight.T, model.lm_head)
    return model


CHANGES = {
    "lora by parameter": adapted(peft.LoraConfig(target_modules=[], target_parameters=["down_proj.weight"])),
    "lora on the head's parameter": adapted(peft.LoraConfig(target_modules=[], target_parameters=["lm_head.weight"])),
    "dora": adapted(peft.LoraConfig(use_dora=True, **ON)),
    "ia3": adapted(peft.IA3Config(feedforward_modules=["down_proj"], **ON)),
    "loha": adapted(peft.LoHaConfig(**ON)),
    "oft": adapted(peft.OFTConfig(oft_block_size=4, **ON)),
    "trainable tokens": adapted(peft.LoraConfig(trainable_token_indices=[4, 5], **ON)),
    "weight norm": with_weight_norm,
    "a hook inside lora": lora_with_a_hook_inside,
    "weights swapped in": with_weights_swapped_in,
    "the head's own forward": head_with_its_own_forward,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_sampler_and_the_update_follow_a_layer_that_changes_after_the_probes(change):
    trainer = tiny.sgd_trainer(model=change(tiny.model()).eval())
    model = trainer.model
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.05 * torch.randn_like(weight)
    start, rollouts = copy.deepcopy(model), trainer.sample()
    for prompt, row in zip(rollouts.prompts, rollouts.completions, strict=True):
        assert row.logprobs == pytest.approx(plain.logprobs(start, prompt.ids, row.ids).tolist(), abs=1e-4)
    trainer.update(rollouts)
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    plain.assert_same_update(start, model, plain.grpo(start, rollouts, advantages), tolerance=1e-3)


def test_the_probes_see_an_adapter_that_starts_at_zero():
    class Mixing(nn.Module):
        """Adds the token before, which no cache holds and which in a forest may be another row's."""

        def __init__(self, inner):
            super().__init__()
            self.inner = inner
            self.gate = nn.Parameter(torch.zeros(32))

        def forward(self, x):
            return self.inner(x) + 8 * self.gate * nn.functional.pad(x, (0, 0, 1, -1))

    model = tiny.model()
    mlp = model.model.layers[0].mlp = Mixing(model.model.layers[0].mlp)
    policy = tiny.trainer(model=model)._run.engine.network.policy
    assert set(policy.lacks) == {Capability.SHARED_PREFIXES, Capability.PAGED_DECODING} and not mlp.gate.any()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [12, 13]},
        {"target_modules": ["embed_tokens", "q_proj"]},
    ],
    ids=str,
)
def test_an_adapter_with_added_tokens_loads_as_the_model_and_as_the_reference(options, tied, tmp_path):
    base = tiny.saved(tmp_path / "base", tiny.model(tie_word_embeddings=tied))
    (words := tiny.tokenizer()).add_tokens(["<x>", "<y>"])
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(words), mean_resizing=False)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **options)
    first = tiny.sgd_trainer(model=model, processing_class=words, peft_config=config)
    first.update(first.sample())
    first.save_model(folder := str(tmp_path / "adapter"))
    if "target_modules" in options and not tied:  # peft alone then leaves the resized head out
        first.model.save_pretrained(tmp_path / "by-peft")
        with pytest.raises(UsageError, match="holds no lm_head"):
            tiny.trainer(model=str(tmp_path / "by-peft"))

    run = tiny.trainer(model=folder, ref_model=folder, beta=0.1, processing_class=None, seed=7)._run
    expected = plain.distribution(first.model.eval(), [12, 4], [13, 5])
    for network in (run.engine.network, run.reference.network):
        torch.testing.assert_close(plain.distribution(network.policy.model.eval(), [12, 4], [13, 5]), expected)


def test_one_config_adapts_every_layer_of_each_model_that_it_is_used_for():
    config = peft.LoraConfig(target_modules="all-linear")
    for layers in (1, 3):
        model = tiny.trainer(model=tiny.model(num_hidden_layers=layers), peft_config=config).model
        assert sum(name.endswith("lora_A") for name, _ in model.named_modules()) == 7 * layers
