"""The weights that an optimizer steps, and their state in a checkpoint."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey.errors import UsageError
from covey.parallel.engine import State
from covey.parallel.shards import full, local, placed_like

_FIRST_LOSS_SCALE = 2.0**14
_CLEAN_STEPS_TO_DOUBLE = 2000
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}
_NOT_THE_OPTIMIZERS = ("params", "lr", "initial_lr")  # a schedule sets the rates again


class Masters:
    """Steps a torch optimizer, for DDP and FSDP2.

    A half-precision weight cannot take a step of 1e-6, so the optimizer works on an fp32 master of it. Any other
    weight is its own master. In fp16 the loss is scaled, so that small gradients are not flushed to zero.
    """

    def __init__(
        self, trained: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer, autocast: torch.dtype | None
    ) -> None:
        self.optimizer = optimizer
        self.copies = {p: nn.Parameter(p.detach().float()) for p in trained.values() if p.element_size() < 4}
        for group in optimizer.param_groups:
            group["params"] = [self.master_of(weight) for weight in group["params"]]
        for weight, master in self.copies.items():
            if weight in optimizer.state:  # some make their state at once, and a user's may have stepped before
                optimizer.state[master] = {key: _in_fp32(x) for key, x in optimizer.state.pop(weight).items()}
        self.weights = {name: self.master_of(weight) for name, weight in trained.items()}
        self.scales_loss = autocast == torch.float16 or any(weight.dtype == torch.float16 for weight in self.copies)
        self.loss_scale = _FIRST_LOSS_SCALE if self.scales_loss else 1.0
        self.clean_steps = 0
        self.state_in_groups: set[tuple[int, str]] = set()  # a group's place, and a key that the optimizer writes

    def backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale).backward()
        for weight in self.copies:
            self._move_gradient(weight)

    def _move_gradient(self, weight: nn.Parameter) -> None:
        master = self.master_of(weight)
        if master is not weight and weight.grad is not None:
            master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
            weight.grad = None

    def master_of(self, weight: nn.Parameter) -> nn.Parameter:
        return self.copies.get(weight, weight)

    def discard_gradient(self) -> None:
        for weight in (*self.copies, *self.weights.values()):
            weight.grad = None

    def gradient_of(self, weight: nn.Parameter) -> Tensor:
        """Its master's. Zeros if no pass has reached it, so that every process has one."""
        self._move_gradient(weight)
        master = self.master_of(weight)
        master.grad = torch.zeros_like(master) if master.grad is None else master.grad
        return master.grad

    @torch.no_grad()
    def step(self, max_norm: float, resting: Collection[str] = ()) -> float:
        """resting: the names of weights whose gradient is zero, and which the optimizer is to pass over."""
        grads = [self.gradient_of(master) for master in self.weights.values()]
        for name in self.weights.keys() & resting:
            self.weights[name].grad = None
        norm = float(full(torch.nn.utils.get_total_norm(grads))) / self.loss_scale
        if math.isfinite(norm):
            clip = min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0
            if clip != self.loss_scale:
                torch._foreach_mul_(grads, clip / self.loss_scale)
            self._step_optimizer()
            self._copy_back()
        if self.scales_loss:
            self._rescale(overflowed=not math.isfinite(norm))
        self.discard_gradient()
        return norm

    def _step_optimizer(self) -> None:
        """Some keep state beside their settings, in the groups. It is whatever a step changes there."""
        groups = self.optimizer.param_groups
        before = [dict(group) for group in groups]
        self.optimizer.step()
        for place, (group, earlier) in enumerate(zip(groups, before, strict=True)):
            changed = [
                key for key, value in group.items() if value is not earlier.get(key) or isinstance(value, Tensor)
            ]
            self.state_in_groups.update((place, key) for key in changed if key not in _NOT_THE_OPTIMIZERS)

    def _rescale(self, overflowed: bool) -> None:
        self.clean_steps = 0 if overflowed else (self.clean_steps + 1) % _CLEAN_STEPS_TO_DOUBLE
        if overflowed:
            self.loss_scale /= 4
        elif not self.clean_steps:
            self.loss_scale *= 2

    def _copy_back(self) -> None:
        for weight, master in self.copies.items():
            weight.copy_(master)

    def state(self) -> State:
        state: State = {"loss_scale": self.loss_scale, "clean_steps": self.clean_steps}
        for place, key in sorted(self.state_in_groups):
            _store(state, f"optimizer_groups/{place}/{key}", self.optimizer.param_groups[place][key])
        for owner, value in self.optimizer.state.items():
            if not isinstance(owner, Tensor):  # a name, for what belongs to no one weight
                _store(state, f"optimizer_shared/{owner}", value)
        return state | state_of(self.weights, self.optimizer)

    @torch.no_grad()
    def load_state(self, saved: Mapping[str, Any], weights_only: bool) -> None:
        load_weights(self.weights, saved)
        self._copy_back()
        if not weights_only:
            self.loss_scale = saved["loss_scale"]
            self.clean_steps = saved["clean_steps"]
            load_optimizer(self.weights, self.optimizer, saved)
            self._load_state_of_no_weight(saved)

    def _load_state_of_no_weight(self, saved: Mapping[str, Any]) -> None:
        device = next(iter(self.weights.values())).device
        for entry in saved:
            kind, _, rest = entry.partition("/")
            if kind == "optimizer_shared":
                self.optimizer.state[rest] = _restored(saved, saved[entry], device)  # type: ignore[index]
            elif kind == "optimizer_groups":
                place, _, key = rest.partition("/")
                self.optimizer.param_groups[int(place)][key] = _restored(saved, saved[entry], device)
                self.state_in_groups.add((int(place), key))


