"""What scripts written for TRL override, call and read."""

import json
import logging
import math
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers

import covey
from covey import GRPOConfig, UsageError
from tests import tiny


def subclass(body, folder=None, bases=(), **options):
    with mock.patch.object(covey, "GRPOTrainer", type("Mine", (*bases, covey.GRPOTrainer), body)):
        return tiny.sgd_trainer("grpo", folder, **options)


@pytest.mark.parametrize(
    ("method", "advice"),
    [("compute_loss", "objective="), ("create_optimizer", "optimizers="), ("_save_checkpoint", "on_save")],
)
def test_an_override_that_would_never_be_called_is_refused(method, advice):
    body = {method: lambda self: None}
    for own, bases in ((body, ()), ({}, (type("Mixin", (), body),))):
        with pytest.raises(UsageError, match=f"{method}: .*{advice}"):
            subclass(own, bases=bases)
    with pytest.raises(AttributeError, match=advice):
        getattr(tiny.trainer(), method)


def test_a_method_of_such_a_name_that_the_subclass_calls_itself_is_its_own():
    body = {"training_step": lambda self: self.update(self.sample()), "fit": lambda self: self.training_step()}
    assert "loss" in subclass(body).fit()


@pytest.mark.parametrize("method", ["sample", "score", "update", "log", "evaluate", "save_model"])
def test_an_override_of_coveys_own_methods_is_called_and_changes_nothing_else(method, tmp_path):
    def override(self, *args, **kwargs):
        calls.append(self.state.global_step)
        return getattr(super(type(self), self), method)(*args, **kwargs)

    calls = []
    options = {"eval_dataset": tiny.rows("a"), "eval_strategy": "steps", "save_strategy": "steps"}
    mine, plain = (subclass(body, tmp_path / str(len(body)), **options) for body in ({method: override}, {}))
    mine.train()
    plain.train()
    assert calls == {"log": [1, 1, 2, 2, 2], "evaluate": [1, 2], "save_model": [2]}.get(method, [0, 1])
    torch.testing.assert_close(tiny.weights(mine.model), tiny.weights(plain.model), atol=0, rtol=0)


def test_a_mention_of_its_name_does_not_pass_an_override():
    with pytest.raises(UsageError, match="compute_loss"):
        subclass({"compute_loss": lambda self: 0, "debug": lambda self: self.compute_loss()})


def test_an_evaluate_with_transformers_signature():
    def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="test"):
        return super(type(self), self).evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    assert "test_reward" in subclass({"evaluate": evaluate}).evaluate(tiny.rows("a"))


@pytest.mark.parametrize("body", [{"log": []}, {"log": lambda self, message: None}, {"_metrics": {"mine": [1]}}])
def test_a_subclasss_own_things_under_trls_names_lose_no_log(body, tmp_path):
    rewards = []
    trainer = subclass(body, tmp_path, callbacks=[tiny.on("on_log", lambda logs, **_: rewards.append(logs["reward"]))])
    trainer.args.device = "mine"
    trainer.train()
    assert [line["reward"] for line in trainer.state.log_history] == rewards[:2] and len(rewards) == 3


def test_what_an_overridden_score_and_log_return_is_what_counts(tmp_path):
    def log(self, logs, start_time=None):
        super(type(self), self).log(logs | {"mine": 1}, start_time)

    trainer = subclass({"score": lambda self, rollouts: [7.0] * 12, "log": log}, tmp_path)
    trainer.train()
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(line["reward"], line["mine"]) for line in lines] == [(7, 1), (7, 1)]


def test_the_history_ends_with_the_summary_and_the_last_steps_metrics(tmp_path):
    heard = []
    trainer = tiny.trainer("grpo", tmp_path, callbacks=[tiny.on("on_log", lambda logs, **_: heard.append(logs))])
    result = trainer.train()
    first, last = trainer.state.log_history
    assert last["train_loss"] == result.training_loss == pytest.approx((first["loss"] + last["loss"]) / 2)
    assert heard[-1] == result.metrics and len(heard) == 3

    silent = tiny.trainer("grpo", tmp_path, logging_strategy="no")
    silent.train()
    (only,) = silent.state.log_history
    assert only["reward"] == pytest.approx((first["reward"] + last["reward"]) / 2) and "train_runtime" in only


def test_a_scripts_own_numbers_reach_the_logs(tmp_path):
    def reward(completion_ids):
        trainer._metrics["train"]["mine"] += [1, 2]
        return tiny.count_a(completion_ids)

    trainer = tiny.trainer("grpo", tmp_path, reward_funcs=reward, max_steps=1)
    trainer.train()
    trainer.log({"accuracy": torch.tensor(0.25), "note": "text"})
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert (lines[0]["mine"], lines[1]["accuracy"], lines[1]["step"]) == (1.5, 0.25, 1)


