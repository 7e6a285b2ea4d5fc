"""Fewer launches for a GPU's linear layers, whatever the model calls them.

Layers that are given one tensor, as query, key and value are, become one product. A layer whose output is added to the
residual stream has that sum and the next norm done in one kernel. A trial pass finds both, and each call confirms it.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covey.models.casts import cast_once
from covey.models.formulas import norm_of
from covey.models.fused import add_before_norm
from covey.models.network import IDLE, Network
from covey.models.recurrence import parts_of


@dataclass(frozen=True)
class Flow:
    """How a pass goes through some linear layers."""

    siblings: list[list[nn.Module]] = field(default_factory=list)  # those with one input
    norm_after: dict[nn.Module, nn.Module] = field(default_factory=dict)


def trial_pass(network: Network) -> None:
    with torch.no_grad(), network.running():
        network(lambda: network.policy.hidden(network.policy.inputs(IDLE)))


def flow_of(network: Network, linears: Collection[nn.Module]) -> Flow:
    inputs: dict[nn.Module, Any] = {}  # in the order of the calls
    outputs: dict[nn.Module, Any] = {}

    def note(module: nn.Module, arguments: tuple[Any, ...], out: Any) -> None:
        if arguments:
            inputs[module] = arguments[0]
            outputs[module] = out

    norms = {module for module in network.policy.modules() if norm_of(module)}
    with ExitStack() as stack:
        for module in (*linears, *norms):
            stack.enter_context(module.register_forward_hook(note))
        trial_pass(network)
    by_input: dict[int, list[nn.Module]] = {}
    in_mixers = parts_of(network.policy.mixers)  # whose kernels take no slices
    for module, x in inputs.items():
        if module not in norms and module not in in_mixers:
            by_input.setdefault(id(x), []).append(module)
    pairs = [(first, second) for first, second in itertools.pairwise(inputs) if first not in norms and second in norms]
    return Flow(
        siblings=[modules for modules in by_input.values() if len(modules) > 1],
        norm_after={linear: norm for linear, norm in pairs if inputs[norm] is not outputs[linear]},
    )


class SharedProduct:
    """Sibling layers' weights, stacked. The first of them that is given an input computes the outputs of all."""

    def __init__(self, weight: Tensor, bias: Tensor | None, sizes: Sequence[int], is_autocast: bool) -> None:
        self.weight = weight
        self.bias = bias
        self.sizes = list(sizes)
        self.is_autocast = is_autocast
        self._input: Tensor | None = None
        self._version = 0
        self._untaken: dict[int, Tensor] = {}

    def output(self, place: int, x: Tensor) -> Tensor:
        if x is not self._input or x._version != self._version or place not in self._untaken:
            cast = cast_once(x, self.weight.dtype) if self.is_autocast else x
            self._untaken = dict(enumerate(F.linear(cast, self.weight, self.bias).split(self.sizes, -1)))
            self._version = x._version
        out = self._untaken.pop(place)
        self._input = x if self._untaken else None
        return out


class _Branch(Tensor):
    """A layer's output, which knows the norm that comes next. To all but `+` it is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    next_norm: nn.Module

    def __add__(self, other: Any) -> Tensor:
        branch = self.as_subclass(Tensor)
        return add_before_norm(self.next_norm, other, branch) if type(other) is Tensor else branch + other

    __radd__ = __add__


def leading_to(norm: nn.Module, linear: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def forward(x: Tensor) -> Tensor:
        out = linear(x).as_subclass(_Branch)
        out.next_norm = norm
        return out

    return forward
