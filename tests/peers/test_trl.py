"""The same model and the same completions through TRL itself."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
from safetensors.torch import load_file

from covey.config.algorithms import LOSS_TYPES
from tests import plain, tiny

pytestmark = pytest.mark.slow
PROMPTS = tiny.PROMPTS[:3]


def sometimes(completion_ids, **_):
    return [None if len(ids) % 4 == 0 else float(len(set(ids))) for ids in completion_ids]


def both(kind, folder, **options):
    import trl

    model = tiny.model()
    start = tiny.saved(folder / "model", model)
    settings = tiny.SGD | {
        "num_generations": 4,
        "per_device_train_batch_size": 12,
        "max_completion_length": 9,
        "beta": 0.1,
    }
    settings |= {
        "shuffle_dataset": False,
        "temperature": 0.9,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
    } | options
    settings["max_steps"] = settings.get("num_iterations", 1)
    rewards = [tiny.count_a, sometimes]
    ours = tiny.trainer(
        kind,
        folder / "ours",
        model=tiny.nudged(model),
        ref_model=copy.deepcopy(model),
        reward_funcs=rewards,
        **settings,
    )
    before, rollouts = copy.deepcopy(ours.model), ours.sample(PROMPTS)
    ours.update(rollouts)

    args = getattr(trl, f"{kind.upper()}Config")(
        str(folder / "theirs"), use_cpu=True, gradient_checkpointing=False, disable_tqdm=True, **settings
    )
    theirs = getattr(trl, f"{kind.upper()}Trainer")(
        start, rewards, args, datasets.Dataset.from_list(tiny.rows(PROMPTS))
    )
    theirs.model.load_state_dict(before.state_dict())  # its reference stays the saved model
    ids = [row.ids for row in rollouts.completions]
    theirs._generate_single_turn = lambda *_: (ids, None, None) if kind == "grpo" else ids
    theirs.train()
    plain.assert_same_update(before, ours.model, theirs.model, 1e-4)
    if settings["max_steps"] > 1:  # a loop by hand logs once per rollout
        return
    shared = (
        "reward",
        "reward_std",
        "frac_reward_zero_std",
        "rewards/sometimes/mean",
        "rewards/sometimes/std",
        "entropy",
        "num_tokens",
    )
    shared += ("completions/mean_length", "completions/clipped_ratio", "completions/max_terminated_length", "grad_norm")
    for name in (*shared, "loss", "kl") if kind == "grpo" else ("rewards/count_a/mean", "grad_norm", "kl", "entropy"):
        assert ours.state.log_history[0][name] == pytest.approx(
            theirs.state.log_history[0][name], rel=1e-3, abs=1e-5
        ), name


@pytest.mark.parametrize("iterations", [1, 3], ids=["on policy", "off policy"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_each_grpo_loss(loss_type, iterations, tmp_path):
    both("grpo", tmp_path, loss_type=loss_type, num_iterations=iterations)


@pytest.mark.parametrize(
    "options",
    [
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.02},
        {"delta": 1.05, "epsilon": 0.03, "epsilon_high": 0.1},
        {"scale_rewards": "batch", "reward_weights": [2.0, 0.5]},
        {"scale_rewards": "none", "use_bias_correction_kl": False},
        {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [2.0, 0.5]},
        {"mask_truncated_completions": True},
        {"top_entropy_quantile": 0.4, "entropy_coef": 0.1},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3},
        {"sync_ref_model": True, "ref_model_sync_steps": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_grpo_options(options, tmp_path):
    both("grpo", tmp_path, num_iterations=2, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_iterations": 3, "learning_rate": 0.005}, {"normalize_advantages": True, "reward_clip_range": (1, 4)}],
    ids=str,
)
def test_rloo(options, tmp_path):
    both("rloo", tmp_path, **options)


@pytest.fixture(scope="module")
def old_trl(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("ppo"), Path(__file__).parents[2]
    environment = os.environ | {"PYTHONPATH": str(root / ".peers/trl-1.9")}
    done = subprocess.run(
        [sys.executable, "-m", "tests.peers.old_ppo", folder], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


@pytest.mark.parametrize("case", ["plain", "whitened"])
def test_ppo_against_trl_1_9(old_trl, case):
    from tests.peers.old_ppo import CASES, SETTINGS, models

    theirs = json.loads((old_trl / f"{case}.json").read_text())
    given, found = (
        models(),
        {"prompt_ids": theirs["prompts"], "completion_ids": theirs["completions"], "logprobs": None},
    )
    before = copy.deepcopy(given)
    trainer = tiny.trainer(
        "ppo",
        reward_funcs=None,
        rollout_func=lambda *_: found,
        num_generations=1,
        stop_token_id=11,
        max_completion_length=5,
        **given,
        **SETTINGS,
        **CASES[case],
    )
    (first, *_), metrics = tiny.watched_update(trainer, trainer.sample(["a"] * 8))
    torch.testing.assert_close(first.experience.advantages, torch.tensor(theirs["advantages"]), atol=1e-4, rtol=0)
    for name in (
        "loss/policy_avg",
        "loss/value_avg",
        "objective/kl",
        "objective/rlhf_reward",
        "policy/clipfrac_avg",
        "policy/approxkl_avg",
        "val/clipfrac_avg",
        "val/ratio",
        "objective/entropy",
    ):
        assert metrics[name] == pytest.approx(theirs["metrics"][name], rel=1e-3, abs=1e-5), name
    for name in ("model", "value_model"):
        plain.assert_same_update(before[name], given[name], load_file(old_trl / f"{case}-{name}.safetensors"), 1e-4)
