"""Each option, changed alone, changes the run."""

import ast
import dataclasses
import functools
import tempfile

import pytest
import torch

import covey
from covey.config.fields import fixed_options
from tests import tiny

# Adam ignores the scale of a gradient, and so does clipping. Both are off but where they are what is tested.
BASE = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0}
REAL = 0.01  # the share of the update by which an option must change it
ROUNDING = REAL / 100

ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "lr_scheduler_type": "constant"}
TWICE = {"num_iterations": 2}
KL = {"beta": 1.0}
SYNC = KL | {"sync_ref_model": True, "ref_model_sync_steps": 1}
SAPO = TWICE | {"loss_type": "sapo"}
VESPO = TWICE | {"loss_type": "vespo"}
ADAPTIVE = {"adap_kl_ctrl": True, "horizon": 5, "beta": 0.5}
# option: its other value, or (that value, the settings under which it matters)
CHANGES = {
    "grpo": {
        "seed": 1,
        "data_seed": 1,
        "as_chat": True,
        "system_prompt": "a",
        "max_prompt_length": 2,
        "shuffle_dataset": False,
        "prompt_column": "other",
        "overlong_prompts": ("skip", {"max_prompt_length": 3}),
        "num_generations": 3,
        "max_completion_length": 4,
        "temperature": 0.5,
        "top_p": 0.5,
        "top_k": 2,
        "min_p": 0.5,
        "repetition_penalty": 2.0,
        "generation_kwargs": {"no_repeat_ngram_size": 1},
        "stop_token": "a",
        "stop_token_id": 5,
        "reward_weights": [1, 9],
        "non_eos_penalty": True,
        "penalty_reward_value": (3.0, {"non_eos_penalty": True}),
        "missing_eos_penalty": 1.0,
        "mask_truncated_completions": True,
        "beta": 0.5,
        "epsilon": (0.01, TWICE),
        "epsilon_high": (0.01, TWICE),
        "num_iterations": 2,
        "sync_ref_model": (False, SYNC),
        "ref_model_sync_steps": (2, SYNC),
        "ref_model_mixup_alpha": (0.1, SYNC),
        "disable_dropout": False,
        "learning_rate": 0.01,
        "optim": ("sgd", ADAM),
        "adam_beta1": (0.5, ADAM),
        "adam_beta2": (0.5, ADAM),
        "adam_epsilon": (0.1, ADAM),
        "weight_decay": 0.5,
        "max_grad_norm": 0.1,
        "lr_scheduler_type": "constant",
        "warmup_steps": 1,
        "loss_type": "grpo",
        "scale_rewards": "batch",
        "lr_scheduler_kwargs": ({"power": 3}, {"lr_scheduler_type": "polynomial"}),
        "multi_objective_aggregation": "normalize_then_sum",
        "importance_sampling_level": ("sequence", TWICE),
        "delta": (1.01, TWICE),
        "use_bias_correction_kl": (False, KL),
        "top_entropy_quantile": 0.3,
        "entropy_coef": 0.5,
        "sapo_temperature_pos": (9, SAPO),
        "sapo_temperature_neg": (9, SAPO),
        "vespo_k_pos": (0.5, VESPO),
        "vespo_k_neg": (0.5, VESPO),
        "vespo_lambda_pos": (0.5, VESPO),
        "vespo_lambda_neg": (0.5, VESPO),
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "prompts_per_step": 1,
        "steps_per_generation": 2,
        "generation_batch_size": 24,
        "max_steps": 3,
        "chat_template_kwargs": ({"extra": "ab"}, {"as_chat": True}),
    },
    "rloo": {
        "num_mini_batches": 2,
        "normalize_advantages": True,
        "reward_clip_range": (0, 0.5),
        "beta": 5.0,
        "epsilon_high": (0.001, TWICE | {"learning_rate": 1e-4}),
    },
    "ppo": {
        "num_mini_batches": 2,
        "kl_estimator": ("k3", KL),
        "cliprange_value": 0.001,
        "vf_coef": 0.5,
        "gamma": 0.5,
        "lam": 0.5,
        "whiten_rewards": True,
        "adap_kl_ctrl": (False, ADAPTIVE),
        "target": (1e-9, ADAPTIVE | {"max_steps": 3}),
        "horizon": (3, ADAPTIVE),
    },
    "distillation": {"reward_coef": 1.0, "scale_rewards": ("none", {"reward_coef": 1.0})},
}
# Rounding is all that these change, so they are held to the type that the layers compute in.
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
# These need tools, tied rewards, pictures, an outside sampler or experts, and have tests of their own.
ELSEWHERE = (
    "dynamic_sampling",
    "max_tool_calling_iterations",
    "max_staleness",
    "max_turn_length",
    "processor_kwargs",
    "use_vllm",
    "vllm_importance_sampling",
    "router_aux",
)


def length(completion_ids):
    return list(map(len, completion_ids))


def flat_weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


@functools.cache
def update(kind, settings):
    """The change in the weights. settings: the repr of a dict, which can be cached."""
    words = tiny.tokenizer()
    words.chat_template = "{{ extra }}" + words.chat_template
    model = tiny.model(attention_dropout=0.3)
    start = flat_weights(model)
    given = {
        "model": model,
        "reward_funcs": [tiny.count_a, length],
        "train_dataset": [{"prompt": prompt, "other": prompt + "g"} for prompt in tiny.PROMPTS],
        "processing_class": words,
    }
    given |= {"teacher_model": tiny.teacher()} if kind == "distillation" else {}
    with tempfile.TemporaryDirectory() as folder:
        tiny.trainer(kind, folder, **given, **BASE | ast.literal_eval(settings)).train()
    return flat_weights(model) - start


def effect(kind, settings, change):
    """By what share of its own size the update changes."""
    without, changed = update(kind, repr(settings)), update(kind, repr(settings | change))
    return ((changed - without).norm() / without.norm()).item()


def value_and_settings(kind, name):
    change = CHANGES[kind][name]
    return change if isinstance(change, tuple) and isinstance(change[1], dict) else (change, {})


CASES = [(kind, name) for kind in CHANGES for name in CHANGES[kind]]
SETTINGS = sorted({(kind, repr(value_and_settings(kind, name)[1])) for kind, name in CASES})


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_it_changes_the_weights(kind, name):
    value, settings = value_and_settings(kind, name)
    assert effect(kind, settings, {name: value}) > REAL


@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
def test_rounding_alone_would_not_pass(kind, settings):
    another_order_of_summation = {"max_tokens_per_microbatch": 30}
    assert effect(kind, ast.literal_eval(settings), another_order_of_summation) < ROUNDING


@pytest.mark.parametrize("name", PRECISIONS)
def test_a_precision_is_the_one_that_the_layers_compute_in(name):
    trainer = tiny.sgd_trainer(**{name: True})
    rollouts = trainer.sample()
    seen = set()
    layer = trainer.model.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda _, inputs, output: seen.add(output.dtype))
    trainer.update(rollouts)
    assert seen == {PRECISIONS[name]}


def test_no_option_that_shapes_the_run_is_left_out():
    tried = {name for _, name in CASES} | set(PRECISIONS)
    for config in (covey.GRPOConfig, covey.RLOOConfig, covey.PPOConfig, covey.DistillationConfig):
        assert {name for name in fixed_options(config()) if not name.startswith(ELSEWHERE)} <= tried
        assert all(field.metadata["help"] for field in dataclasses.fields(config))
