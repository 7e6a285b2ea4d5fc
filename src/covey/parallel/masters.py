"""The weights that an optimizer steps, and their state in a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from covey.parallel.engine import State
from covey.parallel.shards import full, local, placed_like

_FIRST_LOSS_SCALE = 2.0**14
_CLEAN_STEPS_TO_DOUBLE = 2000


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
            group["params"] = [self.copies.get(weight, weight) for weight in group["params"]]
        self.weights = {name: self.copies.get(weight, weight) for name, weight in trained.items()}
        self.scales_loss = autocast == torch.float16 or any(weight.dtype == torch.float16 for weight in self.copies)
        self.loss_scale = _FIRST_LOSS_SCALE if self.scales_loss else 1.0
        self.clean_steps = 0

    def backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale).backward()
        for weight, master in self.copies.items():
            if weight.grad is not None:
                master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
                weight.grad = None

    def discard_gradient(self) -> None:
        for weight in (*self.copies, *self.weights.values()):
            weight.grad = None

    def gradients(self) -> list[Tensor]:
        """Zeros where no pass reached a weight, so that every process has the same list."""
        grads = []
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            grads.append(weight.grad)
        return grads

    @torch.no_grad()
    def step(self, max_norm: float) -> float:
        grads = self.gradients()
        norm = float(full(torch.nn.utils.get_total_norm(grads))) / self.loss_scale
        if math.isfinite(norm):
            clip = min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0
            if clip != self.loss_scale:
                torch._foreach_mul_(grads, clip / self.loss_scale)
            self.optimizer.step()
            self._copy_back()
        if self.scales_loss:
            self._rescale(overflowed=not math.isfinite(norm))
        self.discard_gradient()
        return norm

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
        scaling = {"loss_scale": self.loss_scale, "clean_steps": self.clean_steps}
        return scaling | state_of(self.weights, self.optimizer)

    @torch.no_grad()
    def load_state(self, saved: Mapping[str, Any], weights_only: bool) -> None:
        load_weights(self.weights, saved)
        self._copy_back()
        if not weights_only:
            self.loss_scale = saved["loss_scale"]
            self.clean_steps = saved["clean_steps"]
            load_optimizer(self.weights, self.optimizer, saved)


def state_of(weights: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> State:
    state: State = {}
    for name, weight in weights.items():
        state[f"weights/{name}"] = local(weight)
        for key, value in optimizer.state.get(weight, {}).items():
            state[f"optimizer/{key}/{name}"] = local(value) if isinstance(value, Tensor) else value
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
        optimizer.state[weights[name]][key] = value
