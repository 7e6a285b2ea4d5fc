"""Nothing reads what the last layer's MLP gives most of a prompt's tokens, so it need not run on them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, nn

from covey.models.inputs import ForestLayout
from covey.models.linears import is_4bit, is_plain, is_plain_lora
from covey.models.overrides import has_hooks, has_own_forward, overridden

Outline = list[tuple[str, type]]

_MOST_READ = 0.5  # of a pass's tokens. Past this, picking them out costs about what it saves


def outline_of(model: nn.Module) -> Outline:
    """It changes if a part is added, removed or wrapped, and is the same in a copy."""
    return [(name, type(part)) for name, part in model.named_modules()]


def dense_mlp_of(layer: nn.Module) -> nn.Module | None:
    """One whose weights are all in linear layers. A router must see every token."""
    mlp = layer._modules.get("mlp")
    if mlp is None or mlp._parameters:
        return None
    with_weights = [part for part in mlp.children() if list(part.parameters())]
    return mlp if all(is_plain(part) or is_plain_lora(part) or is_4bit(part) for part in with_weights) else None


def last_mlp_on_read_tokens(layer: Any, trunk: nn.Module) -> AbstractContextManager[None]:
    """The other tokens get zeros from it, so it is left alone where a hook could see them."""
    own_forward = layer.forward

    def forward(*args: Any, **keywords: Any) -> Any:
        layout = keywords.get("covey_layout")
        if not isinstance(layout, ForestLayout) or len(layout.read) > _MOST_READ * len(layout.forest):
            return own_forward(*args, **keywords)
        with overridden("forward", [(layer.mlp, partial(_on_read_tokens, layer.mlp.forward, layout))]):
            return own_forward(*args, **keywords)

    is_watched = any(map(has_hooks, trunk.modules())) or has_own_forward(layer) or has_own_forward(layer.mlp)
    return overridden("forward", [] if is_watched else [(layer, forward)])


def _on_read_tokens(mlp: Callable[..., Tensor], layout: ForestLayout, *args: Any, **keywords: Any) -> Tensor:
    if keywords or len(args) != 1 or args[0].shape[:-1] != (1, len(layout.forest)):
        return mlp(*args, **keywords)
    out = mlp(args[0].index_select(1, layout.read))
    return out.new_zeros(1, len(layout.forest), out.shape[2]).index_copy(1, layout.read, out)
