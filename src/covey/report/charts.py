"""Which metrics are drawn together, under what title."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from covey.report.curves import Axis, Curve, Curves
from covey.report.findings.of_episodes import CUT_OFF_PREFERRED
from covey.report.names import IDLE, STAGES, beside, held_out_sets, span

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")
X_TITLES = {"step": "Step", "time": "Wall time (s)"}
_GONE_WRONG = {
    "episodes/failed": "failed",
    "eval_*episodes/failed": "{}failed (held-out)",
    CUT_OFF_PREFERRED: "cut off, and ranked above one that ended",
}

# Title, how to read it, and each metric's label. A pattern's label is what its star matched.
# The code below knows a chart by its first metric.
LAYOUT: list[tuple[str, str, dict[str, str]]] = [
    ("Reward", "This, not the loss, shows learning.", {"reward": "training"}),
    (
        "Divergence",
        "Nats per token from the teacher. It should fall.",
        {"divergence": "training", "eval_divergence": "held-out", "teacher/*/jsd": "from {}"},
    ),
    ("Reward per function", "Before weights.", {"rewards/*/mean": "{}", "eval_rewards/*/mean": "{} (held-out)"}),
    ("Held-out pass@k", "Prompts solved in k tries.", {"eval_pass@*": "pass@{}"}),
    ("Reward spread", "Standard deviation of the reward.", {"reward_std": "reward_std"}),
    (
        "Ties and cut-offs",
        "Shares of groups and of completions.",
        {"frac_reward_zero_std": "groups that tie", "completions/clipped_ratio": "completions cut off"},
    ),
    ("Episodes", "Shares that went wrong.", _GONE_WRONG),
    ("Turns", "Per episode.", {"turns/mean": "by the policy", "tools/call_frequency": "tool calls"}),
    ("Idle time", "Seconds per step that the model waits.", {IDLE: "idle", "step_time": "the whole step"}),
    ("Staleness", "Steps from a rollout's start to its update.", {"staleness/max": "staleness"}),
    ("KL", "Nats per token from the reference.", {"kl": "kl"}),
    ("KL per completion", "Nats, summed over tokens.", {"objective/kl": "objective/kl"}),
    ("Entropy", "Nats per token.", {"entropy": "entropy"}),
    ("Completion length", "Tokens.", {f"completions/{part}_length": part for part in ("mean", "max", "min")}),
    ("Ratio", "Current over old policy.", {"ratio/mean": "mean", "ratio/abs_log_mean": "mean |log ratio|"}),
    ("Clipping", "Share that the clip holds back.", {"clip_ratio/*_mean": "{}"}),
    ("Value loss", "The critic's error.", {"loss/value_avg": "loss/value_avg"}),
    ("Loss", "The policy's part is near 0, as advantages average to 0.", {"loss": "loss"}),
    ("Gradient norm", "Before clipping.", {"grad_norm": "grad_norm"}),
    ("Sampler against trainer", "Gap in log-probs.", {"sampling/sampling_logp_difference/*": "{}"}),
    ("Time by stage", "Seconds per step.", STAGES),
    ("Throughput", "Tokens per second.", {"tokens_per_second": "tokens_per_second"}),
    ("Learning rate", "As scheduled.", {"learning_rate": "learning_rate"}),
]
_NOTES_WITH_A_TEACHER = {
    "reward": "It is trained on if reward_coef is above 0.",
    "loss": "The divergence, and any other term.",
}


@dataclass(frozen=True)
class Series:
    label: str
    curve: Curve
    color: int  # past the palette's end, colours repeat with another dash


@dataclass(frozen=True)
class Chart:
    """What a page or a figure draws on one pair of axes."""

    title: str
    note: str
    series: list[Series]
    shading: str = ""  # what it means, if there is any


def run_charts(curves: Curves, x: Axis, has_teacher: bool) -> list[Chart]:
    """The charts of one run's page, less those with nothing to show."""
    charts = []
    for title, note, patterns in LAYOUT:
        first, *_ = patterns
        labels = _labels(curves, patterns) | (held_out_sets(curves.names) if first == "reward" else {})
        found = {name: curve for name in labels if (curve := _with_interval(curves, name, x))}
        if found and is_of_use(first, curves, has_teacher):
            series = [Series(labels[name], curve, color) for color, (name, curve) in enumerate(found.items())]
            shading = dict.fromkeys(_shading(curves, name, labels[name], curve) for name, curve in found.items())
            note = _NOTES_WITH_A_TEACHER.get(first, note) if has_teacher else note
            charts.append(Chart(title, note, series, " ".join(filter(None, shading))))
    return charts


def _labels(curves: Curves, patterns: dict[str, str]) -> dict[str, str]:
    labels = {}
    for pattern, label in patterns.items():
        prefix, _, suffix = pattern.partition("*")
        for name in curves.names:
            if fnmatchcase(name, pattern):
                labels[name] = label.format(name[len(prefix) :].removesuffix(suffix))
    return labels


def is_of_use(metric: str, curves: Curves, has_teacher: bool) -> bool:
    """Whether it gets a chart unasked. Every run logs its waits and failures, and most have none."""
    if metric == IDLE:
        idle, whole = (curves.get(name, "step") for name in (IDLE, "step_time"))
        return bool(idle and whole and idle.high.max() > 0.02 * whole.mean.mean())
    if metric in _GONE_WRONG:
        return any(curve.high.any() for name in _labels(curves, _GONE_WRONG) if (curve := curves.get(name, "step")))
    return has_teacher or metric != "divergence"


def _with_interval(curves: Curves, name: str, x: Axis) -> Curve | None:
    curve, low, high = (curves.get(name + part, x) for part in ("", "_ci_low", "_ci_high"))
    if curve and low and high and len(curve.x) == len(low.x) == len(high.x):
        return replace(curve, low=low.low, high=high.high)
    return curve


def _shading(curves: Curves, name: str, label: str, curve: Curve) -> str:
    if f"{name}_ci_low" in curves.names:
        return f"Shading round {label}: the 95% interval of its mean, over {prompts_in([curves], name)}."
    return thinning(curve)


def thinning(curve: Curve) -> str:
    if curve.lines_per_point == 1:
        return ""
    return f"A point is the mean of up to {curve.lines_per_point:,} logs, and shading spans their lowest and highest."


def prompts_in(runs: list[Curves], held_out_reward: str) -> str:
    """Such as "128 prompts"."""
    counts = [curve for curves in runs if (curve := curves.get(beside(held_out_reward, "prompts"), "step"))]
    failed = [curve for curves in runs if (curve := curves.get(beside(held_out_reward, "episodes/failed"), "step"))]
    prompts = (
        f"{span(count for curve in counts for count in (*curve.low, *curve.high))} prompts" if counts else "its prompts"
    )
    return f"{prompts}, less those that failed" if any(curve.high.any() for curve in failed) else prompts
