"""Rules on a run that has got worse than it was, and the checkpoint to go back to."""

import math
from dataclasses import dataclass
from statistics import fmean, median

from covey.report.findings.evidence import Evidence, Finding
from covey.report.findings.history import SIGNS, Evaluation, mean
from covey.report.findings.trend import Fall
from covey.report.names import figure, held_out_sets

_NONE_LEFT = (
    'This folder has no checkpoint from when it was good. To keep one next time, set save_strategy="steps", a lower '
    "save_steps, and metric_for_best_model."
)


@dataclass(frozen=True)
class _HeldOutFall:
    title: str
    best: float
    middle: Evaluation  # of the best stretch
    last: Evaluation


def reward_fell(run: Evidence) -> Finding | None:
    if not (run.learns_from_rewards and (fall := _training_fall(run, "reward"))):
        return None
    return Finding(
        "reward_fell",
        f"Reward has fallen, from {figure(fall.best)} to {figure(fall.now)}. The fall began after step "
        f"{fall.last_good_step}.",
        f"{_way_back(run, 'reward', fall)} Unless later prompts are harder, lower learning_rate or raise beta.",
    )


def held_out_fell(run: Evidence) -> Finding | None:
    if not (run.learns_from_rewards and (fall := _held_out_fall(run, "reward"))):
        return None
    fell = f"{fall.title} reward fell from {figure(fall.best)} at step {fall.middle.step} to {figure(fall.last.score)}"
    way_back = _way_back(run, "reward")
    now = mean(run.now, "reward")
    if run.rose and not now < fall.middle.training_reward - 0.1 * run.gain:
        return Finding(
            "held_out_falls",
            f"Training reward has risen, from {figure(now - run.gain)} to {figure(now)}, while {fell}: the model is "
            "fitting the training prompts.",
            f"{way_back} Next time add prompts, lower max_steps or raise beta.",
        )
    return Finding("held_out_fell", f"The {fell}.", f"{way_back} Next time lower learning_rate or raise beta.")


def divergence_rose(run: Evidence) -> Finding | None:
    # A reward draws the student away on purpose, and one that starts as its teacher can only move off.
    if not (run.has_teacher and run.settled) or (run.learns_from_rewards and run.rose):
        return None
    fall = _training_fall(run, "divergence")
    held_out = _held_out_fall(run, "divergence")
    rises = [("divergence", -fall.best, -fall.now)] if fall else []
    rises += [(f"{held_out.title} divergence", -held_out.best, -held_out.last.score)] if held_out else []
    if run.comparable_since < 0:
        rises.append(("divergence", mean(run.start, "divergence"), run.typical("divergence")))
    for name, before, now in rises:
        if now > 1.5 * before + 0.05:
            return Finding(
                "divergence_rises",
                f"The student is moving away from its teacher: the {name} has risen from {before:.3g} to {now:.3g} "
                "nats per token.",
                f"{_way_back(run, 'divergence', fall)} Lower learning_rate"
                f"{' or reward_coef' if run.learns_from_rewards else ''}, and read the latest completions.",
            )
    return None


def _training_fall(run: Evidence, kind: str) -> Fall | None:
    return run.history.trends[kind].fall(run.config.get("num_generations") or 1, run.comparable_since)


def _held_out_fall(run: Evidence, kind: str) -> _HeldOutFall | None:
    for name, title in held_out_sets(run.history.evaluations, of=kind).items():
        logged = [each for each in run.history.evaluations[name] if each.step > run.comparable_since]
        evaluations = [each for each in logged if each.prompts == logged[0].prompts]  # `evaluate` takes other rows too
        least = 0.05 * run.gain if run.rose and kind == "reward" else 0
        if peak := _peak_fallen_from(evaluations, least, unknown_chance=math.inf if kind == "reward" else 0):
            return _HeldOutFall(title, _score_of(peak), peak[len(peak) // 2], evaluations[-1])
    return None


def _peak_fallen_from(evaluations: list[Evaluation], least: float, unknown_chance: float) -> list[Evaluation]:
    """The best stretch, if the last two lie below it by more than chance, or the last one by half as much again.

    With only two evaluations, the first was not picked for its luck, so chance is enough.
    """
    scores = [each.score for each in evaluations]
    # Second differences measure the jitter without the trend; their median is 1.65 sigma.
    bends = [abs(a - 2 * b + c) for a, b, c in zip(scores, scores[1:], scores[2:], strict=False)]
    jitter = 3 * median(bends) if len(bends) >= 4 else math.nan
    for count, factor in ((2, 1.0), (1, 1.5 if len(scores) > 2 else 1.0)):
        earlier, latest = evaluations[:-count], evaluations[-count:]
        # The best of many noisy evaluations is a lucky one, so neighbours are averaged.
        width = min(3, 1 + len(earlier) // 4)
        stretches = [earlier[at : at + width] for at in range(len(earlier) - width + 1)]
        if peak := max(stretches, key=_score_of, default=None):
            intervals = fmean(fmean(each.interval for each in some) for some in (peak, latest))
            chance = max((each for each in (intervals, jitter) if not math.isnan(each)), default=unknown_chance)
            if _score_of(peak) - max(scores[-count:]) > max(factor * chance, least, 0.02 * abs(_score_of(peak))):
                return peak
    return []


def _score_of(evaluations: list[Evaluation]) -> float:
    return fmean(each.score for each in evaluations)


def _way_back(run: Evidence, kind: str, fall: Fall | None = None) -> str:
    """Held-out scores count for more than training's."""
    saved = [step for step in run.saved_steps() if step >= run.comparable_since]
    copy_it = " Copy it, or save_total_limit may remove it." if run.config.get("save_total_limit") else ""
    if held_out := _held_out_fall(run, kind):
        peak = held_out.middle.step
        if near := [step for step in saved if abs(step - peak) < (held_out.last.step - peak) / 2]:
            return f"Go back to checkpoint-{min(near, key=lambda step: abs(step - peak))}.{copy_it}"
        if not peak:
            return "The model that the run began with is better."
    if fall:
        # A step's score is that of the weights from before its update.
        trend = run.history.trends[kind]
        scores = {step: trend.score_after(step, fall.last_good_step) for step in saved if step < fall.last_good_step}
        for share in (0.8, 0.3):  # of the way from now to the best
            if good := [step for step, score in scores.items() if score > fall.now + share * (fall.best - fall.now)]:
                value = figure(SIGNS[kind] * scores[good[-1]])
                return f"Go back to checkpoint-{good[-1]}, near which it was {value}.{copy_it}"
    return _NONE_LEFT
