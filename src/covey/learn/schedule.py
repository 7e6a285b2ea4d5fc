"""The learning rate at each step."""

import copy
import math
import warnings
from typing import Any

import torch
import transformers

from covey.config.common import Optimizer
from covey.errors import UsageError


class Schedule:
    """The config's schedule, or the user's scheduler. It is replayed from step 0, so it needs no saved state.

    has_value_head: the optimizer's last group is a value head, which joined it after a user's scheduler was made.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, options: Optimizer, users_scheduler: Any, has_value_head: bool
    ) -> None:
        self.optimizer = optimizer
        self.options = options
        self.scheduler = users_scheduler
        self.has_value_head = has_value_head
        self.started = False
        self._users_first_state = users_scheduler and copy.deepcopy(users_scheduler.state_dict())

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    @property
    def depends_on_length(self) -> bool:
        return self.options.lr_scheduler_type != "constant" or 0 < self.options.warmup_steps < 1

    def start(self, total_steps: int | None, done: int) -> None:
        """Sets the rate for the step after `done`. With no total, the config's schedule is constant."""
        for group in self.optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"])
        if self._users_first_state is None:
            self.scheduler = self._from_options(total_steps)
        else:
            self._rewind_users_scheduler()
        self.started = True
        for _ in range(done):
            self.advance()

    def advance(self) -> None:
        with warnings.catch_warnings():  # torch complains of the order after a resume or a skipped step
            warnings.filterwarnings("ignore", ".*lr_scheduler.step|.*optimizer.step")
            self.scheduler.step()

    def _from_options(self, total_steps: int | None) -> Any:
        options = self.options
        is_share = options.warmup_steps < 1
        warmup = math.ceil(options.warmup_steps * (total_steps or 0) if is_share else options.warmup_steps)
        kind = options.lr_scheduler_type if total_steps else "constant_with_warmup"
        arguments = options.lr_scheduler_kwargs if total_steps else None
        try:
            return transformers.get_scheduler(kind, self.optimizer, warmup, total_steps, arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(f"lr_scheduler_kwargs does not fit the {kind} schedule: {error}") from error

    def _rewind_users_scheduler(self) -> None:
        groups = self.optimizer.param_groups
        self.scheduler.load_state_dict(copy.deepcopy(self._users_first_state))
        for group, rate in zip(groups, self.scheduler.get_last_lr(), strict=False):
            group["lr"] = rate
        if not self.has_value_head:
            return
        for per_group in vars(self.scheduler).values():
            if isinstance(per_group, list) and len(per_group) == len(groups) - 1:
                per_group.append(per_group[0])  # the head follows the first group
                groups[-1].update(lr=groups[0]["lr"], initial_lr=groups[0]["initial_lr"])
