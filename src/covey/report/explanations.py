"""What a run's page says of its own figures."""

import json

from covey.report.folder import Run
from covey.report.labels import is_incidental

_COLOURS = "The update makes a green one (above 0) more likely, and an orange one (below 0) less."
_COLOURS_ALONE = "Green is above 0 and orange below. This run has an objective of its own, which decides what they do."
_SCALES = {
    "group": ", divided by the group's standard deviation",
    "batch": ", divided by the standard deviation of the whole rollout",
}


def advantages(run: Run) -> str:
    if run.has_teacher and not run.config.get("reward_coef"):
        return "The student learns from the teacher at every token, so completions have no advantage."
    colours = _COLOURS_ALONE if "objective" in run.given else _COLOURS
    left_out = "held-out, failed and cut-off" if run.config.get("mask_truncated_completions") else "held-out and failed"
    grey = f"Grey is 0, or no advantage: {left_out} completions are not trained on."
    return f"A completion's advantage is {_advantage(run)}. {colours} {grey}"


def _advantage(run: Run) -> str:
    config = run.config
    if "advantage_estimator" in run.given:
        return "what this run's advantage_estimator gave it, averaged over its tokens"
    if run.algorithm == "ppo":
        return (
            "the mean over its tokens of how much better things went than the critic expected, after any KL penalty, "
            "whitened over the rollout. So one with a high reward can be below 0, and its tokens can differ in sign"
        )
    if run.algorithm == "rloo":
        whitened = ", standardised over the rollout" if config.get("normalize_advantages") else ""
        clipped = ", clipped to reward_clip_range," if config.get("reward_clip_range") else ""
        return f"its reward{clipped} after any KL penalty, less the mean of the others in its group{whitened}"
    if config.get("multi_objective_aggregation") == "normalize_then_sum":
        return "the weighted sum of its rewards, each standardised in its group, and then standardised over the rollout"
    scale = config.get("scale_rewards", "group")
    return f"its reward less the mean of its group{_SCALES.get('group' if scale is True else str(scale), '')}"


def settings_tables(run: Run) -> list[dict[str, object]]:
    """What the user chose comes first, and is open."""

    def shown(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    defaults = {
        name: value for name, value in (run.defaults or {}).items() if name == "seed" or not is_incidental(name)
    }
    chosen = [[name, shown(run.config.get(name)), shown(defaults[name])] for name in sorted(defaults)]
    others = [[name, shown(value)] for name, value in sorted(run.config.items()) if name not in defaults]
    changes = [[str(change.get(key)) for key in ("step", "name", "was", "is")] for change in run.changes]
    return [
        {
            "title": "Settings that differ from the defaults",
            "head": ["", "Value", "Default"],
            "rows": chosen,
            "open": True,
        },
        {"title": "Changes during the run", "head": ["Step", "", "Was", "Is"], "rows": changes, "open": True},
        {"title": "Other settings" if chosen else "Settings", "rows": others},
        {"title": "Made from", "rows": list(run.given.items())},
        {"title": "Versions", "rows": list(run.versions.items())},
    ]
