"""Times GRPO steps whose judge or environment is slow, and prints one JSON line.

    python benchmarks/waiting.py judge gsm8k.jsonl --column question --max_staleness 2
    python benchmarks/waiting.py game gsm8k.jsonl --column question --max_staleness 2 --no_wait

judge: a turn of 32 tokens, then 2 to 6 s for each completion, all at once.
game: four turns of about 12 tokens. Each is answered after 0.2 to 12 s, most of them soon.
agent: the same game, played through the `openai` client.

SmolLM2-135M with LoRA, 2 prompts x 8. The steps that fill the pipeline, and those that drain it, are not timed.
"""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from peft import LoraConfig
from race import SMOL, Clock
from transformers import AutoTokenizer

import covey
from covey.data.rows import open_rows

TURNS = 4
REPLY = "Go on."


class Waits:
    """The same for each row and sibling in every run."""

    def __init__(self, scale: float) -> None:
        self.scale = scale
        self._siblings: dict[int, Iterator[int]] = defaultdict(itertools.count)

    def of_judge(self, row: int) -> float:
        return self.scale * self._random(row).uniform(2, 6)

    def of_game(self, row: int) -> list[float]:
        draws = self._random(row)
        return [self.scale * (0.2 + 11.8 * draws.random() ** 4) for _ in range(TURNS)]

    def _random(self, row: int) -> random.Random:
        return random.Random(f"{row} {next(self._siblings[row])}")


def judge(waits: Waits) -> dict[str, Any]:
    async def variety(completion_ids: list[list[int]], row: list[int]) -> list[float]:
        await asyncio.sleep(max(map(waits.of_judge, row)))
        return [len(set(ids)) + sum(ids) / 1000 for ids in completion_ids]

    return {"reward_funcs": variety}


def game(waits: Waits) -> dict[str, Any]:
    class Game:
        def reset(self, row: int) -> None:
            self.waits = waits.of_game(row)

        def step(self, text: str) -> tuple[str, float, bool]:
            time.sleep(self.waits.pop())
            return REPLY, len(set(text)), not self.waits

    return {"environment": Game}


def agent(waits: Waits) -> dict[str, Any]:
    import openai

    shared = openai.OpenAI(api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))

    def solve(endpoint: Any, prompt: list[dict[str, str]], row: int) -> float:
        client = shared.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key)
        reward = 0
        for seconds in reversed(waits.of_game(row)):
            text = client.chat.completions.create(model=endpoint.model, messages=prompt).choices[0].message.content
            time.sleep(seconds)
            reward += len(set(text or ""))
            prompt = [*prompt, {"role": "assistant", "content": text}, {"role": "user", "content": REPLY}]
        return reward

    return {"agent": solve}


WORKLOADS = {"judge": judge, "game": game, "agent": agent}


def note_idleness(moments: list[tuple[float, bool]]) -> None:
    """Whether the process used under a tenth of a core, for each twentieth of a second."""
    while True:
        start, used = time.perf_counter(), time.process_time()
        time.sleep(0.05)
        moments.append((start, time.process_time() - used < 0.1 * (time.perf_counter() - start)))


def race(workload: str, texts: list[str], staleness: int, scale: float) -> dict[str, Any]:
    options: dict[str, Any] = {"max_completion_length": 32}
    if workload != "judge":  # any of a twelfth of the vocabulary ends a turn
        words = AutoTokenizer.from_pretrained(SMOL)
        stop_ids = list(range(words.eos_token_id, len(words), 12))
        options = {"max_completion_length": 256, "generation_kwargs": {"eos_token_id": stop_ids}}
    options |= {"prompts_per_step": 2, "max_steps": len(texts) // 2, "max_staleness": staleness, "as_chat": True}
    options |= {"use_cpu": True, "shuffle_dataset": False, "save_strategy": "no", "disable_tqdm": True}
    rows = [{"prompt": text, "row": row} for row, text in enumerate(texts)]
    clock, moments = Clock(), []
    threading.Thread(target=note_idleness, args=[moments], daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        args = covey.GRPOConfig(output_dir=folder, logging_steps=1, **options)
        given = WORKLOADS[workload](Waits(scale))
        adapter = LoraConfig(task_type="CAUSAL_LM")
        trainer = covey.GRPOTrainer(
            SMOL, args=args, train_dataset=rows, peft_config=adapter, callbacks=[clock], **given
        )
        trainer.train()

    ends = clock.ends[staleness : len(clock.ends) - staleness]
    idle = [is_idle for when, is_idle in moments if ends[0] <= when < ends[-1]]
    lines = trainer.state.log_history[staleness + 1 :][: len(ends) - 1]
    means = ("time/sample", "time/score", "time/update", "tokens/computed", "completions/mean_length")
    return {
        "seconds_per_step": round((ends[-1] - ends[0]) / (len(ends) - 1), 2),
        "idle_share": round(sum(idle) / len(idle), 2),
    } | {name: round(sum(line[name] for line in lines) / len(lines), 2) for name in means}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("prompts", help="any file of text prompts that Covey reads")
    parser.add_argument("--column", default="prompt")
    parser.add_argument("--steps", type=int, default=5, help="timed steps")
    parser.add_argument("--max_staleness", type=int, default=0)
    parser.add_argument("--no_wait", action="store_true", help="the same work, with no sleeps")
    cli = parser.parse_args()
    first = open_rows(cli.prompts, prompt_column=cli.column).head(2 * (cli.steps + 1 + 2 * cli.max_staleness))
    figures = race(cli.workload, [row["prompt"] for _, row in first], cli.max_staleness, float(not cli.no_wait))
    print(
        json.dumps({"workload": cli.workload, "max_staleness": cli.max_staleness, "waits": not cli.no_wait} | figures)
    )
