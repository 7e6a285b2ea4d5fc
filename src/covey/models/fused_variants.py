"""Which layers Triton's attention over forests takes, and the trial that holds each build of it to the tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey import trials
from covey.gpu.cards import is_before_sm_80
from covey.models.attention import Layer
from covey.models.forest import Forest

FUSED = "Fused attention over forests"
_LARGEST_HEAD = 256


def precision_of(dtype: torch.dtype) -> str:
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


@dataclass(frozen=True)
class FusedVariant:
    """All that the Triton kernels are compiled for."""

    device: torch.device
    dtype: torch.dtype
    size: int
    value_size: int
    is_capped: bool = False
    has_sinks: bool = False
    precision: str = "ieee"

    @classmethod
    def of(cls, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> "FusedVariant | None":
        """None where they do not apply."""
        size, value_size = key.shape[-1], value.shape[-1]
        suits_type = query.dtype == key.dtype == value.dtype != torch.float64
        if layer.dropout or layer.scale <= 0 or not suits_type or max(size, value_size) > _LARGEST_HEAD:
            return None
        if is_before_sm_80(query.device):
            trials.do_without(FUSED, "Triton uses no tensor cores on a card before sm_80")
            return None
        is_capped = layer.softcap is not None
        has_sinks = layer.sinks is not None
        return cls(query.device, query.dtype, size, value_size, is_capped, has_sinks, precision_of(query.dtype))


def check_fused(variant: FusedVariant, layout_of: Callable[..., Any]) -> None:
    """Raises unless the kernels' output and gradients are those of the tiles in fp32. layout_of: `ForestAttention`."""
    with trials.outside_the_pass():
        _compare(variant, layout_of, past=3, trunk=7, window=4)  # each key counts, so one that is wrongly seen shows
        _compare(variant, layout_of, past=130, trunk=125, window=None)  # there are blocks that need no mask


def _compare(variant: FusedVariant, layout_of: Callable[..., Any], past: int, trunk: int, window: int | None) -> None:
    forest = Forest([*((0,) * trunk + branch for branch in ((1, 1, 1), (1, 2), (3,))), (4,) * 6])
    layout = layout_of(forest, variant.device, start=past)
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(variant.device, variant.dtype)

    inputs = [random(len(forest), 4, variant.size)]
    inputs += [random(past + len(forest), 2, size) for size in (variant.size, variant.value_size)]
    d_out = random(len(forest), 4, variant.value_size)
    softcap = 5.0 if variant.is_capped else None
    sinks = random(4) if variant.has_sinks else None
    layer = Layer(torch.nn.Identity(), 2 * variant.size**-0.5, window, softcap, sinks=sinks)

    def results(attend: Any, dtype: torch.dtype) -> list[Tensor]:
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = attend(layer, *leaves)
        return [x.detach().float() for x in (out, *torch.autograd.grad(out, leaves, d_out.to(dtype)))]

    fused = results(layout.attend_fused, variant.dtype)
    plain = results(layout.attend_by_tiles, torch.float32)
    tolerance = 1e-4 if (variant.dtype, variant.precision) == (torch.float32, "ieee") else 0.03
    for ours, theirs in zip(fused, plain, strict=True):
        torch.testing.assert_close(ours, theirs, atol=tolerance * theirs.abs().max().item(), rtol=0)
