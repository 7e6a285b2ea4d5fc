"""Trains SmolLM2-135M-Instruct to reverse lists of words, and prints one JSON line for each run.

    make install-peers && .venv/bin/pip install reasoning-gym
    export MALLOC_TRIM_THRESHOLD_=17179869184 MALLOC_MMAP_MAX_=0   # for both: it spares TRL page faults
    python benchmarks/reasoning.py runs/reversal covey-grpo covey-rloo covey-ppo --seeds 3 4 5
    python benchmarks/reasoning.py runs/timed covey-grpo trl-grpo --seeds 3 4 5 --until 0.7
    covey report runs/timed/* --x time --metrics eval_reward --output reversal.png

The task is `word_sequence_reversal` of Reasoning Gym (Stojanovski et al. 2025), with two or three words. Both libraries
get the same rows, reward and settings. The clock stands while the weights are examined, which one piece of code does
for both. Each run leaves a folder with those figures, for `covey report`.
"""

import argparse
import importlib
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import TrainerCallback, set_seed

import covey

MODEL, HELD_OUT, EXAMINED_EVERY = "HuggingFaceTB/SmolLM2-135M-Instruct", 200, 5
SETTINGS = {
    "max_steps": 30,
    "per_device_train_batch_size": 32,
    "num_generations": 8,
    "max_completion_length": 16,
    "temperature": 0.8,
    "learning_rate": 6e-4,
    "lr_scheduler_type": "linear",
    "beta": 0.0,
    "num_iterations": 1,
}
ON_A_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "model_init_kwargs": {"dtype": "float32"}}
QUIET = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": EXAMINED_EVERY}

# Without these, about one sampled reply in a hundred is right, and some seeds never learn. They also suit
# Covey, which computes them once for all prompts.
EXAMPLES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Reverse this list of words: red, cup, under"},
    {"role": "assistant", "content": "under, cup, red"},
    {"role": "user", "content": "Reverse this list of words: old, sing"},
    {"role": "assistant", "content": "sing, old"},
]

Row = dict[str, Any]


def adapter() -> LoraConfig:
    return LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")


def questions(first: int, count: int) -> list[Row]:
    """The gym makes each from its number alone."""
    gym = importlib.import_module("reasoning_gym")
    entries = gym.create_dataset("word_sequence_reversal", size=count, seed=first, min_words=2, max_words=3)
    return [
        {"prompt": [*EXAMPLES, {"role": "user", "content": entry["question"]}], "answer": entry["answer"]}
        for entry in entries
    ]


def make_rows(seed: int) -> tuple[list[Row], list[Row]]:
    """(training rows, held-out rows). The held-out ones are the same for every seed."""
    held_out = questions(0, HELD_OUT)
    taken = {row["answer"] for row in held_out}
    return [row for row in questions(10_000 * (seed + 1), 2000) if row["answer"] not in taken], held_out


def accuracy(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """The reward: 1 if the reply is the reversed list and nothing else, in any letter case."""
    replies = [chat[0]["content"].strip() for chat in completions]
    return [float(reply.lower() == right.lower()) for reply, right in zip(replies, answer, strict=True)]


class Examiner(TrainerCallback):
    """Times training, and every few steps has a copy of the model answer the held-out questions greedily."""

    def __init__(self, held_out: list[Row], scratch: str, until: float = math.inf) -> None:
        greedy = {"top_k": 1, "num_generations_eval": 1, "max_completion_length": SETTINGS["max_completion_length"]}
        args = covey.GRPOConfig(scratch, **greedy | ON_A_CPU | QUIET)
        self.copy = covey.GRPOTrainer(MODEL, accuracy, args, eval_dataset=held_out, peft_config=adapter())
        self.lines: list[dict[str, float]] = []
        self.until = until
        self._elapsed = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._examine(0, model)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if state.global_step % EXAMINED_EVERY == 0:
            self._elapsed += time.perf_counter() - self._since
            self._examine(state.global_step, model)
            control.should_training_stop |= self.lines[-1]["eval_reward"] >= self.until

    def _examine(self, step: int, model: Any) -> None:
        set_peft_model_state_dict(self.copy.model, get_peft_model_state_dict(model))
        found = self.copy.evaluate()
        kept = {name: found[name] for name in found if name.startswith(("eval_reward_ci", "eval_prompts"))}
        self.lines.append({"step": step, "elapsed": self._elapsed, "eval_reward": found["eval_reward"]} | kept)
        self._since = time.perf_counter()


def run(name: str, seed: int, folder: Path, until: float, overrides: dict[str, Any]) -> list[dict[str, float]]:
    library, algorithm = name.split("-")
    module = importlib.import_module(library)
    rows, held_out = make_rows(seed)
    settings = SETTINGS | {"seed": seed} | overrides
    with tempfile.TemporaryDirectory() as scratch:
        examiner = Examiner(held_out, f"{scratch}/copy", until)
        args = getattr(module, f"{algorithm.upper()}Config")(f"{scratch}/run", **settings | ON_A_CPU | QUIET)
        set_seed(seed)
        getattr(module, f"{algorithm.upper()}Trainer")(
            model=MODEL,
            reward_funcs=accuracy,
            args=args,
            train_dataset=Dataset.from_list(rows),
            peft_config=adapter(),
            callbacks=[examiner],
        ).train()
    folder.mkdir(parents=True, exist_ok=True)
    title = f"{'TRL' if library == 'trl' else 'Covey'}, {algorithm.upper()}"
    config = settings | {"run_name": title if until == math.inf else f"{title}, seed {seed}"}  # unequal runs, no mean
    described = {"format_version": 1, "algorithm": config["run_name"], "model": MODEL, "config": config}
    (folder / "run.json").write_text(json.dumps(described | {"given": {"reward accuracy": "accuracy"}}))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in examiner.lines))
    return examiner.lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="+", choices=["covey-grpo", "covey-rloo", "covey-ppo", "trl-grpo", "trl-rloo"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--until", type=float, default=math.inf, help="stop at this held-out accuracy")
    parser.add_argument("--set", type=json.loads, default={}, help="config overrides, as JSON")
    cli = parser.parse_args()
    for seed in cli.seeds:
        for name in cli.runs:
            lines = run(name, seed, cli.folder / f"{name}-{seed}", cli.until, cli.set)
            course = [(round(line["elapsed"]), line["eval_reward"]) for line in lines]
            intervals = [[round(lines[at][f"eval_reward_ci_{end}"], 3) for end in ("low", "high")] for at in (0, -1)]
            figures = {"seconds_and_accuracy": course, "first_and_last_interval": intervals}
            print(json.dumps({"run": name, "seed": seed} | figures), flush=True)
