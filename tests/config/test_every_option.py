"""Each option, changed alone, changes the run."""

import dataclasses
import functools
import tempfile

import pytest
import torch

import covey
from covey.config.fields import fixed_options
from tests import tiny

TWICE, KL, SYNC = (
    {"num_iterations": 2, "learning_rate": 0.02},
    {"beta": 0.1},
    {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1},
)
SAPO, VESPO, ADAPTIVE = (
    TWICE | {"loss_type": "sapo"},
    TWICE | {"loss_type": "vespo"},
    {"adap_kl_ctrl": True, "horizon": 10},
)
# option: its other value, or (that value, the settings under which it matters)
CHANGES = {
    "grpo": {
        **{
            "seed": 1,
            "data_seed": 1,
            "as_chat": True,
            "system_prompt": "a",
            "max_prompt_length": 2,
            "shuffle_dataset": False,
        },
        **{"prompt_column": "other", "overlong_prompts": ("skip", {"max_prompt_length": 3}), "num_generations": 3},
        **{
            "max_completion_length": 4,
            "temperature": 0.5,
            "top_p": 0.5,
            "top_k": 2,
            "min_p": 0.5,
            "repetition_penalty": 2.0,
        },
        **{
            "generation_kwargs": {"no_repeat_ngram_size": 1},
            "stop_token": "a",
            "stop_token_id": 5,
            "reward_weights": [1, 9],
        },
        **{
            "non_eos_penalty": True,
            "penalty_reward_value": (3.0, {"non_eos_penalty": True}),
            "missing_eos_penalty": 1.0,
        },
        **{
            "mask_truncated_completions": True,
            "beta": 0.5,
            "epsilon": (0.01, TWICE),
            "epsilon_high": (0.01, TWICE),
            "num_iterations": 2,
        },
        **{
            "sync_ref_model": (False, SYNC),
            "ref_model_sync_steps": (2, SYNC),
            "ref_model_mixup_alpha": (0.1, SYNC),
            "disable_dropout": False,
        },
        **{
            "learning_rate": 0.01,
            "optim": "sgd",
            "adam_beta1": 0.5,
            "adam_beta2": 0.5,
            "adam_epsilon": 0.1,
            "weight_decay": 0.5,
        },
        **{
            "max_grad_norm": 0,
            "lr_scheduler_type": "constant",
            "warmup_steps": 1,
            "loss_type": "grpo",
            "scale_rewards": "batch",
        },
        **{
            "lr_scheduler_kwargs": ({"power": 3}, {"lr_scheduler_type": "polynomial"}),
            "multi_objective_aggregation": "normalize_then_sum",
        },
        **{
            "importance_sampling_level": ("sequence", TWICE),
            "delta": (1.01, TWICE),
            "use_bias_correction_kl": (False, KL),
        },
        **{
            "top_entropy_quantile": 0.3,
            "entropy_coef": 0.5,
            "sapo_temperature_pos": (3, SAPO),
            "sapo_temperature_neg": (3, SAPO),
        },
        **{f"vespo_{name}_{side}": (0.5, VESPO) for name in ("k", "lambda") for side in ("pos", "neg")},
        **{
            "per_device_train_batch_size": 8,
            "gradient_accumulation_steps": 2,
            "prompts_per_step": 1,
            "steps_per_generation": 2,
        },
        **{
            "generation_batch_size": 24,
            "max_steps": 3,
            "bf16": True,
            "fp16": True,
            "chat_template_kwargs": ({"extra": "ab"}, {"as_chat": True}),
        },
    },
    "rloo": {
        "num_mini_batches": 2,
        "normalize_advantages": True,
        "reward_clip_range": (0, 0.5),
        "beta": 5.0,
        "epsilon_high": (0.001, {"num_iterations": 2, "learning_rate": 1e-5}),
    },
    "ppo": {
        **{
            "num_mini_batches": 2,
            "kl_estimator": "k3",
            "cliprange_value": 0.001,
            "vf_coef": 5.0,
            "gamma": 0.5,
            "lam": 0.5,
        },
        **{
            "whiten_rewards": True,
            "adap_kl_ctrl": (False, ADAPTIVE),
            "target": (1e-9, ADAPTIVE | {"max_steps": 3}),
            "horizon": (5, ADAPTIVE),
        },
    },
}
# These need tools, tied rewards or an outside sampler, and have tests of their own.
ELSEWHERE = ("dynamic_sampling", "max_tool_calling_iterations", "use_vllm", "vllm_importance_sampling")


def length(completion_ids):
    return list(map(len, completion_ids))


@functools.cache
def outcome(kind, settings):
    words = tiny.tokenizer()
    words.chat_template = "{{ extra }}" + words.chat_template
    rows = [{"prompt": prompt, "other": prompt + "g"} for prompt in tiny.PROMPTS]
    given = {
        "model": tiny.model(attention_dropout=0.3),
        "reward_funcs": [tiny.count_a, length],
        "train_dataset": rows,
        "processing_class": words,
    }
    with tempfile.TemporaryDirectory() as folder:
        trainer = tiny.trainer(kind, folder, **given, **eval(settings))
        trainer.train()
    return torch.cat([p.detach().flatten() for p in trainer.model.parameters()])


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in CHANGES for name in CHANGES[kind]])
def test_it_changes_the_weights(kind, name):
    change = CHANGES[kind][name]
    value, setting = change if isinstance(change, tuple) and isinstance(change[1], dict) else (change, {})
    assert (outcome(kind, repr(setting)) - outcome(kind, repr(setting | {name: value}))).abs().max() > 1e-6


def test_no_option_that_shapes_the_run_is_left_out():
    tried = {name for changes in CHANGES.values() for name in changes}
    for config in (covey.GRPOConfig, covey.RLOOConfig, covey.PPOConfig):
        assert {name for name in fixed_options(config()) if not name.startswith(ELSEWHERE)} <= tried
        assert all(field.metadata["help"] for field in dataclasses.fields(config))
