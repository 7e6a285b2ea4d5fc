"""Finds at start-up which capabilities a model has: by what it is made of, then by trying each against the plain way.

That of the tiled head is in `head_probe.py`, and that of paged decoding in `generate/probe.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from covey.models.attention import Layer, Layout, Unsupported, attends, kinds_of, windows_of
from covey.models.backbone import Backbone, Capability, dropout_mode, layers_of
from covey.models.forest import Reading
from covey.models.forest_states import ForestStates
from covey.models.head_probe import head_fault
from covey.models.inputs import Inputs
from covey.models.last_mlp import dense_mlp_of, outline_of
from covey.models.network import Network
from covey.models.overrides import overridden
from covey.models.recurrence import Mixer
from covey.models.scan_choice import no_advice_on_kernels

_MIX_NO_TOKENS = {"mlp", "moe"}  # kinds of layer


def probe_training(network: Network, longest: int | None) -> None:
    """Probes the tiled head and shared prefixes. longest: the most tokens that a row can have, if that is known."""
    probe(network.policy, Capability.TILED_HEAD, lambda: _by_token(network.policy) or head_fault(network))
    allow_for_rows(network, longest)

    def policy_output(inputs: Inputs) -> Tensor:
        return logprobs_of(network, inputs)

    probe(network.policy, Capability.SHARED_PREFIXES, lambda: _forest_fault(network.policy, policy_output))
    if network.critic is not None:
        probe_hidden_states(network.critic)


def probe_hidden_states(backbone: Backbone) -> None:
    """Probes shared prefixes, for a model that has no logits over the vocabulary."""
    probe(backbone, Capability.SHARED_PREFIXES, lambda: _forest_fault(backbone, backbone.hidden))


def allow_for_rows(network: Network, longest: int | None) -> None:
    for backbone in network.backbones:
        switch = _rope_switch(backbone.config)
        backbone.switches_rope = switch is not None and (longest is None or longest > switch)


def probe(backbone: Backbone, capability: Capability, find_fault: Callable[[], str | None]) -> None:
    """Gives the capability up if the trial names a fault, or raises."""
    if (fault := fault_in_trial(backbone, find_fault)) is not None:
        backbone.lacks[capability] = fault


def fault_in_trial(backbone: Backbone, find_fault: Callable[[], str | None]) -> str | None:
    quietly = no_advice_on_kernels() if backbone.device.type == "cpu" else nullcontext()
    with torch.no_grad(), dropout_mode(backbone, False), _as_if_trained(backbone), _portable(backbone), quietly:
        try:
            return find_fault()
        except Unsupported as error:
            return str(error)
        except Exception as error:
            return f"a trial fails on it ({type(error).__name__}: {str(error)[:120]})"


def _portable(backbone: Backbone) -> AbstractContextManager[None]:
    """A trial runs in the weights' own type, and perhaps on the CPU. Flash attention takes neither that nor fp32."""
    config = backbone.config
    needs_a_gpu = any(word in (config._attn_implementation or "") for word in ("flash", "flex"))
    return overridden("_attn_implementation_internal", [(config, "eager")] if needs_a_gpu else [])


@contextmanager
def _as_if_trained(backbone: Backbone) -> Iterator[None]:
    """A new adapter adds zero, so a path that left it out would pass. For the trial, such weights are not zero."""
    generator = torch.Generator().manual_seed(0)
    zeros = [(weight, weight.data) for weight in backbone.parameters() if weight.requires_grad and not weight.any()]
    try:
        for weight, _ in zeros:
            weight.data = (0.02 * torch.randn(weight.shape, generator=generator)).to(weight)
        yield
    finally:
        for weight, own in zeros:
            weight.data = own


def sample_ids(backbone: Backbone, count: int) -> tuple[int, ...]:
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randint(backbone.config.vocab_size, (count,), generator=generator).tolist())


def logprobs_of(network: Network, inputs: Inputs) -> Tensor:
    """Over the whole vocabulary, at temperature 1 and in the weights' own type."""
    with overridden("temperature", [(network, 1.0)]), overridden("autocast", [(network, None)]):
        return network.logits(inputs).log_softmax(-1)


def mismatch(backbone: Backbone, fast: Tensor, plain: Tensor) -> str | None:
    gap = (fast.float() - plain.float()).abs().mean().item()
    is_exact = all(p.dtype in (torch.float32, torch.float64) for p in backbone.parameters())
    tolerance = 2e-3 if is_exact and torch.backends.cuda.matmul.fp32_precision != "tf32" else 0.15
    return None if gap <= tolerance else f"its output then differs from its plain one by {gap:.2g}"


