"""What is assigned after a trainer is built gives the run that it would have given at first, or is refused."""

import copy
import json

import pytest
import torch
from peft import LoraConfig

import covey
from covey import UsageError
from covey.config.fields import fixed_options
from tests import tiny
from tests.config.test_every_option import BASE, CHANGES, length
from tests.run.released import TURNS

REFUSED = ("seed",)
HEAD = "policy.model.lm_head.weight"


def end_of(trainer):
    trainer.train()
    return tiny.weights(trainer._run.engine.network)


def assert_same_run(edited, built):
    torch.testing.assert_close(end_of(edited), end_of(built), atol=0, rtol=0)
    assert fixed_options(edited._run.output) == fixed_options(built.args)


# One for each part that is made again. `make test-slow` tries all the others.
QUICK = "seed data_seed num_generations temperature stop_token beta sync_ref_model optim adam_beta1 warmup_steps lam"


def marked(kind, name):
    return pytest.param(kind, name, marks=() if name in QUICK.split() else pytest.mark.slow)


@pytest.mark.parametrize(("kind", "name"), [marked(kind, name) for kind in CHANGES for name in CHANGES[kind]])
def test_each_option_assigned_later(kind, name, tmp_path):
    change = CHANGES[kind][name]
    value, settings = change if isinstance(change, tuple) and isinstance(change[1], dict) else (change, {})
    rows = [{"prompt": prompt, "other": prompt[::-1] + "a"} for prompt in tiny.PROMPTS]
    options = BASE | {"reward_funcs": [tiny.count_a, length], "train_dataset": rows, "beta": 0.01} | settings
    options["per_device_train_batch_size"] = 4 if name != "steps_per_generation" else 8
    if kind == "distillation":
        options["teacher_model"] = tiny.teacher()
    edited = tiny.trainer(kind, tmp_path / "edited", **options)
    setattr(edited.args, name, value)
    if name in REFUSED:
        with pytest.raises(UsageError, match=f"{name} cannot change"):
            edited.train()
        return
    assert_same_run(edited, tiny.trainer(kind, tmp_path / "built", **options | {name: value}))


def minus(logprobs, advantages):
    return -advantages * logprobs * 2


