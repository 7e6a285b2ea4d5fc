"""`covey eval`."""

from dataclasses import dataclass
from pathlib import Path

import covey
from covey.cli import inputs
from covey.config.algorithms import GRPOConfig
from covey.config.fields import option
from covey.config.parser import ArgumentParser
from covey.config.scripts import ModelConfig
from covey.console import is_main_process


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
        self.beta = 0.0
        self.sync_ref_model = False
        self.report_to = "none"
        super().__post_init__()


def run(command: str, words: list[str]) -> None:
    parser = ArgumentParser((EvalInputs, ModelConfig, EvalConfig), prog="covey eval", usage="%(prog)s [options]")
    given, model, args = parser.parse_args_and_config(words)
    given.dataset_name = given.eval_dataset_name or given.dataset_name
    model.use_peft = model.load_in_4bit or model.load_in_8bit  # a new adapter changes nothing
    inputs.check(given, model, args)
    rows = inputs.rows(given, args, given.dataset_name, given.dataset_test_split)
    trainer = covey.GRPOTrainer(**inputs.trainer_arguments(given, model, args), eval_dataset=rows)
    metrics = trainer.evaluate(compare_to=given.compare_to)
    trainer.log_metrics("eval", metrics)
    if given.output and is_main_process():
        from covey.run import files

        Path(given.output).parent.mkdir(parents=True, exist_ok=True)
        files.replace(Path(given.output), [files.to_json(metrics, indent=2), "\n"])
