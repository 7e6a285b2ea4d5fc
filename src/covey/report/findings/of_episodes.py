"""Rules on how episodes go: those that fail, are cut off or keep the model waiting."""

from typing import Any

from covey.report.findings.evidence import Evidence, Finding, setting
from covey.report.findings.history import mean, values
from covey.report.names import held_out_sets

CUT_OFF_PREFERRED = "episodes/cut_off_preferred"


def failures(run: Evidence) -> Finding | None:
    share = mean(run.last, "episodes/failed")
    if not (run.settled and share >= 0.1):
        return None
    return Finding(
        "episodes_fail",
        f"Many episodes fail: {share:.0%} of them are left out of training and of the other metrics.",
        "completions.jsonl has their causes. Retry what fails by chance, as per_completion(retries=...) does. If the "
        "model's own text is the cause, catch the error and give a low reward, or it will never learn to avoid it.",
    )


def held_out_failures(run: Evidence) -> Finding | None:
    for name, title in held_out_sets(run.history.evaluations).items():
        if (last := run.history.evaluations[name][-1]).failed >= 0.1:
            return Finding(
                "held_out_fails",
                f"{last.failed:.0%} of the {title} episodes failed at step {last.step}. That reward is of the others "
                "alone, which may be the easy ones.",
                "The terminal showed each cause once. Mend those before comparing evaluations.",
            )
    return None


def cut_off(run: Evidence) -> Finding | None:
    share = mean(run.now, "completions/clipped_ratio")
    before = mean(run.start, "completions/clipped_ratio")
    if not (run.settled and share > 0.5 and share > before - 0.1):
        return None
    if values(run.now, "turns/mean"):
        return Finding(
            "completions_cut_off",
            f"Most episodes are cut off: {share:.0%} meet a limit before their end.",
            f"The report says under each which limit it met. Raise {setting(run.config, 'max_completion_length')}, "
            "max_turn_length or max_tool_calling_iterations.",
        )
    if run.config.get("mask_truncated_completions"):
        harm = "and mask_truncated_completions leaves them out of the loss"
    elif run.config.get("non_eos_penalty") or run.config.get("missing_eos_penalty"):
        if run.rose and share < 0.9:
            return None
        harm = "and are penalised for it"
    # Continuing a text for a fixed length cuts everything off by design, so wait for a sign of harm.
    elif run.has_teacher:  # which judges each token, however the text ends
        return None
    elif not run.rose and (run.step >= 50 or before < 0.25 or mean(run.last, "frac_reward_zero_std") >= 0.8):
        harm = "and the reward is not rising"
    else:
        return None
    return Finding(
        "completions_cut_off",
        f"Most completions are cut off: {share:.0%} reach the length limit before a stop token, {harm}.",
        f"Raise {setting(run.config, 'max_completion_length')}, or set stop_token_id to the token that this model "
        "ends with.",
    )


def cut_off_wins(run: Evidence) -> Finding | None:
    return cut_off_preferred(run.config) if mean(run.last, CUT_OFF_PREFERRED) > 0 else None


def cut_off_preferred(config: dict[str, Any]) -> Finding:
    """A run also says this at the very rollout, without waiting for a log."""
    return Finding(
        "cut_off_preferred",
        "An episode that was cut off scored higher than one that was played to its end, which teaches the model to "
        f"run out of tokens. {CUT_OFF_PREFERRED} is the share of these.",
        f"Raise {setting(config, 'max_completion_length')}, or set max_turn_length. Or make a cut-off "
        "the worst result, with missing_eos_penalty, or with non_eos_penalty and a low penalty_reward_value. "
        "mask_truncated_completions leaves such episodes out of the loss.",
    )


def idleness(run: Evidence) -> Finding | None:
    seconds = mean(run.last, "time/idle")  # not a median: a rollout may feed several steps, of which one waits
    share = seconds / (mean(run.last, "step_time") or 1)
    if not (run.step >= 3 and seconds >= 1 and share >= 0.3):
        return None
    advice = "Set max_staleness=1 or 2 to sample and learn meanwhile, or put more prompts in a step."
    if run.config.get("max_staleness"):
        advice = f"Raise {setting(run.config, 'max_staleness')}, or lower tool_timeout, or a judge's timeout."
    return Finding(
        "idle",
        f"The model waits for {share:.0%} of each step, or {seconds:.3g} s, for rewards, tools or environments.",
        f"{advice} A slow reward must be async, or use per_completion, for its calls to overlap.",
    )
