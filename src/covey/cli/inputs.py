"""What the training and evaluation commands share: from flags to a trainer's model, prompts and rewards."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.config.common import TrainerConfig
from covey.config.fields import option
from covey.config.scripts import ModelConfig, ScriptArguments, get_peft_config, get_quantization_config
from covey.errors import UsageError


@dataclass(kw_only=True)
class Inputs(ScriptArguments):
    reward_funcs: list[str] | None = option(None, "Each a built-in, module:function, file.py:function or a model.")
    reward_model_name_or_path: str | None = option(None, "The same as reward_model_path.")
    eval_dataset_name: str | None = option(None, "Held-out prompts; by default the dataset's test split.")


def check(inputs: Inputs, model: ModelConfig, args: TrainerConfig) -> None:
    args.reward_model_path = args.reward_model_path or inputs.reward_model_name_or_path
    needs = {
        "--model_name_or_path": model.model_name_or_path or args.sft_model_path,
        "--dataset_name": inputs.dataset_name,
        "--reward_funcs or --reward_model_path": inputs.reward_funcs or args.reward_model_path,
    }
    if missing := [flag for flag, value in needs.items() if not value]:
        raise UsageError(f"Give {', and '.join(missing)}.")
    if (model.load_in_4bit or model.load_in_8bit) and not model.use_peft:
        raise UsageError("Quantised weights cannot be trained. Add --use_peft, to train an adapter on them.")


def rows(inputs: Inputs, args: TrainerConfig, name: str | None, split: str) -> Any:
    from covey.data.rows import load_split

    options = {"config": inputs.dataset_config, "streaming": inputs.dataset_streaming}
    return load_split(str(name), split=split, prompt_column=args.prompt_column, **options)  # type: ignore[arg-type]


def held_out_rows(inputs: Inputs, args: TrainerConfig) -> Any:
    if inputs.eval_dataset_name is None and Path(str(inputs.dataset_name)).is_file():
        raise UsageError(f"{inputs.dataset_name} is one file, with no test split. Give --eval_dataset_name.")
    return rows(inputs, args, inputs.eval_dataset_name or inputs.dataset_name, inputs.dataset_test_split)


def _reward(spec: str) -> Any:
    from covey.rewards._lookup import is_built_in, resolve

    names_a_model = (
        not is_built_in(spec) and ":" not in spec and not spec.endswith(".py") and ("/" in spec or Path(spec).is_dir())
    )
    return spec if names_a_model else resolve(spec)


def trainer_arguments(inputs: Inputs, model: ModelConfig, args: TrainerConfig) -> dict[str, Any]:
    rewards = [_reward(spec) for spec in inputs.reward_funcs or ()]
    loading = {"dtype": model.dtype, "revision": model.model_revision, "attn_implementation": model.attn_implementation}
    options = {name: value for name, value in loading.items() if value} | dict(args.model_init_kwargs or {})  # type: ignore[arg-type]
    return {
        "model": model.model_name_or_path,
        "reward_funcs": rewards,
        "reward_model": args.reward_model_path,
        "args": dataclasses.replace(args, model_init_kwargs=options),
        "peft_config": get_peft_config(model),
        "quantization_config": get_quantization_config(model),
    }