def halve(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def own_optimizer(model):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    return optimizer, halve(optimizer)


def frozen_embeddings(model):
    model.get_input_embeddings().requires_grad_(False)
    return model


def with_template(words):
    words.chat_template = "a" + tiny.TEMPLATE
    return words


# An edit, and the keywords that it stands for.
ASSIGNED = {
    "beta": (lambda t: setattr(t, "beta", 0.9), lambda: {"beta": 0.9}),
    "epsilon_low": (lambda t: setattr(t, "epsilon_low", 0.001), lambda: {"epsilon": 0.001}),
    "a weight": (lambda t: t.reward_weights.mul_(3), lambda: {"reward_weights": [3.0], "scale_rewards": "none"}),
    "generation_config": (lambda t: setattr(t.generation_config, "top_k", 2), lambda: {"top_k": 2}),
    "more rewards": (lambda t: t.reward_funcs.append(length), lambda: {"reward_funcs": [tiny.count_a, length]}),
    "train_dataset": (
        lambda t: setattr(t, "train_dataset", tiny.rows("ab")),
        lambda: {"train_dataset": tiny.rows("ab")},
    ),
    "a row": (lambda t: t.train_dataset.pop(), lambda: {"train_dataset": tiny.rows()[:-1]}),
    "objective": (lambda t: setattr(t, "objective", minus), lambda: {"objective": minus}),
    "template": (
        lambda t: with_template(t.processing_class),
        lambda: {"processing_class": with_template(tiny.tokenizer())},
    ),
    "frozen weights": (lambda t: frozen_embeddings(t.model), lambda: {"model": frozen_embeddings(tiny.model())}),
    "optimizer": (
        lambda t: vars(t).update(zip(("optimizer", "lr_scheduler"), own_optimizer(t.model), strict=True)),
        lambda: {"model": (model := tiny.model()), "optimizers": own_optimizer(model)},
    ),
}


@pytest.mark.parametrize("case", ASSIGNED)
def test_each_attribute_assigned_later(case, tmp_path):
    edit, keywords = ASSIGNED[case]
    options = {"beta": 0.1, "as_chat": True, "num_iterations": 2, "weight_decay": 0.1, "scale_rewards": "none"}
    edit(edited := tiny.sgd_trainer("grpo", tmp_path / "edited", **options))
    assert_same_run(edited, tiny.sgd_trainer("grpo", tmp_path / "built", **options | keywords()))
    assert not torch.equal(end_of(tiny.sgd_trainer("grpo", tmp_path, **options))[HEAD], edited.model.lm_head.weight)


@pytest.mark.parametrize(
    ("options", "edit", "message"),
    [
        ({}, lambda t: setattr(t.args, "bf16", True), "bf16 cannot change"),
        ({}, lambda t: setattr(t, "beta", 0.1), "no reference"),
        ({}, lambda t: setattr(t.args, "temperature", 0), "must lie in"),
        ({}, lambda t: setattr(t.args, "neftune_noise_alpha", 5), "not supported"),
        ({}, lambda t: setattr(t.args, "learning_rat", 5), "Did you mean learning_rate"),
        ({}, lambda t: setattr(t.args, "vf_coef", 5), "no such option"),
        ({}, lambda t: setattr(t, "model", tiny.model()), "trainer.model was changed"),
        ({}, lambda t: setattr(t, "compute_loss", print), "objective="),
        ({}, lambda t: setattr(t, "compute_metrics", print), "reward_funcs="),
        ({}, lambda t: setattr(t, "off_policy_mask_threshold", 0.5), "not supported"),
        ({}, lambda t: t.model.resize_token_embeddings(20), "not added"),
        ({}, lambda t: (t.update(t.sample()), setattr(t.args, "optim", "sgd")), "a step has been taken"),
        ({"generation_kwargs": {"top_k": 3}}, lambda t: setattr(t.args, "top_k", 5), "generation_kwargs sets it"),
        (ASSIGNED["optimizer"][1](), lambda t: setattr(t.args, "learning_rate", 0.5), "optimizer is your own"),
    ],
)
def test_what_cannot_be_followed_is_refused(options, edit, message, tmp_path):
    edit(trainer := tiny.trainer("grpo", tmp_path, **options))
    with pytest.raises(UsageError, match=message):
        trainer.train()


def test_none_in_the_generation_config_switches_a_filter_off():
    trainer = tiny.trainer(top_k=1)
    trainer.generation_config.top_k = None
    assert trainer.sample() == tiny.trainer().sample()


def test_a_config_that_has_gone_on_to_serve_another_trainer_does_not_stop_an_evaluation(said):
    trainer = tiny.trainer(eval_dataset=tiny.rows("a"))
    before = trainer.evaluate()
    trainer.args.seed += 1
    assert trainer.evaluate() == before and "keeps its own" in said.text


def test_a_script_may_keep_its_own_values_on_the_config_and_the_trainer(tmp_path):
    trainer = tiny.trainer("grpo", tmp_path)
    trainer.args.target = trainer.args.difficulty = trainer.notes = "mine"
    assert trainer.train().global_step == 2


def test_a_callbacks_edits_hold_from_the_next_step_and_are_recorded(tmp_path):
    def after_the_first(args, state, **_):
        if state.global_step == 1:
            args.learning_rate, args.max_completion_length, args.max_steps = 0.01, 1, 3

    trainer = tiny.sgd_trainer("grpo", tmp_path, callbacks=[tiny.on("on_step_end", after_the_first)])
    trainer.train()
    history = [(line["learning_rate"], line["completions/max_length"]) for line in trainer.state.log_history]
    assert history == [(0.05, 9), (0.01, 1), (0.01, 1)]
    recorded = json.loads((tmp_path / "run.json").read_text())
    assert recorded["config"]["learning_rate"] == 0.01
    assert {"step": 1, "name": "learning_rate", "was": 0.05, "is": 0.01} in recorded["changes"]


def test_a_new_temperature_waits_for_the_rollout_in_hand(tmp_path):
    def cool(args, **_):
        args.temperature = 0.1

    trainer = tiny.trainer(
        "grpo", tmp_path, learning_rate=0, num_iterations=2, max_steps=3, callbacks=[tiny.on("on_step_end", cool)]
    )
    trainer.train()
    first, second, third = trainer.state.log_history
    assert second["ratio/abs_log_mean"] < 1e-5 and third["entropy"] < first["entropy"] / 2


def test_a_merged_model_that_takes_the_policys_place_is_the_one_saved(tmp_path):
    trainer = tiny.trainer(peft_config=LoraConfig(init_lora_weights=False))
    trainer.model = trainer.model.merge_and_unload()
    trainer.save_model(tmp_path)
    torch.testing.assert_close(tiny.weights(tiny.model().from_pretrained(tmp_path)), tiny.weights(trainer.model))


def by_its_trainer(prompts, trainer):
    rollouts = trainer.sample(prompts, num_generations=1)
    return {
        "prompt_ids": [prompt.ids for prompt in rollouts.prompts],
        "completion_ids": [row.ids for row in rollouts.completions],
        "logprobs": [row.logprobs for row in rollouts.completions],
    }


COPIED = {
    "grpo": {"beta": 0.1},
    "grpo with a rollout_func": {"rollout_func": by_its_trainer},
    "grpo with an environment": TURNS,
    "ppo with an adapter": {"peft_config": LoraConfig(), "num_ppo_epochs": 1},
}


@pytest.mark.parametrize("case", COPIED)
def test_a_deep_copy_goes_on_alone_as_its_original_would_with_the_edits_so_far(case):
    original = tiny.trainer(case.split()[0], max_steps=1, **COPIED[case])
    before = end_of(original)
    original.temperature, original.args.max_steps = 0.5, 3
    twin = copy.deepcopy(original)
    twin.args.output_dir += "-twin"
    after = end_of(twin)
    assert twin.args.temperature == 0.5 and twin.state.global_step == 3
    torch.testing.assert_close(tiny.weights(original._run.engine.network), before, atol=0, rtol=0)
    rounding = 1e-6 if COPIED[case] is TURNS else 0  # a decode batch depends on when the replies come
    torch.testing.assert_close(end_of(original), after, atol=rounding, rtol=0)


def test_two_names_for_one_argument_are_refused():
    with pytest.raises(UsageError, match="older name of processing_class"):
        covey.GRPOTrainer(tiny.model(), processing_class=tiny.tokenizer(), tokenizer=tiny.tokenizer())
