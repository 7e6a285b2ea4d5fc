"""`covey demo`: a small chat model learns to pick one fact out of two, and to say no more."""

import itertools
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import covey
from covey.config.algorithms import GRPOConfig
from covey.config.fields import Options, option
from covey.config.parser import ArgumentParser
from covey.console import log

NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana", "Ivo", "June", "Kai", "Lena")
CITIES = ("Paris", "Tokyo", "Cairo", "Lima", "Oslo", "Rome", "Delhi", "Berlin", "Madrid", "Dublin")
PETS = ("cat", "dog", "rabbit", "parrot", "horse", "turtle", "hamster", "goat")


@dataclass(kw_only=True)
class DemoModel(Options):
    model_name_or_path: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "A chat model.")


@dataclass(kw_only=True)
class DemoConfig(GRPOConfig):
    output_dir: str = "runs/demo"
    overwrite_output_dir: bool = True
    max_steps: int = 15
    per_device_train_batch_size: int = 32
    max_completion_length: int = 12
    learning_rate: float = 2e-5
    logging_steps: float = 1
    save_strategy: str = "no"
    eval_on_start: bool = True
    num_generations_eval: int | None = 2


def make_prompts() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """(training rows, held-out rows). No sentence is in both."""
    people = list(itertools.product(NAMES, CITIES, PETS))
    rows = []
    random.Random(0).shuffle(people)
    for i, (name, city, pet) in enumerate(people):
        question = f"Which city does {name} live in?" if i % 2 else f"What pet does {name} have?"
        text = f"{name} lives in {city} and has a {pet}. {question} Answer in at most five words."
        answer, other = (city, pet) if i % 2 else (pet, city)
        rows.append({"prompt": [{"role": "user", "content": text}], "answer": answer.lower(), "other": other.lower()})
    return rows[48:], rows[:48]


def _words(completion: list[dict[str, str]]) -> list[str]:
    return re.findall(r"\w+", completion[0]["content"].lower())


def correct(completions: list[Any], answer: list[str], other: list[str], **_: Any) -> list[float]:
    """1 for at most five words that hold the fact asked for, and not the other one."""
    rows = zip(map(_words, completions), answer, other, strict=True)
    return [float(right in words and wrong not in words and len(words) <= 5) for words, right, wrong in rows]


def partial_credit(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Something for holding the fact at all, so that there is a slope to climb."""
    return [0.25 * (right in _words(text)) for text, right in zip(completions, answer, strict=True)]


def run(command: str, words: list[str]) -> None:
    parser = ArgumentParser((DemoModel, DemoConfig), prog="covey demo", usage="%(prog)s [options]")
    model, args = parser.parse_args_and_config(words)
    train, held_out = make_prompts()
    trainer = covey.GRPOTrainer(model.model_name_or_path, [correct, partial_credit], args, train, held_out)
    trainer.generate_completions()
    trainer.train()
    trainer.save_model()
    trainer.evaluate()
    trainer.generate_completions()
    name = "eval_rewards/correct/mean"
    rates = [f"{line[name]:.2f} at step {line['step']}" for line in trainer.state.log_history if name in line]
    log.info(f"Held-out pass rate: {', '.join(rates)}. Open {Path(args.output_dir) / 'report.html'}")
