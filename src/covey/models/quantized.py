"""Makes bitsandbytes' layers compute in the run's type, and safe to train through in evaluation mode.

The layers are known by their attributes, so that bitsandbytes is imported only by those who use it.
"""

from typing import Any

import torch
from torch import nn

from covey.models.precision import kept_in_fp32


def four_bit_layers_in_fp32(model: nn.Module) -> list[Any]:
    """fp32 is bitsandbytes' default, and has no kernel for tensor cores."""
    return [layer for layer in model.modules() if getattr(layer, "compute_dtype", None) == torch.float32]


def compute_in(model: Any, dtype: torch.dtype, casts_weights: bool) -> None:
    """Gives a quantised model the types that it would have if it had been loaded in this one. Adapters stay in fp32."""
    for layer in four_bit_layers_in_fp32(model):
        layer.compute_dtype = layer.weight.quant_state.dtype = dtype
    adapters = set(getattr(model, "peft_config", ()))
    spared = kept_in_fp32(model)
    for name, weight in model.named_parameters() if casts_weights else ():
        is_adapters = not adapters.isdisjoint(name.split(".")) and "modules_to_save" not in name
        if type(weight) is nn.Parameter and weight.dtype == torch.float32 and not is_adapters and name not in spared:
            weight.data = weight.data.to(dtype)


def prepare_quantized_layers(model: nn.Module) -> None:
    """Changes the layers in place and for good, since their owner may also run them between updates."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            _keep_plain_layout(layer)
        elif hasattr(layer, "init_8bit_state"):
            _take_scales(layer)


def _keep_plain_layout(layer: Any) -> None:
    """On a CPU with AVX512-BF16, a 4-bit layer in evaluation mode repacks itself for a kernel that has no backward."""
    layer.support_avx512bf16_for_cpu = False
    state = getattr(layer.weight, "quant_state", None)
    if state is None:
        return
    if getattr(state, "packing_format_for_cpu", False):
        layer.state_dict()  # bitsandbytes unpacks a layer in order to save it, and has no other public way
    rows, columns = state.shape
    if state.absmax.shape == (columns // state.blocksize, rows):
        # Its unpacking leaves the scales as the kernel wants them, [blocks, rows], and then reads them row by row.
        state.absmax = state.absmax.T.flatten().float()


def _take_scales(layer: Any) -> None:
    """An 8-bit layer takes the scales away from its weight when it first runs.

    A reference that shares the weight would find none, unless it is copied from a layer that has them already.
    """
    if layer.weight.CB is not None:
        layer.init_8bit_state()