def test_transformers_reads_a_checkpoints_state_and_its_stock_callbacks_run(tmp_path, capsys):
    stock = [transformers.ProgressCallback, transformers.PrinterCallback]
    trainer = tiny.trainer("grpo", tmp_path, save_strategy="steps", callbacks=stock)
    assert type(trainer.pop_callback(stock[1])) is stock[1] and trainer.pop_callback(stock[1]) is None
    trainer.train()
    state = transformers.TrainerState.load_from_json(tmp_path / "checkpoint-2/trainer_state.json")
    assert [line["step"] for line in state.log_history] == [1, 2] and capsys.readouterr().out.count("'train_loss'") == 1


def test_a_callback_can_end_an_epoch(tmp_path):
    end = tiny.on("on_step_end", lambda control, **_: setattr(control, "should_epoch_stop", True))
    trainer = tiny.trainer("grpo", tmp_path, max_steps=-1, num_train_epochs=2, shuffle_dataset=False, callbacks=[end])
    assert trainer.train().global_step == 2
    groups = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_text().splitlines()]
    assert [group["prompt"] for group in groups] == tiny.PROMPTS[:3] * 2


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("grpo", {"beta": 0.5, "entropy_coef": 0.1}),
        ("rloo", {"objective": lambda logprobs, advantages: -logprobs * advantages}),
        ("ppo", {"num_ppo_epochs": 1, "adap_kl_ctrl": True, "horizon": 10}),
    ],
)
def test_eval_loss_is_the_loss_of_a_step_on_those_completions(kind, options):
    def canned(prompts, trainer):
        answers = [[4 + row % 5] * (1 + row % 3) + [0] for row in range(len(prompts))]
        return {"prompt_ids": [[5, 6]] * len(prompts), "completion_ids": answers, "logprobs": None}

    trainer = tiny.trainer(kind, rollout_func=canned, ref_model=tiny.model(seed=1), **options)
    held_out = trainer.evaluate(tiny.rows("abc"))["eval_loss"]
    assert held_out == pytest.approx(trainer.update(trainer.sample(list("abc")))["loss"], abs=1e-5) != 0


def test_an_evaluation_never_reaches_a_users_estimator():
    assert "eval_loss" not in tiny.trainer(advantage_estimator=lambda rewards: 1 / 0).evaluate(tiny.rows("a"))


@pytest.mark.parametrize("way", ["generate", "sample"])
def test_a_rollout_func_samples_the_present_policy(way, tmp_path):
    def rollout(prompts, trainer):
        ids = trainer.processing_class.encode(prompts[0])
        if way == "generate":
            whole = trainer.model.generate(torch.tensor([ids]), generation_config=trainer.generation_config)
            answer = whole[0, len(ids) :].tolist()
        else:
            (answer,) = (row.ids for row in trainer.sample(prompts[0], num_generations=1).completions)
        assert answer == trainer.model(torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1].argmax(-1).tolist()
        answers.append(answer)
        return {"prompt_ids": [ids] * 12, "completion_ids": [[4] * (i % 4) + [0] for i in range(12)], "logprobs": None}

    answers, model = [], tiny.model()
    model.generation_config.repetition_penalty = 5.0
    options = {"train_dataset": tiny.rows(["cabbage"]), "top_k": 1, "learning_rate": 0.05}
    tiny.trainer("grpo", tmp_path, model=model, rollout_func=rollout, **options).train()
    assert answers[0] != answers[1]


def test_samples_inside_a_rollout_func_are_fresh_each_time_and_repeat_from_the_seed():
    def rollout(prompts, trainer):
        rows = [trainer.sample("ab", num_generations=1).completions[0].ids for _ in prompts]
        return {"prompt_ids": [[4, 5]] * len(rows), "completion_ids": rows, "logprobs": None}

    def draws():
        trainer = tiny.trainer(rollout_func=rollout, max_completion_length=30, temperature=5.0)
        return [tuple(row.ids) for _ in range(2) for row in trainer.sample("ab").completions]

    assert draws() == draws() and len(set(draws())) > 6


@pytest.mark.parametrize("one", ["cab", {"prompt": "cab"}, [{"role": "user", "content": "cab"}]])
def test_one_prompt_needs_no_list(one):
    (group,) = tiny.trainer().sample(one).groups
    assert "cab" in str(group.prompt.content)


