"""`covey grpo`, `covey rloo`, `covey ppo` and `covey distill`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import covey
from covey.arguments import init_kwargs_by_teacher
from covey.cli import inputs, policy, prompts
from covey.compat.mixture import DatasetMixtureConfig
from covey.config.algorithms import DistillationConfig
from covey.config.fields import option
from covey.config.parser import ArgumentParser
from covey.config.scripts import ModelConfig
from covey.console import log
from covey.errors import UsageError

_CLASSES = {"grpo": "GRPO", "rloo": "RLOO", "ppo": "PPO", "distill": "Distillation"}  # how their names start


@dataclass(kw_only=True)
class TrainInputs(inputs.Inputs):
    """The commands' inputs"""

    dry_run: bool = option(False, "Check the config, the data and the rewards, and train nothing.")
    sanity_check: bool = option(False, "Train on the first 1,000 rows.")


def run(command: str, words: list[str]) -> None:
    name = _CLASSES[command]
    parser = ArgumentParser(
        (TrainInputs, DatasetMixtureConfig, ModelConfig, getattr(covey, f"{name}Config")),
        prog=f"covey {command}",
        usage="%(prog)s [options]",
    )
    given, mixture, model, args = parser.parse_args_and_config(words)
    named = parser.from_flags | parser.from_recipe
    has_rows = bool(given.dataset_name or mixture.datasets)
    inputs.check(given, model, args, has_prompts=has_rows or bool(given.environment_factory))
    policy.check(model, args, named)
    if "use_peft" in named and not model.use_peft and (adapter := policy.adapter_folder(model, args)):
        raise UsageError(f"use_peft is off, but {adapter} is an adapter. Drop it, or merge the adapter into its base.")
    source = prompts.Source(given, mixture, args.prompt_column)
    train = source.for_training() if has_rows else None
    evaluates = given.eval_dataset_name or mixture.test_split_size or args.eval_strategy != "no" or args.eval_on_start
    held_out = source.held_out() if evaluates else None
    if given.sanity_check:
        train = train and train.head(1000)
        held_out = held_out and held_out.head(1000)
    arguments = inputs.trainer_arguments(given, model, args, named)
    if isinstance(args, DistillationConfig):
        args.teacher_model_init_kwargs = _teachers_options(model, args, named)
    if not has_rows and isinstance(arguments["environment_factory"], Mapping):
        raise UsageError("Give --dataset_name, with an `environment` column that picks each row's factory.")
    if not has_rows and (unused := named & {"dataset_train_split", "sanity_check"}):
        raise UsageError(f"With no dataset, {policy.as_flags(unused)} would do nothing.")

    from covey.run.folder import RunFolder

    if not (args.resume_from_checkpoint or args.overwrite_output_dir):
        RunFolder(Path(args.output_dir)).refuse_if_taken(args.sft_model_path or model.model_name_or_path)
    trainer_class = getattr(covey, f"{name}Trainer")
    arguments |= {"train_dataset": train, "eval_dataset": held_out}
    if given.dry_run:
        from covey.cli.dry_run import dry_run

        return dry_run(trainer_class, arguments)
    trainer = trainer_class(**arguments)
    trainer.train()
    if args.save_strategy == "no":
        trainer.save_model()
    if held_out is not None and args.eval_strategy == "no":
        trainer.evaluate()
    log.info(f"The model is in {args.output_dir}. To see how it went, open {Path(args.output_dir) / 'report.html'}")


def _teachers_options(model: ModelConfig, args: DistillationConfig, named: set[str]) -> dict[str, Any] | None:
    """--dtype and --attn_implementation hold for teachers too, unless they have their own. Quantisation does not."""
    teachers = args.teacher_model_name_or_path
    if not teachers:
        raise UsageError("Give --teacher_model_name_or_path.")
    shared = {name: getattr(model, name) for name in ("dtype", "attn_implementation") if name in named}
    own = init_kwargs_by_teacher(teachers, args.teacher_model_init_kwargs)
    each = {key: shared | options for key, options in own.items() if shared or options}
    return each.get(None, each) or None
