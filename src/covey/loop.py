"""The one loop: sample, score, estimate, update. What differs between algorithms is in `algorithms/`."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from covey.algorithms.base import Algorithm, Metrics
from covey.config.plan import Plan
from covey.console import warn_once
from covey.data.stream import PromptStream
from covey.errors import TrainingError
from covey.learning.experience import Experience
from covey.learning.learner import Learner
from covey.learning.preparing import Preparer
from covey.metrics import Window, describe, group_records
from covey.rollouts import Prompt, Rollouts
from covey.sampling.source import Source
from covey.scoring.rewards import RewardRule, Rewards
from covey.scoring.scorer import Scorer

SAMPLING, SPLITTING, EVALUATING = range(3)  # independent streams of the one seed
_MOST_SKIPS = 8  # in a row


@dataclass
class Progress:
    """What a checkpoint needs of the loop, beside the prompts' position and the rollout in hand."""

    draws: int = 0  # calls to the sampler
    num_tokens: int = 0
    episode: int = 0
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    steps: list[list[list[int]]] = field(default_factory=list)  # those that the rollout in hand still feeds
    fresh: bool = True  # no update has been made since it was sampled
    records: list[dict[str, Any]] = field(default_factory=list)  # some of its groups, for the logs


@dataclass
class Loop:
    algorithm: Algorithm
    plan: Plan
    stream: PromptStream | None
    source: Source
    scorer: Scorer
    rule: RewardRule
    preparer: Preparer
    learner: Learner
    trainer_state: Any
    seed: int
    refill_factor: int | None = None  # dynamic sampling's bound
    progress: Progress = field(default_factory=Progress)
    batch: Experience | None = None
    spent: Counter[str] = field(default_factory=Counter)  # seconds and tokens of the step under way
    said: set[str] = field(default_factory=set)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.learner.world.device.type != "cpu":
            torch.accelerator.synchronize()
        self.spent[f"time/{stage}"] += time.perf_counter() - start  # type: ignore[assignment]

    def sample(self, prompts: list[Prompt]) -> Rollouts:
        with self.timed("sample"):
            rollouts = self.source.sample(prompts, self.plan.group, (self.seed, SAMPLING, self.progress.draws))
        self.progress.draws += 1
        lengths = [len(row.ids) for row in rollouts.completions]
        self.spent["tokens/computed"] += self.source.computed
        self.spent["tokens/padded"] += len(lengths) * (max(len(prompt.ids) for prompt in prompts) + max(lengths) - 1)
        self.spent["tokens/sampled"] += sum(sum(row.written) for row in rollouts.completions)
        return rollouts

    def score(self, rollouts: Rollouts) -> Metrics:
        with self.timed("score"):
            return self.scorer.score(rollouts, self.trainer_state)

    def collect(self) -> tuple[Rollouts, Rollouts, Metrics]:
        """(the groups to train on, all that were sampled, metrics). Only dynamic sampling tells the two apart."""
        assert self.stream is not None
        wanted, most = self.plan.prompts, self.plan.prompts * (self.refill_factor or 1)
        kept, drawn, logged = Rollouts([]), Rollouts([]), Window()
        while len(kept.groups) < wanted and len(drawn.groups) < most:
            rollouts = self.sample(self.stream.take(min(wanted - len(kept.groups), most - len(drawn.groups))))
            logged.add(self.score(rollouts))
            ties = Rewards(rollouts, self.rule).ties().tolist()
            kept.groups += [
                group for group, tie in zip(rollouts.groups, ties, strict=True) if not (tie and self.refill_factor)
            ]
            drawn.groups += rollouts.groups
        metrics = logged.means()
        if self.refill_factor:
            metrics |= {
                "dynamic_sampling/prompts": len(drawn.groups),
                "dynamic_sampling/filled": len(kept.groups) / wanted,
            }
        if len(kept.groups) < wanted:
            warn_once(
                self.said,
                "unfilled",
                f"Dynamic sampling found {len(kept.groups)} of {wanted} groups with unequal rewards in {most} prompts, "
                "and trains on what it has. See dynamic_sampling/filled, and dynamic_sampling_max_factor.",
            )
        return kept if kept.groups else rollouts, drawn, metrics

    def estimate(self, rollouts: Rollouts, drawn: Rollouts) -> Metrics:
        """Turns scored groups into the rollout in hand, and plans the steps that it feeds."""
        with self.timed("estimate"):
            rewards = Rewards(rollouts, self.rule)
            batch, metrics = self.preparer.prepare(rollouts, self.plan.updates > 1, self.algorithm)
            if rewards.totals.isnan().all():
                warn_once(self.said, "no reward", "Every reward in a rollout was None, so it teaches nothing.")
            if not batch.mask.any():
                warn_once(
                    self.said, "no tokens", "Every completion in a rollout was masked. Raise max_completion_length."
                )
            metrics |= self.algorithm.estimate(batch, rewards)
        progress, key = self.progress, (self.seed, SPLITTING, self.progress.draws)
        self.batch, progress.fresh = batch, True
        progress.steps = self.plan.steps(len(rollouts.groups), rollouts.group_size, key)
        progress.records = group_records(rollouts, rewards, batch)
        progress.episode += len(drawn.completions)
        progress.num_tokens += sum(
            len(p.ids) + len(c.ids) for p, c in zip(drawn.prompts, drawn.completions, strict=True)
        )
        return metrics | describe(drawn, Rewards(drawn, self.rule))

    def update(self) -> Metrics:
        """The next step on the rollout in hand."""
        assert self.batch is not None
        progress, window = self.progress, Window()
        with self.timed("update"):
            for rows in progress.steps.pop(0):
                found = self.learner.update(self.batch, rows, self.plan.parts, progress.fresh)
                progress.fresh, skipped = False, not math.isfinite(found["grad_norm"])
                window.add(self.algorithm.update_metrics(found))
                progress.skipped_steps += skipped
                progress.skips_in_a_row = progress.skips_in_a_row + 1 if skipped else 0
                if skipped:
                    self._skipped(found["loss"])
        if not progress.steps:
            self.batch = None
        spent, self.spent = {f"time/{stage}": 0.0 for stage in ("sample", "score", "estimate")} | self.spent, Counter()
        for name, tokens in self.learner.take_cost().items():
            spent[name] = spent.get(name, 0) + tokens
        spent["step_time"] = sum(seconds for name, seconds in spent.items() if name.startswith("time/"))
        return window.means() | {"tokens/sampled": 0} | spent

    def _skipped(self, loss: float) -> None:
        cause = f"the loss was {loss}" if not math.isfinite(loss) else "the loss was finite but its gradient was not"
        if self.progress.skips_in_a_row >= _MOST_SKIPS:
            raise TrainingError(
                f"{_MOST_SKIPS} updates in a row were skipped, as {cause}. The weights are those from before them. "
                "Check the rewards' size and any objective of your own, lower learning_rate, or use bf16 for fp16."
            )
        warn_once(self.said, "skip", f"An update was skipped, as {cause}. skipped_steps counts these.")