@pytest.mark.parametrize(("options", "rows"), [({}, 24), ({"log_unique_prompts": True}, 6)])
def test_wandb_gets_the_table_of_completions(options, rows, tmp_path, monkeypatch, capsys):
    import wandb

    def reward(completion_ids, log_extra):
        log_extra("note", [[1], "text"] * 12)
        return tiny.count_a(completion_ids)

    monkeypatch.setattr(wandb, "log", mock.Mock())
    tracker = type("WandbCallback", (transformers.TrainerCallback,), {})()
    options |= {"log_completions": True, "num_completions_to_print": 0, "prompts_per_step": 6, "max_steps": 1}
    tiny.trainer("grpo", tmp_path, reward_funcs=reward, callbacks=[tracker], **options).train()
    table = wandb.log.call_args.args[0]["completions"]
    assert table.columns == ["step", "prompt", "completion", "reward", "note", "advantage"] and len(table.data) == rows
    assert all(row[3] >= row[2].count("a") for row in table.data) and not capsys.readouterr().out


@pytest.mark.parametrize(
    ("strategy", "places"),
    [
        ("end", [None]),
        ("every_save", [None] * 3),
        ("all_checkpoints", [None, "checkpoint-1", None, "checkpoint-2", None]),
    ],
)
def test_hub_strategy(strategy, places, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "HfApi", api := mock.MagicMock())
    trainer = tiny.trainer(
        "grpo", tmp_path, save_strategy="steps", save_steps=1, push_to_hub=True, hub_strategy=strategy
    )
    trainer.hub_model_id = "me/mine"
    trainer.train()
    assert [call.kwargs.get("path_in_repo") for call in api().upload_folder.call_args_list] == places
    assert api().create_repo.call_args.args == ("me/mine",)


def test_values_that_mean_off(tmp_path):
    model = tiny.model(max_position_embeddings=12)
    options = {"max_completion_length": None, "save_strategy": "steps", "save_steps": 0, "stop_token_id": 1}
    trainer = tiny.trainer("grpo", tmp_path, model=model, **options)
    trainer.train()
    assert max(len(row.ids) for row in trainer.sample("ab", num_generations=16).completions) == 10
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


def test_save_only_model_leaves_the_state_out(tmp_path):
    tiny.trainer("grpo", tmp_path, save_strategy="steps", save_only_model=True).train()
    assert [path.name for path in tmp_path.glob("checkpoint-2/*.safetensors")] == ["model.safetensors"]


def test_logging_dir_is_tensorboards(tmp_path):
    trainer = tiny.trainer("grpo", tmp_path / "run", logging_dir=tmp_path / "board")
    trainer.args.report_to = "tensorboard"
    trainer.train()
    assert [path.parent.name for path in tmp_path.rglob("events.out.*")] == ["board"]


def test_the_trainers_attributes_are_those_in_use(tmp_path):
    judge = tiny.classifier()
    trainer = tiny.trainer("grpo", tmp_path, reward_funcs=[tiny.count_a, judge], beta=0.1, lr_scheduler_type="constant")
    trainer.train()
    assert trainer.reward_funcs == [tiny.count_a, judge] and trainer.reward_func_names == ["count_a", "reward_model"]
    assert trainer.optimizer.state and trainer.lr_scheduler.get_last_lr() == trainer.get_learning_rates() == [1e-3] * 2
    torch.testing.assert_close(tiny.weights(trainer.ref_model), tiny.weights(tiny.model()))
    assert trainer.get_num_trainable_parameters() == tiny.model().num_parameters()


def test_the_config_describes_its_process():
    args = GRPOConfig(use_cpu=True, log_level="info", warmup_ratio=0.25)
    with args.main_process_first():
        found = args.device.type, args.n_gpu, args.local_rank, args.get_process_log_level(), args.get_warmup_steps(10)
    assert found == ("cpu", 0, -1, logging.INFO, math.ceil(2.5)) and args.do_train is False


def test_a_config_subclass_with_an_init_of_its_own():
    class Mine(GRPOConfig):
        def __init__(self, difficulty=1, **options):
            super().__init__(**options)
            self.difficulty = difficulty

    for args in (Mine(difficulty=3, rloo_k=4), Mine(3, num_generations=4)):
        assert (args.difficulty, args.num_generations, args.output_dir) == (3, 4, "trainer_output")


def test_an_option_that_is_not_followed_says_so(said):
    GRPOConfig(dataloader_drop_last=False, save_safetensors=True).dataloader_drop_last = True
    (warning,) = (record.message for record in said.records if record.levelname == "WARNING")
    assert warning.startswith("dataloader_drop_last=True is not followed")


@pytest.mark.parametrize("name", ["packing", "dataset_text_field", "difficulty"])
def test_an_option_that_is_no_slip_gets_no_suggestion(name):
    with pytest.raises(UsageError, match=rf"unknown option {name}\.$"):
        GRPOConfig(**{name: 1})
