"""Which known formula a part of a model computes. That is found by running it on stand-ins, and never by its name."""

import copy
import functools
import inspect
import itertools
import operator
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from transformers import PreTrainedConfig

from covey import trials
from covey.models.overrides import is_hooked

Found = TypeVar("Found")

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}


class Norm(NamedTuple):
    """The RMS norm over the last axis."""

    offset: float
    eps: float

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, self.offset + weight, self.eps)


class Activation(NamedTuple):
    """SiLU for some coefficients, and GELU's tanh form for others."""

    linear: float
    cubic: float

    def __call__(self, x: Tensor) -> Tensor:
        return x * (self.linear * x + self.cubic * x**3).sigmoid()


SILU = Activation(1.0, 0.0)
GELU_TANH = Activation(2 * (2 / torch.pi) ** 0.5, 2 * (2 / torch.pi) ** 0.5 * 0.044715)


def turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions: each head turns in the pairs (i, i + half of the width of cos), and the rest of it stays."""
    half = cos.shape[-1] // 2
    first, second, rest = x.tensor_split([half, 2 * half], dim=-1)
    return torch.cat([x[..., : 2 * half] * cos + torch.cat([-second, first], -1) * sin, rest], -1)


class Types(NamedTuple):
    """All that the type of a norm's output may depend on."""

    input: torch.dtype
    weight: torch.dtype
    autocast: torch.dtype | None


@dataclass(frozen=True)
class GatedMlp:
    """down(activation(gate(x)) * up(x))."""

    gate: nn.Module
    up: nn.Module
    down: nn.Module
    activation: Activation


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in vars(module).items() if name not in _OF_EVERY_MODULE} | module._buffers


def _is_setting(x: Any) -> bool:
    """A plain value, or one of torch's functions. Anything else may change unseen, and no trial can vouch for it."""
    if isinstance(x, functools.partial):
        return _is_setting((x.func, *x.args, *x.keywords.values()))
    if isinstance(x, tuple):
        return all(map(_is_setting, x))
    if inspect.isfunction(x) or inspect.isbuiltin(x):
        return str(x.__module__).startswith("torch.")
    return isinstance(x, int | float | str | None)


def _once_for_its_kind(find: Callable[..., Found | None]) -> Callable[..., Found | None]:
    """Modules of one class, with the same settings and shapes, compute the same. One that fails a trial is unknown."""
    known: dict[Any, Found | None] = {}

    @functools.wraps(find)
    def cached(module: Any, *arguments: Any) -> Found | None:
        settings = _attributes(module)
        if not all(map(_is_setting, settings.values())):
            return None
        shapes = (weight.shape for weight in module.parameters())
        kind = (type(module), type(module).forward, repr(settings), *shapes, *arguments)
        if kind not in known:
            try:
                with trials.outside_the_pass():
                    known[kind] = find(module, *arguments)
            except Exception:
                known[kind] = None
        return known[kind]

    return cached


def random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def _run_with(module: nn.Module, x: Any, **in_place_of: Any) -> Any:
    """Its own code, with other weights or children, and none of its hooks. It must leave nothing behind."""
    twin = copy.copy(module)
    vars(twin).update(in_place_of)
    before = dict(vars(twin))
    out = type(module).forward(twin, x)
    if any(name not in before or value is not before[name] for name, value in vars(twin).items()):
        raise ValueError("Its forward sets an attribute.")
    return out


def _agree(theirs: Tensor, known: Tensor, *inputs: Tensor) -> bool:
    """In value and in gradient, each row to the rounding of its own size."""
    upstream = random(*known.shape).to(known.dtype).cos()
    results = [(out, *torch.autograd.grad(out, inputs, upstream, retain_graph=True)) for out in (theirs, known)]
    tolerance = 1e-5 if known.dtype == torch.float32 else 1e-8
    return all(
        ((first - second).abs() <= tolerance * second.abs().amax(-1, keepdim=True) + 1e-12).all()
        for first, second in zip(*results, strict=True)
    )


def norm_of(module: nn.Module) -> Norm | None:
    is_candidate = list(module._parameters) == ["weight"] and not module._modules and "Norm" in type(module).__name__
    return _norm_of(module) if is_candidate else None


