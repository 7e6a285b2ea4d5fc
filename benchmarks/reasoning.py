"""Trains SmolLM2-135M-Instruct to reverse lists of words, and prints one JSON line for each run.

    pip install reasoning-gym
    python benchmarks/reasoning.py runs/reversal covey-grpo covey-rloo covey-ppo trl-grpo --seeds 0 1 2
    covey report runs/reversal/* --x time --metrics eval_reward --output reversal.png

The task is `word_sequence_reversal` of Reasoning Gym (Stojanovski et al. 2025), with two or three words. Both libraries
get the same rows, reward and settings. The clock stands while the weights are examined, which one piece of code does
for both. Each run leaves a folder with those figures, for `covey report`.
"""

import argparse
import importlib
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import TrainerCallback, set_seed

import covey

MODEL, HELD_OUT, EXAMINED_EVERY = "HuggingFaceTB/SmolLM2-135M-Instruct", 200, 10
SETTINGS = {
    "max_steps": 40,
    "per_device_train_batch_size": 32,
    "num_generations": 8,
    "max_completion_length": 16,
    "temperature": 0.8,
    "learning_rate": 6e-4,
    "lr_scheduler_type": "linear",
    "beta": 0.0,
    "num_iterations": 1,
}
OF_ONE = {"grpo": {"scale_rewards": "batch"}}  # by the group, the least gain in a wrong reply would count in full
ON_A_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "model_init_kwargs": {"dtype": "float32"}}
QUIET = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": EXAMINED_EVERY}

Row = dict[str, Any]


def adapter() -> LoraConfig:
    return LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")


def questions(first: int, count: int) -> list[Row]:
    """The gym makes each from its number alone."""
    gym = importlib.import_module("reasoning_gym")
    entries = gym.create_dataset("word_sequence_reversal", size=count, seed=first, min_words=2, max_words=3)
    return [{"prompt": [{"role": "user", "content": each["question"]}], "answer": each["answer"]} for each in entries]


def make_rows(seed: int) -> tuple[list[Row], list[Row]]:
    """(training rows, held-out rows). The held-out ones are the same for every seed."""
    held_out = questions(0, HELD_OUT)
    taken = {row["answer"] for row in held_out}
    return [row for row in questions(10_000 * (seed + 1), 2000) if row["answer"] not in taken], held_out


def score(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """The reward, by the gym's rule: the share of the reply that is the answer, or 0 if that is not in it.

    Letter case, a full stop, and a lead-in that ends with a colon do not count.
    """
    replies = [chat[0]["content"].rpartition(":")[2].strip().removesuffix(".").lower() for chat in completions]
    pairs = zip(replies, map(str.lower, answer), strict=True)
    return [len(right) / len(reply) if right in reply else 0.0 for reply, right in pairs]


def accuracy(completions: list[Any], answer: list[str]) -> list[float]:
    return [float(each == 1) for each in score(completions, answer)]


class Examiner(TrainerCallback):
    """Times training, and every few steps has a copy of the model answer the held-out questions greedily."""

    def __init__(self, held_out: list[Row], scratch: str) -> None:
        greedy = {"top_k": 1, "num_generations_eval": 1, "max_completion_length": SETTINGS["max_completion_length"]}
        args = covey.GRPOConfig(scratch, **greedy | ON_A_CPU | QUIET)
        self.copy = covey.GRPOTrainer(MODEL, accuracy, args, eval_dataset=held_out, peft_config=adapter())
        self.lines: list[dict[str, float]] = []
        self._elapsed = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._examine(0, model)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if state.global_step % EXAMINED_EVERY == 0:
            self._elapsed += time.perf_counter() - self._since
            self._examine(state.global_step, model)

    def _examine(self, step: int, model: Any) -> None:
        set_peft_model_state_dict(self.copy.model, get_peft_model_state_dict(model))
        found = self.copy.evaluate()
        kept = {name: found[name] for name in found if name.startswith(("eval_reward_ci", "eval_prompts"))}
        self.lines.append({"step": step, "elapsed": self._elapsed, "eval_reward": found["eval_reward"]} | kept)
        self._since = time.perf_counter()


def run(name: str, seed: int, folder: Path, overrides: dict[str, Any]) -> list[dict[str, float]]:
    library, algorithm = name.split("-")
    module = importlib.import_module(library)
    rows, held_out = make_rows(seed)
    settings = SETTINGS | OF_ONE.get(algorithm, {}) | {"seed": seed} | overrides
    with tempfile.TemporaryDirectory() as scratch:
        examiner = Examiner(held_out, f"{scratch}/copy")
        args = getattr(module, f"{algorithm.upper()}Config")(f"{scratch}/run", **settings | ON_A_CPU | QUIET)
        set_seed(seed)
        getattr(module, f"{algorithm.upper()}Trainer")(
            model=MODEL,
            reward_funcs=score,
            args=args,
            train_dataset=Dataset.from_list(rows),
            peft_config=adapter(),
            callbacks=[examiner],
        ).train()
    folder.mkdir(parents=True, exist_ok=True)
    config = settings | {"run_name": f"{'TRL' if library == 'trl' else 'Covey'}, {algorithm.upper()}"}
    described = {"format_version": 1, "algorithm": name, "model": MODEL, "config": config}
    (folder / "run.json").write_text(json.dumps(described | {"given": {"reward accuracy": "accuracy"}}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in examiner.lines))
    return examiner.lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="+", choices=["covey-grpo", "covey-rloo", "covey-ppo", "trl-grpo", "trl-rloo"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--set", type=json.loads, default={}, help="config overrides, as JSON")
    cli = parser.parse_args()
    for seed in cli.seeds:
        for name in cli.runs:
            lines = run(name, seed, cli.folder / f"{name}-{seed}", cli.set)
            course = [(round(line["elapsed"]), line["eval_reward"]) for line in lines]
            last = [round(lines[-1][f"eval_reward_ci_{end}"], 3) for end in ("low", "high")]
            print(json.dumps({"run": name, "seed": seed, "seconds_and_accuracy": course, "interval": last}), flush=True)
