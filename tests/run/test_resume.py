import errno
import json
import pickle
import random
import shutil
from pathlib import Path

import datasets
import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback

from covey import RewardError, TrainingError, UsageError
from covey.checkpoint_names import checkpoints_in
from covey.run import checkpoints, files
from tests import tiny
from tests.run.released import STORED, StopAt


def noisy(completion_ids, **_):
    return [score + random.random() for score in tiny.count_a(completion_ids)]


def often_tied(completion_ids, **_):
    return [float(ids[0] == 4) for ids in completion_ids]


def user_optimizer():
    optimizer = torch.optim.RMSprop((model := tiny.model()).parameters(), 1e-3, momentum=0.5)
    return {"model": model, "optimizers": (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8))}


CASES = {
    "grpo": dict,
    "grpo inside a rollout, synced": lambda: {
        "steps_per_generation": 2,
        "num_iterations": 2,
        "beta": 0.1,
        "sync_ref_model": True,
        "ref_model_sync_steps": 2,
    },
    "grpo lora with dropout": lambda: {
        "peft_config": LoraConfig(lora_dropout=0.3),
        "disable_dropout": False,
        "beta": 0.1,
    },
    "grpo streamed": lambda: {
        "train_dataset": datasets.Dataset.from_list(tiny.rows()).to_iterable_dataset(),
        "warmup_steps": 4,
    },
    "grpo at an epoch's edge": lambda: {"train_dataset": tiny.rows(tiny.PROMPTS[:3]), "reward_funcs": noisy},
    "grpo dynamic": lambda: {"dynamic_sampling": True, "reward_funcs": often_tied},
    "grpo bf16 weights": lambda: {"model": tiny.model().bfloat16()},
    "grpo evaluated": lambda: {
        "eval_dataset": tiny.rows(),
        "eval_strategy": "steps",
        "eval_steps": 2,
        "eval_on_start": True,
    },
    "grpo 8-bit": lambda: {"optim": "adamw_8bit", "model": tiny.model(intermediate_size=256)},
    "rloo": lambda: {"num_mini_batches": 2},
    "ppo adaptive": lambda: {"adap_kl_ctrl": True, "horizon": 50, "num_mini_batches": 2, "peft_config": LoraConfig()},
    "ppo with a critic": lambda: {"value_model": tiny.classifier(), "num_ppo_epochs": 2},
    "ppo with the user's optimizer": user_optimizer,
}


def logs(folder):
    lines = [
        [json.loads(line) for line in (folder / name).read_text().splitlines()]
        for name in ("metrics.jsonl", "completions.jsonl")
    ]
    return tiny.timeless(lines[0]), lines[1]


def assert_identical(a, b):
    torch.testing.assert_close(*(tiny.weights(x._run.engine.network) for x in (a, b)), atol=0, rtol=0)
    assert logs(Path(a.args.output_dir)) == logs(Path(b.args.output_dir))
    assert tiny.timeless(a.state.log_history) == tiny.timeless(b.state.log_history)


@pytest.mark.parametrize("case", CASES)
def test_six_steps_equal_three_and_three(case, tmp_path):
    def run(name, resume=None, **more):
        trainer = tiny.trainer(case.split()[0], tmp_path / name, max_steps=6, logging_steps=2, **CASES[case](), **more)
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    whole = run("whole")
    assert run("parts", callbacks=[StopAt(3)]).state.global_step == 3
    assert_identical(whole, run("parts", True))


@pytest.fixture
def finished(tmp_path):
    return again(tmp_path / "run", None)


