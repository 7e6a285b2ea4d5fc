"""Layers that carry a state from token to token: gated delta nets, Mamba, short convolutions. Each is a "mixer".

A mixer runs its own forward, and so whatever fused kernels transformers finds for it. It is only handed other rows, and
a stand-in for the cache. All that Covey knows of transformers' cache is in this file.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covey.models.overrides import overridden

State = dict[tuple[str, int], Tensor]
"""What a mixer remembers, by kind and number. Each tensor has one entry per row."""

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")


@dataclass(frozen=True)
class Mixer:
    """One call of a mixer, less its arguments that have an entry per token."""

    module: nn.Module
    forward: Callable[..., Any]
    names: Sequence[str]  # of those arguments
    others: dict[str, Any]
    cache_name: str

    def __call__(self, inputs: Sequence[Tensor], state: State | None) -> tuple[Sequence[Tensor], State]:
        """Inputs and outputs are [rows, tokens, ...]. On a single token it may change the given state in place."""
        cache = _StateCache(state or {})
        out = self.forward(**self.others | dict(zip(self.names, inputs, strict=True)) | {self.cache_name: cache})
        return out if isinstance(out, tuple) else (out,), cache.after


class Mixing(Protocol):
    """The side of a layout that concerns mixers."""

    @property
    def positions(self) -> Tensor:
        """[tokens]: each one's place in its own sequence."""

    def mix(self, mixer: Mixer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Inputs and outputs are [tokens, ...]."""


def mixers_of(model: nn.Module) -> list[nn.Module]:
    """The innermost modules that take a cache, know their layer, and hold a convolution over tokens."""
    found = [
        module for module in _users_of_a_cache(model) if any(isinstance(part, nn.Conv1d) for part in module.modules())
    ]
    return [module for module in found if set(module.modules()).intersection(found) == {module}]


def parts_of(mixers: Sequence[nn.Module]) -> set[nn.Module]:
    """Themselves included."""
    return {part for mixer in mixers for part in mixer.modules()}


def counters_of(model: nn.Module) -> list[nn.Module]:
    """The modules that take no positions, but count tokens on from the length of the cache."""
    users = _users_of_a_cache(model)
    return [user for user in users if "get_seq_length" in inspect.unwrap(type(user).forward).__code__.co_names]


def _users_of_a_cache(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "layer_idx") and _cache_name(module)]


def _parameters(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _cache_name(module: nn.Module) -> str:
    return next((name for name in _CACHE_NAMES if name in _parameters(module)), "")


@contextmanager
def following_the_layout(trunk: nn.Module, mixers: list[nn.Module], counters: list[nn.Module]) -> Iterator[None]:
    """Has those modules follow the layout of the trunk's latest call, also when a checkpoint runs them again."""
    latest = _Latest()
    forwards = [(module, _mixing(module, latest)) for module in mixers]
    forwards += [(module, _counting(module, latest)) for module in counters]
    if not forwards:
        yield
        return
    with trunk.register_forward_pre_hook(latest.note, with_kwargs=True), overridden("forward", forwards):
        yield


class _Latest:
    """Not every layer hands its keyword arguments on, so the layout is taken where it enters."""

    layout: Mixing

    def note(self, trunk: nn.Module, args: Any, keywords: dict[str, Any]) -> None:
        if "covey_layout" in keywords:  # a call for a picture's features has none, and ends before the layers
            self.layout = keywords["covey_layout"]


def _mixing(module: nn.Module, latest: _Latest) -> Callable[..., Any]:
    own_forward = module.forward
    parameters = _parameters(module)
    cache_name = _cache_name(module)

    def forward(*args: Any, covey_layout: Any = None, **keywords: Any) -> Any:
        given = dict(zip(parameters, args, strict=False)) | keywords
        row = given[parameters[0]].shape[:2]
        names = [name for name, x in given.items() if isinstance(x, Tensor) and x.shape[:2] == row]
        mixer = Mixer(module, own_forward, names, given, cache_name)
        outputs = [x[None] for x in latest.layout.mix(mixer, [given[name].squeeze(0) for name in names])]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return forward


def _counting(module: nn.Module, latest: _Latest) -> Callable[..., Any]:
    own_forward = module.forward
    cache_name = _cache_name(module)
    return lambda *args, **keywords: own_forward(
        *args, **keywords | {cache_name: _LengthCache(latest.layout.positions)}
    )


@dataclass(frozen=True)
class _LengthCache:
    """Holds nothing. Its length, added to a token's place in the row, gives that token's true position."""

    positions: Tensor

    def get_seq_length(self, *_: Any) -> Tensor:
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value


@dataclass
class _StateCache:
    """One mixer's cache. transformers' own copies each state over the last, which would cut the gradient."""

    before: State
    after: State = field(init=False)
    record_past = False

    def __post_init__(self) -> None:
        self.after = dict(self.before)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(("convolution", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(("recurrent", state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **_: Any
    ) -> Tensor:
        """inputs: [rows, channels, tokens]. Returns them after those that the convolution still reaches."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is not None:
            inputs = torch.cat([earlier.mT, inputs.mT], 1).mT  # channels stay last in memory, as kernels like them
        elif inputs.shape[-1] < conv_kernel_size:
            inputs = F.pad(inputs, (conv_kernel_size - inputs.shape[-1], 0))
        self.after["convolution", state_idx] = inputs[..., -conv_kernel_size:]
        return inputs

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        self.after["recurrent", state_idx] = state
        return state

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return bool(self.before)

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int = 0) -> None:
        """The layout knows the positions."""

    # Earlier releases of transformers reach in, as `cache.layers[layer_idx].conv_states[0]`.

    @property
    def layers(self) -> dict[int, "_StateCache"]:
        return defaultdict(lambda: self)

    @property
    def conv_states(self) -> dict[int, Tensor]:
        return {number: x for (kind, number), x in self.before.items() if kind == "convolution"}

    @property
    def recurrent_states(self) -> dict[int, Tensor]:
        return {number: x for (kind, number), x in self.before.items() if kind == "recurrent"}
