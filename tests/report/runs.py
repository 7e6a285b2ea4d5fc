"""Made-up run folders."""

import json
import math
import random
import re

from covey.report.page import LiveReport


def healthy_line(step, rng, steps=100):
    done = 1 - math.exp(-4 * step / steps)
    reward = 0.3 + 0.55 * done + rng.gauss(0, 0.03)
    return {
        "step": step,
        "elapsed": 2.0 * step,
        "loss": rng.gauss(0, 0.01),
        "grad_norm": 1 + rng.random(),
        "learning_rate": 1e-5 * (1 - step / (steps + 1)),
        "step_time": 2.0,
        "reward": reward,
        "reward_std": 0.4 - 0.1 * done,
        "frac_reward_zero_std": 0.1 + 0.3 * done,
        "rewards/correct/mean": reward - 0.1,
        "rewards/correct/std": 0.4,
        "rewards/format/mean": 0.1 + rng.gauss(0, 0.01),
        "rewards/format/std": 0.05,
        "entropy": 2 - done + rng.gauss(0, 0.03),
        "kl": 0.4 * done * (1 + rng.gauss(0, 0.05)),
        "objective/kl": 12 * done,
        "completions/mean_length": 30 + rng.gauss(0, 2),
        "completions/min_length": 8 + rng.random(),
        "completions/max_length": 60 + rng.random() * 4,
        "completions/clipped_ratio": 0.1 * rng.random(),
        **{f"clip_ratio/{part}_mean": 0.02 * rng.random() for part in ("low", "high", "region")},
        "ratio/mean": 1 + rng.gauss(0, 0.003),
        "ratio/abs_log_mean": 0.03,
        "sampling/sampling_logp_difference/mean": 0.02,
        "sampling/sampling_logp_difference/max": 0.2 + 0.2 * rng.random(),
        "loss/value_avg": 0.3 - 0.2 * done,
        **{f"time/{s}": t + 0.05 * rng.random() for s, t in {"sample": 1.1, "score": 0.2, "update": 0.6}.items()},
        "tokens_per_second": 500 + rng.gauss(0, 10),
    }


def healthy(steps=100, seed=0):
    rng = random.Random(seed)
    return [healthy_line(step, rng, steps) for step in range(1, steps + 1)]


def evaluation(step, reward, half_width=0.05):
    bounds = {"eval_reward_ci_low": reward - half_width, "eval_reward_ci_high": reward + half_width}
    return {"step": step, "elapsed": 2.0 * step, "eval_reward": reward, **bounds}


def with_evaluations(lines, rewards, **options):
    every = len(lines) // len(rewards)
    evaluations = [evaluation(lines[every * i - 1]["step"], r, **options) for i, r in enumerate(rewards, 1)]
    return sorted(lines + evaluations, key=lambda line: line["step"])


def group(step, prompt="What is 2 + 2?", texts=("5", "4")):
    completions = [
        {"text": text, "reward": i, "rewards": {"correct": i}, "advantage": i - 0.5, "finished": i > 0, "extra": {}}
        for i, text in enumerate(texts)
    ]
    return {"step": step, "split": "train", "prompt": prompt, "completions": completions}


def append(path, records):
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def write_run(folder, lines=(), groups=(), algorithm="grpo", model="org/tiny", described=None, **config):
    folder.mkdir(parents=True)
    config = {"seed": 0, "output_dir": str(folder), "run_name": None, "beta": 0.04, **config}
    record = {"format_version": 1, "algorithm": algorithm, "model": model, "config": config, "versions": {"covey": "1"}}
    (folder / "run.json").write_text(json.dumps(record | (described or {})))
    append(folder / "metrics.jsonl", lines)
    append(folder / "completions.jsonl", groups)
    return folder


def save_checkpoints(folder, *steps):
    for step in steps:
        (folder / f"checkpoint-{step}").mkdir()
        (folder / f"checkpoint-{step}" / "covey_state.json").write_text("{}")
    return folder


def refreshed(run, report=None):
    """The run's page, written afresh."""
    (report or LiveReport(run)).finish()
    return run / "report.html"


def page_data(path):
    return json.loads(re.search(rb'<script id="data"[^>]*>(.*?)</script>', path.read_bytes())[1])


def drawn(path):
    """Each series of a page, by chart title and label."""
    return {chart["title"]: {s["label"]: s for s in chart["series"]} for chart in page_data(path)["charts"]}
