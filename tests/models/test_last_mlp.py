"""The last layer's MLP skips the tokens that nothing reads, and the update is the same for it."""

import copy

import pytest
import torch
from peft import LoraConfig

from covey.cpu import products
from covey.models import last_mlp
from tests import families, plain, tiny

PROMPTS = ["cabbage " * 5, "beef cafe, a bad egg" * 2]


@pytest.fixture
def tokens_run(monkeypatch):
    """Of each call that left tokens out."""
    counts, on_read_tokens = [], last_mlp._on_read_tokens

    def spy(mlp, *rest):
        return on_read_tokens(lambda x: counts.append(x.shape[1]) or mlp(x), *rest)

    monkeypatch.setattr(last_mlp, "_on_read_tokens", spy)
    return counts


def updated_exactly(model, edit=lambda model: None, **options):
    trainer = tiny.sgd_trainer(model=model, max_completion_length=4, **options)
    edit(trainer.model)
    start = copy.deepcopy(trainer.model)
    rollouts = trainer.sample(PROMPTS)
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    trainer.update(rollouts)
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, advantages))
    return rollouts


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"peft_config": LoraConfig(init_lora_weights=False, r=2, target_modules="all-linear")}),
        ("gemma2", {"gradient_checkpointing": True}),  # a norm follows its MLP
        ("gpt_neox", {}),  # its MLP runs beside attention
        ("gpt2", {}),
    ],
)
def test_it_runs_on_the_tokens_that_predict_a_completion(family, options, tokens_run):
    rollouts = updated_exactly(tiny.model(family), **options)
    pairs = list(plain.pairs(rollouts))
    predicting = {(*prompt, *completion[:at]) for prompt, completion, _ in pairs for at in range(len(completion))}
    assert tokens_run == [len(predicting)] * (2 if options.get("gradient_checkpointing") else 1)


def test_a_hybrid_skips_them_too(tokens_run):
    updated_exactly(families.model("qwen3_5"))
    assert tokens_run


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_so_does_a_model_whose_products_go_to_onednn(tokens_run, monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    updated_exactly(tiny.model())
    assert tokens_run


def test_a_layer_that_only_looks_like_the_last_after_an_edit_is_left_alone(tokens_run):
    class Wrapper(torch.nn.ModuleDict):
        def forward(self, *args, **keywords):
            return self["layer"](*args, **keywords)

    def wrap_last(model):
        model.model.layers[1] = Wrapper({"layer": model.model.layers[1]})

    model = tiny.model()
    model.model.layers[1].requires_grad_(False)
    updated_exactly(model, wrap_last)
    assert not tokens_run


def test_a_router_sees_every_token(tokens_run):
    updated_exactly(tiny.model("mixtral"))
    assert not tokens_run


def test_an_mlp_that_an_earlier_layer_also_calls_is_left_alone(tokens_run):
    model = tiny.model()
    model.model.layers[1].mlp = model.model.layers[0].mlp
    updated_exactly(model)
    assert not tokens_run


def test_so_is_one_that_attention_follows(tokens_run):
    class MlpFirst(type(tiny.model().model.layers[0])):
        def forward(self, x, **keywords):
            x = x + self.mlp(self.post_attention_layernorm(x))
            return x + self.self_attn(self.input_layernorm(x), **keywords)[0]

    model = tiny.model()
    model.model.layers[1].__class__ = MlpFirst
    updated_exactly(model)
    assert not tokens_run


def test_so_is_one_that_gives_more_than_a_tensor(tokens_run):
    model = tiny.model()
    layer = model.model.layers[1]

    class WithExtra(type(layer.mlp)):
        def forward(self, x):
            return super().forward(x), None

    class Unpacking(type(layer)):
        def forward(self, x, **keywords):
            x = x + self.self_attn(self.input_layernorm(x), **keywords)[0]
            return x + self.mlp(self.post_attention_layernorm(x))[0]

    layer.__class__, layer.mlp.__class__ = Unpacking, WithExtra
    updated_exactly(model)
    assert not tokens_run


@pytest.mark.parametrize("part", ["norm", "layers.1.post_feedforward_layernorm", "layers.1.mlp.down_proj"])
def test_a_hook_sees_the_true_output_of_every_token(part):
    trainer = tiny.sgd_trainer(model=tiny.model("gemma2"), max_completion_length=4)
    rollouts = trainer.sample(PROMPTS[:1])
    seen = []
    trainer.model.model.get_submodule(part).register_forward_hook(lambda _, __, out: seen.append(out.detach()))
    trainer.model(torch.tensor([rollouts.prompts[0].ids]))
    trainer.score(rollouts)
    trainer.update(rollouts)
    expected, in_update = seen
    torch.testing.assert_close(in_update[:, : expected.shape[1]], expected, atol=1e-4, rtol=0)
