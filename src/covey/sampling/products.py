"""The model's linear layers, rearranged for a few rows at a time. The model's own weights are only read.

LoRA is folded in, layers that share an input become one product, and on a CPU the result is packed for oneDNN,
which streams it from memory about twice as fast as a plain product does. Under autocast the copy is cast once.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from covey.models.network import Network
from covey.models.overrides import overridden

_SHARE_AN_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def _is_plain(module: Any) -> bool:
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) in (nn.Linear, Conv1D) and not hooked and type(module.weight) is nn.Parameter


def _is_plain_lora(module: Any) -> bool:
    kind = type(module)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    unusual = module.merged or module.disable_adapters or module.lora_variant or any(module.lora_bias.values())
    return _is_plain(module.base_layer) and not unusual


def _weights(module: Any) -> tuple[Tensor, Tensor | None]:
    """([out, in], bias), with any LoRA update added."""
    if hasattr(module, "base_layer"):
        weight, bias = _weights(module.base_layer)
        for name in set(module.active_adapters) & set(module.lora_A):
            weight = weight.addmm(module.lora_B[name].weight, module.lora_A[name].weight, alpha=module.scaling[name])
        return weight, bias
    return module.weight.T if isinstance(module, Conv1D) else module.weight, module.bias


class _Product:
    def __init__(self, modules: list[nn.Module], dtype: torch.dtype, packed: bool) -> None:
        self.modules, self.dtype, self.packed = modules, dtype, packed
        self.weight: Any = None
        self.bias: Any = None
        self.input: Tensor | None = None
        self.outputs: tuple[Tensor, ...] = ()

    def refresh(self) -> None:
        parts = [_weights(module) for module in self.modules]
        self.sizes = [len(weight) for weight, _ in parts]
        weight = (torch.cat([weight for weight, _ in parts]) if len(parts) > 1 else parts[0][0]).to(self.dtype)
        if any(bias is not None for _, bias in parts):
            bias = torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in parts]).to(self.dtype)
            self.bias = bias if self.bias is None else self.bias.copy_(bias)
        if self.packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)
        else:  # in place, because a CUDA graph holds the address
            self.weight = weight if self.weight is None else self.weight.copy_(weight)

    def whole(self, x: Tensor) -> Tensor:
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise.default(x, self.weight, self.bias, "none", [], "")
        return F.linear(x, self.weight, self.bias)

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is not self.input:
            self.input, self.outputs = x, self.whole(x).split_with_sizes(self.sizes, -1)
        out = self.outputs[index]
        if index == len(self.sizes) - 1:
            self.input, self.outputs = None, ()
        return out


class Products:
    def __init__(self, network: Network) -> None:
        exact = network.is_fp32
        packed = exact and network.policy.device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        self.products: list[_Product] = []

        def visit(parent: nn.Module) -> None:
            found = {}
            for name, child in parent.named_children():
                # A small update would be rounded away in half precision, so there LoRA stays a product of its own.
                if _is_plain(child) or (exact and _is_plain_lora(child)):
                    if _weights_type(child) == torch.float32 and (exact or network.autocast is not None):
                        found[name] = child
                else:
                    visit(child)
            families = [names for names in _SHARE_AN_INPUT if set(names) <= set(found)]
            families += [(name,) for name in found if not any(name in names for names in families)]
            for names in families:
                modules = [found[name] for name in names]
                if packed or network.autocast or any(hasattr(module, "base_layer") for module in modules):
                    self.products.append(_Product(modules, network.autocast or torch.float32, packed))

        visit(network.policy.model)

    def installed(self) -> AbstractContextManager[None]:
        """Copies the present weights, and has the model use the copies for the length of the block."""
        forwards: list[tuple[nn.Module, Callable[[Tensor], Tensor]]] = []
        for product in self.products:
            product.refresh()
            for index, module in enumerate(product.modules):
                forwards.append((module, product.whole if len(product.modules) == 1 else partial(product.part, index)))
        return overridden("forward", forwards)


def _weights_type(module: Any) -> torch.dtype:
    return getattr(module, "base_layer", module).weight.dtype
