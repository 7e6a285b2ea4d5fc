"""The update: from experience to a gradient, and from the gradient to new weights."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from covey.functional._balance import balance_loss
from covey.functional._distillation import Outputs
from covey.functional._loss import head_loss, taught_loss
from covey.functional._objective import Objective, Targets
from covey.learn.balance import Balance, StepRouting
from covey.learn.batch import Batch, Experience
from covey.learn.measurer import GAP, Measurer
from covey.learn.microbatches import Microbatch
from covey.learn.passes import Passes
from covey.learn.teachers import Teachers
from covey.models.forest import Reading
from covey.models.network import IDLE
from covey.models.overrides import overridden
from covey.models.towers import picture_weights
from covey.parallel.ddp import DDP
from covey.parallel.engine import Engine
from covey.pictures import has_pictures

Sums = dict[str, float]  # over the tokens of one micro-batch


@dataclass(frozen=True)
class Begun:
    """Some groups of a step whose gradient the engine holds already, as if they were the whole step."""

    places: list[int]
    size: int  # what their loss is a mean over
    sums: list[Sums]


class _GradientLostError(Exception):
    """A pass ran out of memory, and left a part of its gradient in one that had to be kept."""


@dataclass(frozen=True)
class Minibatch:
    """The rows of one optimizer step."""

    experience: Experience
    rows: list[int]
    per_epoch: int  # such steps in one pass over the rollout
    on_policy: bool  # the weights are still those that sampled it
    begun: Begun | None = None


@dataclass(frozen=True)
class Learner:
    """Takes optimizer steps, for the loop. However a step is cut into passes and processes, it is the same step."""

    engine: Engine
    passes: Passes
    measurer: Measurer
    objective: Objective
    before_optimizer_step: Callable[[], None]  # for callbacks that read the gradient
    balance: Balance
    dropout: bool = False
    checkpointing: dict[str, Any] | None = None
    compiled: list[tuple[Any, Any]] = field(default_factory=list)  # modules, with their compiled `forward`

    def step(self, minibatch: Minibatch) -> dict[str, float]:
        batch = minibatch.experience.batch
        sums = None
        if begun := minibatch.begun:
            done = set(batch.rows_of(begun.places))
            rest = [row for row in minibatch.rows if row not in done]
            with suppress(_GradientLostError):
                sums = self._go_on(begun, self.objective.size(batch.mask[minibatch.rows]), minibatch, rest)
        if sums is None:
            sums = self._accumulate(minibatch, minibatch.rows)
        self.before_optimizer_step()
        fed = (branch.ids for row in minibatch.rows for branch in batch.rows[row])
        towers_rest = self.engine.network.policy.sight is not None and not any(map(has_pictures, fed))
        norm = self.engine.step(resting=picture_weights(self.engine.network) if towers_rest else ())
        metrics = _metrics(sums, step_tokens=int(batch.mask[minibatch.rows].sum())) | {"grad_norm": norm}
        return self.teachers.averaged(metrics) if self.teachers else metrics

    @property
    def teachers(self) -> Teachers | None:
        return self.measurer.teachers

    @property
    def can_begin_early(self) -> bool:
        is_alone = isinstance(self.engine, DDP) and self.engine.world.size == 1
        return is_alone and self.objective.adds_up and not self.balance.coefficient

    def begin(self, experience: Experience, places: list[int], begun: Begun | None) -> Begun | None:
        """Adds the gradient of some groups, with those places in their rollout, to that of a step still to come."""
        rows = experience.batch.survivors
        minibatch = Minibatch(experience, rows, per_epoch=1, on_policy=True)
        if not (size := self.objective.size(experience.batch.mask[rows])):
            return begun
        if begun is None:
            return Begun(places, size, self._accumulate(minibatch, rows))
        total = begun.size + size
        with suppress(_GradientLostError):
            return Begun(begun.places + places, total, self._go_on(begun, total, minibatch, rows, share=size / total))
        return None

    def _go_on(self, begun: Begun, total: int, minibatch: Minibatch, rows: list[int], share: float = 1.0) -> list[Sums]:
        """total: what the loss is a mean over, once those rows are in it."""
        assert isinstance(self.engine, DDP)
        factor = begun.size / total
        self.engine.scale_gradient(factor)
        losses = ("loss", "policy_loss")
        earlier = [sums | {name: factor * sums[name] for name in losses} for sums in begun.sums]
        return earlier + self._accumulate(minibatch, rows, share, starts_afresh=False)

    def _accumulate(
        self, minibatch: Minibatch, rows: list[int], share: float = 1.0, starts_afresh: bool = True
    ) -> list[Sums]:
        """The gradient of those rows' part of the minibatch's loss, times `share`."""
        experience = minibatch.experience
        batch = experience.batch
        network = self.engine.network
        targets = self._targets(minibatch)
        targets = replace(targets, weight=share * targets.weight)
        tries = itertools.count()
        sampled = experience.measured.sampled if minibatch.on_policy else None
        place_of_row = torch.zeros(len(batch.rows), dtype=torch.long)
        place_of_row[minibatch.rows] = torch.arange(len(minibatch.rows))
        routing = self._routing(batch, minibatch.rows)

        def policy_loss(part: Microbatch | None, taught: Outputs | None, sums: dict[str, Tensor]) -> Tensor:
            if part is None or not len(part.selection.ids):
                return self._idle_loss(part.readings if part else IDLE, with_values=targets.returns is not None)
            rows, columns, _ = part.selection
            own_targets = targets.map(lambda x: x[place_of_row[rows], columns].to(self.engine.world.device))
            return self._loss(part, taught, own_targets, None if sampled is None else sampled[rows, columns], sums)

        def loss_of(
            part: Microbatch | None, taught: Outputs | None, load: Tensor | None, sums: dict[str, Tensor]
        ) -> Tensor:
            if part is None or routing is None:
                loss = policy_loss(part, taught, sums)
            else:
                loss, usage = routing.during(part, lambda: policy_loss(part, taught, sums))
                aux_loss = balance_loss(usage.load if load is None else load.to(usage.load), usage.probability)
                sums["aux_loss"] = aux_loss.detach()
                loss = loss + self.balance.coefficient * aux_loss
            sums["loss"] = loss.detach()
            # A loss that is not finite poisons the gradient, so that every engine skips the step.
            return loss * torch.where(loss.isfinite(), 1.0, math.nan)

        def accumulate(part: Microbatch | None, load: Tensor | None, is_last: bool) -> Sums:
            sums: dict[str, Tensor] = {}
            # First, so that a teacher's working memory never lies beside the student's activations.
            taught = self.teachers.outputs_for(part) if self.teachers else None
            self.engine.backward(self.engine.forward(functools.partial(loss_of, part, taught, load, sums)), is_last)
            return {name: float(value) for name, value in sums.items()}

        def work(parts: list[Microbatch | None]) -> list[Sums]:
            if starts_afresh:
                self.engine.discard_gradient()
            elif next(tries):
                raise _GradientLostError
            load = routing.load_for(parts) if routing else None
            # A compiled part would not notice the hooks that read its router come and go.
            compiled = [each for each in self.compiled if not (routing and routing.routers.are_in(each[0]))]
            # Without checkpoints a pass holds all its casts of the weights at its peak, so keeping them adds nothing.
            keeps_casts = len(parts) > 1 and self.checkpointing is None and not self.engine.shards_weights
            with (
                network.kept.reusing([part.readings for part in parts if part], network.critics_linears_to_keep()),
                network.running(dropout=self.dropout, checkpointing=self.checkpointing, keeps_casts=keeps_casts),
                overridden("forward", compiled),
            ):
                return [accumulate(part, load, number == len(parts)) for number, part in enumerate(parts, 1)]

        fed, needed = self._to_compute(experience, routing)
        return self.passes.run(
            network,
            fed,
            rows,
            needed,
            work,
            in_lockstep=self.engine.in_lockstep,
            around=self.engine.accumulating,
            beside=self.teachers.backbones if self.teachers else (),
        )

    def losses_at_rest(self, experience: Experience) -> dict[str, float]:
        """Those of a whole rollout under the weights that sampled it. Only a balance loss or a teacher takes a pass."""
        measured = experience.measured
        mask = experience.batch.mask
        assert measured.old is not None
        if not mask.any():
            return {"loss": math.nan}
        rows = experience.batch.survivors
        targets = self._targets(Minibatch(experience, rows, per_epoch=1, on_policy=True)).map(lambda x: x[mask[rows]])
        with torch.enable_grad():  # a user's objective is checked to depend on the log-probs
            logprobs, entropy = (x[mask].requires_grad_() for x in (measured.old, measured.entropy))
            loss = self.objective.policy_loss(logprobs, entropy, targets)
        if targets.values is not None:
            loss = loss + self.objective.vf_coef * self.objective.value_loss(targets.values, targets)[0]
        losses = {"loss": float(loss.detach())}
        if self.teachers:
            assert self.objective.divergence_beta is not None
            network = self.engine.network
            losses |= self.teachers.measure(network, self.passes, experience.batch, self.objective.divergence_beta)
            losses["loss"] += losses["divergence"]
        if routing := self._routing(experience.batch, rows):
            losses["aux_loss"] = float(balance_loss(*routing.whole()))
            losses["loss"] += self.balance.coefficient * losses["aux_loss"]
        self.passes.take_token_counts()  # they belong to no step
        return losses

    def _to_compute(self, experience: Experience, routing: StepRouting | None) -> tuple[Batch, list[bool]]:
        """The batch for a step's passes, and which of its rows they need."""
        mask = experience.batch.mask
        has_gradient = (mask & (experience.advantages != 0) if self.objective.needs_only_advantage else mask).any(1)
        if routing is None:
            return experience.batch, has_gradient.tolist()
        # Every row goes through the layers, and those with no other gradient skip the head.
        return replace(routing.batch, mask=mask & has_gradient[:, None]), [True] * len(mask)

    def _routing(self, batch: Batch, rows: list[int]) -> StepRouting | None:
        routers = self.balance.routers
        if routers is None or not self.balance.coefficient or not rows:
            return None
        return StepRouting(self.engine, self.passes, routers, batch, rows)

    def _targets(self, minibatch: Minibatch) -> Targets:
        experience = minibatch.experience
        rows = minibatch.rows
        batch = experience.batch
        measured = experience.measured
        entropy = measured.entropy
        if self.objective.top_entropy_quantile < 1 and not minibatch.on_policy:
            entropy = self.measurer.forward(self.engine.network, batch, rows).entropy
        optional = {
            "old": measured.old,
            "ref": measured.ref,
            "correction": measured.correction,
            "values": measured.values,
            "returns": experience.returns,
        }
        return self.objective.targets(
            batch.mask[rows],
            experience.advantages[rows],
            entropy[rows],
            rollout_tokens=int(batch.mask.sum()) / minibatch.per_epoch,
            **{name: x[rows] for name, x in optional.items() if x is not None},
        )

    def _loss(
        self,
        part: Microbatch,
        taught: Outputs | None,
        targets: Targets,
        sampled: Tensor | None,
        sums: dict[str, Tensor],
    ) -> Tensor:
        """One micro-batch's share of the step's objective. It adds what the metrics need to `sums`."""
        network = self.engine.network
        objective = self.objective
        features, values = network.read(part.readings, values=targets.returns is not None)
        ids = part.selection.ids.to(features.device)
        if taught is None:
            loss, logprobs = head_loss(network.head(), features, ids, targets, objective)
        else:
            loss, divergences, logprobs = taught_loss(
                Outputs(network.head(), features), taught, ids, targets, objective
            )
            sums.update(Teachers.sums(part, divergences))
        sums.update(objective.sums(logprobs, targets), tokens=torch.tensor(len(ids)), policy_loss=loss.detach())
        if sampled is not None:
            gap = (logprobs - sampled.to(logprobs.device)).abs()
            sums.update(gap=gap.sum(), largest_gap=gap.max())
        if values is not None:
            value_loss, clipped = objective.value_loss(values, targets)
            sums.update(value_loss=value_loss.detach(), value_clipped=clipped)
            loss = loss + objective.vf_coef * value_loss
        return loss

    def _idle_loss(self, readings: Sequence[Reading], with_values: bool) -> Tensor:
        """0, by way of every weight that a real pass reaches."""
        network = self.engine.network
        features, values = network.read(readings, values=with_values)
        logprobs, _ = network.head().logprobs(features, features.new_zeros(len(features), dtype=torch.long))
        return 0 * (logprobs.sum() + (0 if values is None else values.sum()))


def _metrics(found: list[Sums], step_tokens: int) -> dict[str, float]:
    """Skipped rows count in the clip ratios, where they are known to be 0, but the ratio was not computed for them."""
    totals: dict[str, float] = {"loss": 0.0, "policy_loss": 0.0}
    totals |= {f"clip_ratio/{side}_mean": 0.0 for side in ("low", "high", "region")}
    for sums in found:
        for name, value in sums.items():
            totals[name] = max(totals.get(name, 0), value) if name == "largest_gap" else totals.get(name, 0) + value
    trained_tokens = totals.pop("tokens", 0)
    for name in totals:
        if name.startswith("clip_ratio/") or name in ("kl", "value_clipped"):
            totals[name] /= max(step_tokens, 1)
        elif name.startswith("ratio/") or name == "gap":
            totals[name] /= trained_tokens
    if "gap" in totals:
        totals[f"{GAP}/mean"] = totals.pop("gap")
        totals[f"{GAP}/max"] = totals.pop("largest_gap")
    return totals
