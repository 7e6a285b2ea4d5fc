import dataclasses
from dataclasses import dataclass, field
from typing import Literal

import pytest
from transformers import HfArgumentParser

from covey import (
    DistillationConfig,
    GRPOConfig,
    ModelConfig,
    PPOConfig,
    RLOOConfig,
    ScriptArguments,
    TrlParser,
    UsageError,
    get_peft_config,
)


def test_older_spellings_are_the_same_fields():
    old = RLOOConfig(
        rloo_k=4,
        kl_coef=0.03,
        response_length=7,
        cliprange=0.1,
        num_ppo_epochs=2,
        truncate_token_id=0,
        warmup_ratio=0.1,
    )
    assert old == RLOOConfig(
        num_generations=4,
        beta=0.03,
        max_completion_length=7,
        epsilon=0.1,
        num_iterations=2,
        stop_token_id=0,
        warmup_steps=0.1,
    )
    old.kl_coef = 0.5
    assert (old.beta, old.kl_coef, dataclasses.replace(old, seed=1).beta) == (0.5, 0.5, 0.5)
    assert ModelConfig(torch_dtype="bfloat16").dtype == "bfloat16"


def test_every_unknown_option_is_named_with_its_nearest_match():
    with pytest.raises(
        UsageError,
        match=r"lerning_rate \(did you mean learning_rate\?\).*num_generation \(did you mean num_generations",
    ):
        GRPOConfig(lerning_rate=1, num_generation=2)


def test_options_with_no_job_get_one_line(said):
    assert GRPOConfig(remove_unused_columns=False, use_liger_kernel=True, router_aux_loss_coef=0.0) == GRPOConfig()
    assert len(said.messages) == 1 and "remove_unused_columns, use_liger_kernel" in said.text


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (RLOOConfig, {"rloo_k": 1}, "2 or more"),
        (GRPOConfig, {"temperature": 0}, r"must lie in \(0, inf\)"),
        (GRPOConfig, {"learning_rate": "1e-5"}, "type float"),
        (GRPOConfig, {"loss_type": "ppo"}, "one of dapo"),
        (GRPOConfig, {"label_smoothing_factor": 0.01}, "not supported"),
        (GRPOConfig, {"router_aux_loss_coef": -0.01}, "must lie in"),
        (GRPOConfig, {"use_vllm": True, "vllm_mode": "remote"}, "colocate or server"),
        (GRPOConfig, {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": "node:80"}, "http://"),
        (GRPOConfig, {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": "http://a:b@c"}, "password"),
        (GRPOConfig, {"use_vllm": True, "vllm_engine_kwargs": {"tensor_parallel_size": 2}}, "vllm_tensor_parallel"),
        (GRPOConfig, {"sync_ref_model": True}, "beta"),
        (GRPOConfig, {"whiten_rewards": True}, "unknown option"),
        (PPOConfig, {"kl_coef": 0.1, "beta": 0.2}, "one option"),
    ],
)
def test_bad_values(config, options, message):
    with pytest.raises(UsageError, match=message):
        config(**options)


@pytest.mark.parametrize("name", [name for name in DistillationConfig.__dataclass_fields__ if name.endswith("_kwargs")])
def test_text_for_a_dictionary_must_be_json(name):
    assert getattr(DistillationConfig(**{name: '{"size": 1}'}), name) == {"size": 1}
    with pytest.raises(UsageError, match=f"{name} must be a dictionary or JSON"):
        DistillationConfig(**{name: "size=1"})


@dataclass
class Mine(PPOConfig):
    colour: str = "red"


def test_a_subclass_parses_with_the_parser_of_transformers():
    flags = "--colour blue --kl_coef 0.2 --whiten_rewards --use_peft --dataset_name d --reward_weights 1 2".split()  # noqa: SIM905
    script, mine = HfArgumentParser((ScriptArguments, Mine)).parse_args_into_dataclasses(
        flags, return_remaining_strings=True
    )[:2]
    assert (mine.colour, mine.beta, mine.whiten_rewards, mine.reward_weights, script.dataset_name) == (
        "blue",
        0.2,
        True,
        [1, 2],
        "d",
    )
    assert Mine(response_length=3).max_completion_length == 3
    assert HfArgumentParser((ModelConfig, GRPOConfig)).parse_args_into_dataclasses(["--use_peft"])[0].use_peft


@dataclass
class Extra:
    name: str
    sizes: list[int] = field(default_factory=list)
    mode: Literal["a", "b"] = "a"


RECIPE = """
learning_rate: 1e-5
save_strategy: no
run_name: 007
max_steps: 1e3
kl_coef: 0.1
bf16: no
name: x
lr_scheduler_kwargs: {min_lr: 1e-7}
"""


def parse(tmp_path, text, *flags):
    (tmp_path / "r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return TrlParser((Extra, GRPOConfig, ModelConfig)).parse_args_and_config(
        ["--config", str(tmp_path / "r.yaml"), *flags]
    )


@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace("learning_rate", "Learning-Rate"),
    ],
)
def test_a_recipe_reads_as_it_was_meant(tmp_path, saved):
    args = parse(tmp_path, saved(RECIPE))[1]
    assert (args.learning_rate, args.save_strategy, args.run_name, args.max_steps, args.beta, args.bf16) == (
        1e-5,
        "no",
        "007",
        1000,
        0.1,
        False,
    )
    assert args.lr_scheduler_kwargs == {"min_lr": 1e-7}


def test_flags_override_the_recipe(tmp_path):
    flags = "--beta 0.3 --bf16 --sizes 1 2 --mode=b --use-peft --lora_target_modules all-linear"
    flags += " --no_shuffle_dataset --use_liger_kernel true"
    extra, args, model = parse(tmp_path, RECIPE, *flags.split(), "--generation_kwargs", '{"top_k": 3}')
    assert (extra, args.beta, args.bf16, args.shuffle_dataset, args.generation_kwargs) == (
        Extra("x", [1, 2], "b"),
        0.3,
        True,
        False,
        {"top_k": 3},
    )
    assert (get_peft_config(model).r, get_peft_config(model).target_modules) == (16, "all-linear")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: x\nbeta: 1\nbeta: 2", "line 3: beta is set twice"),
        ("name: x\nbeta: 0,04", "beta is '0,04'"),
        ("name: x\nbta: 1", r"r.yaml: unknown option bta \(did you mean beta"),
        ("name: x\n\tbeta: 1", "not valid YAML.*line 2"),
        ("My recipe", "option: value"),
        ("name: x".encode("utf-16"), "not UTF-8"),
        ("a: " + "[" * 5000, "deeper than 32"),
        ("a: &a [1]\nb: [*a, *a]", "Write it out"),
        ("name: !!python/object/apply:print {}", "not valid YAML"),
        ("beta: 1", "--name is required"),
    ],
)
def test_a_recipe_that_cannot_be_read_names_the_cause(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        parse(tmp_path, text)


@pytest.mark.parametrize("name", ["vllm_server_timeout", "vllm_server_port", "vllm_group_port"])
def test_a_servers_options_are_held_to_their_limits_only_if_there_is_one(name):
    server = {"use_vllm": True, "vllm_mode": "server"}
    assert getattr(GRPOConfig(**{name: 0}), name) == 0
    assert repr(getattr(GRPOConfig(**server, **{name: "8000"}), name)) in ("8000", "8000.0")
    with pytest.raises(UsageError, match=name):
        GRPOConfig(**server, **{name: 0})
