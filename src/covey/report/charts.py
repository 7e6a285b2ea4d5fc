"""Which metrics are drawn together, under what title."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from covey.report.curves import Axis, Curve, Curves
from covey.report.findings import CUT_OFF_PREFERRED

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f")
X_TITLES = {"step": "Step", "time": "Wall time (s)"}

# Title, how to read it, and each metric's label. A pattern's label is what its star matched.
LAYOUT: list[tuple[str, str, dict[str, str]]] = [
    ("Reward", "This, not the loss, shows learning.", {"reward": "training", "eval_reward": "held-out"}),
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
    (
        "Episodes",
        "Shares that went wrong.",
        {"episodes/failed": "failed", CUT_OFF_PREFERRED: "cut off, and ranked above one that ended"},
    ),
    ("KL", "Nats per token from the reference.", {"kl": "kl"}),
    ("KL per completion", "Nats, summed over tokens.", {"objective/kl": "objective/kl"}),
    ("Entropy", "Nats per token.", {"entropy": "entropy"}),
    ("Completion length", "Tokens.", {f"completions/{part}_length": part for part in ("mean", "max", "min")}),
    ("Ratio", "Current over old policy.", {"ratio/mean": "mean", "ratio/abs_log_mean": "mean |log ratio|"}),
    ("Clipping", "Share that the clip holds back.", {"clip_ratio/*_mean": "{}"}),
    ("Value loss", "The critic's error.", {"loss/value_avg": "loss/value_avg"}),
    ("Loss", "Near 0 is normal: advantages average to 0.", {"loss": "loss"}),
    ("Gradient norm", "Before clipping.", {"grad_norm": "grad_norm"}),
    ("Sampler against trainer", "Gap in log-probs.", {"sampling/sampling_logp_difference/*": "{}"}),
    ("Time by stage", "Seconds per step.", {"time/*": "{}"}),
    ("Throughput", "Tokens per second.", {"tokens_per_second": "tokens_per_second"}),
    ("Learning rate", "As scheduled.", {"learning_rate": "learning_rate"}),
]
_WITH_A_TEACHER = {
    "Reward": "It is trained on if reward_coef is above 0.",
    "Loss": "The divergence, and any other term.",
}


@dataclass(frozen=True)
class Series:
    label: str
    curve: Curve
    color: int  # past the palette's end, colours repeat with another dash


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    series: list[Series]


def run_charts(curves: Curves, x: Axis, has_teacher: bool) -> list[Chart]:
    """The charts of one run's page, less those with nothing logged."""
    charts = []
    for title, note, labels in LAYOUT:
        series: list[Series] = []
        for pattern, label in labels.items():
            prefix, _, suffix = pattern.partition("*")
            for name in curves.names:
                if fnmatchcase(name, pattern) and (curve := _with_interval(curves, name, x)):
                    series.append(Series(label.format(name[len(prefix) :].removesuffix(suffix)), curve, len(series)))
        if series and (has_teacher or title != "Divergence"):
            charts.append(Chart(title, _WITH_A_TEACHER.get(title, note) if has_teacher else note, series))
    return charts


def _with_interval(curves: Curves, name: str, x: Axis) -> Curve | None:
    curve, low, high = (curves.get(name + part, x) for part in ("", "_ci_low", "_ci_high"))
    if curve and low and high and len(curve.x) == len(low.x) == len(high.x):
        return replace(curve, low=low.low, high=high.high)
    return curve
