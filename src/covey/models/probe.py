"""Finds at start-up which capabilities a model has: by what it is made of, then by trying each against the plain way.

That of paged decoding is in `generate/probe.py`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from covey.models.attention import Layer, Layout, windows_of
from covey.models.forest import Reading
from covey.models.network import Backbone, Capability, Inputs, Network, dropout_mode
from covey.models.overrides import overridden

_BY_TOKEN = "its adapter switches on by token"


def probe_training(network: Network, longest: int | None) -> None:
    """Probes the tiled head and shared prefixes. longest: the most tokens that a row can have, if that is known."""
    probe(network.policy, Capability.TILED_HEAD, lambda: _head_fault(network))
    allow_for_rows(network, longest)

    def policy_output(inputs: Inputs) -> Tensor:
        return logprobs_of(network, inputs)

    probe(network.policy, Capability.SHARED_PREFIXES, lambda: _forest_fault(network.policy, policy_output))
    if (critic := network.critic) is not None:
        probe(critic, Capability.SHARED_PREFIXES, lambda: _forest_fault(critic, critic.hidden))


def allow_for_rows(network: Network, longest: int | None) -> None:
    for backbone in network.backbones:
        switch = _rope_switch(backbone.config)
        backbone.rows_alone = switch is not None and (longest is None or longest > switch)


def probe(backbone: Backbone, capability: Capability, find_fault: Callable[[], str | None]) -> None:
    """Gives the capability up if the trial names a fault, or raises."""
    with torch.no_grad(), dropout_mode(backbone, False), _as_if_trained(backbone):
        try:
            fault = find_fault()
        except Exception as error:
            fault = f"a trial fails on it ({type(error).__name__}: {str(error)[:120]})"
    if fault is not None:
        backbone.lacks[capability] = fault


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
    tolerance = 2e-3 if is_exact and not torch.backends.cuda.matmul.allow_tf32 else 0.15
    return None if gap <= tolerance else f"its output then differs from its plain one by {gap:.2g}"


def layout_fault(backbone: Backbone) -> str | None:
    """Why Covey's attention cannot stand in for all that mixes tokens in this model."""
    config = backbone.config
    if backbone.rows_alone:
        return f"its rotary frequencies change past {_rope_switch(config)} tokens, which this run can reach"
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    if _switches_by_token(backbone):
        return _BY_TOKEN
    inputs = Inputs.as_forest([Reading(sample_ids(backbone, 3), [0])], backbone.device)
    watched = _Watched(inputs.arguments["covey_layout"])
    with backbone.swapped_attention():
        backbone.hidden(Inputs(inputs.arguments | {"covey_layout": watched}, inputs.reads))
    if len(watched.windows) != config.num_hidden_layers:
        return "not every layer goes through transformers' attention interface"
    return None if watched.windows == windows_of(config) else "its sliding window is not passed to its attention"


@dataclass
class _Watched:
    layout: Layout
    windows: list[int | None] = field(default_factory=list)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.windows.append(layer.window)
        return self.layout.attend(layer, query, key, value)


def _forest_fault(backbone: Backbone, output: Callable[[Inputs], Tensor]) -> str | None:
    if fault := layout_fault(backbone):
        return fault
    ids = sample_ids(backbone, 17)
    sequences = [ids[:8], ids[:6] + ids[8:10], ids[:3] + ids[10:12], ids[12:]]  # a tree of three levels, and another
    readings = [Reading(sequence, range(2, len(sequence))) for sequence in sequences]
    plain = output(Inputs.padded(readings, backbone.device))
    with backbone.swapped_attention():
        return mismatch(backbone, output(Inputs.as_forest(readings, backbone.device)), plain)


def _head_fault(network: Network) -> str | None:
    """The head's product is replaced by large numbers, as a cap or a scale would hardly show on small ones."""
    policy = network.policy
    head = network.output_layer
    has_own_forward = "forward" in vars(head) and not hasattr(head, "_hf_hook")  # accelerate's only moves tensors
    if type(head) is not nn.Linear or has_own_forward:
        return "its output head is adapted, or is not a plain linear layer"
    if head._forward_hooks or head._forward_pre_hooks or head._backward_hooks or head._backward_pre_hooks:
        return "its output head has a hook"
    if _switches_by_token(policy):  # only the outer model's call tells it where
        return _BY_TOKEN
    seen: dict[str, Tensor] = {}

    def replace_product(_: nn.Linear, given: tuple[Tensor], out: Tensor) -> Tensor:
        seen["head input"] = given[0]
        seen["product"] = torch.linspace(-60, 60, out.numel()).view(out.shape).to(out)
        return seen["product"].clone()

    inputs = Inputs.padded([Reading(sample_ids(policy, 3), range(3))], policy.device)
    with head.register_forward_hook(replace_product):
        logits, _ = policy.logits(inputs)
    if not seen:
        return "it does not call its output head"
    hidden = policy.hidden(inputs)
    tolerance = 1e-4 if seen["product"].dtype in (torch.float32, torch.float64) else 2e-2
    if not torch.allclose(seen["head input"][0].float(), hidden.float(), rtol=tolerance, atol=tolerance):
        return "its head takes something other than its last hidden state"
    ours = network.logit_transform(seen["product"][0]).float() * network.temperature
    if not torch.allclose(ours, logits.float(), rtol=tolerance, atol=tolerance):
        return "its logits are changed after its head, in a way that its config does not state"
    return None


def _switches_by_token(backbone: Backbone) -> bool:
    adapters = getattr(backbone.model, "peft_config", {}).values()
    return any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters)


def _rope_switch(config: Any) -> int | None:
    """The length past which rotary frequencies change with the longest row of a batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    for kind in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if kind.get("rope_type") == "longrope":
            return int(kind["original_max_position_embeddings"])
        if kind.get("rope_type") == "dynamic":
            return int(config.max_position_embeddings)
    return None
