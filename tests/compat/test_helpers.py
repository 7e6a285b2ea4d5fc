import copy
import json
import subprocess
import sys
import types

import datasets
import numpy as np
import pytest
import torch

import covey
from covey import DatasetMixtureConfig, UsageError, get_dataset
from covey.compat.chats import SIMPLE_CHAT_TEMPLATE, SIMPLE_QUERY_CHAT_TEMPLATE
from covey.compat.profiling import profiling_decorator
from tests import tiny
from tests.rollout.scripted import user


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"prompt": [user("a")], "answer": 1}, {"prompt": "<user>a<eos><assistant>"}),
        ({"prompt": [user("a"), assistant("b")]}, {"prompt": "<user>a<eos><assistant>b"}),
        ({"messages": [user("a"), assistant("b")]}, {"text": "<user>a<eos><assistant>b<eos>"}),
        (
            {"prompt": [user("a")], "completion": [assistant("b")], "label": True},
            {"prompt": "<user>a<eos><assistant>", "completion": "b<eos>", "label": True},
        ),
        ({"chosen": [user("a")], "rejected": [user("b")]}, {"chosen": "<user>a<eos>", "rejected": "<user>b<eos>"}),
        ({"prompt": "a"}, {"prompt": "a"}),
    ],
)
def test_a_rows_chats_become_text(row, texts):
    assert covey.maybe_apply_chat_template(row, tiny.tokenizer()) == texts


def test_the_template_gets_its_options_and_a_prompt_keeps_only_what_its_answer_follows():
    words = tiny.tokenizer()
    words.chat_template = "{{ a }}{{ b }}" + tiny.TEMPLATE + "{% if add_generation_prompt %}<think>{% endif %}"
    row = {"prompt": [user("a")], "completion": [assistant("b")], "chat_template_kwargs": {"a": 1}}
    mapped = datasets.Dataset.from_list([row]).map(covey.apply_chat_template, fn_kwargs={"tokenizer": words, "b": 2})
    assert (mapped[0]["prompt"], mapped[0]["completion"]) == ("12<user>a<eos><assistant>", "b<eos>")
    with pytest.raises(KeyError, match="messages"):
        covey.apply_chat_template(row | {"messages": []}, words)


def test_the_simple_templates():
    def text(template):
        options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
        return tiny.tokenizer().apply_chat_template([user("a"), assistant("b")], **options)

    assert text(SIMPLE_CHAT_TEMPLATE) == "User: a\n\nAssistant: b\n\nAssistant:"
    assert text(SIMPLE_QUERY_CHAT_TEMPLATE) == " a b"


def test_sharegpt_rows_are_converted_in_a_copy():
    row = {"conversations": [{"from": "user", "value": "a"}], "id": 1}
    before = copy.deepcopy(row)
    converted = covey.maybe_convert_to_chatml(row)
    assert converted == {"messages": [user("a")], "id": 1} and row == before
    assert [covey.is_conversational_from_value(each) for each in (row, converted)] == [True, False]
    assert [covey.is_conversational(each) for each in (row, converted, {"prompt": []})] == [False, True, False]


