"""A mixture's experts as sampling on a GPU runs them, so that its step can be a CUDA graph."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from covey import trials
from covey.models.network import Network
from covey.models.overrides import overridden


@contextmanager
def decoding_experts(network: Network) -> Iterator[None]:
    """transformers still sorts the tokens by expert. Covey multiplies them, under autocast by a copy cast once."""
    modules = set(network.policy.modules()) - network.policy.towers
    # transformers sets this on the experts whose product can be swapped. Llama 4's are not among them.
    experts: list[Any] = [module for module in modules if hasattr(module, "is_transposed")]
    stacks = [weight for module in experts for weight in module.parameters(recurse=False) if weight.ndim == 3]
    if not stacks or not _is_kernel_right(stacks[0].device, network.autocast or stacks[0].dtype):
        yield
        return
    from covey.gpu.experts import grouped_product

    cast = {(x.data_ptr(), x.numel()): x.detach().to(network.autocast or x.dtype) for x in stacks}

    def product(x: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
        if (copy := cast.get((weight.data_ptr(), weight.numel()))) is not None:  # LoRA makes new ones for each call
            weight = copy.as_strided(weight.shape, weight.stride())  # which may be its transpose
        return grouped_product(x.to(network.autocast or weight.dtype), weight, offs)

    chosen = [(module.config, "grouped_mm") for module in experts]
    with overridden("_experts_implementation_internal", chosen), overridden("_grouped_mm", [(moe, product)]):
        yield


@functools.cache
def _is_kernel_right(device: torch.device, dtype: torch.dtype) -> bool:
    def trial() -> None:
        from covey.gpu.experts import grouped_product

        numbers = torch.randint(-1, 2, (4, 80, 80), generator=torch.Generator().manual_seed(0))  # so sums are exact
        x, weights = numbers[0, :20], numbers[1:].mT
        expected = torch.cat([x[:17] @ weights[0], x[17:] @ weights[2]])
        ends = torch.tensor([17, 17, 20], dtype=torch.int32, device=device)
        found = grouped_product(x.to(device, dtype), weights.to(device, dtype), ends)
        torch.testing.assert_close(found.cpu().long(), expected)

    return trials.passes("The experts' kernel", trial)
