"""Decides at start-up whether a model can take the fast path: by what it is made of, then by trying it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from covey.models.attention import Layer
from covey.models.network import Backbone, Network
from covey.models.overrides import overridden
from covey.models.packing import Packed, Piece


class _Watched(Packed):
    windows: list[int | None]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.windows.append(layer.window)
        return super().attend(layer, query, key, value)


def _rope_switch(config: Any) -> int | None:
    """The length past which rotary frequencies change with the longest row of a batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    for kind in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if kind.get("rope_type") == "longrope":
            return int(kind["original_max_position_embeddings"])
        if kind.get("rope_type") == "dynamic":
            return int(config.max_position_embeddings)
    return None


def _sample(backbone: Backbone) -> list[Piece]:
    ids = torch.randint(backbone.config.vocab_size, (19,), generator=torch.Generator().manual_seed(0)).tolist()
    return [Piece(ids[:5], [ids[5:9], ids[9:12]]), Piece(ids[12:15], [ids[15:]])]


def _structure(backbone: Backbone) -> str | None:
    config = backbone.config
    kinds = getattr(config, "layer_types", None) or []
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    if any(getattr(c, "alora_invocation_tokens", None) for c in getattr(backbone.model, "peft_config", {}).values()):
        return "its adapter switches on by token"
    packed = _Watched(_sample(backbone), backbone.device)
    packed.windows = []
    backbone.run(packed.ids, packed.positions, packed)
    if len(packed.windows) != config.num_hidden_layers:
        return "not every layer goes through transformers' attention interface"
    window = getattr(config, "sliding_window", None) or None
    expected = [window if kind == "sliding_attention" else None for kind in kinds] or [window] * len(packed.windows)
    return None if packed.windows == expected else "its sliding window is not passed to its attention"


def _choose(backbone: Backbone, longest: int | None, measure: Callable[[list[Piece]], Tensor]) -> None:
    switch = _rope_switch(backbone.config)
    backbone.rows_alone = switch is not None and (longest is None or longest > switch)
    if backbone.rows_alone:
        backbone.plain_reason = f"its rotary frequencies change past {switch} tokens, which this run can reach"
    if not backbone.fast:
        return
    pieces = _sample(backbone)
    with torch.no_grad(), overridden("training", ((module, False) for module in backbone.modules())):
        with overridden("plain_reason", [(backbone, "the yardstick")]):
            plain = measure(pieces)
        try:
            with backbone.swapped_attention():
                reason = _structure(backbone)
                gap = 0.0 if reason else (measure(pieces) - plain).abs().mean().item()
        except Exception as error:
            reason, gap = f"the packed layout fails on it ({type(error).__name__}: {str(error)[:120]})", 0.0
    exact = all(p.dtype in (torch.float32, torch.float64) for p in backbone.parameters())
    if not gap <= (2e-3 if exact and not torch.backends.cuda.matmul.allow_tf32 else 0.15):
        reason = f"its packed output differs from its plain one by {gap:.2g}"
    backbone.plain_reason = reason


def choose_paths(network: Network, longest: int | None) -> None:
    """Sets `plain_reason` where it is due. longest: the most tokens that a row can have, if that is known."""
    policy, critic = network.policy, network.critic
    if type(network.output_layer) is not nn.Linear:
        policy.plain_reason = "its output head is adapted, or is not a plain linear layer"

    def logprobs(pieces: list[Piece]) -> Tensor:
        tokens = torch.tensor([t for piece in pieces for ids in piece.completions for t in ids], device=policy.device)
        return network.head().logprobs(network.read(pieces)[0], tokens)[0]

    with overridden("temperature", [(network, 1.0)]):
        _choose(policy, longest, logprobs)
    if critic is not None:
        _choose(critic, longest, lambda pieces: critic.hidden(pieces).float())
