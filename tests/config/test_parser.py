import enum
import json
import sys
from dataclasses import dataclass, field

import pytest

from covey import GRPOConfig, ModelConfig, PPOConfig, ScriptArguments, TrlParser, UsageError, get_peft_config


class Level(enum.Enum):
    LOW = 1
    HIGH = 2


@dataclass
class Mine:
    size: int
    verbose: bool
    level: Level = Level.LOW
    names: list[str] = field(default_factory=lambda: ["a"])
    colour: str = field(default="red", metadata={"aliases": "-c", "choices": ["red", "blue"]})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe(text):
    with open("r.yaml", "w") as file:
        file.write(text)
    return "--config r.yaml"


def parse(classes, line, **options):
    parser = classes if isinstance(classes, TrlParser) else TrlParser(classes)
    return parser.parse_args_and_config(line.split(), **options)


def typed(*values):
    return [(type(value), value) for value in values]


@pytest.mark.parametrize("options", [{}, {"fail_with_unknown_args": False}, {"return_remaining_strings": True}])
def test_options_with_no_job_reach_the_config_with_their_types(options):
    line = recipe("do_eval: yes\ndataset_num_proc: 2\nexp_name: 007\nlabel_names: [a]\ndo_predict: true")
    line += " --do_train --do-predict f --local-rank=-1 --entropy_target 3 --no_dataloader_pin_memory"
    line += ' --fsdp_config {"a":1} --ignore_bias_buffers'
    script, args = parse((ScriptArguments, GRPOConfig), line, **options)[:2]
    assert typed(args.do_train, args.do_eval, args.do_predict) == typed(True, True, False)
    assert typed(args.dataset_num_proc, args.entropy_target, args.exp_name) == typed(2, 3.0, "007")
    assert (args.label_names, args.fsdp_config, args.dataloader_pin_memory) == (["a"], {"a": 1}, False)
    assert args.local_rank == -1 and script.ignore_bias_buffers is True


@pytest.mark.parametrize("options", [{"fail_with_unknown_args": False}, {"return_remaining_strings": True}])
def test_an_option_that_covey_refuses_is_refused_however_lenient_the_parse(options):
    with pytest.raises(UsageError, match="neftune_noise_alpha"):
        parse(GRPOConfig, recipe("neftune_noise_alpha: 5"), **options)


def test_an_option_with_no_job_needs_a_config_to_keep_it():
    with pytest.raises(UsageError, match="none of the dataclasses takes do_train"):
        parse(Mine, "--size 1 --do_train")


@pytest.mark.parametrize("order", [1, -1])
def test_a_scripts_field_keeps_an_option_that_only_covey_has_and_shares_one_of_trls(order):
    @dataclass
    class Script(ScriptArguments):
        system_prompt: int = 0
        reward_model_path: str = ""
        seed: int = 0

    line = recipe("system_prompt: 3") + " --reward_model_path judge --seed 5"
    script, args = parse((Script, GRPOConfig)[::order], line)[::order]
    assert (script.system_prompt, script.reward_model_path, script.seed) == (3, "judge", 5)
    assert (args.system_prompt, args.reward_model_path, args.seed) == (None, None, 5)
    assert parse((Script, PPOConfig), line)[1].reward_model_path == "judge"


def test_a_scripts_argument_keeps_such_a_name_too():
    parser = TrlParser(GRPOConfig)
    parser.add_argument("--max-prompt-length", type=int)
    parser.add_argument_group("mine").add_argument("--exp_name")
    args, others = parse(parser, "--max-prompt-length 4 --exp_name x")
    assert args.max_prompt_length is None and vars(others) == {"max_prompt_length": 4, "exp_name": "x"}


def test_added_arguments_and_defaults_come_back_in_a_namespace():
    parser = TrlParser(GRPOConfig)
    parser.add_argument("data")
    parser.add_argument("--depth", type=int, required=True)
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("--lr", dest="learning_rate")
    parser.set_defaults(stage="rl", kl_coef=0.5, seed=1, optim="sgd")
    args, others = parse(parser, recipe("depth: '2'\nseed: 3") + " --local_rank 0 rows")
    assert vars(others) == {"data": "rows", "depth": 2, "fast": False, "stage": "rl"}
    assert (args.beta, args.seed, args.optim, args.learning_rate) == (0.5, 3, "sgd", 1e-6)
    args, others = parse(parser, "--config r.yaml rows --depth 4 --lr 0.1 --fast")
    assert (others.depth, others.fast, args.learning_rate) == (4, True, 0.1)
    with pytest.raises(UsageError, match="required: --depth"):
        parse(parser, "rows")


def test_a_script_may_declare_the_config_flag_itself():
    parser = TrlParser(GRPOConfig)
    parser.add_argument("--config")
    args, others = parse(parser, recipe("seed: 3"))
    assert (args.seed, others.config) == (3, "r.yaml")
    assert parser.parse_args_into_dataclasses(["--config", "mine.toml"])[1].config == "mine.toml"


