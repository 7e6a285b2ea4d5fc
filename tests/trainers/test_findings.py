"""Each finding fires on a real run built to show it, and none on a healthy one."""

import random

import pytest

from covey.report.findings import diagnose
from covey.report.findings.history import History
from tests import plain, tiny


def constant(prompts):
    return [1.0] * len(prompts)


def by_prompt_alone(prompts):
    return [float(len(prompt)) for prompt in prompts]


def soured(prompts, trainer_state):
    return [random.random() + 9 * (trainer_state.global_step < 13) for _ in prompts]


def lottery(prompts):
    return [random.random() for _ in prompts]


def finished_with_a(completion_ids):
    return [min(ids.count(4), 2) / 2 * (ids[-1] == tiny.EOS) for ids in completion_ids]


def opposed(completions, held_out):
    return [text.count("a") * (-1 if out else 1) for text, out in zip(completions, held_out, strict=True)]


def stale(prompts, trainer):
    model, ids = tiny.model(seed=9), [[random.randrange(12) for _ in range(4)] for _ in prompts]
    return {
        "prompt_ids": [[4]] * len(ids),
        "completion_ids": ids,
        "logprobs": [plain.logprobs(model, [4], c).tolist() for c in ids],
    }


def split(held_out):
    return [{"prompt": prompt, "held_out": held_out} for prompt in tiny.PROMPTS * 3]


RUNS = {
    "groups_tie": {"reward_funcs": by_prompt_alone},
    "reward_constant": {"reward_funcs": constant},
    "one_reward_constant": {"reward_funcs": [constant, tiny.count_a]},
    "reward_fell": {"reward_funcs": soured, "save_strategy": "steps", "save_steps": 5},
    "completions_cut_off": {"max_completion_length": 2, "mask_truncated_completions": True, "learning_rate": 1e-5},
    "entropy_collapsed": {"reward_funcs": lottery, "entropy_coef": -5.0, "learning_rate": 0.02, "max_steps": 40},
    "kl_runaway": {
        "reward_funcs": lottery,
        "beta": 1e-6,
        "entropy_coef": -5.0,
        "learning_rate": 0.02,
        "temperature": 0.4,
    },
    "ratio_far_from_one": {"num_iterations": 4, "learning_rate": 0.2},
    "sampler_mismatch": {"rollout_func": stale},
    "held_out_falls": {
        "reward_funcs": opposed,
        "train_dataset": split(False),
        "eval_dataset": split(True),
        "eval_strategy": "steps",
        "eval_steps": 4,
    },
}


def findings(folder, kind="grpo", **options):
    trainer = tiny.trainer(kind, folder, **{"max_steps": 24, "learning_rate": 3e-3} | options)
    trainer.train()
    history = trainer.state.log_history
    earlier = (History(history[:end]) for end in range(len(history), 0, -1))
    return {found.key: found for each in earlier for found in diagnose(each, vars(trainer.args))}


@pytest.mark.parametrize("key", RUNS)
def test_a_finding_fires_in_the_terminal(key, tmp_path, said):
    found = findings(tmp_path, **RUNS[key])[key]
    assert said.text.count(found.message) == 1
    if key == "reward_fell":
        assert "began after step 13. Go back to checkpoint-10," in said.text
    if key == "reward_constant":
        assert "As a result: Most groups tie" in said.text and "num_generations" not in said.text


@pytest.mark.parametrize("kind", ["grpo", "rloo", "ppo"])
def test_none_fires_on_a_healthy_run(kind, tmp_path):
    options = {
        "eval_dataset": tiny.rows(),
        "eval_strategy": "steps",
        "eval_steps": 6,
        "beta": 0.01,
        "learning_rate": 1e-3,
    }
    assert not findings(
        tmp_path,
        kind,
        reward_funcs=finished_with_a,
        max_completion_length=20,
        per_device_train_batch_size=32,
        **options,
    )


@pytest.mark.parametrize("is_another_reward", [False, True])
def test_lower_scores_from_another_reward_are_no_fall_even_with_no_run_folder(is_another_reward, said):
    trainer = tiny.trainer(reward_funcs=soured, max_steps=20, max_completion_length=2)
    for step in range(20):
        if step == 13 and is_another_reward:
            trainer.reward_funcs = [lottery]
        trainer.update(trainer.sample())
    assert ("Reward has fallen" in said.text) != is_another_reward


def test_a_damaged_description_costs_the_report_and_not_the_run(tmp_path, said):
    def damaging(prompts):
        (tmp_path / "run.json").write_text("{")
        return lottery(prompts)

    assert tiny.trainer(folder=tmp_path, reward_funcs=damaging).train().global_step == 2
    assert "training goes on" in said.text
