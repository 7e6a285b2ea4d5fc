"""The model's linear layers as sampling runs them. The model's own weights are only read.

LoRA is folded into a copy, and under autocast a copy is cast once. A CPU uses its kernel for few rows, and may keep the
outputs for the update. A GPU merges what `merged.py` finds, and unpacks 4-bit weights, if it has room for the copies.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covey import trials
from covey.cpu.linear import few_rows_linear
from covey.footprint import SHARE_FOR_COPIES
from covey.generate.merged import Flow, SharedProduct, flow_of, leading_to, trial_pass
from covey.models.backbone import Backbone
from covey.models.linears import base_of, is_4bit, is_plain, is_plain_lora, lora_terms, matrix_of
from covey.models.network import Network
from covey.models.overrides import overridden

Forward = Callable[[Tensor], Tensor]

_MERGING = "Merging linear layers and folding LoRA"


class DecodingLinears:
    """The paged generator owns one. use_cpu_kernel: false where torch's operations will be recorded."""

    def __init__(self, use_cpu_kernel: bool) -> None:
        self.use_cpu_kernel = use_cpu_kernel
        self._flow: Flow | None = None

    def swapped_in(self, network: Network) -> AbstractContextManager[None]:
        """Takes the present weights, and has the model use them this way for the length of the block."""
        device = network.policy.device.type
        with torch.inference_mode(False), torch.no_grad():  # an inference tensor has no version to compare
            if device == "cuda":
                return _swapped(self._on_gpu(network))
            return _swapped(_on_cpu(network, by_kernel=self.use_cpu_kernel and device == "cpu"))

    def _on_gpu(self, network: Network) -> dict[nn.Module, Forward]:
        policy = network.policy
        linears = _linears_of(policy, is_plain, is_plain_lora, *[is_4bit] if network.autocast else [])
        if self._flow is None:
            self._flow = flow_of(network, linears)

            def trial() -> None:  # a model may ask more of a layer's output than a slice can give
                with _swapped(self._on_gpu(network)):
                    trial_pass(network)

            if not trials.passes(_MERGING, trial):
                self._flow = Flow()
        known = set(linears)
        siblings = [modules for modules in self._flow.siblings if known.issuperset(modules)]
        copied = {module for module in linears if not is_plain(module)}.union(*siblings)
        room = SHARE_FOR_COPIES * torch.cuda.get_device_properties(network.policy.device).total_memory
        if (needed := sum(_bytes_of_copy(base_of(module), network) for module in copied)) > room:
            reason = f"its copies of the weights would take {needed / 1e9:.1f} GB, over a quarter of the card"
            trials.do_without(_MERGING, reason)
            linears = _linears_of(policy, is_plain)
            siblings = []

        merged = set().union(*siblings)
        forwards: dict[nn.Module, Forward] = {}
        for modules in siblings + [[module] for module in linears if module not in merged]:
            product = SharedProduct(*_stacked(modules, network), is_autocast=network.autocast is not None)
            forwards |= {module: partial(product.output, place) for place, module in enumerate(modules)}
        norms = self._flow.norm_after
        return {module: leading_to(norms[module], way) if module in norms else way for module, way in forwards.items()}


def _bytes_of_copy(layer: Any, network: Network) -> int:
    """Beside the one that autocast needs anyway."""
    if is_4bit(layer):
        return 2 * layer.in_features * layer.out_features
    return layer.weight.nbytes if network.autocast in (None, layer.weight.dtype) else 0


def _on_cpu(network: Network, by_kernel: bool) -> dict[nn.Module, Forward]:
    kept = network.policy.linears_worth_keeping() if network.kept.is_filling else set()

    def fast(module: nn.Module) -> Forward:
        weight, bias, _ = _stacked([module], network)
        if not by_kernel or module.weight.dtype == torch.float16:
            return partial(F.linear, weight=weight, bias=bias)
        copies_for = partial(network.kept.copies_for, module, len(weight)) if module in kept else None
        return few_rows_linear(weight.contiguous(), bias, copies_for)

    return {module: fast(module) for module in _linears_of(network.policy, is_plain, is_plain_lora)}


def _linears_of(policy: Backbone, *kinds: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """A tower is left as it is. It runs once on a picture, and the update may take its output."""
    towers = policy.towers
    return [module for module in _outermost(policy.model, *kinds) if module not in towers]


def _outermost(module: nn.Module, *kinds: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """Of those kinds. A LoRA layer that is not one counts as its three parts."""
    if not any(is_of_kind(module) for is_of_kind in kinds):
        for child in module.children():
            yield from _outermost(child, *kinds)
    elif is_4bit(module) or module.weight.dtype in (torch.float32, torch.bfloat16, torch.float16):
        yield module


def _swapped(forwards: dict[nn.Module, Forward]) -> AbstractContextManager[None]:
    return overridden("forward", [(module, _unless_changed(module, fast)) for module, fast in forwards.items()])


def _unless_changed(module: nn.Module, fast: Forward) -> Forward:
    """A wrapper may give a layer other weights for the length of one call, as LoRA on a parameter does."""
    weights = [
        (part._parameters, name, weight, weight.data_ptr())
        for part in module.modules()
        for name, weight in part.named_parameters(recurse=False)
    ]

    def forward(x: Tensor) -> Tensor:
        for owner, name, weight, address in weights:
            if owner.get(name) is not weight or weight.data_ptr() != address:
                return type(module).forward(module, x)
        return fast(x)

    return forward


def _stacked(modules: Sequence[nn.Module], network: Network) -> tuple[Tensor, Tensor | None, list[int]]:
    """The weight, [out, in], and the bias of one layer that gives the outputs of all these; and how many each has."""
    dtype = network.autocast or base_of(modules[0]).weight.dtype
    weights = [_folded(module, dtype) for module in modules]
    sizes = [len(own) for own in weights]
    weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    biases = [base_of(module).bias for module in modules]
    if all(bias is None for bias in biases):
        return weight, None, sizes
    pairs = zip(sizes, biases, strict=True)
    return weight, torch.cat([weight.new_zeros(size) if own is None else own.to(dtype) for size, own in pairs]), sizes


def _folded(module: nn.Module, dtype: torch.dtype) -> Tensor:
    """[out, in], with any LoRA update added."""
    matrix = matrix_of(base_of(module)).to(dtype)
    if not (terms := list(lora_terms(module))):
        return matrix
    for term in terms:
        matrix = matrix.float().addmm(term.up.float(), term.down.float(), alpha=term.scale)
    return matrix if dtype == torch.float32 else dithered(matrix, dtype)


def dithered(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """From fp32 to half precision, up or down so that the mean error is zero. A number that fits stays as it is.

    An adapter's update is often less than half a weight's last place, and rounding to the nearest would drop it all.
    The thresholds are a fixed, even sequence (Roberts 2018), so the same weights always give the same copy.
    """
    dropped = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps) - 1  # a mask of the bits to lose
    rows, columns = (torch.arange(size, device=matrix.device) for size in matrix.shape)
    thresholds = ((49471 * rows & 0xFFFF).int()[:, None] + (37345 * columns & 0xFFFF).int()).bitwise_and_(dropped)
    return thresholds.add_(matrix.view(torch.int32)).bitwise_and_(~dropped).view(torch.float32).to(dtype)