def again(folder, resume=True, **options):
    trainer = tiny.trainer(
        "grpo", folder, **{"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "beta": 0.1} | options
    )
    trainer.train(resume)
    return trainer


def test_resuming_an_older_checkpoint_keeps_what_came_after(finished, tmp_path):
    folder, before = tmp_path / "run", logs(tmp_path / "run")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    again(folder, str(folder / "checkpoint-2"))
    assert logs(folder) == before and (folder / "previous-1/checkpoint-4").is_dir()
    elsewhere = again(tmp_path / "other", folder / "checkpoint-2")
    assert logs(tmp_path / "other")[0] == before[0]
    torch.testing.assert_close(tiny.weights(elsewhere.model), tiny.weights(finished.model), atol=0, rtol=0)


def test_a_checkpoint_is_a_model_and_holds_no_pickle(finished, tmp_path, monkeypatch):
    for folder in (tmp_path / "run/checkpoint-4", tmp_path / "run"):
        torch.testing.assert_close(
            tiny.weights(AutoModelForCausalLM.from_pretrained(folder)), tiny.weights(finished.model), atol=0, rtol=0
        )
    assert {path.suffix for path in (tmp_path / "run/checkpoint-4").iterdir()} == {".json", ".safetensors", ".jinja"}
    for module, name in ((torch, "load"), (pickle, "load"), (pickle, "loads")):
        monkeypatch.delattr(module, name)
    assert again(tmp_path / "run", max_steps=5).state.global_step == 5


def test_a_saved_adapter_loads_and_trains_on(tmp_path):
    base = tiny.saved(tmp_path / "base")
    trainer = tiny.trainer("grpo", tmp_path / "run", model=base, peft_config=LoraConfig(), save_strategy="steps")
    trainer.train()
    loaded = PeftModel.from_pretrained(tiny.model(), tmp_path / "run")
    torch.testing.assert_close(tiny.weights(loaded), tiny.weights(trainer.model))
    later = tiny.trainer(model=str(tmp_path / "run"), processing_class=None, beta=0.1)
    torch.testing.assert_close(tiny.weights(later.model), tiny.weights(trainer.model))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 42 and is 1"),
        ({"per_device_train_batch_size": 8}, "per_device_train_batch_size was 12"),
        ({"train_dataset": tiny.rows(["a", "b"])}, "train_dataset"),
        ({"peft_config": LoraConfig()}, "other weights"),
        ({"model": tiny.model(seed=3)}, "reference"),
    ],
)
def test_a_changed_setting_is_named(finished, tmp_path, change, named):
    with pytest.raises(UsageError, match=named):
        again(tmp_path / "run", **change)


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "model.safetensors is missing or has changed.*checkpoint-2"),
        ("covey_state-00000.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        ("checkpoint.json", lambda data: data[:20], "cannot be read"),
        ("checkpoint.json", lambda data: b'{"format_version": 3}', "newer Covey"),
    ],
)
def test_damage_and_newer_formats_are_refused(finished, tmp_path, name, harm, message):
    path = tmp_path / "run/checkpoint-4" / name
    path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(UsageError, match=message):
        again(tmp_path / "run")


def test_an_unfinished_run_or_the_starting_model_is_not_moved_unasked(finished, tmp_path):
    with pytest.raises(UsageError, match="starts from"):
        again(tmp_path / "run", None, model=str(tmp_path / "run/checkpoint-2"))
    again(tmp_path / "cut", None, callbacks=[StopAt(1)])
    with pytest.raises(UsageError, match="an unfinished run"):
        again(tmp_path / "cut", None)
    again(tmp_path / "cut", None, overwrite_output_dir=True)
    assert (tmp_path / "cut/previous-1/checkpoint-1").exists()


def test_a_new_run_does_not_overwrite_another(finished, tmp_path, said):
    folder, before = tmp_path / "run", logs(tmp_path / "run")
    again(folder, None, seed=7)
    assert "was moved to" in said.text
    assert logs(folder / "previous-1") == before != logs(folder)
    assert (folder / "previous-1/model.safetensors").exists() and (folder / "previous-1/checkpoint-4").exists()
    with pytest.raises(UsageError, match="no checkpoint"):
        again(tmp_path / "typo")


