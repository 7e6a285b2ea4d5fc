"""What a trainer does about pictures and their processor, and that a run on text meets none of it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
from PIL import Image

import covey
from covey.cli import main
from covey.models import sight_probe
from covey.models.backbone import Capability
from covey.models.loading import Loader
from covey.pictures import has_pictures, plain_ids
from tests import tiny, vision
from tests.data.test_picture_prompts import A, B, own_ids, stream
from tests.data.tiny import Stream
from tests.vision import ask, user

TEXT = [ask("what?")]
ONE_TILE = {"do_image_splitting": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.saved(tmp_path_factory.mktemp("idefics3"), "idefics3")


def by_name(name, **options):
    return vision.trainer(**{"model": name, "processing_class": None, "max_steps": 1} | options)


def datasets_of(trainer):
    return trainer._builder.datasets


def placeholders_in_first(trainer):
    return plain_ids(next(trainer._run.prompts.each()).ids).count(vision.PLACEHOLDER)


# The processor


@pytest.mark.parametrize("lora", [False, True])
def test_it_is_loaded_with_its_options_saved_and_found_again(lora, folder, tmp_path):
    adapter = peft.LoraConfig(target_modules=["q_proj"]) if lora else None
    trainer = by_name(folder, folder=tmp_path, processor_kwargs=ONE_TILE, peft_config=adapter, save_strategy="steps")
    assert isinstance(trainer.processing_class, transformers.Idefics3Processor)
    trainer.train()
    for saved in (tmp_path, tmp_path / "checkpoint-1"):
        assert not transformers.AutoProcessor.from_pretrained(saved).image_processor.do_image_splitting
        assert "splitting" not in (saved / "tokenizer_config.json").read_text()
    assert placeholders_in_first(by_name(str(tmp_path / "checkpoint-1"))) == 4
    if lora:
        (tmp_path / "processor_config.json").unlink()
        assert placeholders_in_first(by_name(str(tmp_path))) == 12


def test_its_options_are_saved_also_if_only_a_reply_might_have_a_picture(folder, tmp_path):
    by_name(folder, train_dataset=TEXT, environment=Idle, processor_kwargs=ONE_TILE).save_model(tmp_path)
    assert not transformers.AutoProcessor.from_pretrained(tmp_path).image_processor.do_image_splitting


def test_options_that_would_do_nothing_are_refused(folder):
    for options, fault in [
        ({"processor_kwargs": {"do_splitting": False}}, "do_splitting.*do_image_splitting"),
        ({"processor_kwargs": ONE_TILE, "train_dataset": TEXT}, "no pictures"),
        ({"processor_kwargs": ONE_TILE, "processing_class": vision.processor("idefics3")}, "the one that you pass"),
    ]:
        with pytest.raises(covey.UsageError, match=fault):
            by_name(folder, **options)


def test_a_bare_tokenizer_goes_into_the_models_processor_or_is_refused(folder):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    words.chat_template = "<bos>" + words.chat_template
    trainer = by_name(folder, processing_class=words)
    assert trainer.processing_class.tokenizer is words and next(trainer._run.prompts.each()).ids[0] == tiny.BOS
    with pytest.raises(covey.UsageError, match="other ids"):
        by_name(folder, processing_class=tiny.tokenizer())
    with pytest.raises(covey.UsageError, match="built in memory has none"):
        vision.trainer("idefics3", processing_class=words)


@pytest.mark.parametrize("apart", [False, True])
def test_one_with_a_part_for_video_loads_without_torchvision_and_keeps_that_parts_settings(apart, tmp_path):
    start = Path(vision.saved(tmp_path / "start", "qwen3_5"))
    video = {"video_processor_type": "Qwen3VLVideoProcessor", "fps": 3}
    settings = json.loads((start / "processor_config.json").read_text()) | {"processor_class": "Qwen3VLProcessor"}
    (start / "processor_config.json").write_text(json.dumps(settings | ({} if apart else {"video_processor": video})))
    if apart:
        (start / "video_preprocessor_config.json").write_text(json.dumps(video))
    trainer = by_name(str(start), processor_kwargs={"size": {"shortest_edge": 64, "longest_edge": 256}})
    assert type(trainer.model) is transformers.Qwen3_5ForConditionalGeneration and placeholders_in_first(trainer) == 3
    trainer.save_model(tmp_path / "saved")
    settings = json.loads((tmp_path / "saved/processor_config.json").read_text())
    kept = settings.get("video_processor") or json.loads(
        (tmp_path / "saved/video_preprocessor_config.json").read_text()
    )
    assert (settings["processor_class"], kept["fps"]) == ("Qwen3VLProcessor", 3)
    assert placeholders_in_first(by_name(str(tmp_path / "saved"))) == 3


def test_one_of_an_unknown_class_is_loaded_as_the_models_own(tmp_path):
    assert isinstance(Loader().processor(vision.saved(tmp_path, "qwen3_vl"), {}), transformers.Qwen3VLProcessor)
    (tmp_path / "processor_config.json").unlink()
    with pytest.raises(covey.UsageError, match="Could not load the processor"):
        Loader().processor(str(tmp_path), {})


def test_an_adapter_for_the_text_only_class_is_refused(tmp_path):
    options = {"model": vision.saved(tmp_path, "qwen3_5")}
    with pytest.raises(covey.UsageError, match="without its vision tower"):
        vision.trainer("qwen3_5", peft_config=peft.LoraConfig(target_modules=r"model\.layers\..*q_proj"), **options)


def test_a_trainer_keeps_its_processor_but_follows_its_template():
    trainer = vision.trainer()
    trainer.processing_class.chat_template = "<bos>" + trainer.processing_class.chat_template
    assert trainer.sample().prompts[0].ids[0] == tiny.BOS
    trainer.processing_class = vision.processor()
    with pytest.raises(covey.UsageError, match="keeps the processor"):
        trainer.sample()


# Whether a run sees


class Idle:
    def reset(self, **_):
        return None

    def step(self, message):
        return "", 0.0, True


def test_a_run_has_a_processor_only_if_it_may_meet_a_picture(folder):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    named = [ask("what?", image="debian:12")]
    for options, has_processor, in_prompts in [
        ({"train_dataset": named}, False, False),
        ({"train_dataset": Stream(named)}, False, False),
        ({"train_dataset": [ask("what?", images=[])], "processing_class": vision.processor("idefics3")}, False, False),
        ({"train_dataset": named, "environment": Idle, "processing_class": words}, False, False),
        ({"train_dataset": named, "environment": Idle}, True, False),
        ({"train_dataset": Stream([ask("what?", images=[]), ask("so?", images=[A])])}, True, False),
        ({"train_dataset": TEXT, "eval_dataset": {"words": TEXT, "pictures": vision.rows()}}, True, True),
    ]:
        found = datasets_of(trainer := by_name(folder, shuffle_dataset=False, **options))
        assert (found.processor is not None, found.has_pictures) == (has_processor, in_prompts)
        assert hasattr(trainer.processing_class, "image_processor") == (in_prompts or "images" in str(options))
        assert not has_pictures(found.train.take(1)[0].ids)


def test_an_environment_that_might_show_a_picture_leaves_an_adapter_as_it_is_on_text(folder):
    def adapter(**options):
        model = by_name(
            folder, train_dataset=TEXT, peft_config=peft.LoraConfig(target_modules=["q_proj"]), **options
        ).model
        return peft.get_peft_model_state_dict(model)

    torch.testing.assert_close(adapter(environment=Idle), adapter(), rtol=0, atol=0)
    assert any("vision" in name for name in adapter(environment=Idle, processing_class=vision.processor("idefics3")))


def test_a_column_of_names_can_stay_with_the_rewards_and_its_run_on_text_resumes(folder, tmp_path, said):
    A.save(path := tmp_path / "a.png")
    got = set()

    def reward(image, completion_ids):
        got.update(image)
        return vision.varied(completion_ids)

    options = {"train_dataset": [ask("what?", image=str(path))], "reward_funcs": reward}
    options |= {"folder": tmp_path / "run", "save_strategy": "steps"}
    by_name(folder, **options, processing_class=transformers.AutoTokenizer.from_pretrained(folder)).train()
    assert said.text.count("is not shown") == 1
    with pytest.raises(covey.UsageError, match=r"not a continuation.*--hide_image_column"):
        by_name(folder, **options, max_steps=2).train(resume_from_checkpoint=True)
    path.unlink()
    with pytest.raises(covey.UsageError, match=r"does not exist.*--hide_image_column"):
        by_name(folder, **options)
    trainer = by_name(folder, **options, max_steps=2, hide_image_column=True)
    assert trainer.train(resume_from_checkpoint=True).global_step == 2 and got == {str(path)}


def test_with_a_processor_and_no_dataset_it_samples_and_evaluates_on_pictures(folder):
    trainer = by_name(folder, train_dataset=None, processing_class=vision.processor("idefics3"))
    assert trainer.sample(vision.rows()).prompts[0].ids.count(vision.PLACEHOLDER) == 12
    assert trainer.evaluate(vision.rows(), compare_to=folder)["eval_gain"] == 0
    with pytest.raises(covey.UsageError, match=r"^sample\(\)'s prompts, row 1"):
        by_name(folder, train_dataset=None).sample(vision.rows())


def test_text_keeps_its_shared_prefixes_unless_the_user_asks_for_pictures(folder, monkeypatch):
    monkeypatch.setattr(sight_probe, "_packed_fault", lambda *_: "it differs")
    for processor in (None, vision.processor("idefics3")):
        trainer = by_name(folder, train_dataset=TEXT, environment=Idle, processing_class=processor)
        policy = trainer._run.engine.network.policy
        assert policy.has(Capability.SHARED_PREFIXES) == (policy.sight is None) == (processor is None)


def test_a_picture_that_comes_later_is_an_error_in_a_run_on_text():
    trainer = vision.trainer(train_dataset=Stream([*TEXT, {"prompt": [user(A)]}]))
    for use in (trainer.train, lambda: trainer.evaluate(vision.rows()), lambda: trainer.sample([user(A)])):
        with pytest.raises(covey.UsageError, match=r"row \d .* set up for text only"):
            use()


def test_a_model_of_text_gets_names_as_text_and_refuses_pixels(tmp_path, monkeypatch):
    A.save(tmp_path / "a.png")
    names = ["a cat", "a.png", "http://127.0.0.1:1/a.png"]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": "ab", "image": name}) for name in names))
    said = []
    monkeypatch.setattr(covey.console.log, "warning", said.append)
    trainer = tiny.trainer(train_dataset=str(tmp_path / "rows.jsonl"), shuffle_dataset=False)
    assert [prompt.columns["image"] for prompt in trainer._run.prompts.take(3)] == names
    assert len(said) == 1 and "row 2" in said[0] and "reads text only" in said[0]
    for row in (ask("ab", image=A), {"prompt": [user(None, "ab")], "image": "a.png"}):
        with pytest.raises(covey.UsageError, match=r"row 2 .* \(llama\) reads text only"):
            tiny.trainer(train_dataset=[ask("ab"), row])


def test_no_module_imports_pillow_at_its_top():
    sources = Path(covey.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search(r"^(from|import) PIL", path.read_text(), re.MULTILINE)] == []


@pytest.mark.slow
def test_covey_imports_no_pillow_for_text(folder, tmp_path):
    """transformers imports it where it is installed, so it is made to look absent."""
    program = f"""
