"""The batch arithmetic: from a config to prompts per rollout, updates per rollout and steps per run."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from covey.config.common import LengthAndBatch
from covey.console import log
from covey.errors import UsageError

LENGTH_OPTIONS = ("max_steps", "total_episodes", "num_train_epochs")
BATCH_OPTIONS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "prompts_per_step"),
    *("generation_batch_size", "steps_per_generation"),
)


@dataclass(frozen=True)
class Plan:
    """The size of a rollout, and the optimizer steps that it feeds."""

    prompts: int  # in a rollout, over all processes
    group_size: int
    minibatches: int  # optimizer steps in one epoch over a rollout
    epochs: int
    step_is_rollout: bool

    @classmethod
    def of(
        cls,
        batch: LengthAndBatch,
        *,
        processes: int,
        group_size: int,
        epochs: int,
        step_is_rollout: bool,
        generation_batch_size: int | None = None,
        steps_per_generation: int | None = None,
        num_mini_batches: int = 1,
    ) -> "Plan":
        accumulation = batch.gradient_accumulation_steps
        per_step = batch.per_device_train_batch_size * accumulation * processes
        if batch.prompts_per_step:
            per_step = batch.prompts_per_step * group_size
        asked = generation_batch_size or math.ceil(per_step * (steps_per_generation or accumulation) / accumulation)
        steps = math.ceil(asked / per_step)
        prompts = max(processes, math.ceil(steps * per_step / group_size))
        completions = prompts * group_size
        if completions != asked:
            log.info(
                f"A rollout of {asked} completions is rounded up to {completions}: it is whole groups of {group_size}, "
                "at least one per process, and whole optimizer steps."
            )
        if steps * num_mini_batches > completions:
            raise UsageError(f"num_mini_batches is more than the {completions} completions in a rollout. Lower it.")
        return cls(prompts, group_size, steps * num_mini_batches, epochs, step_is_rollout)

    @property
    def updates(self) -> int:
        return self.minibatches * self.epochs

    @property
    def steps_per_rollout(self) -> int:
        return 1 if self.step_is_rollout else self.updates

    def total_steps(self, args: LengthAndBatch, dataset_size: int | None) -> int:
        if args.max_steps > 0:
            return args.max_steps
        if args.total_episodes is not None:
            return math.ceil(args.total_episodes / (self.prompts * self.group_size)) * self.steps_per_rollout
        if dataset_size is None:
            raise UsageError("The prompts have no known length, so set max_steps or total_episodes.")
        return math.ceil(args.num_train_epochs * dataset_size / self.prompts) * self.steps_per_rollout

    def steps(
        self, groups: int, group_size: int, key: tuple[int, ...], failed: Collection[int] = ()
    ) -> list[list[list[int]]]:
        """A rollout's steps, each a list of updates, each a list of rows. Siblings stay together, to share a prompt."""
        random = np.random.default_rng(key)
        rows = np.arange(groups * group_size).reshape(groups, group_size)
        orders = [random.permutation(rows).flatten() for _ in range(self.epochs)]
        updates = [
            sorted(part.tolist())
            for order in orders
            for part in np.array_split(order[~np.isin(order, list(failed))], self.minibatches)
        ]
        return [updates] if self.step_is_rollout else [[update] for update in updates]

    def __str__(self) -> str:
        shape = f"{self.prompts} prompts x {self.group_size} completions"
        return f"{shape} per step" if self.updates == 1 else f"{shape} per rollout, which feeds {self.updates} updates"
