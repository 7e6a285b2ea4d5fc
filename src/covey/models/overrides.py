"""Temporary changes to a model, so that it is an ordinary one again whenever user code sees it."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

_ABSENT = object()
_HOOKS = ("forward", "forward_pre", "backward", "backward_pre")


def is_hooked(module: Any) -> bool:
    """Whether a call of it does more than its class says."""
    return has_hooks(module) or has_own_forward(module)


def has_hooks(module: Any) -> bool:
    """The idle ones that transformers leaves do not count."""
    own = [getattr(module, f"_{kind}_hooks") for kind in _HOOKS]
    of_all = [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in _HOOKS]
    names = {getattr(hook, "__name__", "") for hooks in own + of_all for hook in hooks.values()}
    return bool(names - {"output_capturing_hook"})


class IdleForward(functools.partial[Any]):
    """An instance's `forward` that does just what its class's does in Covey's passes, so they may stand in for it."""


def has_own_forward(module: Any) -> bool:
    return "forward" in vars(module) and not isinstance(module.forward, IdleForward)


@contextmanager
def overridden(name: str, values: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Sets the instance attribute `name` on each (object, value) for the length of the block."""
    pairs = list(values)
    before = [(target, vars(target).get(name, _ABSENT)) for target, _ in pairs]
    for target, value in pairs:
        vars(target)[name] = value
    try:
        yield
    finally:
        for target, value in before:
            vars(target)[name] = value
            if value is _ABSENT:
                del vars(target)[name]


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """On an H100 torch's SDPA tries cuDNN first, which builds a plan for each new shape, and lengths are always new."""
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)