import sys
sys.modules["PIL"] = None
import covey
def trainer(**columns):
    args = covey.GRPOConfig({str(tmp_path)!r}, max_steps=1, max_completion_length=2, use_cpu=True, disable_tqdm=True)
    rows = [{{"prompt": [{{"role": "user", "content": "what?"}}], **columns}}]
    return covey.GRPOTrainer({folder!r}, lambda completion_ids: list(map(sum, completion_ids)), args, rows)
trainer(image="a cat").train()
print("trained")
trainer(image="cat.png")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert "trained" in done.stdout and "pip install 'covey[images]'" in done.stderr, done.stderr


def test_the_longest_row_allows_for_tokens_that_merge_beside_a_picture():
    assert datasets_of(vision.trainer()).longest_row(9) == len("what is this?") + 16 + 3 + 4 + 9
    assert datasets_of(vision.trainer(max_prompt_length=30)).longest_row(9) == 39


# Rewards and rollouts


def test_rewards_get_the_column_and_trls_prompts_without_copies_of_the_pixels():
    seen = {}

    def reward(prompts, image, raw_prompts, completion_ids):
        seen.update(prompts=prompts, image=image, raw=raw_prompts)
        return vision.varied(completion_ids)

    grey = A.convert("L")
    trainer = vision.trainer(reward_funcs=reward, system_prompt="hi", train_dataset=[ask("what?", image=grey)])
    trainer.train()
    system = {"role": "system", "content": [{"type": "text", "text": "hi"}]}
    assert seen["prompts"] == [[system, user(grey.convert("RGB"), "what?")]] * 12 and seen["image"] == [grey] * 12
    assert all(each.im is grey.im for each in seen["image"])
    assert len({id(chat[1]["content"][0]["image"].im) for chat in seen["prompts"]}) == 3
    assert seen["raw"][0] == "<user>hi<eos><user>" + "<image>" * 16 + "what?<eos><assistant>"


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_a_reward_model_scores_the_words(kind):
    processor = vision.processor()
    judge = tiny.classifier(vocab_size=len(processor.tokenizer))
    trainer = vision.trainer("llava", kind, reward_funcs=judge, reward_processing_classes=processor)
    rollouts = trainer.sample([ask("what?", image=A)])
    texts = [f"<user>what?<eos><assistant>{row.text}<eos>" for row in rollouts.completions]
    wanted = [judge(processor.tokenizer(text, return_tensors="pt").input_ids).logits.item() for text in texts]
    assert trainer.score(rollouts) == pytest.approx(wanted, abs=1e-5)