def test_two_runs_cannot_share_a_folder(tmp_path):
    class Intruder(TrainerCallback):
        def on_train_begin(self, *_, **__):
            again(tmp_path, None)

    with pytest.raises(UsageError, match="Another run"):
        again(tmp_path, None, callbacks=[Intruder()])


def test_a_reward_that_raises_saves_first(tmp_path, said):
    def flaky(trainer_state, **given):
        if trainer_state.global_step == 3:
            random.random()
            raise ConnectionError("the judge is down")
        return noisy(**given)

    flaky.__name__ = "noisy"
    with pytest.raises(RewardError, match="the judge is down"):
        again(tmp_path / "parts", None, reward_funcs=flaky)
    assert "checkpoint-3. To go on" in said.text
    assert_identical(again(tmp_path / "parts", reward_funcs=noisy), again(tmp_path / "whole", None, reward_funcs=noisy))


def test_old_checkpoints_go_only_after_the_new_one_is_safe(tmp_path, monkeypatch):
    def full_at_step_four(path):
        if "checkpoint-4" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(files, "sync", full_at_step_four)
        with pytest.raises(TrainingError, match="No space"):
            again(tmp_path, None, save_total_limit=1)
    assert [path.name for path in tmp_path.glob("*checkpoint*")] == ["checkpoint-2"]
    again(tmp_path, save_total_limit=1)
    assert [path.name for path in tmp_path.glob("*checkpoint*")] == ["checkpoint-4"]


def test_the_first_released_format_resumes(tmp_path):
    """It was stopped inside a rollout, with a synced reference. Its last step needs no sampling."""
    shutil.copytree(STORED / "run", tmp_path / "run")
    options = {"num_iterations": 2, "beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 2}
    trainer = tiny.trainer("grpo", tmp_path / "run", model=str(STORED / "start"), **options)
    trainer.train(True)
    expected = load_file(STORED / "after-step-2.safetensors")
    torch.testing.assert_close(tiny.weights(trainer.model), expected, atol=1e-6, rtol=0)
    assert [line["step"] for line in logs(tmp_path / "run")[0]] == [1, 2]
    assert checkpoints.read_state(STORED / "run/checkpoint-1")["progress"]["steps"]


def test_resuming_before_the_first_log_keeps_the_checkpoint_where_it_is(tmp_path):
    again(tmp_path, None, logging_steps=10, callbacks=[StopAt(1)])
    again(tmp_path, logging_steps=10)
    assert [path.name for path in checkpoints_in(tmp_path)] == [f"checkpoint-{n}" for n in (1, 2, 4)]


def test_a_reward_that_fails_at_once_leaves_the_folder_free(tmp_path):
    with pytest.raises(RewardError):
        again(tmp_path, None, reward_funcs=lambda: 1 / 0)
    assert again(tmp_path, None).state.global_step == 4


def test_the_written_schema_names_all_that_a_checkpoint_holds(tmp_path):
    options = {"num_iterations": 2, "sync_ref_model": True, "callbacks": [StopAt(1)]}
    again(tmp_path, None, **options)
    page = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
    state = checkpoints.read_state(tmp_path / "checkpoint-1")
    parts = (
        state,
        state["identity"],
        state["identity"]["plan"],
        state["trainer_state"],
        state["progress"],
        state["stream"],
    )
    names = {name for part in parts for name in part}
    for name in checkpoints.SavedTensors(tmp_path / "checkpoint-1", rank=None):
        kind = name.partition("/")[0]
        names.add(
            {"weights": "weights/NAME", "optimizer": "optimizer/KEY/NAME", "reference": "reference/NAME"}.get(
                kind, name
            )
        )
    assert {"rollout/branches", "reference/NAME"} < names
    assert [name for name in names if f"`{name}`" not in page] == []
    assert checkpoints.version_of(tmp_path / "checkpoint-1") == 2 and "writes version 2" in page
