"""From each function's scores to the reward that the algorithms see."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from covey.console import warn_once
from covey.functional._advantages import as_one_group, spread
from covey.rollout.scorer import ENVIRONMENT
from covey.rollout.scoring import causes_of
from covey.trace import Score, ScoredGroup, Trace, traces_of


@dataclass(frozen=True)
class RewardRule:
    """How the functions' scores combine, and what a completion pays for not finishing."""

    weights: dict[str, float]  # by name; any other has weight 1
    unfinished_score: float | None = None
    unfinished_penalty: float = 0.0
    is_only_logged: bool = False  # no update reads them, so there need be none
    said: set[str] = field(default_factory=set, compare=False)  # the run's warnings so far


def is_multi_turn(trace: Trace) -> bool:
    """Having turns does not tell: a loop by hand gives every completion one, and a `rollout_func` gives none."""
    return "turns/mean" in trace.counts or len(trace.segments) > 1 or any(turn.end for turn in trace.turns)


def _to_go(score: Score, width: int) -> Tensor:
    if not isinstance(score, list):
        return torch.full((width,), torch.nan if score is None else score, dtype=torch.float64)
    return torch.tensor(score + [0.0] * (width - len(score)), dtype=torch.float64).flip(0).cumsum(0).flip(0)


def _paid_by_turn(trace: Trace, scores: Mapping[str, Score], rule: RewardRule) -> list[tuple[int, float]]:
    """The end and the weighted reward of each turn that has both. None count if their sum has been replaced."""
    is_replaced = rule.unfinished_score is not None and not trace.finished
    if is_replaced or scores.get(ENVIRONMENT) != trace.environment_reward:
        return []
    weight = rule.weights.get(ENVIRONMENT, 1.0)
    return [(turn.end, weight * turn.reward) for turn in trace.turns if turn.end and turn.reward]


class Rewards:
    """Reward still to come at each token, [P, G, T]; NaN where there is none. T is 1 unless some reward is per token.

    A score for the whole completion is still to come at every token. So is the sum of an episode's turn rewards: only
    `per_token` tells the turns apart. A failed episode has no reward, whatever it had earned or would have to pay.
    """

    def __init__(self, groups: Sequence[ScoredGroup], rule: RewardRule) -> None:
        traces = traces_of(groups)
        scored = [scores for group in groups for scores in group.scores]
        self.causes = causes_of(groups)
        rows = [scores.rewards if cause is None else {} for scores, cause in zip(scored, self.causes, strict=True)]
        names = dict.fromkeys(name for scores in scored for name in scores.rewards)
        is_per_token = any(isinstance(score, list) for row in rows for score in row.values())
        width = max(trace.length for trace in traces) if is_per_token else 1
        by_group = (len(groups), -1)
        self.rule = rule
        self.by_function = {
            name: torch.stack([_to_go(row.get(name), width) for row in rows]).unflatten(0, by_group) for name in names
        }
        self.failed = torch.tensor([cause is not None for cause in self.causes]).view(by_group)
        self.finished = torch.tensor([trace.finished for trace in traces]).view(*by_group, 1) & ~self.failed[..., None]
        self.is_multi_turn = any(map(is_multi_turn, traces))
        self.to_go = self.combined()
        self._paid = [_paid_by_turn(trace, row, rule) for trace, row in zip(traces, rows, strict=True)]
        for name in self.by_function:
            if self._gaps(name).any():
                self._warn_of_gaps(name)

    def _gaps(self, name: str) -> Tensor:
        """[P, G]: where a completion has a reward, but lacks a part of it that some sibling has."""
        is_missing = self.by_function[name][..., 0].isnan()
        counts = self.rule.weights.get(name, 1.0) != 0
        return is_missing & ~is_missing.all(1, keepdim=True) & ~self.totals.isnan() & counts

    def _warn_of_gaps(self, name: str) -> None:
        warn_once(
            self.rule.said,
            _gap_metric(name),
            f"The reward {name} gave None or NaN for part of a group. That counts as 0 beside the siblings' scores. If "
            f"it means a failure, return the score that a failure deserves. {_gap_metric(name)} is the share of these.",
        )

    def combined(self, each: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """The weighted sum of `each(function's rewards)`, with the penalty for not finishing."""
        total = torch.full(self.finished.shape, torch.nan, dtype=torch.float64)
        if self.by_function:
            parts = torch.stack([self.rule.weights.get(name, 1.0) * each(x) for name, x in self.by_function.items()])
            missing = torch.stack(list(self.by_function.values())).isnan().all(0)
            total = parts.nansum(0).masked_fill(missing, torch.nan)
        if self.rule.unfinished_score is not None:
            return total.where(self.finished | self.failed[..., None], self.rule.unfinished_score)
        return total.where(self.finished, total - self.rule.unfinished_penalty)

    @property
    def totals(self) -> Tensor:
        """[P, G]."""
        return self.to_go[..., 0]

    @property
    def are_absent(self) -> bool:
        """And that is no fault."""
        return self.rule.is_only_logged and bool(self.totals.isnan().all())

    def ties(self) -> Tensor:
        """[P]: whether the group has no two rewards that differ, so that it teaches nothing."""
        return (spread(self.to_go) == 0).flatten(1).all(1)

    def per_token(self, mask: Tensor) -> Tensor:
        """[N, T]: each reward on the last token of the mask at or before it. A turn's comes where the turn ends."""
        to_go = self.to_go.flatten(0, 1).nan_to_num(nan=0.0).expand(mask.shape).clone()
        rewards = torch.zeros(mask.shape, dtype=torch.float64)
        for row, kept in enumerate(mask):
            for end, reward in self._paid[row]:
                to_go[row, end:] -= reward
            rewards[row, kept] = -to_go[row, kept].diff(append=rewards.new_zeros(1))
        return rewards

    def metrics(self) -> dict[str, float]:
        if self.are_absent:
            return {}
        metrics = {"reward": float(self.totals.nanmean()), "reward_std": float(spread(as_one_group(self.totals)))}
        if (has_siblings := (~self.failed).sum(1) > 1).any() and not self.rule.is_only_logged:
            metrics["frac_reward_zero_std"] = float(self.ties()[has_siblings].double().mean())
        for name, x in self.by_function.items():
            if not x.isnan().all():
                metrics[f"rewards/{name}/mean"] = float(x[..., 0].nanmean())
                metrics[f"rewards/{name}/std"] = float(spread(as_one_group(x[..., 0])))
            if _gap_metric(name) in self.rule.said:  # from the first gap on, so that its mean counts steps with none
                metrics[_gap_metric(name)] = float(self._gaps(name)[~self.failed].double().mean())
        return metrics


def _gap_metric(name: str) -> str:
    return f"rewards/{name}/frac_missing"