def _in_fp32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _store(state: State, entry: str, value: Any) -> None:
    """A tensor or a plain value as it is. Any other becomes JSON that names its type, with its tensors beside it."""

    def described(part: Any, path: str) -> Any:
        if isinstance(part, Tensor):
            state[f"parts/{path}"] = local(part)
            return {"tensor": f"parts/{path}"}
        if isinstance(part, bool | int | float | str | None):
            return part
        if isinstance(part, np.generic):
            return part.item()
        if type(part) not in _CONTAINERS.values():
            return {"lost": type(part).__name__}
        items = part.items() if isinstance(part, dict) else part
        return {type(part).__name__: [described(item, f"{path}/{at}") for at, item in enumerate(items)]}

    state[entry] = local(value) if isinstance(value, Tensor) else described(value, entry)


def _restored(saved: Mapping[str, Any], value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device) if value.dim() else value
    if isinstance(value, list):
        return [_restored(saved, item, device) for item in value]
    if not isinstance(value, dict):
        return value
    kind, content = next(iter(value.items()), ("", ""))
    if kind == "lost":
        raise UsageError(
            f"The optimizer's state held a {content}, which a checkpoint cannot, so the run cannot be resumed exactly. "
            "Start a new run with the checkpoint as its model."
        )
    if kind == "tensor":
        return _restored(saved, saved[content], device)
    return _CONTAINERS[kind](_restored(saved, content, device)) if kind in _CONTAINERS else value


def state_of(weights: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> State:
    state: State = {}
    for name, weight in weights.items():
        state[f"weights/{name}"] = local(weight)
        for key, value in optimizer.state.get(weight, {}).items():
            _store(state, f"optimizer/{key}/{name}", value)
    return state


@torch.no_grad()
def load_weights(weights: Mapping[str, Tensor], saved: Mapping[str, Any]) -> None:
    for name, weight in weights.items():
        weight.copy_(placed_like(saved[f"weights/{name}"], weight))


def load_optimizer(weights: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    optimizer.state.clear()
    steps_on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    for entry in (entry for entry in saved if entry.startswith("optimizer/")):
        _, key, name = entry.split("/", 2)
        value = saved[entry]
        if isinstance(value, Tensor) and value.dim():
            value = placed_like(value, weights[name])
        elif isinstance(value, Tensor) and steps_on_device:
            value = value.to(weights[name].device)
        else:
            value = _restored(saved, value, weights[name].device)
        optimizer.state[weights[name]][key] = value
