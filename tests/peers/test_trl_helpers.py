"""The rewards, the helpers and the parser, on the same inputs as TRL's own."""

import copy
import dataclasses
import importlib
import inspect
import json

import pytest

import covey
from covey.compat.names import LACKING
from covey.compat.overrides import NEVER_USED
from covey.config.spellings import NO_JOB
from covey.config.trl_options import added_options
from tests import tiny
from tests.compat.test_helpers import assistant, user

pytestmark = pytest.mark.slow


@pytest.fixture
def trl():
    importlib.import_module("trl.rewards")
    return importlib.import_module("trl")


def test_every_name_of_trls_is_there_or_is_explained(trl):
    modules = set(trl._import_structure)
    assert set(trl.__all__) - modules - set(covey.__all__) - set(LACKING) == set()
    assert set(trl.rewards.__all__) - set(trl.rewards._import_structure) <= set(covey.rewards.__all__)


@pytest.mark.parametrize("name", ["GRPOTrainer", "RLOOTrainer"])
def test_every_method_of_trls_trainers_is_there_or_is_refused_as_an_override(trl, name):
    theirs = {method for method, _ in inspect.getmembers(getattr(trl, name), inspect.isroutine) if "__" not in method}
    never_called_in_training = """
        predict hyperparameter_search get_test_dataloader get_optimizer_group metrics_format _send_telemetry"""
    assert theirs - set(dir(getattr(covey, name))) - set(NEVER_USED) == set(never_called_in_training.split())


TEXTS = [
    *(r"<think>a</think> \boxed{\frac{2}{4}}", r"<think>\boxed{0.5}", "The final answer is $0.5$", "0.5", ""),
    *(r"\boxed{50\%}", r"\boxed{0.5 \text{ cm}}", r"\boxed{1} or \boxed{0.5}", "<think></think><think>", "$x = 1/2$"),
]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("accuracy_reward", None),
        ("reasoning_accuracy_reward", None),
        ("think_format_reward", None),
        ("get_cosine_scaled_reward", (7, -2.0, -0.25, 0.1, 3.0)),
        ("get_repetition_penalty_reward", (2, -0.7)),
        ("get_soft_overlong_punishment", (7, 3)),
        ("get_soft_overlong_punishment", (7, 0)),
        ("get_soft_overlong_punishment", (3, 7)),
    ],
)
def test_a_reward_gives_and_logs_the_same(trl, name, arguments):
    def outcome(library):
        reward = getattr(library.rewards, name)
        parameters = [(p.name, p.default) for p in inspect.signature(reward).parameters.values() if p.kind == 1]
        reward = reward if arguments is None else reward(*arguments)
        logged = {}
        solutions = [solution for solution in (r"$\frac{1}{2}$", "0.5", "none") for _ in TEXTS]
        scores = reward(
            completions=[[assistant(text), assistant("b")] for text in TEXTS * 3],
            completion_ids=[[token % 3 for token in range(length)] for length in range(len(TEXTS))] * 3,
            solution=solutions,
            log_extra=logged.__setitem__,
        )
        return reward.__name__, parameters, logged, [score and round(score, 12) for score in scores]

    assert outcome(covey) == outcome(trl)


ROWS = [
    {"prompt": [user("a")], "other": 1},
    {"prompt": [user("a"), assistant("b")]},
    {"prompt": [user("a")], "chosen": [assistant("b")], "rejected": [assistant("c")]},
    {"prompt": [user("a")], "completion": [assistant("b")], "label": False},
    {"chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("c")]},
    {"chosen": "a b c", "rejected": "a b d"},
    {"chosen": "a b", "rejected": "a b d"},
    {"messages": [user("a"), assistant("b")]},
    {"conversations": [{"from": "user", "value": "a"}]},
    {"prompt": "a"},
]


@pytest.mark.parametrize("row", ROWS)
def test_the_helpers_for_rows_agree(trl, row):
    for name in (
        "is_conversational",
        "is_conversational_from_value",
        "maybe_convert_to_chatml",
        "maybe_extract_prompt",
    ):
        assert getattr(covey, name)(row) == getattr(trl, name)(copy.deepcopy(row)), name
    assert covey.maybe_apply_chat_template(row, tiny.tokenizer()) == trl.maybe_apply_chat_template(
        row, tiny.tokenizer()
    )


def test_a_mixture_has_the_same_rows(trl, tmp_path):
    entries = []
    for rows, fraction in ((11, 0.7), (5, 0.2), (3, 0.0)):
        file = tmp_path / f"{rows}.jsonl"
        file.write_text("".join(json.dumps({"prompt": f"{rows} {n}"}) + "\n" for n in range(rows)))
        entries.append({"path": "json", "data_files": str(file), "fraction": fraction})
    ours, theirs = (each.get_dataset(each.DatasetMixtureConfig(list(entries)))["train"] for each in (covey, trl))
    assert ours.to_list() == theirs.to_list()


def test_a_cloned_template_adds_the_same_tokens(trl, tmp_path):
    source = tiny.tokenizer()
    source.add_special_tokens({"eos_token": "<end>"})
    source.save_pretrained(tmp_path)
    ours, theirs = (each.clone_chat_template(tiny.model(), tiny.tokenizer(), str(tmp_path)) for each in (covey, trl))
    assert (ours[1].get_vocab(), ours[2]) == (theirs[1].get_vocab(), theirs[2])


@pytest.mark.parametrize("name", ["GRPOConfig", "RLOOConfig", "DistillationConfig"])
def test_the_parser_knows_which_options_trl_lacks(trl, name):
    ours, theirs = ({field.name for field in dataclasses.fields(getattr(each, name))} for each in (covey, trl))
    assert added_options(getattr(covey, name)) == ours - theirs


def test_an_option_with_no_job_is_parsed_to_trls_own_default(trl):
    defaults = {field.name: field.default for field in dataclasses.fields(trl.GRPOConfig) if field.name in NO_JOB}
    defaults = {name: value for name, value in defaults.items() if type(value) in (bool, int, float, str)}
    (args,) = covey.TrlParser(covey.GRPOConfig).parse_args_and_config([f"--{k}={v}" for k, v in defaults.items()])
    defaults["include_num_input_tokens_seen"] = False  # for which TRL also takes "no"
    assert {name: repr(getattr(args, name)) for name in defaults} == {k: repr(v) for k, v in defaults.items()}
