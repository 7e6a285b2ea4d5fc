"""What is going wrong in a run, in plain words. Each rule reads a bounded part of the history."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

Line = dict[str, Any]

WINDOW = 10  # training lines read from each end of the history
MIN_STEPS = 10  # before this, a trend is chance
EVALS = 30  # the latest evaluations that are compared
REACH = 10_000  # how many lines back evaluations are looked for
CUT_OFF_PREFERRED = "episodes/cut_off_preferred"


@dataclass(frozen=True)
class Finding:
    key: str  # stable, whatever the figures
    message: str
    advice: str


def diagnose(history: list[Line], config: dict[str, Any], has_teacher: bool = False) -> list[Finding]:
    """The findings that hold at the end of `history`, the lines of metrics.jsonl so far."""
    run = _Run(history, config, has_teacher)
    rules = (_failures, _ties, _constant_reward, _cut_off, _cut_off_wins, _entropy, _kl, _ratio, _sampler, _held_out)
    return [finding for rule in (*rules, _divergence) if (finding := rule(run))] if run.last else []


def essential(history: list[Line]) -> list[Line]:
    """The lines that `diagnose` reads, for a caller that does not want to keep them all."""
    evals = [i for i, line in enumerate(history) if "eval_reward" in line][-EVALS:]
    keep = {i for end in [2 * WINDOW, *evals] for i in range(end - 2 * WINDOW, end + 1)}
    return [line for i, line in enumerate(history) if i in keep or i >= len(history) - 2 * WINDOW]


def _values(lines: list[Line], name: str) -> list[float]:
    return [value for line in lines if isinstance(value := line.get(name), int | float) and math.isfinite(value)]


def _mean(lines: list[Line], name: str, default: float = math.nan) -> float:
    """NaN for an absent metric, so that every comparison with it is false and its rule stays silent."""
    values = _values(lines, name)
    return fmean(values) if values else default


def _training(lines: list[Line]) -> list[Line]:
    return [line for line in lines if "reward" in line or not any(name.startswith("eval_") for name in line)]


class _Run:
    """The two ends of a history, and how the reward moved between them."""

    def __init__(self, history: list[Line], config: dict[str, Any], has_teacher: bool) -> None:
        self.history = history
        self.config = config
        self.first = _training(history[: 2 * WINDOW])[:WINDOW]
        self.last = _training(history[-2 * WINDOW :])[-WINDOW:]
        self.step = self.last[-1]["step"] if self.last else 0
        self.has_teacher = has_teacher  # so it learns whatever the rewards are
        self.learns_from_rewards = not self.has_teacher or bool(config.get("reward_coef"))
        # Measured in steps, since one line may already be the mean of many.
        self.start = [line for line in self.first if line["step"] < self.first[0]["step"] + 3]
        self.now = [line for line in self.last if line["step"] > self.step - 5]
        self.gain = _mean(self.now, "reward") - _mean(self.start, "reward")
        spread = _mean(self.now, "reward_std", 0)
        self.rose = self.gain > max(0.3 * spread, 0.3 * _mean(self.start, "reward_std", 0), 1e-6)
        # Solving a task also ties groups and drains entropy. Having stalled part-way leaves rewards far apart.
        self.solving = self.rose and (self.step < 100 or self.gain > spread)
        # One line cannot show a trend.
        self.settled = self.step >= MIN_STEPS and len(self.last) >= 2

    def typical(self, name: str) -> float:
        """The median of the last three lines, which one spike does not move."""
        values = _values(self.last[-3:], name)
        return sorted(values)[(len(values) - 1) // 2] if values and self.step >= 3 else math.nan


def _failures(run: _Run) -> Finding | None:
    share = _mean(run.last, "episodes/failed")
    if not (run.settled and share >= 0.1):
        return None
    return Finding(
        "episodes_fail",
        f"Many episodes fail: {share:.0%} of them are left out of training and of the other metrics.",
        "completions.jsonl has their causes. Retry what fails by chance, as per_completion(retries=...) does. If the "
        "model's own text is the cause, catch the error and give a low reward, or it will never learn to avoid it.",
    )


def _ties(run: _Run) -> Finding | None:
    share = _mean(run.last, "frac_reward_zero_std")
    if not (run.settled and share >= 0.8) or run.solving:
        return None
    nothing = "only the teacher counts in them" if run.has_teacher else "they teach nothing"
    skip = "" if run.config.get("dynamic_sampling") else "set dynamic_sampling=True, "
    return Finding(
        "groups_tie",
        f"Most groups tie: in {share:.0%} of them every completion got the same reward, so {nothing}. "
        f"Mean reward is {_mean(run.last, 'reward'):.3g}.",
        f"Raise num_generations or temperature, {skip}or use prompts that the model gets right only some of the time.",
    )


def _constant_reward(run: _Run) -> Finding | None:
    lines = run.first + run.last
    constant = []
    for key in run.last[-1] if run.settled and run.learns_from_rewards else ():
        if key.startswith("rewards/") and key.endswith("/mean"):
            name = key.removeprefix("rewards/").removesuffix("/mean")
            means = _values(lines, key)
            stds = _values(lines, f"rewards/{name}/std")
            if stds and means and max(max(stds), max(means) - min(means)) <= 1e-6 * abs(means[0]):
                constant.append(f"'{name}' gave every completion {means[0]:.3g}")
    if not constant:
        return None
    return Finding(
        "reward_constant",
        f"A reward never varies: {' and '.join(constant)}, at the start and now, so it teaches nothing.",
        "Try it on a few lines of completions.jsonl. Fix it, give partial credit, or take it out of reward_funcs.",
    )


def _cut_off(run: _Run) -> Finding | None:
    share = _mean(run.now, "completions/clipped_ratio")
    before = _mean(run.start, "completions/clipped_ratio")
    if not (run.settled and share > 0.5 and share > before - 0.1):
        return None
    if run.config.get("mask_truncated_completions"):
        harm = "and mask_truncated_completions leaves them out of the loss"
    elif run.config.get("non_eos_penalty") or run.config.get("missing_eos_penalty"):
        if run.rose and share < 0.9:
            return None
        harm = "and are penalised for it"
    # Continuing a text for a fixed length cuts everything off by design, so wait for a sign of harm.
    elif run.has_teacher:  # which judges each token, however the text ends
        return None
    elif not run.rose and (run.step >= 50 or before < 0.25 or _mean(run.last, "frac_reward_zero_std") >= 0.8):
        harm = "and the reward is not rising"
    else:
        return None
    limit = run.config.get("max_completion_length")
    return Finding(
        "completions_cut_off",
        f"Most completions are cut off: {share:.0%} reach the length limit before a stop token, {harm}.",
        f"Raise max_completion_length{f' (now {limit})' if limit else ''}, or set stop_token_id to the token "
        "that this model ends with.",
    )


def _cut_off_wins(run: _Run) -> Finding | None:
    return cut_off_preferred(run.config) if _mean(run.last, CUT_OFF_PREFERRED) > 0 else None


def cut_off_preferred(config: dict[str, Any]) -> Finding:
    """A run also says this at the very rollout, without waiting for a log."""
    limit = config.get("max_completion_length")
    return Finding(
        "cut_off_preferred",
        "An episode that was cut off scored higher than one that was played to its end, which teaches the model to "
        f"run out of tokens. {CUT_OFF_PREFERRED} is the share of these.",
        f"Raise max_completion_length{f' (now {limit})' if limit else ''}, or set max_turn_length. Or make a cut-off "
        "the worst result, with missing_eos_penalty, or with non_eos_penalty and a low penalty_reward_value. "
        "mask_truncated_completions leaves such episodes out of the loss.",
    )


def _entropy(run: _Run) -> Finding | None:
    now = run.typical("entropy")
    before = _mean(run.first[:1], "entropy")
    if not (run.settled and now < 0.1 and now < before / 5) or run.solving or run.has_teacher:
        return None
    return Finding(
        "entropy_collapsed",
        f"Entropy has collapsed, from {before:.3g} to {now:.3g} nats per token, with reward at "
        f"{_mean(run.now, 'reward'):.3g}: the model has stopped trying other answers.",
        "Lower learning_rate, or raise beta or temperature. GRPO also has entropy_coef and epsilon_high.",
    )


def _kl(run: _Run) -> Finding | None:
    now = run.typical("kl")
    before = _mean(run.first[:1], "kl")
    # KL is the price of reward. Only a far higher price is suspect while the reward is coming in.
    if not (now > 8 or (run.settled and now > max(2, 2 * before) and not run.rose)):
        return None
    return Finding(
        "kl_runaway",
        f"KL is running away: the policy is {now:.3g} nats per token from the reference, up from {before:.3g}.",
        "Raise beta or lower learning_rate, and read the latest completions.",
    )


def _divergence(run: _Run) -> Finding | None:
    now = run.typical("divergence")
    before = _mean(run.start, "divergence")
    # A reward draws the student away on purpose, and one that starts as its teacher can only move off.
    if not (run.has_teacher and run.settled and now > 1.5 * before + 0.05) or (run.learns_from_rewards and run.rose):
        return None
    return Finding(
        "divergence_rises",
        f"The student is moving away from its teacher: the divergence has risen from {before:.3g} to {now:.3g} nats "
        "per token.",
        f"Lower learning_rate{' or reward_coef' if run.learns_from_rewards else ''}, and read the latest completions.",
    )


def _ratio(run: _Run) -> Finding | None:
    distance = run.typical("ratio/abs_log_mean")
    if not distance > 0.5:
        return None
    return Finding(
        "ratio_far_from_one",
        f"The ratio is far from 1: mean |log ratio| is {distance:.3g}, so updates use samples from a policy "
        "that the model has left behind.",
        "Lower learning_rate, or make fewer updates per rollout (num_iterations, steps_per_generation, "
        "num_mini_batches).",
    )


def _sampler(run: _Run) -> Finding | None:
    gap = run.typical("sampling/sampling_logp_difference/mean")
    if not gap > 0.1:
        return None
    engine = "Set use_vllm=False to see whether the engine is the cause. " if run.config.get("use_vllm") else ""
    return Finding(
        "sampler_mismatch",
        f"Sampler and trainer disagree: their log-probs for the same tokens differ by {gap:.3g} on average. "
        "Rounding in bf16 explains about 0.03.",
        f"{engine}Keep disable_dropout=True, and try bf16=False with float32 weights.",
    )


def _held_out(run: _Run) -> Finding | None:
    if not (run.rose and run.learns_from_rewards):
        return None
    evals = [line for line in run.history[-REACH:] if "eval_reward" in line][-EVALS:]
    evals = [line for line in evals if _values([line], "eval_reward")]
    if len(evals) < 3:
        return None
    earlier = evals[:-2]
    latest = evals[-2:]
    # The best of many noisy evaluations is a lucky one, so neighbours are averaged.
    width = min(3, 1 + len(earlier) // 4)
    peak = max((earlier[i : i + width] for i in range(len(earlier) - width + 1)), key=lambda p: _mean(p, "eval_reward"))
    scores = _values(evals, "eval_reward")
    margins = [sum(_mean(p, "eval_reward_ci_high") - _mean(p, "eval_reward_ci_low") for p in (peak, latest)) / 2]
    if len(scores) >= 6:  # Second differences measure the jitter without the trend; their median is 1.65 sigma.
        margins.append(3 * median(abs(a - 2 * b + c) for a, b, c in zip(scores, scores[1:], scores[2:], strict=False)))
    margin = max((m for m in margins if not math.isnan(m)), default=math.inf)
    best = _mean(peak, "eval_reward")
    step = peak[len(peak) // 2]["step"]
    end = bisect_right(run.history, step, key=lambda line: line["step"])
    then = _mean(_training(run.history[max(0, end - 5) : end]) or run.start, "reward")
    now = _mean(run.now, "reward")
    if not (best - max(scores[-2:]) > max(margin, 0.05 * run.gain) and now >= then - 0.1 * run.gain):
        return None
    return Finding(
        "held_out_falls",
        f"Training reward has risen, from {now - run.gain:.3g} to {now:.3g}, while held-out reward fell from "
        f"{best:.3g} at step {step} to {scores[-1]:.3g}: the model is fitting the training prompts.",
        f"Use a checkpoint from near step {step}. Next time add prompts, lower max_steps or raise beta.",
    )
