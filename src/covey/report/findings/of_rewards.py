"""Rules on the reward: whether it can teach, and whether it has fallen."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from covey.report.findings.evidence import Evidence, Finding
from covey.report.findings.history import Evaluation, mean, values

NO_REWARD = Finding("no_reward", "Every reward in a rollout was None, so it teaches nothing.", "Check reward_funcs.")


def no_reward(run: Evidence) -> Finding | None:
    lines = [line for line in run.last if "reward" in line]
    return NO_REWARD if run.learns_from_rewards and lines and not values(lines[-1:], "reward") else None


def constant_reward(run: Evidence) -> Finding | None:
    if not (run.settled and run.learns_from_rewards):
        return None
    lines = run.first + run.last
    logged = [key for line in run.last for key in line if key.startswith("rewards/") and key.endswith("/mean")]
    names = dict.fromkeys(key.removeprefix("rewards/").removesuffix("/mean") for key in logged)
    constant = []
    for name in names:
        means = values(lines, f"rewards/{name}/mean")
        stds = values(lines, f"rewards/{name}/std")
        if stds and means and max(max(stds), max(means) - min(means)) <= 1e-6 * abs(means[0]):
            constant.append(f"'{name}' gave every completion {means[0]:.3g}")
    if not constant:
        return None
    return Finding(
        "reward_constant" if len(constant) == len(names) else "one_reward_constant",
        f"A reward never varies: {' and '.join(constant)}, at the start and now, so it teaches nothing.",
        "Try it on a few lines of completions.jsonl. Fix it, give partial credit, or take it out of reward_funcs.",
    )


def ties(run: Evidence) -> Finding | None:
    share = mean(run.last, "frac_reward_zero_std")
    if not (run.settled and share >= 0.8) or run.solving:
        return None
    nothing = "only the teacher counts in them" if run.has_teacher else "they teach nothing"
    skip = "" if run.config.get("dynamic_sampling") else "set dynamic_sampling=True, "
    advice = (
        f"Raise num_generations or temperature, {skip}or use prompts that the model gets right only some of the time."
    )
    if mean(run.first + run.last, "frac_reward_zero_std") == 1:
        advice = f"None differed at the start either, so first check that the reward reads the completion. {advice}"
    return Finding(
        "groups_tie",
        f"Most groups tie: in {share:.0%} of them every completion got the same reward, so {nothing}. "
        f"Mean reward is {mean(run.last, 'reward'):.3g}.",
        advice,
    )


def reward_fell(run: Evidence) -> Finding | None:
    trend = run.history.trend
    if not (run.learns_from_rewards and (fall := trend.fall())):
        return None
    # A step's reward is that of the weights from before its update.
    if sound := [step for step in run.saved_steps() if step < fall.last_good_step]:
        way_back = f"Go back to checkpoint-{sound[-1]}, near which it was {trend.reward_near(sound[-1]):.3g}."
        way_back += _copy_it(run)
    else:
        way_back = f"No checkpoint from before then is left, so start again, {_SAVING_MORE}"
    return Finding(
        "reward_fell",
        f"Reward has fallen, from {fall.best:.3g} to {fall.now:.3g}. The fall began after step {fall.last_good_step}.",
        f"{way_back} Unless the prompts or the reward changed there, lower learning_rate or raise beta.",
    )


_SAVING_MORE = 'with save_strategy="steps", a lower save_steps, and metric_for_best_model to keep the best.'


def _copy_it(run: Evidence) -> str:
    return " Copy it, or save_total_limit may remove it." if run.config.get("save_total_limit") else ""


def held_out_fell(run: Evidence) -> Finding | None:
    for title, all_of_them in run.history.evaluations.items() if run.learns_from_rewards else ():
        # `evaluate` may have been given other rows.
        evaluations = [each for each in all_of_them if each.prompts == all_of_them[-1].prompts]
        if peak := _peak_fallen_from(evaluations, least=0.05 * run.gain if run.rose else 0):
            return _held_out_finding(run, title, peak, evaluations[-1])
    return None


def _peak_fallen_from(evaluations: list[Evaluation], least: float) -> Sequence[Evaluation]:
    """The best stretch, if the last two lie below it by more than chance, or the last one by half as much again."""
    scores = [each.reward for each in evaluations]
    # Second differences measure the jitter without the trend; their median is 1.65 sigma.
    bends = [abs(a - 2 * b + c) for a, b, c in zip(scores, scores[1:], scores[2:], strict=False)]
    jitter = 3 * median(bends) if len(bends) >= 4 else math.nan
    for count, factor in ((2, 1.0), (1, 1.5)):
        earlier, latest = evaluations[:-count], evaluations[-count:]
        # The best of many noisy evaluations is a lucky one, so neighbours are averaged.
        width = min(3, 1 + len(earlier) // 4)
        stretches = [earlier[at : at + width] for at in range(len(earlier) - width + 1)]
        if peak := max(stretches, key=_reward_of, default=None):
            intervals = fmean(fmean(each.interval for each in some) for some in (peak, latest))
            chance = max((each for each in (intervals, jitter) if not math.isnan(each)), default=math.inf)
            if _reward_of(peak) - max(scores[-count:]) > max(factor * chance, least, 0.02 * abs(_reward_of(peak))):
                return peak
    return ()


def _reward_of(evaluations: Sequence[Evaluation]) -> float:
    return fmean(each.reward for each in evaluations)


def _held_out_finding(run: Evidence, title: str, peak: Sequence[Evaluation], last: Evaluation) -> Finding:
    middle = peak[len(peak) // 2]
    fell = f"{title} reward fell from {_reward_of(peak):.3g} at step {middle.step} to {last.reward:.3g}"
    saved = [step for step in run.saved_steps() if abs(step - middle.step) < (last.step - middle.step) / 2]
    if saved:
        way_back = f"Go back to checkpoint-{min(saved, key=lambda step: abs(step - middle.step))}.{_copy_it(run)}"
    elif middle.step:
        way_back = f"No checkpoint from near step {middle.step} is left, so start again, {_SAVING_MORE}"
    else:
        way_back = "The model that the run began with is better."
    now = mean(run.now, "reward")
    if run.rose and not now < middle.training_reward - 0.1 * run.gain:
        return Finding(
            "held_out_falls",
            f"Training reward has risen, from {now - run.gain:.3g} to {now:.3g}, while {fell}: the model is fitting "
            "the training prompts.",
            f"{way_back} Next time add prompts, lower max_steps or raise beta.",
        )
    return Finding("held_out_fell", f"The {fell}.", f"{way_back} Next time lower learning_rate or raise beta.")
