"""Files that Covey did not write are never lost, and a folder never mixes two models."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, GenerationConfig

from covey import TrainingError, UsageError
from covey.cli import main
from covey.run import checkpoints, files
from tests import tiny

IDS = torch.tensor([[4, 5, 6, 7]])


def saving(folder, **options):
    usual = {"save_strategy": "steps", "save_steps": 1, "lr_scheduler_type": "constant"}
    return tiny.trainer("grpo", folder, **usual | options)


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@torch.no_grad()
def assert_loads_as(folder, model):
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder)(IDS).logits, model(input_ids=IDS).logits)


def test_a_users_files_under_each_of_coveys_names_are_kept(tmp_path, said):
    written = "README.md config.json report.html run.json metrics.jsonl completions.jsonl tokenizer.json checkpoint-1"
    written += " trainer_state.json train_results.json all_results.json"
    spared = ("vocab.txt", "embeddings.safetensors", "notes.txt")
    for name in (*written.split(), *spared):
        (tmp_path / name).write_text(json.dumps({"mine": name, "step": 0}) + "\n")
    mine = contents(tmp_path)
    trainer = saving(tmp_path, overwrite_output_dir=True)
    trainer.save_metrics("train", trainer.train().metrics)
    trainer.save_state()
    trainer.create_model_card()
    assert mine <= contents(tmp_path) and all((tmp_path / name).exists() for name in spared)
    assert "README.md, which Covey had not written" in said.text
    assert_loads_as(tmp_path, trainer.model)


def test_coveys_own_files_are_replaced_until_the_user_edits_one(tmp_path):
    trainer = saving(tmp_path)
    trainer.train()
    for _ in range(2):
        trainer.update(trainer.sample())
        trainer.save_model()
        trainer.create_model_card()
    assert not list(tmp_path.glob("previous-*"))
    assert_loads_as(tmp_path, trainer.model)
    (tmp_path / "README.md").write_text("My own words.")
    trainer.create_model_card()
    assert (tmp_path / "previous-1/README.md").read_text() == "My own words."


def test_a_tokenizer_that_the_script_saved_there_too_is_left_alone(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    saving(tmp_path).train()
    assert not list(tmp_path.glob("previous-*"))


@pytest.mark.parametrize(
    ("by", "first"),
    [("covey", "full"), ("covey", "adapter"), ("user", "full"), ("user", "shards"), ("user", "adapter")],
)
@pytest.mark.parametrize("second", ["full", "adapter"])
def test_a_folder_loads_as_the_model_that_was_saved_last(first, second, by, tmp_path):
    base, out = tiny.saved(tmp_path / "base"), tmp_path / "out"

    def trained(kind, seed):
        adapter = {"peft_config": LoraConfig(init_lora_weights=False)} if kind == "adapter" else {}
        trainer = tiny.trainer(model=base, seed=seed, **adapter)
        trainer.update(trainer.sample())
        return trainer

    earlier = trained(first, seed=1)
    if by == "covey":
        earlier.save_model(out)
    else:
        earlier.model.save_pretrained(out, **{"max_shard_size": "20KB"} if first == "shards" else {})
    before = contents(out)
    (later := trained(second, seed=2)).save_model(out)
    assert_loads_as(out, later.model)
    assert len(list(out.glob("*.safetensors*"))) == 1
    assert before <= contents(out) if by == "user" else not list(out.glob("previous-*"))


def test_an_adapter_never_takes_the_place_of_its_base(tmp_path):
    base = tiny.saved(tmp_path / "base")
    trainer = saving(base, model=base, peft_config=LoraConfig(init_lora_weights=False), overwrite_output_dir=True)
    with pytest.raises(UsageError, match="the adapter needs"):
        trainer.train()
    trainer.save_model()
    assert_loads_as(base, trainer.model)


def test_a_save_that_fails_leaves_the_earlier_model_whole(tmp_path, monkeypatch):
    trainer = tiny.trainer()
    trainer.save_model(tmp_path)
    before = contents(tmp_path)
    trainer.update(trainer.sample())
    monkeypatch.setattr(files, "sync", lambda path: open("/dev/full", "wb", buffering=0).write(b"0"))  # noqa: SIM115
    with pytest.raises(TrainingError, match="Could not save"):
        trainer.save_model(tmp_path)
    assert contents(tmp_path) == before


def test_no_model_is_saved_into_a_live_runs_folder(tmp_path):
    with saving(tmp_path).open_run(), pytest.raises(UsageError, match="Another run"):
        tiny.trainer().save_model(tmp_path)


def test_the_folder_is_locked_while_the_final_model_is_written(tmp_path):
    trainer = saving(tmp_path, max_steps=1)

    def save_model():
        with pytest.raises(UsageError, match="Another run"):
            saving(tmp_path, overwrite_output_dir=True).train()
        tried.append(True)

    trainer.save_model, tried = save_model, []
    trainer.train()
    assert tried


def test_pruning_removes_only_what_covey_wrote(tmp_path):
    run = tmp_path / "run"
    saving(run, max_steps=5).train()
    shutil.rmtree(run / "checkpoint-1")
    tiny.saved(run / "checkpoint-1")
    (run / "checkpoint-2").rename(tmp_path / "archive")
    (run / "checkpoint-2").symlink_to(tmp_path / "archive")
    (run / "checkpoint-3/notes.txt").write_text("mine")
    (run / "checkpoint-4/config.json").write_text("edited")
    os.utime(run / "checkpoint-4/config.json", (0, 0))  # as a file that is moved there keeps its age
    foreign = names(run / "checkpoint-1")
    saving(run, max_steps=6, save_total_limit=1).train(True)
    checkpoints.verify(run / "checkpoint-2")
    left = {step: names(path) for step in (1, 3, 4, 5) if (path := run / f"checkpoint-{step}").exists()}
    assert left == {1: foreign, 3: ["notes.txt"], 4: ["config.json"]}


def test_a_checkpoint_joins_what_a_callback_has_put_in_its_folder(tmp_path):
    def early(state, model, **_):
        tiny.model(seed=5).save_pretrained(folder := tmp_path / f"checkpoint-{state.global_step}")
        (folder / "notes.txt").write_text("mine")

    saving(tmp_path, max_steps=1, callbacks=[tiny.on("on_step_end", early)]).train()
    assert (tmp_path / "checkpoint-1/notes.txt").exists()
    assert_loads_as(tmp_path / "checkpoint-1/previous-1", tiny.model(seed=5))
    assert saving(tmp_path).train(True).global_step == 2


def test_a_resume_keeps_a_final_model_unless_its_checkpoint_has_the_same(tmp_path):
    saving(tmp_path).train()
    (tmp_path / ".covey-files.json").unlink()  # as the first release left its folders
    third = saving(tmp_path, max_steps=3)
    third.train(True)
    assert not list(tmp_path.glob("previous-*"))
    shutil.rmtree(tmp_path / "checkpoint-3")
    saving(tmp_path).train(tmp_path / "checkpoint-1")
    assert_loads_as(tmp_path / "previous-1", third.model)


def test_a_finished_run_that_is_queued_again_changes_nothing(tmp_path):
    trainer = saving(tmp_path, eval_dataset=tiny.rows())
    trainer.train()
    final = (tmp_path / "model.safetensors").read_bytes()
    trainer.evaluate()
    before = contents(tmp_path)
    saving(tmp_path, eval_dataset=tiny.rows()).train(True)
    assert contents(tmp_path) == before
    (tmp_path / "model.safetensors").unlink()  # as if it had been killed before its last save
    saving(tmp_path).train(True)
    assert (tmp_path / "model.safetensors").read_bytes() == final


def test_the_model_from_before_a_run_was_lengthened_is_not_taken_for_its_last(tmp_path):
    saving(tmp_path).train()
    longer = saving(tmp_path, max_steps=3, callbacks=[tiny.on("on_train_end", lambda **_: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        longer.train(True)
    saving(tmp_path, max_steps=3).train(True)
    assert_loads_as(tmp_path, longer.model)


def test_a_trainer_that_goes_on_or_saves_after_another_has_used_its_folder_keeps_that_ones_work(tmp_path):
    first, second, third = (saving(tmp_path, seed=seed, eval_dataset=tiny.rows("a")) for seed in range(3))
    first.train()
    second.train()
    seconds = contents(tmp_path) - {(tmp_path / ".covey-files.json").read_bytes()}
    first.evaluate()
    first.args.max_steps = 3
    first.train()
    assert seconds <= contents(tmp_path)
    third.save_model()
    assert_loads_as(tmp_path / "previous-3", first.model)


def test_a_callback_may_write_a_checkpoints_model_and_state_again(tmp_path):
    def again(model, state, **_):
        model.save_pretrained(folder := tmp_path / f"checkpoint-{state.global_step}")
        state.save_to_json(folder / "trainer_state.json")

    saving(tmp_path, max_steps=1, stop_token="a", callbacks=[tiny.on("on_save", again)]).train()
    assert saving(tmp_path, stop_token="a").train(True).global_step == 2


def test_saving_an_adapter_leaves_the_model_card(tmp_path):
    trainer = saving(tmp_path, peft_config=LoraConfig())
    trainer.create_model_card()
    trainer.save_model()
    assert "trained by Covey" in (tmp_path / "README.md").read_text()


def test_a_damaged_best_checkpoint_is_named_and_not_loaded(tmp_path, said):
    def harm(state, model, **_):
        if state.global_step == 2:
            last.update(tiny.weights(model))
            os.truncate(tmp_path / "checkpoint-1/covey_state-00000.safetensors", 100)

    def falling(completion_ids, trainer_state):
        return [score - 100 * trainer_state.global_step for score in tiny.count_a(completion_ids)]

    last = {}
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_dataset": tiny.rows(["a"])}
    trainer = saving(tmp_path, reward_funcs=falling, callbacks=[tiny.on("on_step_end", harm)], **best)
    trainer.train()
    assert "checkpoint-1 is damaged" in said.text
    torch.testing.assert_close(tiny.weights(trainer.model), last, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["page.html", "figure.svg", "figure.png"])
def test_a_report_keeps_another_file_of_its_name(name, tmp_path):
    saving(tmp_path / "run").train()
    (tmp_path / name).write_text("mine")
    for _ in range(2):
        assert main(["report", str(tmp_path / "run"), "--output", str(tmp_path / name)]) == 0
    assert [path.read_text() for path in tmp_path.glob("previous-*/*")] == ["mine"]


@pytest.mark.parametrize("options", [{}, {"stop_token": "a"}, {"generation_kwargs": {"eos_token_id": [5, 6]}}])
def test_the_saved_model_stops_where_it_was_trained_to(options, tmp_path):
    model = tiny.model()
    model.generation_config.eos_token_id = 9  # not the tokenizer's
    trainer = tiny.trainer(model=model, top_k=1, max_completion_length=20, **options)
    trainer.save_model(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    groups = trainer.sample(tiny.PROMPTS).groups
    for group in groups:
        written = saved.generate(torch.tensor([group.prompt.ids]), max_new_tokens=20)[0, len(group.prompt.ids) :]
        assert written.tolist() == group.completions[0].ids
    assert any(group.completions[0].finished for group in groups) and model.generation_config.eos_token_id == 9


def test_a_generation_config_that_transformers_will_not_save_is_saved_as_it_is(tmp_path):
    model = tiny.model()
    model.generation_config.temperature = 0.6  # with no sampling
    saving(tmp_path, model=model).train()
    assert GenerationConfig.from_pretrained(tmp_path).temperature == 0.6


def test_a_config_that_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    trainer = saving(tmp_path)
    trainer.model.config.mine = object()
    with pytest.raises(UsageError, match="cannot be saved"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_text_that_the_terminal_cannot_encode_is_escaped():
    script = "from covey.run.terminal import show_table; show_table('t', ['prompt'], [['abc\\u4f60']])"
    shown = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert rb"abc\u4f60" in shown.stdout
