"""What the training and evaluation commands share: from flags to a trainer's model, rewards and environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.arguments import listed
from covey.cli import policy
from covey.config.common import TrainerConfig
from covey.config.fields import option
from covey.config.scripts import ModelConfig, ScriptArguments, get_peft_config, get_quantization_config
from covey.console import log
from covey.errors import UsageError


@dataclass(kw_only=True)
class Inputs(ScriptArguments):
    reward_funcs: list[str] | None = option(None, "Each a built-in, module:function, file.py:function or a model.")
    reward_model_name_or_path: str | None = option(None, "The same as reward_model_path.")
    eval_dataset_name: str | None = option(None, "Held-out prompts; by default the dataset's test split.")
    tools: list[str] | None = option(None, "Each file.py:name or module:name, of a function or a list of them.")
    environment: str | None = option(None, "A class with reset and step, as file.py:name or module:name.")
    environment_factory: str | None = option(None, "A class whose methods are tools, or a dict of them, likewise.")
    agent: str | None = option(None, "A function that plays an episode through an endpoint, likewise.")


def check(inputs: Inputs, model: ModelConfig, args: TrainerConfig, has_prompts: bool) -> None:
    trls_spelling = inputs.reward_model_name_or_path
    if trls_spelling and args.reward_model_path not in (None, trls_spelling):
        raise UsageError(
            "--reward_model_path and --reward_model_name_or_path are one option. List more in --reward_funcs."
        )
    args.reward_model_path = args.reward_model_path or trls_spelling
    needs = {
        "--model_name_or_path": model.model_name_or_path or args.sft_model_path,
        "--dataset_name": has_prompts,
        "--reward_funcs or --reward_model_path": (
            inputs.reward_funcs
            or args.reward_model_path
            or inputs.environment
            or inputs.environment_factory
            or inputs.agent
            or not args._learns_from_rewards
        ),
    }
    if missing := [flag for flag, value in needs.items() if not value]:
        raise UsageError(f"Give {', and '.join(missing)}.")
    if trls_spelling and len(set(args.reward_weights or ())) > 1:
        log.warning(
            "The reward model takes the last of reward_weights, where in TRL it takes the first. To choose its place, "
            "name it in --reward_funcs."
        )


def _reward(spec: str) -> Any:
    from covey.rewards._lookup import is_built_in, resolve

    names_a_model = (
        not is_built_in(spec) and ":" not in spec and not spec.endswith(".py") and ("/" in spec or Path(spec).is_dir())
    )
    return spec if names_a_model else resolve(spec)


def _multi_turn(inputs: Inputs) -> dict[str, Any]:
    from covey.rewards._lookup import find

    tools = [tool for spec in inputs.tools or () for tool in listed(find(spec, "--tools", (list, tuple)))]
    several = {"environment": (), "environment_factory": (Mapping,), "agent": ()}
    named = {name: find(spec, f"--{name}", several[name]) for name in several if (spec := getattr(inputs, name))}
    return {"tools": tools or None} | named


def trainer_arguments(inputs: Inputs, model: ModelConfig, args: TrainerConfig, named: set[str]) -> dict[str, Any]:
    """named: the options that the user gave."""
    rewards = [_reward(spec) for spec in inputs.reward_funcs or ()]
    args.model_init_kwargs = policy.loading_options(model, args, named)
    return {
        "model": model.model_name_or_path,
        "reward_funcs": rewards,
        "reward_model": args.reward_model_path,
        "args": args,
        "peft_config": None if policy.adapter_folder(model, args) else get_peft_config(model),
        "quantization_config": get_quantization_config(model),
        **_multi_turn(inputs),
    }
