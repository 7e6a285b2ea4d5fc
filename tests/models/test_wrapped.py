"""A language model beside a tower loads and is saved as its own class, and the tower stays as it is, at no cost."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from covey import UsageError
from covey.generate.vllm_weights import merged_weights, served_model
from covey.models.towers import unused_weights
from tests import plain, tiny
from tests.models import wrapped


def saved(folder, family):
    return tiny.saved(folder / "start", wrapped.model(family))


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def edit_weights(path, edit):
    save_file(edit({name: weight.clone() for name, weight in load_file(path).items()}), path, {"format": "pt"})


def assert_same_logits(first, second):
    torch.testing.assert_close(wrapped.logits(first), wrapped.logits(second))


@pytest.mark.parametrize("family", wrapped.FAMILIES)
def test_it_takes_the_plain_update_and_is_saved_whole(family, tmp_path):
    trainer = tiny.sgd_trainer(model=(folder := saved(tmp_path, family)))
    start = AutoModelForImageTextToText.from_pretrained(folder)
    assert unused_weights(start) == set(filter(wrapped.of_the_tower, tiny.weights(start)))
    trainer.update(rollouts := trainer.sample())
    trainer.save_model(tmp_path / "end")

    assert transformers.AutoConfig.from_pretrained(tmp_path / "end").architectures == [type(start).__name__]
    assert load_file(tmp_path / "end/model.safetensors").keys() == load_file(f"{folder}/model.safetensors").keys()
    expected = plain.grpo(start, rollouts, plain.grpo_advantages(trainer.score(rollouts), 4))
    plain.assert_same_update(start, type(start).from_pretrained(tmp_path / "end"), expected, tolerance=1e-3)


def test_a_tower_has_no_state_and_no_copy_and_the_users_flags_stay(tmp_path):
    model = wrapped.model()
    critic = wrapped.classifier()
    towers = [p for part in (model, critic) for name, p in part.named_parameters() if wrapped.of_the_tower(name)]
    before = copy.deepcopy(towers)
    options = {"value_model": critic, "reward_model": wrapped.classifier(), "weight_decay": 0.5, "beta": 0.1}
    trainer = tiny.trainer("ppo", tmp_path, model=model, max_steps=1, **options)
    trainer.train()
    assert all(map(torch.equal, towers, before))
    assert all(weight.requires_grad and weight.grad is None for weight in towers)
    assert set(towers).isdisjoint(weight for group in trainer.optimizer.param_groups for weight in group["params"])
    for name, weight in model.named_parameters():
        is_shared = trainer.ref_model.get_parameter(name).data_ptr() == weight.data_ptr()
        assert is_shared == wrapped.of_the_tower(name)


def test_a_weight_beside_the_decoder_that_text_does_reach_is_trained():
    model = wrapped.model()
    model.gain = torch.nn.Parameter(torch.ones(()))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * model.gain)
    assert "gain" not in unused_weights(model) and unused_weights(model)


def test_a_head_that_an_adapter_replaces_is_no_tower():
    config = peft.LoraConfig(target_modules=["gate_proj"], modules_to_save=["lm_head"])
    assert all(map(wrapped.of_the_tower, unused_weights(peft.get_peft_model(wrapped.model(), config))))


@pytest.mark.parametrize("load", [str, AutoModelForCausalLM.from_pretrained], ids=["whole", "text alone"])
def test_a_reference_by_path_has_the_policys_layers_and_no_tower(load, tmp_path):
    folder = saved(tmp_path, "qwen3_5")
    trainer = tiny.trainer(model=load(folder), ref_model=folder, beta=0.1, sync_ref_model=True)
    assert trainer.update(trainer.sample())["kl"] == pytest.approx(0, abs=1e-6)
    assert type(trainer.ref_model) is type(trainer.model)
    assert not any("visual" in name for name in tiny.weights(trainer.ref_model))


@pytest.mark.parametrize("architectures", [None, ["Qwen3_5Model"], ["Qwen3_5ForSequenceClassification"], ["Unknown"]])
def test_a_config_that_names_no_generative_class_loads_whole(architectures, tmp_path):
    edit_json(f"{saved(tmp_path, 'qwen3_5')}/config.json", architectures=architectures)
    assert type(tiny.trainer(model=str(tmp_path / "start")).model).__name__ == "Qwen3_5ForConditionalGeneration"


def test_a_checkpoint_without_its_tower_gets_no_random_one(tmp_path, said):
    folder = saved(tmp_path, "qwen3_5")
    edit_weights(f"{folder}/model.safetensors", lambda all: {key: all[key] for key in all if "visual" not in key})
    assert type(tiny.trainer(model=folder).model).__name__ == "Qwen3_5ForCausalLM"
    assert "its language model trains alone" in said.text


def test_an_encoder_decoder_is_refused(tmp_path):
    transformers.BartConfig().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="is an encoder-decoder"):
        tiny.trainer(model=str(tmp_path))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_weights_that_the_class_passes_over_are_saved_again_and_others_are_named(family, tmp_path, said):
    folder = saved(tmp_path, family)
    more = {"mtp.layers.0.mlp.experts.0.up_proj.weight": torch.rand(2, 2), "v_head.weight": torch.rand(2)}
    edit_weights(f"{folder}/model.safetensors", lambda weights: weights | more)
    expected = load_file(f"{folder}/model.safetensors")
    del expected["v_head.weight"]
    trainer = tiny.trainer(model=folder)
    for place in (folder, tmp_path / "end"):  # the first replaces the file that they came from
        trainer.save_model(place)
    torch.testing.assert_close(load_file(tmp_path / "end/model.safetensors"), expected, rtol=0, atol=0)
    assert len({id(record) for record in said.records if "such as v_head.weight" in record.getMessage()}) == 1


def test_a_weight_that_trains_is_never_saved_again_under_its_old_name(tmp_path):
    """GPT-2 is published without its prefix, and its class passes over a pattern that fits real biases."""
    folder = tiny.saved(tmp_path / "start", tiny.model("gpt2"))
    names = load_file(f"{folder}/model.safetensors").keys()
    edit_weights(f"{folder}/model.safetensors", lambda all: {key.removeprefix("transformer."): all[key] for key in all})
    tiny.trainer(model=folder).save_model(tmp_path / "end")
    assert load_file(tmp_path / "end/model.safetensors").keys() == names


# Adapters

TARGETS = ["all-linear", ["q_proj", "v_proj"]]


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize("targets", TARGETS, ids=str)
@pytest.mark.parametrize("family", ["qwen3_5", "llama4", "gemma3", "gemma4"])
def test_an_adapter_goes_from_covey_to_peft_and_back(family, targets, tmp_path):
    folder = saved(tmp_path, family)
    trainer = tiny.trainer(model=folder, peft_config=peft.LoraConfig(target_modules=targets), learning_rate=0.1)
    assert not any(map(wrapped.of_the_tower, trainer._run.engine.trained))
    trainer.update(trainer.sample())
    trainer.save_model(adapter := str(tmp_path / "adapter"))
    base = AutoModelForImageTextToText.from_pretrained(folder)
    assert not torch.allclose(wrapped.logits(base), wrapped.logits(trainer.model), atol=1e-3)
    assert_same_logits(peft.PeftModel.from_pretrained(base, adapter), trainer.model)
    assert_same_logits(tiny.trainer(model=adapter).model, trainer.model)


@pytest.mark.parametrize(
    ("family", "auto"),
    [(family, AutoModelForImageTextToText) for family in ("qwen3_5", "llama4", "gemma3")]
    + [(family, AutoModelForCausalLM) for family in ("qwen3_5", "llama4")],
)
def test_an_adapter_goes_from_peft_to_covey_and_back_on_the_class_that_it_was_made_on(family, auto, tmp_path):
    folder = saved(tmp_path, family)
    config = peft.LoraConfig(target_modules=["q_proj", "qkv"], init_lora_weights=False, task_type="CAUSAL_LM")
    theirs = peft.get_peft_model(auto.from_pretrained(folder), config)
    theirs.save_pretrained(tmp_path / "theirs")
    trainer = tiny.trainer(model=str(tmp_path / "theirs"), processing_class=None, learning_rate=0.1)
    assert_same_logits(trainer.model, theirs)
    trainer.update(trainer.sample())
    trainer.save_model(tmp_path / "ours")
    assert not torch.allclose(wrapped.logits(theirs), wrapped.logits(trainer.model), atol=1e-3)
    assert_same_logits(peft.PeftModel.from_pretrained(auto.from_pretrained(folder), tmp_path / "ours"), trainer.model)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_saving_an_adapter_warns_just_where_pefts_usual_way_would_load_nothing(family, tmp_path, said):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    trainer = tiny.trainer(model=saved(tmp_path, family), peft_config=config)
    trainer.save_model(tmp_path / "adapter")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    is_right = torch.allclose(wrapped.logits(loaded), wrapped.logits(trainer.model), atol=1e-5)
    assert is_right == (family == "gemma3") == ("load its base as that class" not in said.text)


def test_targets_that_fit_only_the_text_only_class_get_that_class(tmp_path):
    config = peft.LoraConfig(target_modules=r"model\.layers\.\d+\.self_attn\.q_proj")
    trainer = tiny.trainer(model=saved(tmp_path, "qwen3_5"), peft_config=config)
    assert trainer.model.targeted_module_names == ["model.layers.0.self_attn.q_proj"]


def test_the_users_exclusions_hold_beside_the_towers(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], exclude_modules=["v_proj"])
    trainer = tiny.trainer(model=saved(tmp_path, "llama4"), peft_config=config)
    assert trainer.model.targeted_module_names == ["language_model.model.layers.0.self_attn.q_proj"]
    assert config.exclude_modules == {"v_proj"}


def test_an_adapter_on_the_tower_alone_is_refused():
    with pytest.raises(UsageError, match="text does not reach"):
        tiny.trainer(model=wrapped.model("qwen3_5"), peft_config=peft.LoraConfig(target_modules=["qkv"]))


@pytest.mark.filterwarnings("ignore:.*adapter keys")
def test_an_adapters_key_that_matches_no_module_is_named(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny.saved(tmp_path / "base"))
    peft.get_peft_model(base, peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    stray = "base_model.model.model.layers.7.self_attn.q_proj.lora_A.weight"
    edit_weights(tmp_path / "adapter/adapter_model.safetensors", lambda weights: weights | {stray: torch.ones(8, 32)})
    with pytest.raises(UsageError, match=f"{stray} matches no module"):
        tiny.trainer(model=str(tmp_path / "adapter"))


# Other roles


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_wrapped_classifier_scores_each_row_as_it_does_alone(family, tmp_path):
    judge = wrapped.classifier(family)
    options = {"reward_model": tiny.saved(tmp_path, judge), "reward_processing_classes": tiny.tokenizer()}
    trainer = tiny.trainer(
        "ppo", reward_funcs=None, value_model=wrapped.classifier(family), num_ppo_epochs=1, **options
    )
    rollouts = trainer.sample()
    rows = [torch.tensor([prompt + completion]) for prompt, completion, _ in plain.pairs(rollouts)]
    assert trainer.score(rollouts) == pytest.approx([judge(input_ids=row).logits.item() for row in rows], abs=1e-5)
    trainer.update(rollouts)


def test_a_family_without_a_classifier_is_refused_as_a_reward_model(tmp_path):
    with pytest.raises(UsageError, match=r"no sequence classifier for qwen3_vl\."):
        tiny.trainer(reward_model=saved(tmp_path, "qwen3_vl"))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "llama4", "gemma3", "llava_next"])
def test_vllm_is_given_a_checkpoint_of_the_language_model(family, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(wrapped.model(family), config)
    served = served_model(model)
    served.config.save_pretrained(tmp_path)
    weights = {name: weight.detach().clone().contiguous() for name, weight in merged_weights(model, served)}
    save_file(weights, tmp_path / "model.safetensors")
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert_same_logits(loaded, model)


def test_vllm_is_refused_where_the_language_model_has_no_class():
    with pytest.raises(UsageError, match="without use_vllm"):
        served_model(wrapped.model("qwen3_vl"))
