"""The routers' balance loss, over all the tokens of one optimizer step."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from covey.functional._balance import Usage, expert_usage
from covey.learn.batch import Batch
from covey.learn.microbatches import Microbatch
from covey.learn.passes import Passes
from covey.models.forest import Reading
from covey.models.network import IDLE
from covey.models.routers import Routers
from covey.parallel.engine import Engine

Result = TypeVar("Result")


@dataclass(frozen=True)
class Balance:
    """Whether a run has the loss, and with what weight."""

    asked: float | None = 0.0  # by the user; None is the model's own
    declared: float = 0.0  # by the model's config
    routers: Routers | None = None  # None until a coefficient above 0 has called for them

    @property
    def wanted(self) -> float:
        return self.declared if self.asked is None else self.asked

    @property
    def coefficient(self) -> float:
        """That in force."""
        return self.wanted if self.routers and self.routers.can_learn else 0.0


class StepRouting:
    """Measures how the tokens of one step's rows use the experts. The learner makes one for each step."""

    def __init__(self, engine: Engine, passes: Passes, routers: Routers, batch: Batch, rows: Sequence[int]) -> None:
        self.engine = engine
        self.passes = passes
        self.routers = routers
        self.rows = rows
        routed = {row: _counted_in(batch, row) for row in rows}
        self.batch = replace(batch, routed=routed)
        self.tokens = sum(len(reading.positions) for readings in routed.values() for reading in readings)
        self._whole: Usage | None = None
        if engine.world.size > 1:  # now, as the processes cannot meet inside a pass that one of them may try again
            self.whole()

    def load_for(self, parts: Sequence[Microbatch | None]) -> Tensor | None:
        """The step's load, given this process's micro-batches. None if one is the whole step, and so finds its own."""
        return None if self._whole is None and len(parts) == 1 else self.whole().load

    def during(self, part: Microbatch, forward: Callable[[], Result]) -> tuple[Result, Usage]:
        """Runs the micro-batch's forward pass. Returns its result, and its tokens' part of the step's usage."""
        with self.routers.watched() as router_logits:
            result = forward()
        inputs = self.engine.network.policy.inputs(part.routed)
        rows_with_token = inputs.reads.bincount(minlength=inputs.arguments["input_ids"].numel())
        return result, expert_usage(router_logits, rows_with_token / self.tokens, self.routers.top_k)

    def whole(self) -> Usage:
        """The step's usage, on the CPU. The first call takes a pass without gradient."""
        self._whole = self._whole or self._measure()
        return self._whole

    def _measure(self) -> Usage:
        network = self.engine.network

        def measure(part: Microbatch | None) -> Tensor | None:
            if part is None:
                network.read(IDLE)
                return None
            _, usage = self.during(part, lambda: network.read(part.readings))
            return torch.stack(usage).cpu()

        def work(parts: list[Microbatch | None]) -> list[Tensor | None]:
            with torch.no_grad(), network.running():
                return [network(functools.partial(measure, part)) for part in parts]

        headless = replace(self.batch, mask=torch.zeros_like(self.batch.mask))
        needed = [True] * len(headless.rows)
        found = self.passes.run(network, headless, self.rows, needed, work, in_lockstep=self.engine.shards_weights)
        return Usage(*torch.stack([usage for usage in found if usage is not None]).sum(0))


def _counted_in(batch: Batch, row: int) -> list[Reading]:
    """The row's prompt and each token of its trace, once. A row that is masked out has only its prompt, as in TRL."""
    first, *others = batch.rows[row]
    if not batch.mask[row].any():
        return [Reading(first.ids[: first.start], range(first.start))]
    later = [Reading(branch.ids, range(branch.start, len(branch.ids))) for branch in others]
    return [Reading(first.ids, range(len(first.ids))), *later]