@_once_for_its_kind
def _norm_of(module: Any) -> Norm | None:
    (size,) = module.weight.shape
    weight = random(size).requires_grad_()
    x = random(3, 4, size + 1)[..., 1:] * torch.tensor([1e-5, 1e-2, 1.0, 1e5], device="cpu")[:, None]
    theirs = _run_with(module, x.requires_grad_(), weight=weight)
    for eps in (value for value in vars(module).values() if isinstance(value, float)):
        for offset in (0.0, 1.0):
            known = Norm(offset, eps)
            if _agree(theirs, known(x, weight), x, weight):
                return known
    return None


@_once_for_its_kind
def output_types(norm: Any, device: torch.device) -> dict[Types, torch.dtype]:
    """Some norms give their input's type, and some their weight's. Autocast's rules differ by device."""
    floats = (torch.float32, torch.bfloat16, torch.float16)
    ones = {dtype: torch.ones(norm.weight.shape, dtype=dtype, device=device) for dtype in floats}
    found = {}
    for types in itertools.starmap(Types, itertools.product(floats, floats, (None, *floats[1:]))):
        with (
            suppress(Exception),  # it then fails as it would without Covey
            warnings.catch_warnings(action="ignore"),
            torch.autocast(device.type, types.autocast, enabled=types.autocast is not None),
        ):
            found[types] = _run_with(norm, ones[types.input][None, None], weight=ones[types.weight]).dtype
    return found


def activation_of(module: nn.Module) -> Activation | None:
    holds_nothing = not (module._parameters or module._buffers or module._modules)
    return _activation_of(module) if holds_nothing and "LU" in type(module).__name__.upper() else None


@_once_for_its_kind
def _activation_of(module: nn.Module) -> Activation | None:
    sizes = torch.logspace(-3, 5, 50, dtype=torch.float64, device="cpu")
    x = torch.cat([sizes, -sizes])[:, None].requires_grad_()
    theirs = _run_with(module, x.clone())
    for known in (SILU, GELU_TANH):
        if _agree(theirs, known(x), x):
            return known
    return None


def gated_mlp_of(module: nn.Module) -> GatedMlp | None:
    """Its forward is run on a symbol, and must make those five calls and no other."""
    children: dict[str, Any] = module._modules
    if len(children) not in (3, 4) or len(inspect.signature(type(module).forward).parameters) != 2:
        return None
    if not all(_is_setting(x) or isinstance(x, PreTrainedConfig) for x in _attributes(module).values()):
        return None
    tracer = fx.proxy.GraphAppendingTracer(fx.Graph())
    calls = {name: functools.partial(_call_of, tracer, name) for name in children}
    try:
        x = tracer.create_proxy("placeholder", "x", (), {})
        down = _run_with(module, x, **calls).node
        (product,) = down.args
        opened, up = product.args
        (gate,) = opened.args
    except Exception:
        return None
    is_gated = product.target is operator.mul and gate.args == up.args == (x.node,) and len(tracer.graph.nodes) == 6
    if not is_gated or any(node.op != "call_module" for node in (gate, up, down)):
        return None
    activation = SILU if opened.target is F.silu else None
    if opened.op == "call_module" and not is_hooked(children[opened.target]):
        activation = activation_of(children[opened.target])
    if activation is None:
        return None
    return GatedMlp(children[gate.target], children[up.target], children[down.target], activation)


def _call_of(tracer: Any, name: str, x: Any) -> Any:
    return tracer.create_proxy("call_module", name, (x,), {})


def turns_halves(function: Callable[..., Any], is_partial: bool) -> bool:
    """Whether `function(query, key, cos, sin)` gives each as `turned` does."""
    size = 12 if is_partial else 8
    query, key, angles = random(1, 7, 3, size).split([3, 2, 2], dim=1)
    cos, sin = angles[..., :8].unbind(1)
    try:
        with torch.autocast("cpu", enabled=False):
            for x, theirs in zip((query, key), function(query, key, cos, sin), strict=True):
                torch.testing.assert_close(theirs, turned(x, cos, sin))
    except Exception:
        return False
    return True
