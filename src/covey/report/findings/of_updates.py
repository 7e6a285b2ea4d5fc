"""Rules on the updates: where they take the policy, and whether their samples can be trusted."""

from covey.report.findings.evidence import Evidence, Finding, setting
from covey.report.findings.history import mean, values

SKIPPED = "updates_skipped"
AGAINST_SKIPS = "Check the rewards' size and any objective of your own, lower learning_rate, or use bf16 for fp16."


def skips(run: Evidence) -> Finding | None:
    totals = values(run.last, "skipped_steps")
    before = 0 if run.last[0] is run.first[0] else min(totals, default=0)
    if not (totals and totals[-1] > before):
        return None
    return Finding(
        SKIPPED,
        f"Updates are being skipped, {totals[-1]:.0f} so far, as their loss or gradient is not finite.",
        AGAINST_SKIPS,
    )


def entropy(run: Evidence) -> Finding | None:
    now = run.typical("entropy")
    before = mean(run.first[:1], "entropy")
    if not (run.settled and now < 0.1 and now < before / 5) or run.solving or run.has_teacher:
        return None
    return Finding(
        "entropy_collapsed",
        f"Entropy has collapsed, from {before:.3g} to {now:.3g} nats per token, with reward at "
        f"{mean(run.now, 'reward'):.3g}: the model has stopped trying other answers.",
        "Lower learning_rate, or raise beta or temperature. GRPO also has entropy_coef and epsilon_high.",
    )


def kl(run: Evidence) -> Finding | None:
    now = run.typical("kl")
    before = mean(run.first[:1], "kl")
    # KL is the price of reward. Only a far higher price is suspect while the reward is coming in.
    if not (now > 8 or (run.settled and now > max(2, 2 * before) and not run.rose)):
        return None
    return Finding(
        "kl_runaway",
        f"KL is running away: the policy is {now:.3g} nats per token from the reference, up from {before:.3g}.",
        "Raise beta or lower learning_rate, and read the latest completions.",
    )


def ratio(run: Evidence) -> Finding | None:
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


def sampler(run: Evidence) -> Finding | None:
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


def staleness(run: Evidence) -> Finding | None:
    steps = mean(run.now, "staleness/max")
    clipped = run.typical("clip_ratio/region_mean")
    distance = run.typical("ratio/abs_log_mean")
    if not (steps > 0 and (clipped > 0.2 or distance > 0.3)):
        return None
    sign = (
        f"the clip holds back {clipped:.0%} of them" if clipped > 0.2 else f"their mean |log ratio| is {distance:.3g}"
    )
    return Finding(
        "too_stale",
        f"Rollouts are too stale for how fast the policy moves: at a staleness of {steps:.3g}, {sign}.",
        f"Lower {setting(run.config, 'max_staleness')} or learning_rate.",
    )
