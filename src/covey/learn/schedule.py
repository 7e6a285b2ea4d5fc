"""The learning rate at each step."""

import copy
import math
import warnings
from typing import Any

import torch
import transformers

from covey.config.common import Optimizer
from covey.console import log
from covey.errors import UsageError


class Schedule:
    """The config's schedule, or the user's scheduler. It is replayed from step 0, so it needs no saved state."""

    def __init__(self, optimizer: torch.optim.Optimizer, options: Optimizer, users_scheduler: Any) -> None:
        self.optimizer = optimizer
        self.options = options
        self.scheduler = users_scheduler
        self.started = False
        self.total_steps: int | None = None
        self._users_first_state = users_scheduler and copy.deepcopy(users_scheduler.state_dict())

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    @property
    def depends_on_length(self) -> bool:
        return self.options.lr_scheduler_type != "constant" or 0 < self.options.warmup_steps < 1

    def start(self, total_steps: int | None, done: int) -> None:
        """Sets the rate for the step after `done`. With no total, the config's schedule is constant."""
        if self.started and self.rate not in (self.scheduler.get_last_lr()[0], self.options.learning_rate):
            log.warning("The schedule replaces the rate that was set on the optimizer. Set args.learning_rate.")
        for group in self.optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"])
        if self._users_first_state is None:
            self.scheduler = self._from_options(total_steps)
        else:
            self._rewind_users_scheduler()
        self.started = True
        self.total_steps = total_steps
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
        rates = list(self.scheduler.get_last_lr())
        for group, rate in zip(groups, rates, strict=False):
            group["lr"] = rate
        for group in groups[len(rates) :]:  # a critic's, which joined after the scheduler was made, follows the first
            group.update(lr=groups[0]["lr"], initial_lr=groups[0]["initial_lr"])
        _cover_groups(self.scheduler, known=len(rates), now=len(groups))


def _cover_groups(scheduler: Any, known: int, now: int) -> None:
    """Lengthens each list in which a scheduler, or one inside it, has an entry per group."""
    for name, per_group in vars(scheduler).items():
        if name == "_schedulers":
            for inner in per_group:
                _cover_groups(inner, known, now)
        elif name != "_milestones" and isinstance(per_group, list) and len(per_group) == known:
            per_group += per_group[:1] * (now - known)
