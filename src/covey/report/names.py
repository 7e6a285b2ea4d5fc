"""What the names in a run's metrics and record stand for, and how a figure is written."""

import re
from collections.abc import Iterable
from typing import Any

STAGES = {f"time/{stage}": stage for stage in ("sample", "score", "estimate", "update")}  # of a step, by their metrics
IDLE = "time/idle"  # a part of the stages, and no stage itself

_HELD_OUT = re.compile(r"eval_(?:([^/]+)_)?(reward|divergence)")
_FUNCTION = re.compile(r"rewards/(.+)/mean", re.DOTALL)
_SHAPE_THE_REWARD = ("reward_weights", "missing_eos_penalty", "non_eos_penalty", "penalty_reward_value")


def held_out_sets(names: Iterable[str], of: str = "reward") -> dict[str, str]:
    """Among these metrics, the policy's reward or divergence on each held-out set, with what to call that set."""
    found = [match for name in names if (match := _HELD_OUT.fullmatch(name)) and match[2] == of]
    return {each[0]: f"held-out {each[1] or ''}".strip() for each in found if "_baseline_" not in each[0]}


def beside(held_out_metric: str, name: str) -> str:
    """Another metric of the same held-out set."""
    return f"{held_out_metric.rpartition('_')[0]}_{name}"


def reward_functions(names: Iterable[str]) -> dict[str, str]:
    """Each one's name, by the metric of its mean."""
    return {match[0]: match[1] for match in map(_FUNCTION.fullmatch, names) if match}


def decides_the_reward(setting: str) -> bool:
    return setting in _SHAPE_THE_REWARD or setting.startswith(("reward ", "rewards", "environment", "agent"))


def changes_of_yardstick(changes: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of a run's changes, those to the rewards, the teachers or the data, across which scores cannot be compared."""

    def is_one(name: str) -> bool:
        return decides_the_reward(name) or name.startswith("teacher") or "_dataset" in name

    return [change for change in changes if is_one(str(change.get("name")))]


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def figure(value: float) -> str:
    """To three digits, or whole if it has more before the point."""
    return f"{value:,.0f}" if 999 < abs(value) < 1e9 else f"{value:.3g}"


def span(values: Iterable[float]) -> str:
    """Such as "3 to 5", or "3" if that is all."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(figure, (ordered[0], ordered[-1]))))
