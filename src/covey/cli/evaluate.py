"""`covey eval`."""

from dataclasses import dataclass, fields
from pathlib import Path

import covey
from covey.cli import inputs, policy, prompts
from covey.compat.mixture import DatasetMixtureConfig
from covey.config.algorithms import GRPOConfig
from covey.config.common import Optimizer
from covey.config.fields import option
from covey.config.parser import ArgumentParser
from covey.config.scripts import ModelConfig
from covey.console import is_main_process, log
from covey.errors import UsageError


@dataclass(kw_only=True)
class EvalInputs(inputs.Inputs):
    """Those of `covey eval`"""

    compare_to: str | None = option(None, "A second model, scored on the same prompts.")
    output: str | None = option(None, "A JSON file for the metrics.")


@dataclass(kw_only=True)
class EvalConfig(GRPOConfig):
    def __post_init__(self) -> None:
        self.num_generations_eval = self.num_generations_eval or self.num_generations
        self.num_generations = max(2, self.num_generations)  # one is enough here, though not for training
        super().__post_init__()


_ONLY_FOR_TRAINING = {
    *(field.name for field in fields(Optimizer)),
    *policy.LORA,
    *"""
    dataset_train_split max_steps total_episodes num_train_epochs gradient_accumulation_steps prompts_per_step
    generation_batch_size steps_per_generation num_iterations shuffle_dataset data_seed dynamic_sampling
    dynamic_sampling_max_factor beta sync_ref_model ref_model_sync_steps ref_model_mixup_alpha gradient_checkpointing
    gradient_checkpointing_kwargs report_to logging_strategy logging_steps logging_first_step num_sample_generations
    save_strategy save_steps save_total_limit resume_from_checkpoint overwrite_output_dir eval_strategy eval_steps
    eval_delay eval_on_start metric_for_best_model greater_is_better load_best_model_at_end push_to_hub hub_model_id
    hub_private_repo hub_revision
    """.split(),  # noqa: SIM905
}
_SWITCHED_OFF = (None, False, "no", "none", ["none"])


def _refuse_training_flags(parser: ArgumentParser, args: EvalConfig) -> None:
    """A training recipe may be used as it is, so its keys only get a line."""
    flags = parser.from_flags & _ONLY_FOR_TRAINING
    if flags := {name for name in flags if getattr(args, name, True) not in _SWITCHED_OFF}:
        raise UsageError(
            f"Only training has a use for {policy.as_flags(flags)}. Here --model_name_or_path names the model or "
            "checkpoint, --dataset_test_split the prompts, and --output a file for the metrics."
        )
    if keys := parser.from_recipe & _ONLY_FOR_TRAINING:
        log.info(f"Passed over in the recipe, as only training has a use for them: {', '.join(sorted(keys))}.")


def run(command: str, words: list[str]) -> None:
    parser = ArgumentParser(
        (EvalInputs, DatasetMixtureConfig, ModelConfig, EvalConfig), prog="covey eval", usage="%(prog)s [options]"
    )
    given, mixture, model, args = parser.parse_args_and_config(words)
    _refuse_training_flags(parser, args)
    args.beta = 0.0
    args.sync_ref_model = False
    args.report_to = "none"
    named = (parser.from_flags | parser.from_recipe) - _ONLY_FOR_TRAINING
    inputs.check(
        given, model, args, has_prompts=bool(given.eval_dataset_name or given.dataset_name or mixture.datasets)
    )
    model.use_peft = model.load_in_4bit or model.load_in_8bit  # a new adapter changes nothing
    policy.check(model, args, named)
    rows = prompts.Source(given, mixture, args.prompt_column).for_evaluation()
    trainer = covey.GRPOTrainer(**inputs.trainer_arguments(given, model, args, named), eval_dataset=rows)
    metrics = trainer.evaluate(compare_to=given.compare_to)
    trainer.log_metrics("eval", metrics)
    if given.output and is_main_process():
        from covey.keeping import keep_unless_marked
        from covey.run import files

        Path(given.output).parent.mkdir(parents=True, exist_ok=True)
        keep_unless_marked(Path(given.output), b'"eval_')
        files.replace(Path(given.output), [files.to_json(metrics, indent=2), "\n"])
