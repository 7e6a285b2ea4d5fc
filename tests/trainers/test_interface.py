import json
import math

import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, TrainerCallback

import covey
from covey import UsageError
from covey.run import evaluation
from covey.run.evaluation import interval, pass_at
from tests import tiny
from tests.report.runs import page_data
from tests.run.test_resume import noisy

EVERY_RUN = """
    loss grad_norm learning_rate num_tokens step_time reward reward_std frac_reward_zero_std rewards/count_a/mean
    rewards/count_a/std entropy kl completions/mean_length completions/min_length completions/max_length
    completions/mean_terminated_length completions/min_terminated_length completions/max_terminated_length
    completions/clipped_ratio clip_ratio/low_mean clip_ratio/high_mean clip_ratio/region_mean ratio/mean
    ratio/abs_log_mean sampling/sampling_logp_difference/mean sampling/sampling_logp_difference/max time/sample
    time/score time/estimate time/update tokens/computed tokens/padded tokens_per_second step epoch elapsed episode eps
    time/idle skipped_steps episodes/failed """
KL_IN_REWARD = """
    objective/kl objective/entropy objective/non_score_reward objective/rlhf_reward objective/scores policy/approxkl_avg
    policy/clipfrac_avg policy/entropy_avg loss/policy_avg val/ratio val/ratio_var val/num_eos_tokens """
METRICS = {"grpo": "", "rloo": KL_IN_REWARD, "ppo": KL_IN_REWARD + "loss/value_avg val/clipfrac_avg objective/kl_coef"}


@pytest.mark.parametrize("kind", METRICS)
def test_the_run_folder_and_the_metric_names(kind, tmp_path, said):
    trainer = tiny.trainer(kind, tmp_path, beta=0.1, hub_token="hf_secret", save_strategy="steps")
    assert (summary := trainer.train().metrics)["train_runtime"] > 0
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2] and [lines[0], lines[1] | summary] == trainer.state.log_history
    assert set(lines[0]) == set((EVERY_RUN + METRICS[kind]).split())
    assert lines[0]["tokens/computed"] < lines[0]["tokens/padded"]
    run = json.loads((tmp_path / "run.json").read_text())
    assert (run["format_version"], run["algorithm"], run["config"]["beta"]) == (1, kind, 0.1) and "torch" in run[
        "versions"
    ]
    groups = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_text().splitlines()]
    assert np.mean([row["reward"] for group in groups[:3] for row in group["completions"]]) == pytest.approx(
        lines[0]["reward"]
    )
    assert (tmp_path / "report.html").exists()
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert "3 prompts x 4 completions" in said.text and "Device: cpu" in said.text and "Path: fast" in said.text


def test_callbacks_see_the_usual_events_and_can_stop_the_run(tmp_path):
    events = []

    class Recorder(TrainerCallback):
        def __getattribute__(self, name):
            return (
                (lambda *_, **__: events.append(name[3:])) if name.startswith("on_") else super().__getattribute__(name)
            )

    class Stopper(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, model, **_):
            control.should_training_stop = "eval_reward" in metrics and model is trainer.model

    options = {
        "eval_dataset": tiny.rows(),
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "save_steps": 1,
        "max_steps": 5,
    }
    trainer = tiny.trainer("grpo", tmp_path, callbacks=[Recorder()], **options)
    trainer.add_callback(Stopper)
    trainer.train()
    expected = "init_end train_begin epoch_begin step_begin pre_optimizer_step optimizer_step"
    expected += " step_end log log evaluate save log train_end"
    assert " ".join(events) == expected


@pytest.mark.parametrize(
    ("kind", "options", "steps"),
    [
        ("grpo", {"num_train_epochs": 2}, 5),  # 14 prompts at 3 a step
        ("grpo", {"total_episodes": 25, "num_iterations": 2}, 6),
        ("rloo", {"total_episodes": 12, "num_mini_batches": 3}, 3),
        ("ppo", {"total_episodes": 13, "num_mini_batches": 3}, 2),
    ],
)
def test_run_length(kind, options, steps, tmp_path):
    assert tiny.trainer(kind, tmp_path, max_steps=-1, **options).train().global_step == steps


def test_a_batch_that_is_not_whole_groups_is_rounded_up(said):
    assert len(tiny.trainer(per_device_train_batch_size=5).sample().completions) == 8
    assert "5 completions is rounded up to 8" in said.text


