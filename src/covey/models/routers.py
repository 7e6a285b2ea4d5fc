"""Finding the routers of a mixture of experts, and reading their logits as a pass goes by."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from covey.functional._balance import balance_loss, expert_usage
from covey.models.backbone import dropout_mode
from covey.models.network import Network
from covey.models.overrides import overridden
from covey.models.probe import sample_ids

NO_ROUTER = "it is not a mixture of experts with output_router_logits in its config"

_TRIAL_TOKENS = 8  # few, as over many the loads even out and every formula gives about the same


def is_of_experts(weight: Tensor) -> bool:
    """Whether it stacks a matrix of each. ZeRO-3 may have sharded it."""
    shape = getattr(weight, "ds_shape", weight.shape)
    return len(shape) == 3 and shape[1] > 1  # a depthwise convolution has three axes too


@dataclass(frozen=True)
class Routers:
    """A policy's routers, or why they cannot be used."""

    fault: str | None = None
    outlets: dict[nn.Module, int] = field(default_factory=dict)  # each with the logits' place among its outputs
    top_k: int = 0
    upstream: frozenset[nn.Module] = frozenset()  # all modules but those that run only after the last router

    @property
    def can_learn(self) -> bool:
        """Whether a weight that trains has a say in the routing."""
        return any(weight.requires_grad for module in self.upstream for weight in module.parameters(recurse=False))

    def are_in(self, module: nn.Module) -> bool:
        return not self.outlets.keys().isdisjoint(module.modules())

    @contextmanager
    def watched(self) -> Iterator[list[Tensor]]:
        """Collects each router's logits, [tokens, E]. End it before a backward pass runs checkpointed layers again."""
        found: list[Tensor] = []

        def collect(module: nn.Module, _: Any, output: Any) -> None:
            found.append(_as_tuple(output)[self.outlets[module]].flatten(0, -2))

        with ExitStack() as stack:
            for module in self.outlets:
                stack.enter_context(module.register_forward_hook(collect))
            yield found


def find_routers(network: Network) -> Routers:
    """By a trial on a few tokens. Under a sharding engine, every process must call it."""
    if not hasattr(network.policy.config, "output_router_logits"):
        return Routers(NO_ROUTER)
    try:
        with torch.no_grad(), dropout_mode(network, False):
            return network(functools.partial(_trial, network))  # type: ignore[no-any-return]
    except Exception as error:
        return Routers(f"its routers cannot be read ({type(error).__name__}: {str(error)[:120]})")


def _trial(network: Network) -> Routers:
    policy = network.policy
    ids = torch.tensor([sample_ids(policy, _TRIAL_TOKENS)], device=policy.device)
    arguments = {"input_ids": ids, "use_cache": False, "output_router_logits": True}
    with _calls_in(policy.model):  # first without the head, as a dense variant fails in its own aux_loss
        if not getattr(policy.trunk(**arguments), "router_logits", None):
            return Routers(NO_ROUTER)
    with _calls_in(policy.model) as calls:
        output = policy.model(**arguments)
    router_logits = output.router_logits

    outlets = {}
    last = 0
    for logits in router_logits:
        last, place = _source_of(logits, calls)
        outlets[calls[last].module] = place
    earlier = {call.module for call in calls[: last + 1]}
    later = {part for call in calls[last + 1 :] if call.began_after > last for part in call.module.modules()}
    upstream = frozenset(policy.modules()) - (later - earlier)

    top_k = policy.config.num_experts_per_tok
    shares = torch.full([_TRIAL_TOKENS], 1 / _TRIAL_TOKENS, device=policy.device)
    ours = float(balance_loss(*expert_usage([logits.flatten(0, -2) for logits in router_logits], shares, top_k)))
    own = getattr(output, "aux_loss", None)  # None where the model leaves the formula to its trainer
    tolerance = 1e-4 if router_logits[0].dtype in (torch.float32, torch.float64) else 5e-2
    if own is not None and not abs(ours - float(own)) <= tolerance * ours:
        return Routers(f"its own aux_loss has another formula: it gives {float(own):.5g} where Covey's is {ours:.5g}")
    return Routers(None, outlets, top_k, upstream)


@dataclass(frozen=True)
class _Call:
    module: nn.Module
    outputs: tuple[Any, ...]
    began_after: int  # this many other calls had ended


@contextmanager
def _calls_in(model: nn.Module) -> Iterator[list[_Call]]:
    """Each call of a module, as it ends. The hooks that transformers adds to record outputs go with the block too."""
    calls: list[_Call] = []
    began_after: dict[nn.Module, int] = {}

    def begin(module: nn.Module, _: Any) -> None:
        began_after[module] = len(calls)

    def end(module: nn.Module, _: Any, output: Any) -> None:
        calls.append(_Call(module, _as_tuple(output), began_after[module]))

    modules = list(model.modules())
    has_hooks = "_output_capturing_hooks_installed"
    with (
        overridden(has_hooks, ((module, getattr(module, has_hooks, False)) for module in modules)),
        overridden("_forward_hooks", ((module, module._forward_hooks.copy()) for module in modules)),
        ExitStack() as stack,
    ):
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(begin))
            stack.enter_context(module.register_forward_hook(end))
        yield calls


def _source_of(tensor: Tensor, calls: list[_Call]) -> tuple[int, int]:
    """The first call that returned this tensor, and its place among that call's outputs."""
    for number, call in enumerate(calls):
        for place, output in enumerate(call.outputs):
            if isinstance(output, Tensor) and output.is_set_to(tensor):  # ZeRO-3 hands on aliases
                return number, place
    raise LookupError("none of its modules returns the router logits")


def _as_tuple(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)
