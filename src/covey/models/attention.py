"""The attention function that Covey registers with transformers. A layout says which keys each query sees."""

from dataclasses import dataclass
from typing import Any, Protocol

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

    def scores(self, products: Tensor) -> Tensor:
        """From query-key products to what the softmax takes."""
        if self.softcap is None:
            return products * self.scale
        return (products * (self.scale / self.softcap)).tanh() * self.softcap


class Layout(Protocol):
    """How the tokens of one forward pass relate to each other, and to any cache."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [tokens, heads, head size], and so is the result."""


def windows_of(config: Any) -> list[int | None]:
    """Each layer's sliding window, as the model's config states it."""
    window = getattr(config, "sliding_window", None) or None
    if kinds := getattr(config, "layer_types", None):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [window] * config.num_hidden_layers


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
        query = query.to(value.dtype)
        key = key.to(value.dtype)
    # squeeze, as its backward is a view where that of indexing is a fill and a copy
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return covey_layout.attend(layer, query, key, value)[None], None


AttentionInterface.register(NAME, _attention)
