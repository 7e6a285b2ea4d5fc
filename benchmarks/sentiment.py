"""Runs the sentiment recipes on a file of review openings, holding out its last 128, and prints one JSON line each.

    python benchmarks/sentiment.py openings.jsonl runs/sentiment grpo rloo ppo ppo-whitened --seeds 0 1 2

The model's text can be offensive: mind that before sharing a run folder.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

import covey
from covey.cli.inputs import Inputs, trainer_arguments
from covey.data.rows import open_rows

RECIPES, HELD_OUT = Path(__file__).parents[1] / "recipes", 128


def run(name: str, seed: int, rows: list[dict[str, str]], folder: Path) -> dict[str, Any]:
    kind = name.removesuffix("-whitened")
    flags = ["--config", str(RECIPES / f"sentiment-{kind}.yaml"), "--seed", str(seed), "--output_dir", str(folder)]
    title = name.upper().replace("-WHITENED", ", whitened rewards")
    flags += ["--save_strategy", "no", "--disable_tqdm", "--run_name", f"Covey, {title}"]
    parser = covey.ArgumentParser((Inputs, covey.ModelConfig, getattr(covey, f"{kind.upper()}Config")))
    given = trainer_arguments(*parser.parse_args_and_config(flags + ["--whiten_rewards"] * (name == "ppo-whitened")))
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
    parser.add_argument("runs", nargs="+", choices=["grpo", "rloo", "ppo", "ppo-whitened"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    cli = parser.parse_args()
    prompts = [{"prompt": row["prompt"]} for _, row in open_rows(cli.prompts)]
    for seed in cli.seeds:
        for name in cli.runs:
            print(
                json.dumps({"run": name, "seed": seed} | run(name, seed, prompts, cli.folder / f"{name}-{seed}")),
                flush=True,
            )
