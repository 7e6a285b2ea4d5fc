"""Runs the sentiment recipes on a file of review openings, holding out its last 128, and prints one JSON line each.

    python benchmarks/sentiment.py openings.jsonl runs/sentiment grpo rloo ppo ppo-whitened --seeds 0 1 2
    python benchmarks/sentiment.py openings.jsonl runs/timed grpo trl

`trl` is TRL's GRPO with the same settings. The model's text can be offensive: mind that before sharing a run folder.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

import covey
from covey.cli.inputs import Inputs, trainer_arguments
from covey.data.rows import open_rows

RECIPES, HELD_OUT = Path(__file__).parents[1] / "recipes", 128
SHARED = ("learning_rate", "lr_scheduler_type", "beta", "num_generations", "max_completion_length", "max_steps", "seed")


class Timed(TrainerCallback):
    """Writes what `covey report` reads of a run."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.lines = folder, []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "reward" in logs:
            self.lines.append(logs | {"step": state.global_step, "elapsed": time.perf_counter() - self.start})
            (self.folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in self.lines))


def with_trl(given: dict[str, Any], rows: list[dict[str, str]]) -> list[dict[str, float]]:
    import datasets
    import trl

    args, folder = given["args"], Path(given["args"].output_dir)
    settings = {
        name: getattr(args, name) for name in (*SHARED, "per_device_train_batch_size", "logging_steps", "output_dir")
    }
    best = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_dropout": True,
        "save_strategy": "no",
    }
    config, timed = trl.GRPOConfig(**settings, **best, disable_tqdm=True), Timed(folder)
    trl.GRPOTrainer(
        given["model"], given["reward_funcs"], config, datasets.Dataset.from_list(rows), callbacks=[timed]
    ).train()
    run = {
        "format_version": 1,
        "algorithm": "TRL grpo",
        "model": given["model"],
        "config": {"run_name": "TRL 1.20, GRPO"},
    }
    (folder / "run.json").write_text(json.dumps(run))
    return timed.lines


def run(name: str, seed: int, rows: list[dict[str, str]], folder: Path) -> dict[str, Any]:
    kind = {"trl": "grpo", "ppo-whitened": "ppo"}.get(name, name)
    flags = ["--config", str(RECIPES / f"sentiment-{kind}.yaml"), "--seed", str(seed), "--output_dir", str(folder)]
    flags += [
        "--save_strategy",
        "no",
        "--disable_tqdm",
        "--run_name",
        f"Covey, {name.upper().replace('-WHITENED', ', whitened rewards')}",
    ]
    parser = covey.ArgumentParser((Inputs, covey.ModelConfig, getattr(covey, f"{kind.upper()}Config")))
    given = trainer_arguments(*parser.parse_args_and_config(flags + ["--whiten_rewards"] * (name == "ppo-whitened")))
    if name == "trl":
        lines, figures = with_trl(given, rows[:-HELD_OUT]), {}
    else:
        trainer = getattr(covey, f"{kind.upper()}Trainer")(
            **given, train_dataset=rows[:-HELD_OUT], eval_dataset=rows[-HELD_OUT:]
        )
        figures = {"before": trainer.evaluate()["eval_reward"]}
        trainer.train()
        figures["after"] = trainer.evaluate()["eval_reward"]
        lines = [line for line in trainer.state.log_history if "reward" in line]
    last = {"reward": fmean(x["reward"] for x in lines[-5:]), "kl_per_token": fmean(x["kl"] for x in lines[-5:])}
    return {key: round(value, 3) for key, value in (figures | last | {"seconds": lines[-1]["elapsed"]}).items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts")
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="+", choices=["grpo", "rloo", "ppo", "ppo-whitened", "trl"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    cli = parser.parse_args()
    prompts = [{"prompt": row["prompt"]} for _, row in open_rows(cli.prompts)]
    for seed in cli.seeds:
        for name in cli.runs:
            print(
                json.dumps({"run": name, "seed": seed} | run(name, seed, prompts, cli.folder / f"{name}-{seed}")),
                flush=True,
            )
