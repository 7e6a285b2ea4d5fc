"""The attention function that Covey registers with transformers. A layout says which keys each query sees."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

NAME = "covey"


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    module: nn.Module
    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


class Layout(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [tokens, heads, head size], and so is the result."""


def visible(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """[queries, keys]: causal, and within the window."""
    distance = query_positions[:, None] - key_positions
    return (distance >= 0) if window is None else (distance >= 0) & (distance < window)


def dense(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Attention over one block of tokens. With no mask it is causal."""
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1 and (layer.softcap is not None or not query.is_cpu):  # fused GPU kernels want equal head counts
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if layer.softcap is None:
        options: dict[str, Any] = {"scale": layer.scale, "enable_gqa": query.shape[1] != key.shape[1]}
        out = F.scaled_dot_product_attention(query, key, value, mask, layer.dropout, mask is None, **options)
    else:
        scores = (query @ key.mT * (layer.scale / layer.softcap)).tanh() * layer.softcap
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril() if mask is None else mask
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
        out = F.dropout(weights, layer.dropout) @ value
    return out[0].transpose(0, 1)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    covey_layout: Layout,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    if rest.get("s_aux") is not None or rest.get("position_bias") is not None or attention_mask is not None:
        raise NotImplementedError("its attention has sinks, a bias or a mask of its own")
    layer = Layer(module, scaling or query.shape[-1] ** -0.5, sliding_window, softcap, dropout)
    if query.dtype != value.dtype:  # under autocast, rotary embeddings leave queries and keys in fp32
        query, key = query.to(value.dtype), key.to(value.dtype)
    # squeeze, as its backward is a view where that of indexing is a fill and a copy
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return covey_layout.attend(layer, query, key, value)[None], None


AttentionInterface.register(NAME, _attention)
