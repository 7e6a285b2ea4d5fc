"""Frozen models hold in bf16 what a bf16 run would cast anyway, and nothing changes for it but their size."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig

from covey import GRPOConfig, GRPOTrainer
from covey.models.overrides import is_hooked
from covey.models.precision import matrices, recast, widen_when_called
from tests import families, tiny

IDS = torch.tensor([[4, 5, 6, 7, 8, 9, 4, 11]])


def types_of(model):
    return {name: weight.dtype for name, weight in model.named_parameters()}


def in_bf16(model):
    return {name for name, dtype in types_of(model).items() if dtype == torch.bfloat16}


def projections(model):
    return {name for name in types_of(model) if name.endswith("_proj.weight")}


@torch.no_grad()
def logits_under_autocast(model, ids=IDS):
    with torch.autocast("cpu", torch.bfloat16):
        return model(input_ids=ids, use_cache=False).logits


def with_lora(**options):
    return get_peft_model(tiny.model(), LoraConfig(target_modules="all-linear", init_lora_weights=False, **options))


@pytest.mark.parametrize("kind", [*families.FAMILIES, "LoRA", "DoRA"])
def test_matrices_in_bf16_give_the_same_bits_under_autocast(kind):
    model = families.model(kind) if kind in families.FAMILIES else with_lora(use_dora=kind == "DoRA")
    expected = logits_under_autocast(model)
    hooked = list(map(is_hooked, model.modules()))
    recast(model, narrowed := matrices(model, torch.bfloat16))
    widen_when_called(model, narrowed)
    assert in_bf16(model) and logits_under_autocast(model).equal(expected)
    assert list(map(is_hooked, model.modules())) == hooked
    with torch.no_grad():  # and with none, it is the fp32 model with those weights
        found, plain = (each(input_ids=IDS, use_cache=False).logits for each in (model, copy.deepcopy(model).float()))
    rounds_its_heads_input = kind == "mamba2"  # to the type of the head's weight
    torch.testing.assert_close(found, plain, **{"atol": 0.02, "rtol": 0} if rounds_its_heads_input else {})


def test_any_part_of_a_reference_or_of_its_copy_can_be_called_and_gives_fp32():
    reference = tiny.trainer(bf16=True, beta=0.1).ref_model
    expected = tiny.model()
    expected.load_state_dict(reference.state_dict())
    twin = copy.deepcopy(reference)
    assert reference.lm_head(reference.model(IDS)[0]).equal(expected(IDS).logits)
    reference.lm_head.weight.zero_()
    assert twin(IDS).logits.equal(expected(IDS).logits)


@pytest.mark.parametrize("tied", [False, True])
def test_the_reference_is_held_in_bf16_and_the_kl_starts_at_zero(tied, tmp_path):
    model = tiny.model(tie_word_embeddings=tied)
    expected = logits_under_autocast(model)
    trainer = tiny.sgd_trainer("grpo", tmp_path, model=model, bf16=True, beta=0.1)
    assert in_bf16(trainer.ref_model) == projections(model) | (set() if tied else {"lm_head.weight"})
    trainer.train()
    first, second = (line["kl"] for line in trainer.state.log_history[:2])
    assert first == 0 < second
    assert logits_under_autocast(trainer.ref_model).equal(expected)
    trainer.save_model()
    assert {weight.dtype for weight in load_file(tmp_path / "model.safetensors").values()} == {torch.float32}


def test_a_reference_is_cast_if_it_was_named_and_not_if_it_was_passed(tmp_path):
    own = tiny.model(seed=2)
    before = tiny.weights(own)
    trainers = [tiny.trainer(bf16=True, beta=0.1, ref_model=given) for given in (own, tiny.saved(tmp_path, own))]
    assert in_bf16(trainers[1].ref_model) > projections(own)
    passed, named = (trainer.update(trainer.sample())["kl"] for trainer in trainers)
    assert passed == named > 0
    torch.testing.assert_close(tiny.weights(own), before, atol=0, rtol=0)


def test_the_base_of_an_adapter_stays_as_it_is_and_shared():
    trainer = tiny.trainer(bf16=True, beta=0.1, peft_config=LoraConfig(init_lora_weights=False))
    base = {weight for weight in trainer.model.parameters() if not weight.requires_grad}
    assert not in_bf16(trainer.model) and base <= set(trainer.ref_model.parameters())
    assert trainer.update(trainer.sample())["kl"] == 0


@pytest.mark.parametrize("is_set_later", [False, True])
def test_a_small_share_of_the_policy_reaches_a_synced_reference(is_set_later):
    share = 1e-2
    options = {"ref_model_sync_steps": 1, "ref_model_mixup_alpha": share, "sync_ref_model": not is_set_later}
    trainer = tiny.sgd_trainer(bf16=True, beta=0.1, max_steps=1, **options)
    start = tiny.weights(trainer.ref_model)
    trainer.args.sync_ref_model = True
    trainer.train()
    expected = {name: start[name].float().lerp(weight, share) for name, weight in tiny.weights(trainer.model).items()}
    torch.testing.assert_close(tiny.weights(trainer.ref_model), expected, atol=1e-8, rtol=0)


def test_the_fingerprint_is_that_of_the_weights_as_loaded(tmp_path):
    """As in the checkpoints of a release that cast nothing."""
    found = {tiny.trainer(bf16=bf16, beta=0.1)._run.frozen_fingerprint for bf16 in (False, True)}
    (fingerprint,) = found
    assert fingerprint == pytest.approx(sum(w.double().abs().sum().item() for w in tiny.model().parameters()), 1e-9)


@pytest.mark.parametrize(
    ("is_named", "options", "is_cast"),
    [
        (True, {"bf16": True}, True),
        (False, {"bf16": True}, False),
        (True, {"bf16": True, "model_init_kwargs": {"dtype": "float32"}}, False),
        (True, {"fp16": True}, False),
    ],
)
def test_a_reward_model_computes_in_bf16_only_if_its_type_was_left_open(is_named, options, is_cast, tmp_path):
    classifier = tiny.classifier()
    untouched = copy.deepcopy(classifier)
    source = tiny.saved(tmp_path, classifier) if is_named else classifier
    trainer = tiny.trainer(reward_funcs=source, local_rollout_forward_batch_size=1, **options)
    (model,) = trainer.reward_funcs
    assert in_bf16(model) == (projections(model) if is_cast else set())
    if is_cast:
        model.register_forward_hook(lambda *_: None)  # so that its own forward runs, as a forest rounds otherwise
    rollouts = trainer.sample(["cab"])
    assert trainer.score(rollouts) == pytest.approx(own_scores(untouched, rollouts, is_cast), abs=1e-5)
    assert model(input_ids=IDS).logits.dtype == model.model(IDS)[0].dtype == torch.float32


def own_scores(classifier, rollouts, is_cast):
    scores = []
    for prompt, completion in zip(rollouts.prompts, rollouts.completions, strict=True):
        ids = torch.tensor([tiny.tokenizer()(prompt.content + completion.text)["input_ids"]])
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, is_cast):
            hidden = classifier.model(ids).last_hidden_state[0, -1]
        scores.append(float(hidden @ classifier.score.weight[0].detach()))
    return scores


def test_on_a_forest_in_bf16_a_reward_model_is_as_near_to_fp32_as_under_autocast(tmp_path):
    trainer = tiny.trainer(reward_funcs=tiny.saved(tmp_path, classifier := tiny.classifier()), bf16=True)
    assert next(iter(trainer._run.scorer.models.values())).why_padded(runs_alone=True) is None
    rollouts = trainer.sample(tiny.PROMPTS * 3)
    exact, under_autocast = (torch.tensor(own_scores(classifier, rollouts, is_cast)) for is_cast in (False, True))
    error = (torch.tensor(trainer.score(rollouts)) - exact).norm()
    assert 0.2 < error / (under_autocast - exact).norm() < 1.5


def test_a_reward_model_in_half_precision_scores_in_fp32(tmp_path):
    folder = tiny.saved(tmp_path, tiny.classifier())
    trainer = tiny.trainer(reward_funcs=AutoModelForSequenceClassification.from_pretrained(folder, dtype="bfloat16"))
    scores = torch.tensor(trainer.score(trainer.sample()))
    assert (scores != scores.bfloat16()).all()


def four_bit_trainer(folder, compute=None, **options):
    args = GRPOConfig(str(folder / "run"), use_cpu=True, beta=0.1, max_completion_length=4, **{"bf16": True} | options)
    return GRPOTrainer(
        tiny.saved(folder / "model", tiny.model(hidden_size=64, intermediate_size=64, head_dim=16)),
        tiny.count_a,
        args,
        tiny.rows(),
        peft_config=LoraConfig(target_modules="all-linear"),
        quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=compute),
    )


def four_bit_types(model):
    computes = {layer.compute_dtype for layer in model.modules() if hasattr(layer, "compute_dtype")}
    frozen = {dtype for name, dtype in types_of(model).items() if "lora" not in name and dtype.is_floating_point}
    return (*computes, *frozen)


def test_a_four_bit_model_takes_the_runs_type_unless_one_is_named(tmp_path, said):
    trainer = four_bit_trainer(tmp_path)
    assert said.text.count("--dtype float32") == 1
    assert four_bit_types(trainer.model) == four_bit_types(trainer.ref_model) == (torch.bfloat16, torch.bfloat16)
    assert {weight.dtype for weight in trainer.model.parameters() if weight.requires_grad} == {torch.float32}
    metrics = trainer.update(trainer.sample())
    assert metrics["kl"] == 0 and metrics["grad_norm"] > 0

    named = four_bit_trainer(tmp_path, model_init_kwargs={"dtype": "float32"})
    assert four_bit_types(named.model) == (torch.float32, torch.float32)
    assert named._run.frozen_fingerprint == trainer._run.frozen_fingerprint
    assert four_bit_types(four_bit_trainer(tmp_path, compute="float16").model) == (torch.float16, torch.bfloat16)
