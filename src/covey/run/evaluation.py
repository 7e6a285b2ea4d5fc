"""Scoring a model on held-out prompts, each once, without touching the training run's random streams."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from covey.data.stream import PromptStream
from covey.loop import EVALUATING, Loop
from covey.metrics import Window, describe, group_records
from covey.rollouts import Rollouts
from covey.run.snapshots import random_state_kept
from covey.scoring.rewards import Rewards

_ROWS_PER_PROCESS = 256  # sampled and scored in one go


@dataclass
class Evaluation:
    metrics: dict[str, float]
    rewards: np.ndarray  # [P, G]
    records: list[dict[str, Any]]


def prompt_means(rewards: np.ndarray) -> np.ndarray:
    """NaN for a prompt that has no reward."""
    return np.ma.masked_invalid(rewards).mean(1).filled(np.nan)


def interval(values: np.ndarray) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the mean. The values are per prompt, as siblings are not independent."""
    values, random = values[~np.isnan(values)], np.random.default_rng(0)
    if len(values) < 2:
        return math.nan, math.nan
    low, high = np.quantile([random.choice(values, len(values)).mean() for _ in range(2000)], [0.025, 0.975])
    return float(low), float(high)


def pass_at(k: int, passes: np.ndarray) -> float:
    """The chance that one of k samples passes, without bias, from all G (Chen et al. 2021). passes: [P, G]."""
    group = passes.shape[1]
    return float(np.mean([1 - math.comb(group - int(count), k) / math.comb(group, k) for count in passes.sum(1)]))


def sample_and_score(
    loop: Loop, prompts: list[Any], group: int, first: int = 0, rows: int | None = None
) -> tuple[Rollouts, dict[str, float]]:
    with random_state_kept(loop.learner.world.device):
        rollouts = loop.source.sample(prompts, group, (loop.seed, EVALUATING, 0), first, rows)
        return rollouts, loop.scorer.score(rollouts, loop.trainer_state)


def evaluate(
    loop: Loop, prompts: PromptStream, group: int, rows: int | None, threshold: float, bar: bool
) -> Evaluation:
    everything, logged, remaining = Rollouts([]), Window(), prompts.each()
    size = max(1, _ROWS_PER_PROCESS // group) * loop.learner.world.size
    with tqdm(total=prompts.size, desc="Evaluating", unit="prompt", leave=False, disable=not bar) as progress:
        while chunk := list(itertools.islice(remaining, size)):
            rollouts, extra = sample_and_score(loop, chunk, group, len(everything.groups), rows)
            for row in rollouts.completions:
                row.logprobs, row.entropy = [], []
            everything.groups += rollouts.groups
            logged.add(extra)
            progress.update(len(chunk))
    rewards = Rewards(everything, loop.rule)
    totals, metrics = rewards.totals.numpy(), logged.means() | describe(everything, rewards)
    metrics["reward_ci_low"], metrics["reward_ci_high"] = interval(prompt_means(totals))
    for k in sorted({1 << power for power in range(group.bit_length())} | {group}):
        metrics[f"pass@{k}"] = pass_at(k, totals >= threshold)
    return Evaluation(metrics | {"prompts": len(totals)}, totals, group_records(everything, rewards))


def compare(ours: Evaluation, baseline: Evaluation) -> dict[str, float]:
    """Paired by prompt, which is far sharper than two intervals side by side."""
    gains = prompt_means(ours.rewards) - prompt_means(baseline.rewards)
    low, high = interval(gains)
    metrics = {f"baseline_{name}": value for name, value in baseline.metrics.items()}
    return metrics | {"gain": float(np.nanmean(gains)), "gain_ci_low": low, "gain_ci_high": high}