def test_enums_aliases_choices_and_defaults():
    assert parse(Mine, "--size 1") == (Mine(1, False),)
    assert parse(Mine, "--size 1 --verbose y --level 2 -c blue") == (Mine(1, True, Level.HIGH, colour="blue"),)
    for flags, message in (("--level 3", "one of 1, 2"), ("--colour green", "one of red, blue")):
        with pytest.raises(UsageError, match=message):
            parse(Mine, f"--size 1 {flags}")


def test_any_switch_can_be_turned_off():
    (args,) = parse(GRPOConfig, recipe("bf16: true") + " --no_bf16 --no-gradient-checkpointing --no_shuffle_dataset")
    assert typed(args.bf16, args.gradient_checkpointing, args.shuffle_dataset) == typed(False, False, False)
    with pytest.raises(UsageError, match="no_seed"):
        parse(GRPOConfig, "--no_seed")


def test_what_nothing_takes_is_refused_returned_or_warned_of(said):
    line = recipe("shade: dark") + " --size 1"
    with pytest.raises(UsageError, match=r"r\.yaml: .*shade"):
        parse(Mine, line)
    assert parse(Mine, line, fail_with_unknown_args=False)[0].size == 1 and "takes them: shade" in said.text
    line += " --my-flag 2"
    assert parse(Mine, line, return_remaining_strings=True)[1] == ["--shade", "dark", "--my-flag", "2"]
    separate = parse(Mine, line, return_remaining_strings=True, separate_remaining_strings=True)
    assert separate[1:] == (["--shade", "dark"], ["--my-flag", "2"])
    with pytest.raises(UsageError, match="my_flag"):
        parse(Mine, line, fail_with_unknown_args=False)


def test_a_dictionary_json_and_yaml_give_the_same(tmp_path):
    options = {"size": 2, "kl_coef": 0.5, "learning_rate": "1e-5", "do_train": True}
    (tmp_path / "o.json").write_text(json.dumps(options))
    parser = TrlParser((Mine, GRPOConfig))
    for mine, args in (parser.parse_dict(options), parser.parse_json_file("o.json"), parser.parse_yaml_file("o.json")):
        assert (mine.size, args.beta, args.learning_rate, args.do_train) == (2, 0.5, 1e-5, True)
    with pytest.raises(UsageError, match="shade"):
        parser.parse_dict(options | {"shade": 1})
    assert parser.parse_dict(options | {"shade": 1}, allow_extra_keys=True)[0].size == 2


def test_defaults_from_a_config_satisfy_required_fields():
    parser = TrlParser(Mine)
    assert parser.set_defaults_with_config(size=4, shade=1) == ["--shade", "1"]
    assert [parse(parser, line)[0].size for line in ("", "--size 5")] == [4, 5]


def test_files_of_flags_come_before_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--names", "c"])
    (tmp_path / "train.args").write_text("--size 1\n--names b")
    (tmp_path / "more").write_text("--size 2")
    parser = TrlParser(Mine)
    assert parser.parse_args_and_config() == parser.parse_args_into_dataclasses() == (Mine(1, False, names=["c"]),)
    assert parser.parse_args_into_dataclasses(["--from", "more"], args_file_flag="--from")[0].size == 2
    assert parser.parse_args_into_dataclasses([], args_filename="more") == (Mine(2, False),)
    with pytest.raises(UsageError, match="Could not read absent"):
        parser.parse_args_into_dataclasses(args_filename="absent")


def test_parse_args_and_subcommands_give_one_typed_namespace():
    expected = {"size": 2, "verbose": False, "level": Level.LOW, "names": ["a"], "colour": "red"}
    assert vars(TrlParser(Mine).parse_args(["--size", "2"])) == expected
    parser = TrlParser()
    parser.add_subparsers(dest="command").add_parser("go", dataclass_types=[Mine])
    (found,) = parse(parser, f"go {recipe('size: 2')}")
    assert vars(found) == expected | {"command": "go"}


def test_trust_remote_code_is_where_old_and_new_scripts_read_it():
    model, args = parse((ModelConfig, GRPOConfig), "--trust_remote_code")
    assert model.trust_remote_code is args.trust_remote_code is True
    assert [parse(ModelConfig, line)[0].trust_remote_code for line in ("--trust_remote_code", "")] == [True, False]


@pytest.mark.parametrize(("text", "targets"), [("q_proj", {"q_proj"}), (".*_proj", ".*_proj")])
def test_one_lora_target_is_a_name_or_a_pattern(text, targets):
    for line in (f"--lora_target_modules {text}", recipe(f"lora_target_modules: {text}")):
        assert get_peft_config(parse(ModelConfig, f"--use_peft {line}")[0]).target_modules == targets


def test_env_must_be_a_mapping():
    with pytest.raises(UsageError, match="env must hold"):
        parse(GRPOConfig, recipe("env: quiet"))
