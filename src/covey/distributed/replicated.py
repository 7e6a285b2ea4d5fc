"""The engine of one process, and of DDP: whole weights everywhere, and one all-reduce of the gradient per step.

A process may run any number of micro-batches, none included, since nothing is exchanged until the step.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from covey.distributed.world import World
from covey.models.network import Network

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
State = dict[str, Any]  # tensors and plain numbers, by name


class Replicated:
    shards_weights = False  # a forward pass needs every process
    in_lockstep = False  # and so does a backward pass
    layout = "whole"  # of its state in a checkpoint

    def __init__(self, world: World) -> None:
        self.world = world
        self.name = "DDP" if world.size > 1 else "one process"
        self.loss_scale, self.clean_steps = 1.0, 0

    def place_frozen(self, module: nn.Module) -> None:
        if not any(getattr(m, "is_quantized", False) or getattr(m, "hf_device_map", None) for m in module.modules()):
            module.to(self.world.device)

    def place(self, network: Network, make_optimizer: MakeOptimizer) -> None:
        self.place_frozen(network)
        self._attach(network, make_optimizer)

    def _attach(self, network: Network, make_optimizer: MakeOptimizer) -> None:
        self.network = network
        self.trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.optimizer = make_optimizer(list(self.trained.values()))
        # A half-precision weight cannot take a step of 1e-6, so the optimizer works on an fp32 master.
        masters = {p: nn.Parameter(p.detach().float()) for p in self.trained.values() if p.element_size() < 4}
        for group in self.optimizer.param_groups:
            group["params"] = [masters.get(p, p) for p in group["params"]]
        self.masters = {name: masters.get(p, p) for name, p in self.trained.items()}
        self.narrow = list(masters.items())
        self.scales_loss = network.autocast == torch.float16 or any(p.dtype == torch.float16 for p in masters)
        self.loss_scale = 2.0**14 if self.scales_loss else 1.0

    def forward(self, work: Callable[[], Any]) -> Any:
        return self.network(work)

    def backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale).backward()
        for weight, master in self.narrow:
            if weight.grad is not None:
                master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
                weight.grad = None

    def discard(self) -> None:
        for p in (*self.trained.values(), *self.masters.values()):
            p.grad = None

    def _reduce(self, grads: list[Tensor]) -> None:
        self.world.sum_(grads)

    @torch.no_grad()
    def step(self, max_norm: float) -> float:
        """Applies the gradient unless it is not finite. Returns its norm before clipping."""
        for p in self.masters.values():
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad
        grads = [p.grad for p in self.masters.values() if p.grad is not None]
        self._reduce(grads)
        norm = float(self.full(torch.nn.utils.get_total_norm(grads))) / self.loss_scale
        if math.isfinite(norm):
            factor = min(1.0, max_norm / (norm + 1e-6) if max_norm else 1.0) / self.loss_scale
            if factor != 1:
                torch._foreach_mul_(grads, factor)
            self.optimizer.step()
            self._copy_masters()
        if self.scales_loss:
            self.clean_steps = (self.clean_steps + 1) % 2000 if math.isfinite(norm) else 0
            self.loss_scale *= 0.25 if not math.isfinite(norm) else 1 if self.clean_steps else 2
        self.discard()
        return norm

    def _copy_masters(self) -> None:
        for weight, master in self.narrow:
            weight.copy_(master)

    def full(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def like(self, full: Tensor, model: Tensor) -> Tensor:
        """A whole tensor, placed as `model` is."""
        return full.to(model.device)

    def can_gather(self) -> bool:
        return True

    @contextmanager
    def whole(self, for_saving: bool = False) -> Iterator[Network]:
        """The policy with all its weights at hand. For saving, on the main process alone."""
        yield self.network

    def state(self) -> State:
        """This process's part of the weights that train, and of the optimizer."""
        state: State = {"loss_scale": self.loss_scale, "clean_steps": self.clean_steps}
        for name, p in self.masters.items():
            state[f"weights/{name}"] = self.local(p)
            for key, value in self.optimizer.state.get(p, {}).items():
                state[f"optimizer/{key}/{name}"] = self.local(value) if isinstance(value, Tensor) else value
        return state

    @torch.no_grad()
    def load_state(self, saved: Any, weights_only: bool = False) -> None:
        """saved: a mapping like `state`'s, whose tensors are whole unless the layout is one process's own."""
        for name, p in self.masters.items():
            p.copy_(self.like(saved[f"weights/{name}"], p))
        self._copy_masters()
        if weights_only:
            return
        self.loss_scale, self.clean_steps = saved["loss_scale"], saved["clean_steps"]
        self.optimizer.state.clear()
        steps_on_device = self.optimizer.defaults.get("fused") or self.optimizer.defaults.get("capturable")
        for entry in (entry for entry in saved if entry.startswith("optimizer/")):
            _, key, name = entry.split("/", 2)
            value, p = saved[entry], self.masters[name]
            if isinstance(value, Tensor) and value.dim():
                value = self.like(value, p)
            elif isinstance(value, Tensor) and steps_on_device:
                value = value.to(p.device)
            self.optimizer.state[p][key] = value
