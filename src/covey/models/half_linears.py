"""Linear layers under autocast, with no needless pass over memory, and no rounding that autocast lacks.

Autocast copies a layer's input and weight at each call, and LoRA then scales and adds a whole output in passes of its
own. Here an input is cast once for all its layers, and the base's product adds itself to LoRA's, each way.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from covey.functional._head import products_widen
from covey.models.casts import autocast_type, cast_once
from covey.models.linears import base_of, is_plain_lora, lora_terms
from covey.models.overrides import has_own_forward, overridden

Cast = Callable[[Tensor, torch.dtype], Tensor]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class _Weights(NamedTuple):
    """Of x matrix^T + bias + scale x down^T up^T. All but the matrix may be None."""

    matrix: Any
    bias: Any
    down: Any
    up: Any


def half_linears(model: nn.Module, keeps_casts: bool = False) -> AbstractContextManager[None]:
    """keeps_casts: each weight is cast once for the whole block. The weights must then be whole, and not be stepped."""
    linears = [module for module in model.modules() if type(module) is nn.Linear and not has_own_forward(module)]
    # A sharded weight is a plain one only while its layer runs, so its type is looked at then.
    any_weight = nn.Parameter(torch.empty(0))
    with overridden("weight", [(layer, any_weight) for layer in linears]):
        adapted = [module for module in model.modules() if is_plain_lora(module)]
    adapted = [module for module in adapted if type(base_of(module)) is nn.Linear]
    cast = _kept_casts() if keeps_casts else Tensor.to
    return overridden("forward", [(module, _forward_of(module, cast)) for module in linears + adapted])


def _kept_casts() -> Cast:
    copies: dict[Tensor, tuple[Any, Tensor]] = {}

    def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
        state = weight.data_ptr(), weight._version, dtype
        if weight not in copies or copies[weight][0] != state:
            copies[weight] = state, weight.to(dtype)
        return copies[weight][1]

    return cast


def _forward_of(module: Any, cast: Cast) -> Callable[..., Any]:
    own_forward = module.forward
    layer = base_of(module)

    def forward(*args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or keywords or len(args) != 1 or not _is_usual(module):
            return own_forward(*args, **keywords)
        (x,) = args
        up, down, scale = next(lora_terms(module), (None, None, 0.0))
        weights = _Weights(layer.weight, layer.bias, down, up)
        is_fit = all(type(each) is nn.Parameter and each.dtype in _FLOATS for each in weights if each is not None)
        if not (is_fit and type(x) is Tensor and x.dtype in _FLOATS and x.numel() and (half := autocast_type(x))):
            return own_forward(x)
        return _linear(cast_once(x, half).reshape(-1, x.shape[-1]), weights, scale, cast).view(*x.shape[:-1], -1)

    return forward


def _is_usual(module: Any) -> bool:
    """Whether it now computes one product, plus that of one adapter at most."""
    if type(module) is nn.Linear:
        return True
    drops = any(part.training and getattr(part, "p", 0) for part in module.lora_dropout.values())
    return not (drops or module.disable_adapters or module.merged or len(module.active_adapters) > 1)


def _linear(x: Tensor, weights: _Weights, scale: float, cast: Cast) -> Tensor:
    """In the type of x, which is a matrix."""
    with torch.no_grad():
        halves = _Weights(*(None if each is None else cast(each, x.dtype) for each in weights))
    out = _Linear.apply(x, *weights, halves, scale)
    # A checkpoint's second run stops once all is saved, so it is spared its last product if that comes afterwards.
    with torch.no_grad():
        if halves.up is not None:
            out.addmm_(x, halves.matrix.T)
        elif halves.bias is not None:
            torch.addmm(halves.bias, x, halves.matrix.T, out=out)
        else:
            torch.mm(x, halves.matrix.T, out=out)
    return out


class _Linear(torch.autograd.Function):
    """The gradient of `_linear`. Going forward it computes only LoRA's term, if there is one, with the bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        matrix, *_, halves, ctx.scale = arguments
        ctx.matrix_type = matrix.dtype
        needs_x, needs_matrix, _, needs_down, *_ = ctx.needs_input_grad
        low = None if halves.down is None else _scaled_product(x, halves.down.T, ctx.scale)
        saved_x = x if needs_matrix or needs_down else None
        ctx.save_for_backward(saved_x, halves.matrix if needs_x else None, halves.down, halves.up, low)
        return x.new_empty(len(x), len(matrix)) if low is None else nn.functional.linear(low, halves.up, halves.bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, matrix, down, up, low = ctx.saved_tensors
        needs_x, needs_matrix, needs_bias, needs_down, needs_up, *_ = ctx.needs_input_grad
        d_x = d_down = d_up = None
        if low is not None:
            d_low = _scaled_product(d_out, up, ctx.scale)
            d_x = (d_low @ down).addmm_(d_out, matrix) if needs_x else None
            d_down = d_low.T @ x if needs_down else None
            d_up = d_out.T @ low if needs_up else None
        elif needs_x:
            d_x = d_out @ matrix
        d_matrix = _weight_gradient(d_out, x, ctx.matrix_type) if needs_matrix else None
        return d_x, d_matrix, d_out.sum(0) if needs_bias else None, d_down, d_up, None, None


def _scaled_product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return a.new_empty(len(a), b.shape[1]).addmm_(a, b, beta=0, alpha=scale)


def _weight_gradient(d_out: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """CUDA can hand over a product's sums in fp32, which spares rounding them and casting them back."""
    with torch.autocast(x.device.type, enabled=False):
        widens = x.is_cuda and dtype == torch.float32 and products_widen(x.device, x.dtype)
        return torch.mm(d_out.T, x, out_dtype=dtype) if widens else d_out.T @ x
