"""The model's linear layers as sampling runs them. The model's own weights are only read.

LoRA is folded into a copy, and under autocast a copy is cast once. A CPU uses its kernel for few rows, and may keep the
outputs for the update. A GPU merges what `merged.py` finds.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covey import trials
from covey.cpu.linear import few_rows_linear
from covey.generate.merged import Flow, SharedProduct, flow_of, leading_to, trial_pass
from covey.models.linears import base_of, is_plain, is_plain_lora, lora_terms, matrix_of
from covey.models.network import Backbone, Network, layers_of
from covey.models.overrides import overridden

Forward = Callable[[Tensor], Tensor]

_MOST_WIDENING = 12  # outputs per input. An MLP's first layer stays below it, and LoRA's B matrix does not
_SHARE_FOR_COPIES = 0.25  # of a GPU's memory, for the copies that sampling could do without


class DecodingLinears:
    """The paged generator owns one. use_cpu_kernel: false where torch's operations will be recorded."""

    def __init__(self, use_cpu_kernel: bool) -> None:
        self.use_cpu_kernel = use_cpu_kernel
        self._flow: Flow | None = None

    def swapped_in(self, network: Network) -> AbstractContextManager[None]:
        """Takes the present weights, and has the model use them this way for the length of the block."""
        linears = list(_linears_of(network.policy.model, folds=True))
        with torch.no_grad():
            if network.policy.device.type == "cuda":
                return _swapped(self._on_gpu(network, linears))
            return _swapped(_on_cpu(network, linears, self.use_cpu_kernel and network.policy.device.type == "cpu"))

    def _on_gpu(self, network: Network, linears: list[nn.Module]) -> dict[nn.Module, Forward]:
        if self._flow is None:
            self._flow = flow_of(network, linears)

            def trial() -> None:  # a model may ask more of a layer's output than a slice can give
                with _swapped(self._on_gpu(network, linears)):
                    trial_pass(network)

            if not trials.passes("Merging linear layers", trial):
                self._flow = Flow()
        siblings = [modules for modules in self._flow.siblings if set(modules) <= set(linears)]
        copied = {module for module in linears if is_plain_lora(module)}.union(*siblings)
        weights = [base_of(module).weight for module in copied]
        optional = sum(x.nbytes for x in weights if network.autocast in (None, x.dtype))  # the rest are cast anyway
        if optional > _SHARE_FOR_COPIES * torch.cuda.get_device_properties(network.policy.device).total_memory:
            linears = list(_linears_of(network.policy.model, folds=False))
            siblings = []

        merged = set().union(*siblings)
        forwards: dict[nn.Module, Forward] = {}
        for modules in siblings + [[module] for module in linears if module not in merged]:
            sizes = [len(matrix_of(base_of(module))) for module in modules]
            product = SharedProduct(*_stacked(modules, network), sizes, is_autocast=network.autocast is not None)
            forwards |= {module: partial(product.output, place) for place, module in enumerate(modules)}
        norms = self._flow.norm_after
        return {module: leading_to(norms[module], way) if module in norms else way for module, way in forwards.items()}


def _on_cpu(network: Network, linears: list[nn.Module], by_kernel: bool) -> dict[nn.Module, Forward]:
    kept = _worth_keeping(network.policy) if network.kept.is_filling else set()

    def fast(module: nn.Module) -> Forward:
        weight, bias = _stacked([module], network)
        if not by_kernel or module.weight.dtype == torch.float16:
            return partial(F.linear, weight=weight, bias=bias)
        copies_for = partial(network.kept.copies_for, module, len(weight)) if module in kept else None
        return few_rows_linear(weight.contiguous(), bias, copies_for)

    return {module: fast(module) for module in linears}


def _linears_of(module: nn.Module, folds: bool) -> Iterator[nn.Module]:
    """Those that compute nothing but their formula. Unless it folds, a LoRA layer counts as its three parts."""
    if not (is_plain(module) or (folds and is_plain_lora(module))):
        for child in module.children():
            yield from _linears_of(child, folds)
    elif module.weight.dtype in (torch.float32, torch.bfloat16, torch.float16):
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


def _type_of(module: nn.Module, network: Network) -> torch.dtype:
    return network.autocast or base_of(module).weight.dtype


def _stacked(modules: Sequence[nn.Module], network: Network) -> tuple[Tensor, Tensor | None]:
    """The weight, [out, in], and the bias of one layer that gives the outputs of all these."""
    dtype = _type_of(modules[0], network)
    weights = [_folded(module, dtype) for module in modules]
    biases = [base_of(module).bias for module in modules]
    weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    if all(bias is None for bias in biases):
        return weight, None
    pairs = zip(weights, biases, strict=True)
    return weight, torch.cat([own.new_zeros(len(own)) if bias is None else bias.to(dtype) for own, bias in pairs])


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


def _worth_keeping(policy: Backbone) -> set[nn.Module]:
    """The linear layers that see each token of a pass once, and whose output costs more to compute than to keep."""
    in_layers = {part for layer in layers_of(policy.trunk) for part in layer.modules()}
    in_mixers = {part for mixer in policy.mixers for part in mixer.modules()}
    linears = (part for part in in_layers - in_mixers if is_plain(part) or is_plain_lora(part))
    shapes = {part: matrix_of(base_of(part)).shape for part in linears}
    return {part for part, (outputs, inputs) in shapes.items() if outputs <= _MOST_WIDENING * inputs}