def test_a_pairs_prompt_is_what_they_share():
    texts = {"chosen": "It is blue", "rejected": "It is red"}
    assert covey.maybe_extract_prompt(texts) == {"prompt": "It is", "chosen": " blue", "rejected": " red"}
    assert covey.maybe_extract_prompt(texts | {"prompt": "Sky?"}) == texts | {"prompt": "Sky?"}
    chats = {"prompt": "a", "chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("c")]}
    parted = {"prompt": [user("a")], "chosen": [assistant("b")], "rejected": [assistant("c")]}
    assert covey.maybe_extract_prompt(chats) == parted


@pytest.fixture
def entries(tmp_path):
    def entry(name, rows):
        (tmp_path / name).write_text("".join(json.dumps({"prompt": f"{name[0]}{n}", name: n}) + "\n" for n in rows))
        return {"path": "json", "data_files": str(tmp_path / name), "columns": ["prompt"]}

    return entry("a.jsonl", range(8)), entry("b.jsonl", range(2))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mixture_is_its_datasets_in_order(entries, streaming):
    rows = list(get_dataset(DatasetMixtureConfig(list(entries), streaming))["train"])
    assert rows[7:] == [{"prompt": "a7"}, {"prompt": "b0"}, {"prompt": "b1"}]


def test_fractions_are_shares_and_repeat_no_row(entries):
    mixture = DatasetMixtureConfig([entries[0] | {"fraction": 3}, entries[1] | {"fraction": 2}])
    assert get_dataset(mixture)["train"].to_dict() == {"prompt": ["a0", "a1", "a2", "b0", "b1"]}


def test_the_rows_held_out_are_the_same_every_time(entries):
    def held_out(seed):
        datasets.disable_caching()
        try:
            np.random.seed(seed)
            return get_dataset(DatasetMixtureConfig(list(entries), test_split_size=3.0))["test"].to_list()
        finally:
            datasets.enable_caching()

    assert len(held_out(0)) == 3 and held_out(0) == held_out(1)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"fraction": 1}, {}, "every dataset a fraction"),
        ({"weight": 1}, {}, "entry 1.*any of name"),
        ({"columns": ["absent"]}, {}, "Cannot load.*absent"),
        ({}, {"streaming": True, "test_split_size": 0.5}, "cannot go with test_split_size"),
        ({}, {"test_split_size": 11}, "cannot split 10 rows"),
    ],
)
def test_a_bad_mixture_names_the_cause(entries, change, options, message):
    with pytest.raises(UsageError, match=message):
        get_dataset(DatasetMixtureConfig([entries[0] | change, entries[1]], **options))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_reference_is_a_frozen_copy_that_may_share_the_first_layers(family):
    model = tiny.model(family).train()
    assert not any(weight.requires_grad for weight in covey.create_reference_model(model).parameters())
    assert all(weight.requires_grad for weight in model.parameters())
    reference = covey.create_reference_model(model, num_shared_layers=1)
    assert model.training and not reference.training
    for name, weight in model.named_parameters():
        is_shared = any(part in name for part in (".0.", "embed", "wte", "wpe"))
        assert torch.equal(reference.get_parameter(name), weight)
        assert (reference.get_parameter(name).data_ptr() == weight.data_ptr()) == is_shared != weight.requires_grad
    with pytest.raises(UsageError, match="no layer 2"):
        covey.create_reference_model(model, num_shared_layers=2)


def test_a_cloned_template_brings_its_tokens_and_its_eos(tmp_path):
    source = tiny.tokenizer()
    source.add_special_tokens({"eos_token": "<end>"})
    source.chat_template = "{{ messages[0].content }}<end>"
    source.save_pretrained(tmp_path)
    model, words, added = covey.clone_chat_template(tiny.model(), tiny.tokenizer(), str(tmp_path), 8)
    assert words.apply_chat_template([user("a")], return_dict=False) == [4, 12]
    assert added == [12, 13, 14, 15] and len(words) == model.lm_head.out_features == 16
    assert words.eos_token_id == model.config.eos_token_id == model.generation_config.eos_token_id == 12


@pytest.mark.parametrize(("has_gpu", "expected"), [(True, {"": 3}), (False, None)])
def test_a_quantised_model_goes_on_the_processs_own_gpu(monkeypatch, has_gpu, expected):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    assert covey.get_kbit_device_map() == expected


def test_a_quiet_script_shows_only_errors_and_coveys_warnings():
    code = """import covey, logging, warnings
covey.init_zero_verbose()
warnings.warn("a"); logging.warning("b"); logging.error("c")
logging.getLogger("covey").info("d"); logging.getLogger("covey").warning("e")"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stderr.splitlines() == ["c", "WARNING: e"]


@pytest.mark.parametrize(("report_to", "count"), [("wandb", 1), ("none", 0)])
def test_a_timed_method_reports_to_the_runs_tracker(monkeypatch, report_to, count):
    logged = []
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(run=object(), log=logged.extend))

    class Mine:
        state = types.SimpleNamespace(is_world_process_zero=True)
        args = covey.GRPOConfig(report_to=report_to)

        @profiling_decorator
        def double(self, number):
            return 2 * number

    assert Mine().double(4) == 8 and logged == ["profiling/Time taken: Mine.double"] * count
