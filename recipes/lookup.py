"""An agent learns to ask for the right file, and to answer from it. Run at full size: see docs/results.md.

    python recipes/lookup.py --seed 0

It needs the `agents` extra and `openai`. A game that is won goes like this:

    user       The chef is Anna. The pilot is Ben. The nurse is Kate. What pet does the pilot have?
               First, who is the pilot?
    assistant  The pilot is Ben.
    user       Ben lives in Oslo and has a goat. What pet?
    assistant  A goat
"""

import argparse
import random
import re
import time
from collections.abc import Iterable
from typing import Any

import openai

from covey import Endpoint, GRPOConfig, GRPOTrainer
from covey.rewards import per_completion

MODEL, STEPS, HELD_OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", 30, 200
RULES = "Name one person to see their file. Then answer in a few words."
NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Jack", "Kate", "Leo", "Mary", "Nick"]
JOBS = ["baker", "pilot", "nurse", "farmer", "doctor", "teacher", "lawyer", "painter", "singer", "chef"]
CITIES = ["Paris", "Tokyo", "Cairo", "Lima", "Oslo", "Rome", "Delhi", "Berlin", "Madrid", "Dublin"]
PETS = ["cat", "dog", "rabbit", "parrot", "horse", "turtle", "hamster", "goat"]
QUESTIONS = {"city": "Which city does the {} live in?", "pet": "What pet does the {} have?"}
FOLLOW_UPS = {"city": "Which city?", "pet": "What pet?"}

Chat = list[dict[str, str]]
Files = dict[str, dict[str, str]]  # each person's city and pet, by name

connections = openai.DefaultHttpxClient(trust_env=False)  # shared, as making one is slow


def make_rows(seed: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """(training rows, held-out rows). No two give the same people the same jobs. The files are in no prompt."""
    draw = random.Random(seed)
    rows: dict[frozenset[tuple[str, str]], dict[str, Any]] = {}
    while len(rows) < HELD_OUT + 1000:
        names, jobs, cities, pets = (draw.sample(words, 3) for words in (NAMES, JOBS, CITIES, PETS))
        job_of = dict(zip(names, jobs, strict=True))
        person, topic = draw.choice(names), draw.choice(list(QUESTIONS))
        people = " ".join(f"The {job} is {name}." for name, job in job_of.items())
        question = f"{people} {QUESTIONS[topic].format(job_of[person])} First, who is the {job_of[person]}?"
        rows[frozenset(job_of.items())] = {
            "prompt": [{"role": "system", "content": RULES}, {"role": "user", "content": question}],
            "files": {name: {"city": city, "pet": pet} for name, city, pet in zip(names, cities, pets, strict=True)},
            "person": person,
            "topic": topic,
        }
    return list(rows.values())[HELD_OUT:], list(rows.values())[:HELD_OUT]


def only_one(words: Iterable[str], text: str) -> str | None:
    """The one of these words that the text holds. With several it is None, so hedging never wins."""
    found = [word for word in words if re.search(rf"\b{word}\b", text, re.IGNORECASE)]
    return found[0] if len(found) == 1 else None


def solve(endpoint: Endpoint, prompt: Chat, files: Files, person: str, topic: str) -> float:
    """Plays one game. 1 if the model asks for the right file and then gives the right fact, else 0."""
    client = openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, http_client=connections)

    def ask(messages: list[Any]) -> Any:
        return client.chat.completions.create(model=endpoint.model, messages=messages, max_tokens=12).choices[0]

    request = ask(prompt).message
    name = only_one(files, request.content)
    if name is None:
        return 0.0
    file = files[name]
    reply = f"{name} lives in {file['city']} and has a {file['pet']}. {FOLLOW_UPS[topic]}"
    answer = ask([*prompt, request, {"role": "user", "content": reply}])
    is_right = name == person and only_one(CITIES + PETS, answer.message.content) == file[topic]
    return float(is_right and answer.finish_reason == "stop")  # or a copy of the file would win by being cut off


def partial_credit(completion: Chat, files: Files, person: str, topic: str) -> float:
    """Wins are rare at first, so each turn earns something by itself, even an answer from the wrong file."""
    request, answer = completion[0]["content"], completion[-1]["content"]
    name = only_one(files, request)
    if name is None:
        return 0.0
    has_read = only_one(CITIES + PETS, answer) == files[name][topic]
    return 0.5 * (name == person) + 0.5 * has_read


def main(seed: int) -> None:
    start = time.monotonic()
    args = GRPOConfig(
        output_dir=f"runs/lookup-{seed}",
        seed=seed,
        max_steps=STEPS,
        prompts_per_step=8,
        num_generations=4,
        num_generations_eval=1,
        temperature=0.7,
        learning_rate=3e-5,
        logging_steps=1,
    )
    train, held_out = make_rows(seed)
    trainer = GRPOTrainer(MODEL, per_completion(partial_credit), args, train, held_out, agent=solve)
    success = "eval_rewards/agent/mean"  # what solve returns, without the partial credit
    before = trainer.evaluate()[success]
    trainer.train()
    after = trainer.evaluate()[success]
    print(f"Held-out success: {before:.3f} before, {after:.3f} after, in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains an agent to ask for the right file, and to answer from it.")
    parser.add_argument("--seed", type=int, default=0, help="Seeds the rows and the samples.")
    main(parser.parse_args().seed)
