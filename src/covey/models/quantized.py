"""Makes bitsandbytes' layers safe to train through in evaluation mode, which is how Covey turns dropout off.

The layers are known by their attributes, so that bitsandbytes is imported only by those who use it.
"""

from typing import Any

from torch import nn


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