def test_a_rollout_funcs_placeholders_get_the_rows_pictures():
    def trained(image, fewer=0):
        def rollout_func(prompts, trainer):
            ids = [list(own_ids(trainer.processing_class, chat))[fewer:] for chat in prompts]
            completions = [[9 + place, 0] for place in range(len(ids))]
            return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}

        trainer = vision.trainer(rollout_func=rollout_func, train_dataset=[ask("what?", image=image)], max_steps=1)
        trainer.train()
        return trainer.model.lm_head.weight

    assert not torch.equal(trained(A), trained(B))
    with pytest.raises(covey.UsageError, match=r"15 image tokens .* come to 16"):
        trained(A, fewer=2)


def test_a_resume_notices_a_changed_picture(folder, tmp_path):
    A.save(tmp_path / "a.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps(ask("what?", image="a.png")))
    options = {"train_dataset": str(tmp_path / "rows.jsonl"), "folder": tmp_path / "run", "save_strategy": "steps"}
    by_name(folder, **options).train()
    B.save(tmp_path / "a.png")
    with pytest.raises(covey.UsageError, match="prompts"):
        by_name(folder, **options, max_steps=2).train(resume_from_checkpoint=True)


def test_a_baseline_sees_the_pictures_as_the_policy_does(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder, **ONE_TILE)
    trainer = by_name(folder, processing_class=processor, eval_dataset=datasets.Dataset.from_list(vision.rows()))
    metrics = trainer.evaluate(compare_to=folder)
    assert metrics["eval_reward"] == metrics["eval_baseline_reward"] and metrics["eval_gain"] == 0


# Commands


def test_the_commands_take_a_file_of_pictures(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    A.save("data/a.png")
    Path("data/rows.csv").write_text("prompt,image\nwhat?,a.png\n")
    Path("wide.py").write_text("def wide(image, completion_ids):\n    return [each.width for each in image]\n")
    recipe = {"model_name_or_path": folder, "dataset_name": "data/rows.csv", "reward_funcs": ["wide.py:wide"]}
    recipe |= {"as_chat": True, "max_completion_length": 3, "use_cpu": True}
    Path("recipe.yaml").write_text(json.dumps(recipe | {"processor_kwargs": ONE_TILE}))
    assert main(["rloo", "--config", "recipe.yaml", "--dry_run"]) == 0
    assert "<global-img>[4 x <image>]<fake_token_around_image>what?" in capsys.readouterr().out
    flags = ["--config", "recipe.yaml", "--processor_kwargs", '{"size": {"longest_edge": 16}}']
    assert main(["ppo", *flags, "--max_steps", "1", "--output_dir", "run", "--num_mini_batches", "1"]) == 0
    assert transformers.AutoProcessor.from_pretrained("run").image_processor.size["longest_edge"] == 16
    assert main(["eval", *flags, "--compare_to", "run", "--output", "scores.json"]) == 0
    assert json.loads(Path("scores.json").read_text())["eval_reward"] == A.width


@pytest.mark.slow
def test_smolvlm_gets_its_own_processors_ids_and_names_a_colour(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    question = "What colour is this picture? Answer in one word."
    Image.new("RGB", (300, 200), "red").save(tmp_path / "red.jpg")
    Image.new("RGBA", (90, 400), "blue").save(tmp_path / "blue.png")
    rows = [{"prompt": question, "image": f"{file}", "answer": file[:-4]} for file in ("red.jpg", "blue.png")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def is_right(completions, answer):
        return [float(right in chat[0]["content"].lower()) for chat, right in zip(completions, answer, strict=True)]

    options = {"train_dataset": str(tmp_path / "rows.jsonl"), "as_chat": True, "reward_funcs": is_right, "top_k": 1}
    trainer = by_name(name, **options, processor_kwargs=ONE_TILE, max_completion_length=4)
    for processor, prompts in [
        (transformers.AutoProcessor.from_pretrained(name, **ONE_TILE), trainer._run.prompts),
        (tiled := Loader().processor(name, {}), stream(options["train_dataset"], tiled, as_chat=True, context=8192)),
    ]:
        for prompt, length in zip(prompts.each(), prompts.lengths, strict=True):
            wanted = own_ids(processor, [user(prompt.columns["image"], question)])
            assert plain_ids(prompt.ids) == list(wanted) and length == len(wanted)
    assert set(trainer.score(trainer.sample())) == {1.0}
