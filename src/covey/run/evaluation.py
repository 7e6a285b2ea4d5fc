"""Scoring a model on held-out prompts, each once, without touching the training run's random streams."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tqdm import tqdm

from covey.console import log
from covey.data.stream import PromptStream
from covey.errors import UsageError
from covey.pictures import plain_ids
from covey.rollout.rewards import Rewards
from covey.rollout.scoring import Scoring, causes_of, tell_of_failures
from covey.run.group_records import group_records, logged_groups
from covey.run.metrics import Metrics, RunningMeans, describe
from covey.run.randomness import EVALUATING, random_state_kept
from covey.run.run import Run
from covey.trace import Group, Prompt, ScoredGroup, Segment, Trace, Turn

_ROWS_PER_PROCESS = 256  # sampled and scored in one go


@dataclass(frozen=True)
class Evaluation:
    """One model's results on one held-out set."""

    metrics: Metrics
    rewards: np.ndarray  # [P, G]
    records: list[dict[str, Any]]


@dataclass(frozen=True)
class Trial:
    """Groups that are scored, and not learnt from."""

    groups: list[ScoredGroup]
    logged: Metrics  # by the reward functions
    first_error: BaseException | None  # of a judge, that cost a group


@dataclass(frozen=True)
class Losses:
    """Those of some groups, and what they are means over."""

    metrics: Metrics
    prompts: int
    tokens: int


def prompt_means(rewards: np.ndarray) -> np.ndarray:
    """NaN for a prompt that has no reward."""
    return np.ma.masked_invalid(rewards).mean(1).filled(np.nan)


