"""The passes without gradient that a rollout needs before its advantages are estimated, and no others."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from covey.errors import TrainingError
from covey.learning.correction import Correction
from covey.learning.experience import Experience
from covey.learning.learner import GAP, Learner
from covey.learning.reference import Reference
from covey.models.overrides import overridden
from covey.rollouts import Rollouts


class Needs(Protocol):
    kl_in_reward: bool
    has_critic: bool


@dataclass
class Preparer:
    learner: Learner
    reference: Reference | None
    mask_truncated: bool
    sampler_is_exact: bool  # its log-probs are the trainer's to fp32 rounding, so they can be the old ones
    sampler_temperature: float  # at which it reports them
    correction: Correction | None = None
    largest_gap: float | None = None

    def prepare(self, rollouts: Rollouts, reused: bool, needs: Needs) -> tuple[Experience, dict[str, float]]:
        """reused: the rollout feeds more than one update."""
        batch, network = Experience.of(rollouts, self.mask_truncated), self.learner.network
        needs_old, metrics = reused or needs.kl_in_reward, {}
        policy = batch.entropy is None or (needs_old and not self.sampler_is_exact)
        old = batch.sampled
        if policy or needs.has_critic:
            measured = self.learner.measure(network, batch, policy=policy, values=needs.has_critic)
            batch.values = measured[2] if needs.has_critic else None
            if policy:
                old, batch.entropy = measured[:2]
                metrics = self._compare(batch, old)
        batch.old = old if needs_old else None
        if self.reference is not None:
            batch.ref = self.learner.measure(self.reference.network, batch)[0]
        assert batch.entropy is not None
        return batch, metrics | {"entropy": batch.mean(batch.entropy)}

    def _compare(self, batch: Experience, old: Tensor) -> dict[str, float]:
        sampled, batch.sampled, network = batch.sampled, None, self.learner.network
        if sampled is None:
            return {}
        comparable = self.sampler_temperature == network.temperature
        if not comparable:
            with overridden("temperature", [(network, self.sampler_temperature)]):
                old = self.learner.measure(network, batch)[0]
        gap = (old - sampled).abs()
        metrics = {f"{GAP}/mean": batch.mean(gap), f"{GAP}/max": float(gap.max())}
        if self.largest_gap is not None and not batch.mean(gap) <= self.largest_gap:
            raise TrainingError(
                f"The sampler's log-probs are {batch.mean(gap):.3g} from the trainer's on average, over the limit of "
                f"{self.largest_gap:g}: it is not sampling from the present weights. If the gap is known to be "
                "rounding, raise vllm_max_logprob_gap."
            )
        if self.correction is not None and comparable:
            batch.correction, outside = self.correction(old, sampled, batch.mask)
            metrics["sampling/importance_sampling_ratio/mean"] = batch.mean(batch.correction)
            metrics["sampling/frac_modified_importance_sampling_ratio"] = batch.mean(outside.float())
        return metrics
