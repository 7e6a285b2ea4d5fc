"""An adapter on quantised layers gets the update that it would get on their dequantised weights, on every CPU."""

import copy

import bitsandbytes
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from tests import plain, tiny

# A row has two blocks of 64, so the order of the scales matters.
SIZES = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 16, "initializer_range": 0.05}
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NESTED = FOUR_BITS | {"bnb_4bit_use_double_quant": True}
EIGHT_BITS = {"load_in_8bit": True}
ROUNDED = 0.05  # repacking rounds the scales to bf16, and an 8-bit layer rounds its input


@pytest.fixture(autouse=True)
def as_on_a_cpu_with_avx512_bf16(monkeypatch):
    """Other CPUs lack the kernel. Its stand-in passes no gradient either, and any use of its result shows."""

    def stand_in(inputs, weight, out, state):
        return inputs.new_zeros(*inputs.shape[:-1], state.shape[0])

    if not bitsandbytes.functional.has_avx512bf16():
        monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
        monkeypatch.setattr(bitsandbytes.functional, "gemv_4bit", stand_in)


@pytest.fixture
def folder(tmp_path):
    return tiny.saved(tmp_path / "model", tiny.model(**SIZES))


def load(folder, bits, kind=AutoModelForCausalLM):
    return kind.from_pretrained(folder, quantization_config=BitsAndBytesConfig(**bits), device_map="cpu")


def dequantised(folder, bits, kind=AutoModelForCausalLM):
    """Ordinary linear layers, with the values of a quantised model that has never run."""
    model = kind.from_pretrained(folder)
    for name, layer in load(folder, bits, kind).named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            weight = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            model.get_submodule(name).weight.data = weight
        elif isinstance(layer, bitsandbytes.nn.Linear8bitLt):
            model.get_submodule(name).weight.data = layer.weight.data * layer.weight.SCB[:, None] / 127
    return model


def lora(**options):
    return LoraConfig(**{"r": 2, "target_modules": "all-linear"} | options)


def trained(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def with_the_adapter_of(model, base):
    twin = get_peft_model(base, copy.deepcopy(model.peft_config["default"]))
    assert trained(twin).keys() == trained(model).keys()
    twin.load_state_dict(trained(model), strict=False)
    return twin.eval()


@torch.no_grad()
def run_in_evaluation_mode(model):
    return model.eval()(input_ids=torch.tensor([[4, 5, 6, 7]])).logits


def repack(model):
    run_in_evaluation_mode(model)
    assert model.model.layers[0].mlp.up_proj.weight.quant_state.packing_format_for_cpu


def assert_the_next_update_is_plain(trainer, base, reference=None, tolerance=1e-3):
    start = with_the_adapter_of(trainer.model, copy.deepcopy(base))
    rollouts = trainer.sample()
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    trainer.update(rollouts)
    expected = plain.grpo(start, rollouts, advantages, reference or base, beta=trainer.args.beta)
    plain.assert_same_update(trained(start), trained(trainer.model), trained(expected), tolerance)


@pytest.mark.parametrize(
    ("bits", "tolerance"), [(FOUR_BITS, 1e-3), (NESTED, 1e-3), (EIGHT_BITS, ROUNDED)], ids=["4", "4 nested", "8"]
)
def test_a_model_loaded_by_name_and_run_between_updates(folder, bits, tolerance):
    loading = {"quantization_config": BitsAndBytesConfig(**bits)}
    trainer = tiny.sgd_trainer(model=folder, model_init_kwargs=loading, peft_config=lora(), beta=0.5)
    base = dequantised(folder, bits)
    assert_the_next_update_is_plain(trainer, base, tolerance=tolerance)
    run_in_evaluation_mode(trainer.model)
    assert_the_next_update_is_plain(trainer, base, tolerance=tolerance)


@pytest.mark.parametrize("saved_since", [False, True])
@pytest.mark.parametrize(
    "bits", [FOUR_BITS, NESTED, FOUR_BITS | {"bnb_4bit_quant_storage": "float32"}], ids=["plain", "nested", "in floats"]
)
def test_a_model_that_is_repacked_already(folder, bits, saved_since):
    model = load(folder, bits)
    repack(model)
    if saved_since:
        model.state_dict()
    trainer = tiny.sgd_trainer(model=model, peft_config=lora(), beta=0.5)
    assert_the_next_update_is_plain(trainer, dequantised(folder, bits), tolerance=ROUNDED)


def test_a_quantised_reference_is_not_repacked(folder):
    reference = load(folder, FOUR_BITS)
    trainer = tiny.sgd_trainer(model=load(folder, FOUR_BITS), ref_model=reference, peft_config=lora(), beta=0.5)
    assert_the_next_update_is_plain(trainer, dequantised(folder, FOUR_BITS))


@pytest.mark.parametrize("bits", [FOUR_BITS, EIGHT_BITS], ids=["4", "8"])
def test_the_reference_of_a_model_that_has_never_run_is_that_model(folder, bits):
    """With an adapted head the model is not tried on the fast path, so it is copied before its first pass."""
    adapter = lora(target_modules=["q_proj", "lm_head"])
    trainer = tiny.sgd_trainer(model=load(folder, bits), peft_config=adapter, beta=0.5)
    assert trainer.update(trainer.sample())["kl"] < 1e-3


def test_a_quantised_critic(tmp_path):
    folder = tiny.saved(tmp_path, tiny.classifier(**SIZES))
    kind = AutoModelForSequenceClassification
    critic = get_peft_model(load(folder, FOUR_BITS, kind), lora(task_type="SEQ_CLS"))
    twin = with_the_adapter_of(critic, dequantised(folder, FOUR_BITS, kind))
    adapter_at_first = {name: weight for name, weight in trained(critic).items() if "lora" in name}
    for value_model in (critic, twin):
        trainer = tiny.sgd_trainer("ppo", value_model=value_model, num_ppo_epochs=1)
        trainer.update(trainer.sample())
    plain.assert_same_update(adapter_at_first, trained(critic), trained(twin), tolerance=1e-3)


def test_the_base_is_saved_as_it_was_loaded(folder, tmp_path):
    trainer = tiny.sgd_trainer(model=load(folder, FOUR_BITS), peft_config=lora(), beta=0.5)
    trainer.update(trainer.sample())
    trainer.model.unload().save_pretrained(tmp_path / "base")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "base", device_map="cpu")
    torch.testing.assert_close(saved.state_dict(), load(folder, FOUR_BITS).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("storage", ["uint8", "bfloat16"])
def test_a_resumed_run_saves_the_adapter_of_an_unbroken_one(folder, tmp_path, storage):
    def train(name, steps, resume=False):
        model = load(folder, FOUR_BITS | {"bnb_4bit_quant_storage": storage})
        options = {"peft_config": lora(), "beta": 0.5, "save_strategy": "steps", "save_steps": 1, "max_steps": steps}
        tiny.sgd_trainer("grpo", tmp_path / name, model=model, **options).train(resume)
        return load_file(tmp_path / name / "adapter_model.safetensors")

    after_one_step = train("parts", 1)
    plain.assert_same_update(after_one_step, train("parts", 2, resume=True), train("whole", 2))


def test_an_8_bit_model_is_not_played_from_a_tape_as_its_outliers_change_with_each_token(folder):
    trainer = tiny.trainer(model=load(folder, EIGHT_BITS), peft_config=LoraConfig(), max_completion_length=20)
    trainer.sample()
    assert not trainer._run.sampler.generator.tapes.usable