def test_evaluation_scores_each_prompt_once_and_leaves_training_alone(tmp_path):
    asked = []

    def reward(prompts, completion_ids):
        asked.extend(prompts)
        return noisy(completion_ids)

    evaluated = tiny.trainer(
        "grpo",
        tmp_path / "a",
        reward_funcs=reward,
        eval_dataset=tiny.rows(),
        eval_strategy="steps",
        num_generations_eval=3,
    )
    evaluated.train()
    alone = tiny.trainer("grpo", tmp_path / "b", reward_funcs=reward)
    alone.train()
    torch.testing.assert_close(tiny.weights(evaluated.model), tiny.weights(alone.model), atol=0, rtol=0)
    asked.clear()
    metrics = evaluated.evaluate()
    assert asked == [prompt for prompt in tiny.PROMPTS for _ in range(3)]
    assert metrics["eval_reward_ci_low"] < metrics["eval_reward"] < metrics["eval_reward_ci_high"]
    assert 0 < metrics["eval_pass@1"] < metrics["eval_pass@2"] <= metrics["eval_pass@3"]


def test_an_evaluations_bar_moves_as_each_group_ends(monkeypatch):
    shown = []

    class Bar(evaluation.tqdm):
        def update(self, n=1):
            super().update(n)
            shown.append(self.n)

    monkeypatch.setattr(evaluation, "tqdm", Bar)
    monkeypatch.setattr(evaluation, "_ROWS_PER_PROCESS", 16)
    tiny.trainer(disable_tqdm=False).evaluate(tiny.rows())
    assert list(dict.fromkeys(shown)) == [1, 2, 3, 4, 5, 6, 7]


def test_pass_at_k_and_the_interval():
    passes = np.array([[1, 0, 0, 0], [0, 0, 0, 0]], dtype=bool)
    assert [pass_at(k, passes, np.zeros_like(passes)) for k in (1, 2, 4)] == [0.125, 0.25, 0.5]
    assert interval(np.arange(400) % 2.0) == pytest.approx((0.5 - 1.96 / 40, 0.5 + 1.96 / 40), abs=0.006)


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_two_models_are_compared_on_the_same_prompts(kind):
    trainer, other = (
        tiny.trainer(kind, model=tiny.model(seed=seed), eval_dataset={"short": tiny.rows()}) for seed in (0, 1)
    )
    metrics = trainer.evaluate(compare_to=other.model)
    assert metrics["eval_short_baseline_reward"] == other.evaluate()["eval_short_reward"]
    assert metrics["eval_short_gain"] == pytest.approx(
        metrics["eval_short_reward"] - metrics["eval_short_baseline_reward"]
    )
    assert trainer.evaluate(compare_to=tiny.model())["eval_short_gain_ci_high"] == 0


def test_the_best_checkpoint_is_kept_and_loaded(tmp_path):
    def peak_at_two(completion_ids, trainer_state):
        return [0.001 * score - abs(trainer_state.global_step - 2) for score in tiny.count_a(completion_ids)]

    options = {
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "save_steps": 1,
        "save_total_limit": 1,
        "max_steps": 4,
    }
    best = {"metric_for_best_model": "reward", "load_best_model_at_end": True}
    trainer = tiny.trainer("grpo", tmp_path, reward_funcs=peak_at_two, eval_dataset=tiny.rows(), **options, **best)
    trainer.train()
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    torch.testing.assert_close(
        *(tiny.weights(AutoModelForCausalLM.from_pretrained(p)) for p in (tmp_path, tmp_path / "checkpoint-2")),
        atol=0,
        rtol=0,
    )


def test_the_table_of_completions_shows_text_as_text(capsys):
    words = tiny.tokenizer("abc[]\x1b/d")
    trainer = tiny.trainer(processing_class=words, train_dataset=[{"prompt": "[/b]\x1b[c"}])
    (row,) = trainer.generate_completions()
    shown = capsys.readouterr().out
    assert row["prompt"] == "[/b]\x1b[c" and r"[/b]\x1b[c" in shown and "\x1b" not in shown


