"""A vision-language model learns to tell which colour is where. Run at full size: see docs/results.md.

    python recipes/pictures.py --seed 0

It needs the `images` extra. The script draws pictures of four circles, no two of one colour, and asks about each:

    user       [picture] Give a very brief answer. What color is the bottom left circle?
    assistant  Purple
"""

import argparse
import itertools
import random
import re
import time
from collections import defaultdict
from statistics import fmean, stdev
from typing import Any

from peft import LoraConfig
from PIL import Image, ImageDraw

from covey import GRPOConfig, GRPOTrainer

MODEL, STEPS, PICTURES_PER_STEP, HELD_OUT = "HuggingFaceTB/SmolVLM-256M-Instruct", 50, 3, 50
SIDE = 256  # pixels. On a smaller tile the model sees next to nothing
ONE_SMALL_TILE = {
    "do_image_splitting": False,
    "size": {"longest_edge": SIDE},
    "max_image_size": {"longest_edge": SIDE},
    "image_seq_len": (SIDE // 64) ** 2,
}
COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]
CORNERS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}

Row = dict[str, Any]


def questions(colours: tuple[str, ...], number: int, draw: random.Random) -> list[Row]:
    """One for each circle of one picture. Taken together, they share its run through the tower."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    rows = []
    for (corner, cell), colour in zip(CORNERS.items(), colours, strict=True):
        left, top = (place * SIDE // 2 + draw.randint(3, 35) for place in cell)
        ImageDraw.Draw(image).ellipse((left, top, left + 90, top + 90), colour)
        prompt = [{"role": "user", "content": f"Give a very brief answer. What color is the {corner} circle?"}]
        rows.append({"prompt": prompt, "image": image, "answer": colour, "number": number})
    return rows


def make_rows(seed: int) -> tuple[list[Row], list[Row]]:
    """(training rows, held-out rows). No two pictures have the same colours in the same places."""
    draw = random.Random(seed)
    layouts = draw.sample(list(itertools.permutations(COLOURS, len(CORNERS))), HELD_OUT + STEPS * PICTURES_PER_STEP)
    rows = [row for number, colours in enumerate(layouts) for row in questions(colours, number, draw)]
    return rows[HELD_OUT * len(CORNERS) :], rows[: HELD_OUT * len(CORNERS)]


class Grader:
    """The reward: 1 if the first colour that is named is right. It notes each grade under its picture's number."""

    def __init__(self) -> None:
        self.grades: dict[int, list[float]] = defaultdict(list)

    def is_right(self, completions: list[Any], answer: list[str], number: list[int]) -> list[float]:
        named = [re.search(rf"\b({'|'.join(COLOURS)})\b", chat[0]["content"].lower()) for chat in completions]
        grades = [float(bool(first) and first[0] == right) for first, right in zip(named, answer, strict=True)]
        for picture, grade in zip(number, grades, strict=True):
            self.grades[picture].append(grade)
        return grades


def held_out_accuracy(trainer: GRPOTrainer, grader: Grader) -> str:
    """Greedy, and with room for a sentence, so that no answer is lost to its form. The interval is over pictures."""
    args = trainer.args
    in_training = args.top_k, args.max_completion_length
    args.top_k, args.max_completion_length = 1, 12
    grader.grades.clear()
    trainer.evaluate()
    args.top_k, args.max_completion_length = in_training
    by_picture = [fmean(grades) for grades in grader.grades.values()]
    return f"{fmean(by_picture):.3f} ± {1.96 * stdev(by_picture) / len(by_picture) ** 0.5:.3f}"


def main(seed: int) -> None:
    start = time.monotonic()
    args = GRPOConfig(
        output_dir=f"runs/pictures-{seed}",
        seed=seed,
        max_steps=STEPS,
        prompts_per_step=PICTURES_PER_STEP * len(CORNERS),
        shuffle_dataset=False,
        num_generations=8,
        num_generations_eval=1,
        max_completion_length=1,
        learning_rate=4e-4,
        processor_kwargs=ONE_SMALL_TILE,
        logging_steps=1,
    )
    adapter = LoraConfig(lora_alpha=16, target_modules=r".*text_model.*_proj")
    grader = Grader()
    trainer = GRPOTrainer(MODEL, grader.is_right, args, *make_rows(seed), peft_config=adapter)
    before = held_out_accuracy(trainer, grader)
    trainer.train()
    after = held_out_accuracy(trainer, grader)
    print(f"Held-out accuracy: {before} before, {after} after, in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a vision-language model to tell which colour is where.")
    parser.add_argument("--seed", type=int, default=0, help="Seeds the pictures, the adapter and the samples.")
    main(parser.parse_args().seed)