def interval(values: np.ndarray) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the mean. The values are per prompt, as siblings are not independent."""
    values = values[~np.isnan(values)]
    random = np.random.default_rng(0)
    if len(values) < 2:
        return math.nan, math.nan
    low, high = np.quantile([random.choice(values, len(values)).mean() for _ in range(2000)], [0.025, 0.975])
    return float(low), float(high)


def pass_at(k: int, passes: np.ndarray, failed: np.ndarray) -> float:
    """The chance that one of k samples passes, without bias, from all that did not fail (Chen et al. 2021).

    passes, failed: [P, G]. A prompt with fewer than k survivors is left out.
    """
    counts = zip((~failed).sum(1).tolist(), passes.sum(1).tolist(), strict=True)
    chances = [1 - math.comb(size - count, k) / math.comb(size, k) for size, count in counts if size >= k]
    return float(np.mean(chances)) if chances else math.nan


def sample_and_score(
    run: Run,
    prompts: list[Prompt],
    group_size: int,
    first_place: int = 0,
    rows: int | None = None,
    count_group: Callable[[], object] = lambda: None,
) -> Trial:
    """With the same random numbers every time. A judge starts on a group as soon as that has ended."""
    sampler = run.sampler
    scoring = Scoring(run.scorer, run.state)

    def on_group(place: int, group: Group) -> None:
        scoring.add(place, group)
        count_group()

    with random_state_kept(run.world.device), run.signals.interruptible():
        try:
            groups = sampler.sample(prompts, group_size, (run.seed, EVALUATING, 0), first_place, rows, on_group)
            scoring.ask_all(groups)
            scored, logged = scoring.finish(groups)
        finally:
            scoring.cancel()
            sampler.release(list(scoring.groups.values()))
        sampler.desk.wait_for_closing()
    return Trial(scored, logged, scoring.first_error)


def evaluate(run: Run, prompts: PromptStream) -> Evaluation:
    output = run.output
    group_size = output.num_generations_eval or run.plan.group_size
    chunk_size = max(1, _ROWS_PER_PROCESS // group_size) * run.world.size
    groups: list[ScoredGroup] = []
    logged = RunningMeans()
    first_error = None
    losses: list[Losses] = []
    # A user's estimator may keep a running baseline, which held-out rewards must not move.
    algorithm = run.algorithm
    has_loss = algorithm.estimator is None and (group_size > 1 or algorithm.has_critic or algorithm.has_teacher)
    remaining = prompts.each()
    bar = tqdm(total=prompts.size, desc="Evaluating", unit="prompt", leave=False, disable=not run.logbook.shows_bars)
    with bar:
        while chunk := list(itertools.islice(remaining, chunk_size)):
            trial = sample_and_score(run, chunk, group_size, len(groups), output.per_device_eval_batch_size, bar.update)
            if has_loss and not all(causes_of(trial.groups)):
                losses.append(losses_of(run, trial.groups))
            for group in trial.groups:
                groups.append(_bare(group, is_logged=len(groups) < logged_groups(group_size)))
            logged.add(trial.logged)
            first_error = first_error or trial.first_error
            bar.update(len(groups) - bar.n)  # those that other processes played, or a rollout_func

    tell_of_failures(groups, run.scorer.said, first_error)
    rewards = Rewards(groups, run.reward_rule)
    totals = rewards.totals.numpy()
    metrics = logged.means() | describe(groups, rewards) | _mean_losses(run, losses)
    if not rewards.are_absent:
        metrics["reward_ci_low"], metrics["reward_ci_high"] = interval(prompt_means(totals))
        for k in sorted({1 << power for power in range(group_size.bit_length())} | {group_size}):
            metrics[f"pass@{k}"] = pass_at(k, totals >= output.pass_threshold, rewards.failed.numpy())
    return Evaluation(metrics | {"prompts": len(totals)}, totals, group_records(groups, rewards, run.tokenizer))


def _mean_losses(run: Run, chunks: list[Losses]) -> Metrics:
    """A divergence is a mean over tokens. Otherwise a chunk counts by its prompts."""
    if run.measurer.teachers:
        return run.measurer.teachers.pooled([(chunk.metrics, chunk.tokens) for chunk in chunks])
    by_prompt = [chunk.metrics for chunk in chunks for _ in range(chunk.prompts)]
    names = sorted({name for chunk in chunks for name in chunk.metrics})
    return {name: float(prompt_means(np.array([[x.get(name, math.nan) for x in by_prompt]]))[0]) for name in names}


def losses_of(run: Run, groups: list[ScoredGroup]) -> Losses:
    """What a step on these groups would log as its losses. The run is left as it was."""
    with random_state_kept(run.world.device), run.signals.interruptible():
        try:
            batch, measured, _ = run.measurer.measure(groups, needs_old=True)
        finally:
            run.measurer.passes.take_token_counts()
        experience, _ = copy.copy(run.algorithm).estimate(batch, measured, Rewards(groups, run.reward_rule))
        return Losses(run.learner.losses_at_rest(experience), len(groups), int(experience.batch.mask.sum()))


def _bare(group: ScoredGroup, is_logged: bool) -> ScoredGroup:
    """What the metrics and the log need. Every group is kept to the end, and log-probs and pictures are large."""

    def bare(trace: Trace) -> Trace:
        segments = tuple(Segment(tuple(plain_ids(each.ids)), by_policy=each.by_policy) for each in trace.segments)
        if is_logged:
            return replace(trace, segments=segments)
        turns = tuple(Turn({}, turn.reward, turn.end) for turn in trace.turns)
        return replace(trace, segments=segments, turns=turns, content=None, columns={})

    prompt = Prompt(plain_ids(group.prompt.ids), group.prompt.content if is_logged else "")
    return replace(group, prompt=prompt, traces=tuple(map(bare, group.traces)))


def evaluate_and_log(run: Run, streams: dict[str, PromptStream], prefix: str, baseline: Run | None) -> Metrics:
    metrics: Metrics = {}
    records: list[dict[str, Any]] = []
    for infix, stream in streams.items():
        result = evaluate(run, stream)
        found = result.metrics
        if baseline is not None:
            found = found | compare(result, evaluate(baseline, baseline.open_held_out(stream.rows)[""]))
        metrics |= {f"{prefix}_{infix}{name}": value for name, value in found.items()}
        records += result.records
        if run.algorithm.has_teacher and "divergence" in found:
            log.info(
                f"Step {run.step}: held-out {infix}divergence {found['divergence']:.4g} ({found['prompts']} prompts)"
            )
        if "reward" in found:
            spread = f"95% interval {found['reward_ci_low']:.4g} to {found['reward_ci_high']:.4g}"
            log.info(
                f"Step {run.step}: held-out {infix}reward {found['reward']:.4g} ({spread}, {found['prompts']} prompts)"
            )
    run.logbook.record(metrics, "eval", records)
    run.callbacks.fire("on_evaluate", metrics)
    return metrics


def compare(ours: Evaluation, baseline: Evaluation) -> Metrics:
    """Paired by prompt, which is far sharper than two intervals side by side."""
    if ours.rewards.shape != baseline.rewards.shape:
        raise UsageError("The two models skip different prompts as too long. Cut them, or remove them.")
    metrics = {f"baseline_{name}": value for name, value in baseline.metrics.items()}
    if "reward" not in ours.metrics:
        return metrics
    gains = prompt_means(ours.rewards) - prompt_means(baseline.rewards)
    low, high = interval(gains)
    return metrics | {"gain": float(np.nanmean(gains)), "gain_ci_low": low, "gain_ci_high": high}
