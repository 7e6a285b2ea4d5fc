"""Temporary changes to a model, so that it is an ordinary one again whenever user code sees it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_ABSENT = object()


def is_hooked(module: Any) -> bool:
    """Whether a call of it does more than its class says."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks) or "forward" in vars(module)


def is_watched(model: nn.Module) -> bool:
    """Whether its forward pass runs a hook, other than the idle ones that transformers leaves behind."""
    hooks = [*nn.modules.module._global_forward_hooks.values(), *nn.modules.module._global_forward_pre_hooks.values()]
    for module in model.modules():
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        hooks += [vars(module)["forward"]] if "forward" in vars(module) else []
    return any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks)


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
