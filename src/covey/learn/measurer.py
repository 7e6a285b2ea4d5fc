"""The passes without gradient that a rollout needs before its advantages are estimated, and no others."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from covey.console import warn_once
from covey.errors import TrainingError
from covey.learn.batch import Batch, Measurements
from covey.learn.correction import Correction
from covey.learn.microbatches import Microbatch, Selection
from covey.learn.passes import Passes
from covey.learn.teachers import Teachers
from covey.models.network import IDLE, Network
from covey.models.overrides import overridden
from covey.parallel.engine import Engine
from covey.trace import Group, Prompt, Segment, Trace, traces_of

GAP = "sampling/sampling_logp_difference"


class Outputs(NamedTuple):
    """Each is [N, T], and all 0 unless it was asked for."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor


class Measured(NamedTuple):
    """Some groups, and what the models made of them."""

    batch: Batch
    measurements: Measurements
    metrics: dict[str, float]


@dataclass(frozen=True)
class GeneratorTrust:
    """What the generator's log-probs are good for."""

    is_exact: bool  # they are the policy's to fp32 rounding, so they can be the old ones
    temperature: float  # at which it reports them
    correction: Correction | None = None
    largest_gap: float | None = None  # a larger mean gap to the policy's stops the run


@dataclass(frozen=True)
class Measurer:
    """Runs the reference, the critic, and the policy where the generator's own figures will not do."""

    engine: Engine
    passes: Passes
    reference: Network | None
    generator: GeneratorTrust
    mask_truncated: bool
    teachers: Teachers | None = None  # it says whose each row is. The learner runs them
    said: set[str] = field(default_factory=set, compare=False)  # the warnings so far

    @property
    def runs_other_models(self) -> bool:
        network = self.engine.network
        return any(model is not None for model in (self.reference, network.critic, network.value_head))

    def measure(self, groups: Sequence[Group], needs_old: bool, is_stale: bool = False) -> Measured:
        """needs_old: the algorithm reads the old log-probs, or the rollout feeds more than one update.

        is_stale: earlier weights sampled it. The old log-probs are then the generator's, so that the ratio in the
            objective corrects for those weights and for the generator's arithmetic at once.
        """
        batch = self._batch_of(groups)
        traces = traces_of(groups)
        old = sampled = batch.per_token([trace.logprobs for trace in traces])
        entropy = batch.per_token([trace.entropy for trace in traces])
        values = correction = None
        metrics: dict[str, float] = {}

        network = self.engine.network
        corrects = self.generator.correction is not None
        needs_own_old = not is_stale and (corrects or (needs_old and not self.generator.is_exact))
        needs_policy = entropy is None or needs_own_old
        needs_values = network.critic is not None or network.value_head is not None
        if needs_policy or needs_values:
            outputs = self.forward(network, batch, policy=needs_policy, values=needs_values)
            values = outputs.values if needs_values else None
            entropy = outputs.entropy if needs_policy else entropy
        if is_stale:
            sampled = None
        elif needs_policy:
            old = outputs.logprobs
            if any(trace.logprobs is not None for trace in traces):
                correction, metrics = self._compare(batch, old, traces)
            elif corrects:
                self._warn_uncorrected("the completions came with no log-probs. Return them from rollout_func")
            sampled = None

        assert entropy is not None
        ref = None if self.reference is None else self.forward(self.reference, batch).logprobs
        measured = Measurements(entropy, sampled, old if needs_old or is_stale else None, ref, values, correction)
        return Measured(batch, measured, metrics)

    def _batch_of(self, groups: Sequence[Group]) -> Batch:
        batch = Batch.of(groups, self.mask_truncated)
        if self.teachers is None:
            return batch
        return replace(batch, teachers=[self.teachers.name_for(group.prompt) for group in groups for _ in group.traces])

    def joined(self, groups: Sequence[Group], parts: Sequence[tuple[list[int], Measured]]) -> Measured:
        """From measurements of some of the groups at a time, each with their places."""
        batch = self._batch_of(groups)
        by_rows = [(batch.rows_of(places), part.measurements) for places, part in parts]
        metrics: dict[str, float] = {}
        for _, part in parts:
            share = int(part.batch.mask.sum()) / max(int(batch.mask.sum()), 1)
            for name, value in part.metrics.items():
                so_far = metrics.get(name, 0.0)
                metrics[name] = max(so_far, value) if name.endswith("/max") else so_far + share * value
        return Measured(batch, Measurements.joined(by_rows, batch.mask.shape), metrics)

    def check_generator(self, turns: Sequence[Segment]) -> None:
        """Holds some turns to the weights that have just sampled them, as a stale rollout cannot be.

        Each process gives its own, and all must call it.
        """
        if self.generator.largest_gap is None:
            return
        shares = self.engine.world.gather([replace(turn, parent=_flattened(turn.parent)) for turn in turns])
        if traces := [Trace((turn,), text="", finished=True) for share in shares for turn in share]:
            batch = Batch.of([Group(Prompt([], ""), tuple(traces))], mask_truncated=False)
            self._compare(batch, self.forward(self.engine.network, batch).logprobs, traces)

    @torch.no_grad()
    def forward(
        self, network: Network, batch: Batch, rows: list[int] | None = None, policy: bool = True, values: bool = False
    ) -> Outputs:
        """Log-probs if `policy`, with the entropy unless it is the reference, and the critic's values if `values`."""
        wants_entropy = network is self.engine.network

        def measure(part: Microbatch | None) -> tuple[Selection, Tensor] | None:
            features, critic_values = network.read(part.readings if part else IDLE, policy, values)
            if part is None:
                return None
            out = torch.zeros(3, len(part.selection.ids))
            if policy:
                ids = part.selection.ids.to(features.device)
                out[:2] = torch.stack(network.head().logprobs(features, ids, wants_entropy))
            if values:
                out[2] = critic_values
            return part.selection, out

        def work(parts: list[Microbatch | None]) -> list[tuple[Selection, Tensor] | None]:
            to_keep = network.critics_linears_to_keep() if values else ()
            with network.kept.noting(to_keep, [part.readings for part in parts if part]), network.running():
                return [network(functools.partial(measure, part)) for part in parts]

        results = self.passes.run(
            network,
            batch,
            range(len(batch.rows)) if rows is None else rows,
            needed=batch.mask.any(1).tolist(),
            work=work,
            in_lockstep=self.engine.shards_weights,
            most_rows=self.passes.limits.measured_rows,
        )
        outputs = torch.zeros(3, *batch.mask.shape)
        for selection, out in filter(None, results):
            outputs[:, selection.rows, selection.columns] = out
        return Outputs(*outputs)

    def _compare(self, batch: Batch, old: Tensor, traces: list[Trace]) -> tuple[Tensor | None, dict[str, float]]:
        """Holds the generator's log-probs to the policy's. Returns the importance weight, if any, and the metrics."""
        generator = self.generator
        network = self.engine.network
        is_comparable = generator.temperature == network.temperature
        if not is_comparable:
            with overridden("temperature", [(network, generator.temperature)]):
                old = self.forward(network, batch).logprobs
        sampled, is_known = self._sampled(batch, traces)
        sampled = sampled.where(is_known, old)  # a token with no log-prob has the weight 1
        gap = (old - sampled).abs()
        mean_gap = float(gap[is_known].sum() / is_known.sum().clamp(min=1))
        metrics = {f"{GAP}/mean": mean_gap, f"{GAP}/max": float(gap.max())}
        if generator.largest_gap is not None and not mean_gap <= generator.largest_gap:
            raise TrainingError(
                f"The sampler's log-probs are {mean_gap:.3g} from the trainer's on average, over the limit of "
                f"{generator.largest_gap:g}: it is not sampling from the present weights. A vLLM server must run the "
                "model that is trained, for this run alone. If the gap is known to be rounding, raise "
                "vllm_max_logprob_gap."
            )
        if generator.correction is None:
            return None, metrics
        if not is_comparable:
            self._warn_uncorrected("under a filter such as top_p, vLLM gives log-probs at a temperature of 1 only")
            return None, metrics
        correction, outside = generator.correction(old, sampled, batch.mask)
        metrics["sampling/importance_sampling_ratio/mean"] = batch.mean(correction)
        metrics["sampling/frac_modified_importance_sampling_ratio"] = batch.mean(outside.float())
        return correction, metrics

    def _sampled(self, batch: Batch, traces: list[Trace]) -> tuple[Tensor, Tensor]:
        """The generator's log-probs, and the tokens of the mask that have one."""
        rows = [trace.logprobs for trace in traces]
        sampled = batch.per_token([row or [math.nan] * trace.length for row, trace in zip(rows, traces, strict=True)])
        assert sampled is not None
        if self.generator.largest_gap is None:
            return sampled, batch.mask & ~sampled.isnan()
        return sampled, batch.mask & torch.tensor([row is not None for row in rows])[:, None]  # here NaN is a fault

    def _warn_uncorrected(self, cause: str) -> None:
        warn_once(self.said, cause, f"vllm_importance_sampling_correction cannot be applied, as {cause}.")


def _flattened(context: Segment | None) -> Segment | None:
    return context and Segment(context.path())
