"""A processor serves wherever a tokenizer does, and its files and its template are not lost."""

import json
from pathlib import Path

import peft
import pytest
import transformers

import covey
from covey.cli import main
from covey.data.templates import rendered
from covey.rollout.chat import ChatFormat
from tests import tiny
from tests.models import wrapped

TEXT_OF_PARTS = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
TYPED = tiny.TEMPLATE.replace("{{ m.content }}", TEXT_OF_PARTS)
CHAT = [{"role": "user", "content": "ab"}]
CHAT_IDS = [2, 4, 5, 0, 3]


class Processor(transformers.ProcessorMixin):
    """Of sound, as one of images needs pillow."""

    def __init__(self, feature_extractor, tokenizer, chat_template=None):
        super().__init__(feature_extractor, tokenizer, chat_template=chat_template)


def without_a_template():
    words = tiny.tokenizer()
    words.chat_template = None
    return words


def processor(template=TYPED):
    return Processor(transformers.WhisperFeatureExtractor(), without_a_template(), template)


def first_prompt(trainer):
    return trainer.sample([CHAT]).prompts[0].ids


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_it_encodes_with_its_template_and_is_given_back_and_saved(kind, tmp_path):
    ours = processor()
    judges = processor()
    heard = []
    listener = tiny.on("on_train_begin", lambda processing_class, **_: heard.append(processing_class))
    options = {"reward_funcs": tiny.classifier(), "reward_processing_classes": judges, "callbacks": [listener]}
    trainer = tiny.trainer(kind, tmp_path, processing_class=ours, as_chat=True, save_strategy="steps", **options)
    trainer.train()
    assert first_prompt(trainer) == CHAT_IDS
    assert trainer.processing_class is ours and heard == [ours] and trainer.reward_processing_classes == [judges]
    assert ours.tokenizer.chat_template is None
    for folder in (tmp_path, tmp_path / "checkpoint-2"):
        assert "feature_extractor" in json.loads((folder / "processor_config.json").read_text())
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TYPED


def test_a_reward_model_reads_a_chat_through_a_typed_template():
    def scores(judges):
        trainer = tiny.trainer(reward_funcs=tiny.classifier(), reward_processing_classes=judges)
        return trainer.score(trainer.sample([CHAT]))

    assert scores(processor()) == scores(tiny.tokenizer())


def test_it_can_be_assigned_and_edited_later():
    trainer = tiny.trainer()
    trainer.processing_class = ours = processor("<bos>" + TYPED)
    assert first_prompt(trainer) == [1, *CHAT_IDS] and trainer.processing_class is ours
    ours.chat_template = TYPED
    assert first_prompt(trainer) == CHAT_IDS


def test_what_holds_no_tokenizer_is_refused():
    with pytest.raises(covey.UsageError, match="neither a tokenizer nor a processor"):
        tiny.trainer(processing_class=transformers.WhisperFeatureExtractor())


@pytest.fixture
def published(tmp_path):
    """A folder whose processor cannot be loaded here, and alone has the template."""
    folder = tiny.saved(tmp_path / "start", wrapped.model("qwen3_5"), without_a_template())
    Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": TYPED}))
    Path(folder, "preprocessor_config.json").write_text('{"image_processor_type": "NotInstalled"}')
    return folder


@pytest.mark.parametrize("lora", [False, True])
def test_a_path_gives_the_processors_template_and_its_files_are_saved(lora, published, tmp_path):
    adapter = peft.LoraConfig(target_modules=["q_proj"]) if lora else None
    options = {"processing_class": None, "peft_config": adapter, "save_strategy": "steps", "max_steps": 1}
    trainer = tiny.trainer("grpo", tmp_path / "run", model=published, **options)
    assert first_prompt(trainer) == CHAT_IDS
    trainer.train()
    for folder in (tmp_path / "run", tmp_path / "run/checkpoint-1"):
        assert (folder / "preprocessor_config.json").read_text() == '{"image_processor_type": "NotInstalled"}'
        assert transformers.ProcessorMixin.get_processor_dict(folder)[0]["chat_template"] == TYPED
    tiny.trainer().save_model(tmp_path / "run")
    assert not (tmp_path / "run/preprocessor_config.json").exists()


def test_a_saved_processor_has_the_template_that_training_used(published, tmp_path):
    Path(published, "processor_config.json").write_text(json.dumps({"chat_template": TYPED, "image_seq_len": 3}))
    tiny.trainer(model=published).save_model(tmp_path / "saved")
    settings, _ = transformers.ProcessorMixin.get_processor_dict(tmp_path / "saved")
    assert (settings["chat_template"], settings["image_seq_len"]) == (tiny.TEMPLATE, 3)


def test_the_commands_train_go_on_from_and_evaluate_a_wrapped_checkpoint(published, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.jsonl").write_text(json.dumps({"prompt": CHAT}) + "\n")
    common = "--dataset_name prompts.jsonl --reward_funcs tests.tiny:count_a --max_completion_length 4 --use_cpu"
    lora = "--use_peft --lora_target_modules all-linear --max_steps 1 --prompts_per_step 1 --num_generations 2"
    assert main(f"grpo --model_name_or_path start --output_dir first {common} {lora}".split()) == 0
    assert main(f"grpo --model_name_or_path first --output_dir second {common} {lora}".split()) == 0
    assert main(f"eval --model_name_or_path second --compare_to start --output eval.json {common}".split()) == 0
    assert Path("second/preprocessor_config.json").exists() and "eval_reward" in Path("eval.json").read_text()


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        TEXT_OF_PARTS,
        "{{ m.content[0].text }}",
        "{% if m.role == 'system' %}{{ m.content }}{% else %}" + TEXT_OF_PARTS + "{% endif %}",
        "{{ raise_exception('parts') if m.content is string }}" + TEXT_OF_PARTS,
    ],
)
def test_text_reaches_a_template_in_the_form_that_it_reads(content):
    words = tiny.tokenizer()
    words.chat_template = tiny.TEMPLATE.replace("{{ m.content }}", content)
    texts = {"system": "a", "user": "b", "assistant": "c", "tool": "d"}
    chat = [{"role": role, "content": text} for role, text in texts.items()]
    assert rendered(words, chat) == "<user>a<eos><user>b<eos><assistant>c<eos><user>d<eos>"
    assert rendered(words, chat[1:3], continue_final_message=True) == "<user>b<eos><assistant>c"
    context = ChatFormat(words, [0], {}).context([*chat[2:3], *CHAT], None, [])
    assert list(context.ids) == [*words.encode("<assistant>c<eos>"), *CHAT_IDS]
