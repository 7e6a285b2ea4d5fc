"""Finding a device's kernels for the small operations, and holding each to its formula before it is used."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey import trials
from covey.cpu import blocks as cpu_kernels
from covey.models import formulas
from covey.models.blocks import Blocks
from covey.models.casts import cast_once

Trial = Callable[[Blocks], None]

_HALF = torch.bfloat16


@functools.cache
def blocks_for(device: torch.device, trial: Trial) -> Blocks | None:
    """None where the device has no kernels, or they fail that trial, which is one of those below."""
    if device.type == "cpu" and cpu_kernels.are_built():
        name, language = "covey.cpu.blocks", "C"
    elif device.type == "cuda" and importlib.util.find_spec("triton"):
        name, language = "covey.gpu.blocks", "Triton"
    else:
        return None

    def load() -> Blocks:
        kernels: Any = importlib.import_module(name)
        return Blocks(kernels, torch.empty(0, device=device).device)  # with its index

    with trials.outside_the_pass():
        return load() if trials.passes(f"The {language} kernel for {trial.__name__}", lambda: trial(load())) else None


def norms(blocks: Blocks) -> None:
    norm = formulas.Norm(offset=1.0, eps=0.1)
    x, branch, weight = _numbers(3, 5, 40, 56).to(blocks.device)[..., :48]
    weight = weight[0, 0]

    def fused(x: Tensor, weight: Tensor) -> list[Tensor]:
        with torch.autocast(blocks.device.type, _HALF):
            out = blocks.rms_norm(x, weight, norm, torch.float32)
        return [out, cast_once(out, _HALF), cast_once(out, _HALF)]

    _compare(fused, lambda x, weight: [norm(x, weight)] * 3, x, weight)
    total, out = blocks.added_and_normed(x, branch.to(_HALF), weight, norm, torch.float32)
    _assert_close(total, x + branch)
    _assert_close(out, norm(total, weight))


def gates(blocks: Blocks) -> None:
    activation = formulas.GELU_TANH
    gate, up = _numbers(3, 2 * 1040).to(blocks.device, _HALF).chunk(2, dim=1)
    _compare(lambda gate, up: [blocks.gated(gate, up, activation)], lambda gate, up: [activation(gate) * up], gate, up)


def rotations(blocks: Blocks) -> None:
    query, key = _numbers(1, 9, 10, 48).to(blocks.device, _HALF).transpose(1, 2).split([8, 2], dim=1)
    cos, sin = _numbers(2, 1, 9, 32).to(blocks.device)
    _compare(
        lambda query, key: blocks.rotated(query, key, cos, sin, _HALF),
        lambda *pair: [formulas.turned(x, cos.to(x), sin.to(x)) for x in pair],
        query,
        key,
    )


def _numbers(*shape: int) -> Tensor:
    """They are the same in half precision."""
    return formulas.random(*shape).to(_HALF).float()


def _compare(fused: Callable[..., Sequence[Tensor]], plain: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> None:
    """In value and gradient. The plain way runs in fp64 on the CPU."""
    results = []
    for function, given in ((fused, inputs), (plain, [x.cpu().double() for x in inputs])):
        leaves = [x.detach().requires_grad_() for x in given]
        outs = function(*leaves)
        upstream = [_numbers(*out.shape).roll(place + 1).to(out) for place, out in enumerate(outs)]
        results.append([*outs, *torch.autograd.grad(outs, leaves, upstream)])
    for ours, expected in zip(*results, strict=True):
        _assert_close(ours, expected)


def _assert_close(ours: Tensor, expected: Tensor) -> None:
    """To the last place of its type, or to what fp32 loses in a sum."""
    relative = max(torch.finfo(ours.dtype).eps, 1e-5)
    torch.testing.assert_close(ours.cpu().double(), expected.cpu().double(), rtol=relative, atol=1e-4)