def test_push_to_hub_uploads_the_model_and_its_card_alone(tmp_path, monkeypatch):
    sent = {}

    class StandIn:
        def __init__(self, token):
            sent["token"] = token

        def create_repo(self, name, private, exist_ok):
            return huggingface_hub.RepoUrl(f"https://huggingface.co/{name}")

        def upload_folder(self, repo_id, folder_path, allow_patterns, ignore_patterns, commit_message, revision):
            names = [str(path.relative_to(folder_path)) for path in folder_path.rglob("*") if path.is_file()]
            sent.update(
                repo=repo_id,
                files=set(filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns)),
            )

    monkeypatch.setattr(huggingface_hub, "HfApi", StandIn)
    trainer = tiny.trainer(
        "rloo", tmp_path, save_strategy="steps", hub_model_id="me/tiny", hub_token="t", push_to_hub=True
    )
    trainer.train()
    assert sent.pop("repo") == "me/tiny"
    trainer.push_to_hub(dataset_name="me/prompts")
    model = {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    }
    assert sent == {"token": "t", "repo": "me/tiny", "files": {"README.md", *model}}
    card = huggingface_hub.ModelCard.load(tmp_path / "README.md")
    assert (card.data.tags, card.data.datasets) == (["covey", "rloo"], ["me/prompts"])


def test_tensorboard(tmp_path):
    trainer = tiny.trainer("grpo", tmp_path, report_to=["tensorboard"])
    trainer.train()
    events = EventAccumulator(str(next(tmp_path.rglob("events.out.*")).parent)).Reload().Scalars("train/reward")
    assert [event.value for event in events] == pytest.approx([line["reward"] for line in trainer.state.log_history])


def test_wandb_offline(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    trainer = tiny.trainer("grpo", tmp_path / "run", report_to="wandb", run_name="tiny")
    try:
        trainer.train()
        assert (wandb.run.name, wandb.run.config["num_generations"]) == ("tiny", 4)
    finally:
        wandb.finish()
        wandb.teardown()
    recorded = next(tmp_path.rglob("*.wandb")).read_bytes()
    assert b"train/reward" in recorded and repr(trainer.state.log_history[1]["reward"]).encode()[:12] in recorded


def test_metrics_and_state_are_saved_on_request(tmp_path):
    trainer = tiny.trainer("grpo", tmp_path)
    trainer.save_metrics("train", metrics := trainer.train().metrics)
    trainer.save_state()
    assert json.loads((tmp_path / "train_results.json").read_text()) == metrics
    assert json.loads((tmp_path / "trainer_state.json").read_text())["global_step"] == 2
    assert trainer.accelerator.is_main_process


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"train_dataset": [{"question": "a"}]}, "prompt_column"),
        ({"train_dataset": []}, "no rows|empty"),
        ({"reward_funcs": None}, "no reward"),
        ({"reward_funcs": [3]}, "Each reward must be"),
        ({"reward_weights": [1, 2]}, "reward_weights must have 1"),
        ({"eval_strategy": "steps"}, "eval_dataset"),
        ({"value_model": "x"}, "no critic"),
        ({"report_to": "tensorbored"}, "report_to"),
        ({"fsdp": "full_shard"}, "one process"),
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(given, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        tiny.trainer(model=str(tmp_path / "no-such-model"), **given)


def test_an_over_long_prompt_is_refused_before_the_weights_load(tmp_path):
    tiny.config(max_position_embeddings=16).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"train_dataset.*1.*20 tokens"):
        tiny.trainer(model=str(tmp_path), train_dataset=tiny.rows(["a", "b" * 20]))


def test_the_older_ppo_call(tmp_path):
    args = covey.PPOConfig(tmp_path, total_episodes=8, response_length=5, kl_coef=0.03, disable_tqdm=True)
    given = {
        "policy": tiny.model(),
        "ref_policy": tiny.model(),
        "reward_model": tiny.classifier(),
        "value_model": tiny.classifier(),
    }
    trainer = covey.PPOTrainer(
        config=args, tokenizer=tiny.tokenizer(), train_dataset=[{"input_ids": [4, 5], "lengths": 2}], **given
    )
    trainer.train()
    line = trainer.state.log_history[0]
    assert (line["episode"], line["objective/kl_coef"], line["completions/max_length"]) == (8, 0.03, 5)


def test_an_infinite_option_is_shown_as_that(tmp_path):
    tiny.trainer("grpo", tmp_path, max_grad_norm=math.inf, max_steps=1).train()
    assert json.loads((tmp_path / "run.json").read_text())["config"]["max_grad_norm"] == "Infinity"
    assert ["max_grad_norm", '"Infinity"', "1.0"] in page_data(tmp_path / "report.html")["tables"][0]["rows"]


def test_an_evaluation_after_training_reaches_the_report(tmp_path):
    trainer = tiny.trainer("grpo", tmp_path, eval_dataset=tiny.rows())
    trainer.train()
    assert "Held-out reward" not in (tmp_path / "report.html").read_text()
    trainer.evaluate()
    assert "Held-out reward" in (tmp_path / "report.html").read_text()
