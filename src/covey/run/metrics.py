"""What is measured of a step and of a rollout, and how it is averaged."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from covey.algorithms.base import Metrics
from covey.report.names import IDLE, STAGES
from covey.rollout.rewards import Rewards
from covey.trace import ScoredGroup, traces_of


@dataclass
class RunningMeans:
    """Means of the finite values. A metric that had none is NaN."""

    sums: dict[str, list[float]] = field(default_factory=dict)  # [total, count]

    def add(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = [total + value, count + 1] if math.isfinite(value) else [total, count]

    def means(self) -> Metrics:
        return {name: total / count if count else math.nan for name, (total, count) in self.sums.items()}


class Meter:
    """Collects the metrics of the step under way."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._start()

    def _start(self) -> None:
        self.updates = RunningMeans()
        self._values: Metrics = dict.fromkeys((*STAGES, IDLE), 0.0) | {"tokens/sampled": 0}

    def note(self, metrics: Metrics) -> None:
        self._values |= metrics

    def count(self, name: str, amount: float) -> None:
        self._values[name] = self._values.get(name, 0) + amount

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        self.count(f"time/{stage}", time.perf_counter() - start)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Whatever time this process does not spend computing in the block is idle."""
        start, used = time.perf_counter(), time.process_time()
        yield
        self.count(IDLE, max(0.0, time.perf_counter() - start - (time.process_time() - used)))

    def state(self) -> dict[str, Any]:
        return {"values": dict(self._values), "updates": dict(self.updates.sums)}

    def load(self, state: dict[str, Any] | None) -> None:
        self._start()
        if state:
            self._values = dict(state["values"])
            self.updates = RunningMeans(dict(state["updates"]))

    def take(self) -> Metrics:
        """All of them. It then starts afresh."""
        metrics = self._values | self.updates.means()
        metrics["step_time"] = sum(self._values[stage] for stage in STAGES)
        self._start()
        return metrics


def describe(groups: Sequence[ScoredGroup], rewards: Rewards) -> Metrics:
    """Rewards, lengths and turns, of the episodes that did not fail. Lengths count the policy's own tokens."""
    traces = [trace for trace, cause in zip(traces_of(groups), rewards.causes, strict=True) if cause is None]
    finished = [trace for trace in traces if trace.finished]
    metrics = rewards.metrics() | {"episodes/failed": float(rewards.failed.double().mean())}
    if not traces:
        return metrics
    for kind, chosen in (("length", traces), ("terminated_length", finished)):
        lengths = [trace.policy_length for trace in chosen] or [0]
        metrics[f"completions/mean_{kind}"] = fmean(lengths)
        metrics[f"completions/min_{kind}"] = min(lengths)
        metrics[f"completions/max_{kind}"] = max(lengths)
    metrics["completions/clipped_ratio"] = 1 - len(finished) / len(traces)
    for name in dict.fromkeys(name for trace in traces for name in trace.counts):
        metrics[name] = fmean(trace.counts.get(name, 0) for trace in traces)
    if "tools/failures" in metrics:
        metrics["tools/failure_frequency"] = metrics.pop("tools/failures") / (metrics["tools/call_frequency"] or 1)
    return metrics
