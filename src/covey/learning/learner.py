"""The passes over a rollout: without gradient to measure it, and with gradient to learn from it."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from covey.distributed.replicated import Replicated
from covey.functional._loss import head_loss
from covey.functional._objective import Objective, Targets
from covey.learning.experience import Experience
from covey.learning.microbatches import IDLE, Microbatch, cut, whole_groups
from covey.memory import Budget
from covey.models.network import Network
from covey.models.overrides import overridden

GAP = "sampling/sampling_logp_difference"
_AMPLE_TOKENS = {"cpu": 1024, "cuda": 16384}  # past this a forward pass takes more memory and is no faster


@dataclass(frozen=True)
class Limits:
    padded_rows: int  # the default budget is no more than this many padded rows
    tokens: int | None = None
    measured_rows: int | None = None


@dataclass
class Learner:
    engine: Replicated
    objective: Objective
    limits: Limits
    max_grad_norm: float = 1.0
    dropout: bool = False
    checkpointing: dict[str, Any] | None = None
    compiled: list[tuple[Any, Any]] = field(default_factory=list)
    announce: Callable[[str], None] = lambda event: None  # tells the callbacks
    cost: Counter[str] = field(default_factory=Counter)  # tokens since the loop last took the count

    def __post_init__(self) -> None:
        self.world, self.network = self.engine.world, self.engine.network
        self.budget = Budget("max_tokens_per_microbatch", can_retry=not self.engine.in_lockstep)

    def take_cost(self) -> Counter[str]:
        cost, self.cost = self.cost, Counter()
        return cost

    def _over_microbatches(
        self, network: Network, batch: Experience, rows: list[int], work: Any, most_rows: int | None, in_step: bool
    ) -> list[Any]:
        """Every process's `work(microbatches)` on its share of the rows. None stands for an idle pass."""
        backbones = list(filter(None, (network.policy, network.critic)))
        packed = all(backbone.fast for backbone in backbones)
        most_rows = 1 if any(backbone.rows_alone for backbone in backbones) else most_rows
        groups = whole_groups(batch, rows)
        costs = [group.tokens(packed) for group in groups]
        mine = [groups[i] for i in self.world.mine(costs)]
        # A group is split by default only where the repeated prompt is a small part of the work.
        ample = max(
            _AMPLE_TOKENS.get(self.world.device.type, 4096),
            min(max(costs, default=0), 8 * max(map(len, batch.prompts))),
        )
        size = self.limits.tokens or min(ample, self.limits.padded_rows * batch.longest())

        def attempt(budget: int) -> tuple[Any, int]:
            parts = cut(mine, budget, most_rows, packed)
            idle = max(1, self.world.max(len(parts))) - len(parts) if in_step else 0
            return work([*parts, *[None] * idle]), sum(part.tokens(packed) for part in parts)

        shortest = min(map(len, batch.prompts))
        results = self.world.together(lambda: self.budget.run(attempt, min(size, max(sum(costs), 1)), shortest))
        self.cost["tokens/computed"] += sum(tokens for _, tokens in results)
        return [result for result, _ in results]

    @torch.no_grad()
    def measure(
        self,
        network: Network,
        batch: Experience,
        rows: list[int] | None = None,
        policy: bool = True,
        values: bool = False,
    ) -> Tensor:
        """[3, N, T]: log-probs and entropy if `policy`, and the critic's values if `values`."""
        rows = list(range(len(batch.mask))) if rows is None else rows
        device, wants_entropy = self.world.device, network is self.network

        def one(part: Microbatch | None) -> Any:
            features, critic = network.read(part.pieces if part else IDLE, policy, values)
            if part is None:
                return None
            places, where, tokens = part.selection(batch.mask)
            out = torch.zeros(3, len(tokens))
            if policy:
                out[:2] = torch.stack(network.head().logprobs(features[places], tokens.to(device), wants_entropy))
            if values:
                out[2] = critic[places]
            return where, out

        def work(parts: list[Microbatch | None]) -> list[Any]:
            with network.running():
                return [network(lambda part=part: one(part)) for part in parts]

        live = [row for row in rows if batch.mask[row].any()]
        measured = torch.zeros(3, *batch.mask.shape)
        shares = self._over_microbatches(
            network, batch, live, work, self.limits.measured_rows, self.engine.shards_weights
        )
        for (row, position), out in filter(None, (found for share in shares for found in share)):
            measured[:, row, position] = out
        self.cost["tokens/padded"] += len(rows) * batch.longest()
        return measured

    def update(self, batch: Experience, rows: list[int], parts: int, fresh: bool) -> dict[str, float]:
        """One optimizer step on those rows. parts: such steps per pass. fresh: the weights are still the sampler's."""
        objective, entropy = self.objective, batch.entropy
        if objective.top_entropy_quantile < 1 and not fresh:
            entropy = self.measure(self.network, batch, rows)[1]
        assert batch.advantages is not None
        known = {name: getattr(batch, name) for name in ("old", "ref", "correction", "values", "returns")}
        targets = objective.targets(
            batch.mask[rows],
            batch.advantages[rows],
            None if entropy is None else entropy[rows],
            int(batch.mask.sum()) / parts,
            **{name: x[rows] for name, x in known.items() if x is not None},
        )
        matters = batch.mask & (batch.advantages != 0) if objective.needs_only_advantage else batch.mask
        place = torch.zeros(len(batch.mask), dtype=torch.long)
        place[rows] = torch.arange(len(rows))
        sampled = batch.sampled if fresh else None

        def work(microbatches: list[Microbatch | None]) -> list[dict[str, float]]:
            if not self.engine.in_lockstep:
                self.engine.discard()
            compiled = overridden("forward", self.compiled) if self.compiled else nullcontext()
            with self.network.running(dropout=self.dropout, checkpointing=self.checkpointing), compiled:
                return [self._learn(part, batch.mask, targets, place, sampled) for part in microbatches]

        live = [row for row in rows if matters[row].any()]
        shares = self._over_microbatches(self.network, batch, live, work, None, self.engine.in_lockstep)
        self.cost["tokens/padded"] += len(rows) * batch.longest()
        found = [sums for share in shares for sums in share if sums]
        self.announce("on_pre_optimizer_step")
        norm = self.engine.step(self.max_grad_norm)
        self.announce("on_optimizer_step")
        return _metrics(found, int(batch.mask[rows].sum())) | {"grad_norm": norm}

    def _learn(
        self, part: Microbatch | None, mask: Tensor, targets: Targets, place: Tensor, sampled: Tensor | None
    ) -> dict[str, float]:
        device, network, objective = self.world.device, self.network, self.objective
        sums: dict[str, Tensor] = {}

        def loss_of() -> Tensor:
            features, values = network.read(part.pieces if part else IDLE, values=targets.returns is not None)
            if part is None:
                logprobs = network.head().logprobs(features, features.new_zeros(2, dtype=torch.long))[0]
                return 0 * (logprobs.sum() + (0 if values is None else values.sum()))
            places, (row, position), tokens = part.selection(mask)
            here = targets.map(lambda x: x[place[row], position].to(device))
            loss, logprobs = head_loss(network.head(), features[places], tokens.to(device), here, objective)
            sums.update(objective.sums(logprobs, here), tokens=torch.tensor(len(tokens)), policy_loss=loss.detach())
            if sampled is not None:
                gap = (logprobs - sampled[row, position].to(device)).abs()
                sums.update(gap=gap.sum(), largest_gap=gap.max())
            if values is not None:
                value_loss, sums["value_clipped"] = objective.value_loss(values[places], here)
                loss, sums["value_loss"] = loss + objective.vf_coef * value_loss, value_loss.detach()
            sums["loss"] = loss.detach()
            # A loss that is not finite poisons the gradient, so that every engine skips the step.
            return loss * torch.where(loss.isfinite(), 1.0, math.nan)

        self.engine.backward(self.engine.forward(loss_of))
        return {name: float(value) for name, value in sums.items()}


def _metrics(found: list[dict[str, float]], step_tokens: int) -> dict[str, float]:
    """Skipped rows count in the clip ratios, where they are known to be 0, but the ratio was not computed for them."""
    totals: dict[str, float] = {"loss": 0.0, "policy_loss": 0.0}
    totals |= {f"clip_ratio/{side}_mean": 0.0 for side in ("low", "high", "region")}
    for sums in found:
        for name, value in sums.items():
            totals[name] = max(totals.get(name, 0), value) if name == "largest_gap" else totals.get(name, 0) + value
    trained = totals.pop("tokens", 0)
    for name in totals:
        if name.startswith("clip_ratio/") or name in ("kl", "value_clipped"):
            totals[name] /= max(step_tokens, 1)
        elif name.startswith("ratio/") or name == "gap":
            totals[name] /= trained
    if "gap" in totals:
        totals[f"{GAP}/mean"], totals[f"{GAP}/max"] = totals.pop("gap"), totals.pop("largest_gap")
    return totals