def watched_pass(backbone: Backbone) -> "Watched":
    """Raises `Unsupported` unless a layout can stand in for all that mixes tokens in this model."""
    config = backbone.config
    if backbone.sight and backbone.sight.found.fault:
        raise Unsupported(backbone.sight.found.fault)
    if backbone.switches_rope:
        raise Unsupported(f"its rotary frequencies change past {_rope_switch(config)} tokens, which this run can reach")
    mixing = {mixer.layer_idx for mixer in backbone.mixers}
    others = {kind for layer, kind in enumerate(kinds_of(config)) if not attends(kind) and layer not in mixing}
    if others := others - _MIX_NO_TOKENS:
        kinds = ", ".join(sorted(others))
        raise Unsupported(f"its {kinds} layers are neither plain attention nor a convolution with a cached state")
    if fault := _by_token(backbone):
        raise Unsupported(fault)
    inputs = Inputs.as_forest([Reading(sample_ids(backbone, 3), [0])], backbone.device)
    layout = inputs.arguments["covey_layout"]
    watched = Watched(layout, layout.positions)
    with watched.noting_last_mlp(layers_of(backbone.decoder)), backbone.on_layouts():
        backbone.hidden(Inputs(inputs.arguments | {"covey_layout": watched}, inputs.reads))
    if len(watched.windows) != len(windows_of(config)):
        raise Unsupported("it mixes tokens outside transformers' attention interface")
    if watched.windows != windows_of(config):
        raise Unsupported("its sliding window is not passed to its attention")
    return watched


@dataclass
class Watched:
    """A layout that notes what the layers ask of another."""

    layout: Layout
    positions: Tensor
    modules: list[nn.Module] = field(default_factory=list)
    windows: list[int | None] = field(default_factory=list)
    mixers: dict[type, tuple[Mixer, Sequence[Tensor]]] = field(default_factory=dict)  # one call of each class
    ends_in_mlp: bool = False

    @contextmanager
    def noting_last_mlp(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        """Finds whether it runs once, after all that mixes tokens, and gives a tensor. Enter it before any change."""
        mlp = dense_mlp_of(layers[-1]) if layers else None
        calls: list[tuple[int, type]] = []

        def note(_: nn.Module, __: Any, out: Any) -> None:
            calls.append((len(self.modules), type(out)))

        with mlp.register_forward_hook(note) if mlp else nullcontext():
            yield
        self.ends_in_mlp = calls == [(len(self.modules), Tensor)] and layers[-1] not in self.modules

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.modules.append(layer.module)
        self.windows.append(layer.window)
        return self.layout.attend(layer, query, key, value)

    def mix(self, mixer: Mixer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self.modules.append(mixer.module)
        self.mixers.setdefault(type(mixer.module), (mixer, inputs))
        return self.layout.mix(mixer, inputs)


@torch.enable_grad()
def _fork_fault(mixer: Mixer, inputs: Sequence[Tensor]) -> str | None:
    """Follows the gradient through each state. Numbers would not tell, where a state is soon forgotten."""
    rows = [x[None].detach().requires_grad_(x.is_floating_point()) for x in inputs]
    _, state = mixer(rows, None)
    name = type(mixer.module).__name__
    if not state or not all(x.requires_grad for x in state.values()):
        return f"its {name} hands on no state that a gradient can pass through"
    given = {key: x.detach().requires_grad_() for key, x in state.items()}
    outputs, _ = mixer(rows, given)
    gradients = torch.autograd.grad([out.sum() for out in outputs], list(given.values()), allow_unused=True)
    is_ignored = any(gradient is None for gradient in gradients)
    return f"its {name} can go on from a state for one token only" if is_ignored else None


def _forest_fault(backbone: Backbone, output: Callable[[Inputs], Tensor]) -> str | None:
    backbone.forks_states = False  # until it is shown
    watched = watched_pass(backbone)
    for mixer, arguments in watched.mixers.values():
        if fault := _fork_fault(mixer, arguments):
            return fault
    ids = sample_ids(backbone, 17)
    sequences = [ids[:8], ids[:6] + ids[8:10], ids[:3] + ids[10:12], ids[12:]]  # a tree of three levels, and another
    readings = [Reading(sequence, range(2, len(sequence))) for sequence in sequences]
    plain = output(Inputs.padded(readings, backbone.device))
    inputs = Inputs.as_forest(readings, backbone.device)
    layout = inputs.arguments["covey_layout"]
    every_fork = [node.end - 1 for node in layout.forest.nodes()]  # nodes this short would otherwise be repeated
    layout.states = ForestStates(layout.forest, backbone.device, wanted=every_fork)
    with backbone.on_layouts():
        fault = mismatch(backbone, output(inputs), plain)
    backbone.forks_states = fault is None
    backbone.outline_with_last_mlp = outline_of(backbone.trunk) if fault is None and watched.ends_in_mlp else None
    return fault


def _by_token(backbone: Backbone) -> str | None:
    """Only a call of the outer model, on plain rows, tells such an adapter where."""
    adapters = getattr(backbone.model, "peft_config", {}).values()
    switches = any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters)
    return "its adapter switches on by token" if switches else None


def _rope_switch(config: Any) -> int | None:
    """The length past which rotary frequencies change with the longest row of a batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    for kind in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if kind.get("rope_type") == "longrope":
            return int(kind["original_max_position_embeddings"])
        if kind.get("rope_type") == "dynamic":
            return int(config.max_position_embeddings)
    return None
