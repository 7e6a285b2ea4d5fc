"""The attention function that Covey registers with transformers. A layout says which keys each query sees."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from torch import Tensor, nn
from transformers import AttentionInterface

from covey.models.recurrence import Mixing

NAME = "covey"

Positions = TypeVar("Positions", int, np.ndarray, Tensor)

# The kinds of layer that attend, by the setting that says how far back.
_REACH = {
    "full_attention": None,
    "hybrid": None,
    "sliding_attention": "sliding_window",
    "hybrid_sliding": "sliding_window",
    "chunked_attention": "attention_chunk_size",
}
_IDLE_ARGUMENTS = {"position_ids", "cache_position", "logits_to_keep"}  # tensors that only pass through


class Unsupported(Exception):
    """What a model asks of a layout that none can do. The message goes on from "as"."""


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    module: nn.Module
    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    chunked: bool = False  # the window does not slide, but starts again at each multiple of its size
    sinks: Tensor | None = None  # [heads]: the score of one more key, whose value is zero
    lender: nn.Module | None = None  # an earlier layer, if the keys and values are that one's
    both_ways: bool = False  # a picture's token also sees the later ones of that picture

    def scores(self, products: Tensor) -> Tensor:
        """From query-key products to what the softmax takes."""
        if self.softcap is None:
            return products * self.scale
        return (products * (self.scale / self.softcap)).tanh() * self.softcap

    def oldest_seen(self, positions: Positions) -> Positions:
        """The first position that a query at each of these sees. It may be below 0."""
        if self.window is None:
            return positions * 0
        return positions - (positions % self.window if self.chunked else self.window - 1)


class Layout(Mixing, Protocol):
    """How the tokens of one forward pass relate to each other, and to any cache."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [tokens, heads, head size], and so is the result."""


def kinds_of(config: Any) -> list[str]:
    """Each layer's kind, as the model's config states it."""
    default = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [default] * config.num_hidden_layers


def attends(kind: str) -> bool:
    return kind in _REACH


def windows_of(config: Any) -> list[int | None]:
    """The window or the chunk of each layer that attends."""
    settings = [_REACH[kind] for kind in kinds_of(config) if attends(kind)]
    return [(getattr(config, name, None) or None) if name else None for name in settings]


def _chunk_of(module: Any) -> int | None:
    """Chunks show only in the mask, which transformers does not make for this function."""
    size = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    return size if size and kinds_of(module.config)[module.layer_idx] == "chunked_attention" else None


def _lender_of(module: nn.Module, key: Tensor, value: Tensor) -> nn.Module | None:
    """The first layer that attends to a tensor leaves its mark on it."""
    of_key, of_value = (vars(x).setdefault("covey_first_user", module) for x in (key, value))
    return of_key if of_key is of_value and of_key is not module else None


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    covey_layout: Layout | None = None,
    covey_both_ways: Container[int | None] = (),
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    if covey_layout is None:
        raise Unsupported("its layers do not hand keyword arguments on to their attention")
    for name, given in (rest | {"mask": attention_mask}).items():
        if isinstance(given, Tensor) and name not in _IDLE_ARGUMENTS:
            raise Unsupported(f"its attention takes its own {name}")
    chunk = _chunk_of(module)
    layer = Layer(
        module,
        scale=scaling or query.shape[-1] ** -0.5,
        window=chunk or sliding_window,
        softcap=softcap,
        dropout=dropout,
        chunked=bool(chunk),
        sinks=s_aux,
        lender=_lender_of(module, key, value),
        both_ways=(chunk or sliding_window) in covey_both_ways,
    )
    query, key = (x.to(value.dtype) for x in (query, key))  # under autocast, rotary embeddings leave them in fp32
    # squeeze, as its backward is a view where that of indexing is a fill and a copy
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return covey_layout.attend(layer, query, key, value)[None], None


AttentionInterface.register(NAME, _attention)
