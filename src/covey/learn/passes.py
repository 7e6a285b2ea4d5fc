"""Spreading one pass over a rollout's rows across the processes and their micro-batches."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

from covey.learn.batch import Batch
from covey.learn.microbatches import Microbatch, cut, distinct_tokens, sequences_of, siblings_in
from covey.memory import Budget
from covey.models.backbone import Backbone, Capability
from covey.models.forest import shared_length
from covey.models.network import Network
from covey.parallel.world import World

Result = TypeVar("Result")

_AMPLE_TOKENS = {"cpu": 1024, "cuda": 16384}  # past this a forward pass takes more memory and is no faster


@dataclass(frozen=True)
class Limits:
    """On one micro-batch."""

    padded_rows: int  # the default budget is no more than this many padded rows
    tokens: int | None = None
    measured_rows: int | None = None  # in a pass with no gradient


class Passes:
    """Deals whole groups to the processes, and cuts each share to fit. The measurer and the learner share one."""

    def __init__(self, world: World, limits: Limits, can_retry: bool) -> None:
        self.world = world
        self.limits = limits
        self.budget = Budget("max_tokens_per_microbatch", can_retry)
        self._ample_tokens = _AMPLE_TOKENS.get(world.device.type, 4096)
        self._tokens: Counter[str] = Counter()

    def take_token_counts(self) -> Counter[str]:
        """Since the last call, over all processes."""
        counts = self._tokens
        self._tokens = Counter()
        return counts

    def usual_tokens(self, longest_row: int) -> int:
        """In a micro-batch, unless a long prompt or the user asks for more."""
        limits = (self._ample_tokens, self.limits.tokens or self.limits.padded_rows * longest_row, self.budget.ceiling)
        return min(filter(None, limits))

    def run(
        self,
        network: Network,
        batch: Batch,
        rows: Sequence[int],
        needed: Sequence[bool],
        work: Callable[[list[Microbatch | None]], list[Result]],
        *,
        in_lockstep: bool,
        most_rows: int | None = None,
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
        beside: Sequence[Backbone] = (),
    ) -> list[Result]:
        """All processes' results of `work(their micro-batches)`, which must start afresh if it is called again.

        needed: for each row of the batch, whether it must be computed at all.
        in_lockstep: every process must run as many passes as the others. None then stands for an idle one.
        around: spans all this process's calls of `work`.
        beside: other models that will read the same micro-batches.
        """
        backbones = [*network.backbones, *beside]
        shares_prefixes = all(backbone.has(Capability.SHARED_PREFIXES) for backbone in backbones)
        if any(backbone.rows_alone for backbone in backbones):
            most_rows = 1
        groups = siblings_in(batch, [row for row in rows if needed[row]])
        count_tokens = distinct_tokens if shares_prefixes else lambda sequences: sum(map(len, sequences))
        costs = [count_tokens(sequences_of(batch, group)) for group in groups]
        mine = [groups[place] for place in self.world.mine(costs)]

        def attempt(budget: int) -> tuple[list[Result], int]:
            parts = cut(batch, mine, budget, most_rows, shares_prefixes)
            microbatches = [Microbatch.of(batch, part, shares_prefixes) for part in parts]
            idle = max(1, self.world.max(len(parts))) - len(parts) if in_lockstep else 0
            return work([*microbatches, *[None] * idle]), sum(part.tokens for part in microbatches)

        size = self.limits.tokens or self._default_budget(batch, groups, costs, shares_prefixes)
        size = min(size, len(rows) * batch.padded_width)  # so that halving it has an effect
        shortest_prompt = min(branches[0].start for branches in batch.rows)

        def own_share() -> tuple[list[Result], int]:
            with around():
                return self.budget.run(attempt, size, floor=max(shortest_prompt, 1))

        shares = self.world.together(own_share)
        self._tokens["tokens/computed"] += sum(tokens for _, tokens in shares)
        self._tokens["tokens/padded"] += len(rows) * batch.padded_width
        return [result for results, _ in shares for result in results]

    def _default_budget(self, batch: Batch, groups: list[list[int]], costs: list[int], shares_prefixes: bool) -> int:
        """Each micro-batch repeats what it shares with the next, so it is made large enough for that to pay."""
        ample = self._ample_tokens
        budget = max(ample, min(max(costs, default=0), 8 * batch.longest_prompt))
        if shares_prefixes:
            first_branches = (batch.rows[group[0]][0] for group in groups)
            prompts = sorted({branch.ids[: branch.start] for branch in first_branches})
            between_groups = max(itertools.starmap(shared_length, itertools.pairwise(prompts)), default=0)
            budget = max(budget, between_groups + ample)
        return min(budget, self.limits.padded_rows * batch.padded_width)
