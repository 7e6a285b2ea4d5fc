"""Rules on whether the reward can teach anything."""

from covey.report.findings.evidence import Evidence, Finding
from covey.report.findings.history import mean, values
from covey.report.names import reward_functions

NO_REWARD = Finding("no_reward", "Every reward in a rollout was None, so it teaches nothing.", "Check reward_funcs.")


def no_reward(run: Evidence) -> Finding | None:
    lines = [line for line in run.last if "reward" in line]
    return NO_REWARD if run.learns_from_rewards and lines and not values(lines[-1:], "reward") else None


def constant_reward(run: Evidence) -> Finding | None:
    if not (run.settled and run.learns_from_rewards):
        return None
    lines = run.first + run.last
    names = reward_functions(key for line in run.last for key in line).values()
    constant = []
    for name in names:
        means = values(lines, f"rewards/{name}/mean")
        stds = values(lines, f"rewards/{name}/std")
        if stds and means and max(max(stds), max(means) - min(means)) <= 1e-6 * abs(means[0]):
            constant.append(f"'{name}' gave every completion {means[0]:.3g}")
    if not constant:
        return None
    advice = "Try it on a few lines of completions.jsonl. Fix it, give partial credit, or take it out of reward_funcs."
    if mean(run.now, "completions/clipped_ratio") > 0.5:
        advice = f"Most completions are cut off, so first see whether they reach the part that it scores. {advice}"
    return Finding(
        "reward_constant" if len(constant) == len(names) else "one_reward_constant",
        f"A reward never varies: {' and '.join(constant)}, at the start and now, so it teaches nothing.",
        advice,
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
