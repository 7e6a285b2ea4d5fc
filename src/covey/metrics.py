"""What is measured of a rollout, and how it is averaged between two logs."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from covey.learning.experience import Experience
from covey.rollouts import Rollouts
from covey.scoring.rewards import Rewards

LOGGED_GROUPS, LOGGED_COMPLETIONS = 4, 16


@dataclass
class Window:
    """Means of the finite values. A metric that had none is NaN."""

    sums: dict[str, list[float]] = field(default_factory=dict)  # [total, count]

    def add(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = [total + value, count + 1] if math.isfinite(value) else [total, count]

    def means(self) -> dict[str, float]:
        return {name: total / count if count else math.nan for name, (total, count) in self.sums.items()}


def describe(rollouts: Rollouts, rewards: Rewards) -> dict[str, float]:
    """Rewards, lengths and turns. Lengths count the policy's own tokens."""
    rows, metrics = rollouts.completions, rewards.metrics()
    finished = [row for row in rows if row.finished]
    for kind, chosen in (("length", rows), ("terminated_length", finished)):
        lengths = [sum(row.written) for row in chosen] or [0]
        metrics |= {
            f"completions/{name}_{kind}": f(lengths) for name, f in (("mean", fmean), ("min", min), ("max", max))
        }  # type: ignore[operator]
    metrics["completions/clipped_ratio"] = 1 - len(finished) / len(rows)
    for name in dict.fromkeys(name for row in rows for name in row.counts):
        metrics[name] = fmean(row.counts.get(name, 0) for row in rows)
    if "tools/failures" in metrics:
        metrics["tools/failure_frequency"] = metrics.pop("tools/failures") / (metrics["tools/call_frequency"] or 1)
    return metrics


def group_records(rollouts: Rollouts, rewards: Rewards, batch: Experience | None = None) -> list[dict[str, Any]]:
    """The first few groups, as completions.jsonl holds them."""

    def advantage(row: int) -> float | None:
        if batch is None or batch.advantages is None:
            return None
        return float(batch.advantages[row].sum() / batch.mask[row].sum().clamp(min=1))

    return [
        {
            "prompt": group.prompt.content,
            "completions": [
                {
                    "text": row.text,
                    "reward": float(rewards.totals[p, g]),
                    "rewards": {name: float(x[p, g, 0]) for name, x in rewards.by_function.items()},
                    "advantage": advantage(p * rollouts.group_size + g),
                    "finished": row.finished,
                    "extra": row.extra,
                }
                for g, row in enumerate(group.completions[:LOGGED_COMPLETIONS])
            ],
        }
        for p, group in enumerate(rollouts.groups[: max(LOGGED_GROUPS, 8 // rollouts.group_size)])
    ]
