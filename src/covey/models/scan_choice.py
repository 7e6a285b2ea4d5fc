"""On a CPU, has mixers call the operations of `scans.py`. Each is first held to the one that it replaces."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from covey.models import scans
from covey.models.overrides import overridden

Operation = Callable[..., Any]

# By their names in the file that defines a mixer. A mixer that calls none of these runs as it is.
_OPERATIONS: dict[str, Operation] = {
    "causal_conv1d_fn": scans.convolution,
    "causal_conv1d_update": scans.convolution_step,
    "torch_chunk_gated_delta_rule": scans.delta_rule,
    "torch_recurrent_gated_delta_rule": scans.delta_rule_step,
    "mamba2_chunk_scan": scans.mamba2,
    "mamba2_selective_state_update": scans.mamba2_step,
}


@contextmanager
def cpu_scans(mixers: Sequence[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for file in {sys.modules[type(mixer).__module__] for mixer in mixers}:
            for name, ours in _OPERATIONS.items():
                if hasattr(file, name) and (chosen := stand_in(getattr(file, name), ours)):
                    stack.enter_context(overridden(name, [(file, chosen)]))
        yield


@functools.cache
def stand_in(theirs: Operation, ours: Operation) -> Operation | None:
    """Ours, if it takes the same arguments, gives the same results and changes its arguments in the same way."""
    names = list(inspect.signature(ours).parameters)
    signature = inspect.signature(theirs.forward if isinstance(theirs, nn.Module) else theirs)
    if [name for name in signature.parameters if name != "kwargs"] != names:
        return None
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), no_advice_on_kernels():
            torch.testing.assert_close(_tried(ours, ours), _tried(theirs, ours), atol=1e-4, rtol=1e-4)
    except Exception:
        return None

    def call(*args: Any, **keywords: Any) -> Any:
        return ours(*args, **{name: given for name, given in keywords.items() if name in names})

    return call


def no_advice_on_kernels() -> AbstractContextManager[None]:
    """transformers says once that its own operation is slow and a GPU's library is missing. On a CPU that misleads."""
    return overridden("disabled", [(logging.getLogger("transformers.integrations.hub_kernels"), True)])


def _tried(operation: Operation, kind: Operation) -> tuple[Any, list[Tensor]]:
    arguments = example(kind)
    return operation(**arguments), [arguments[name] for name in ("state", "conv_state") if name in arguments]


def example(operation: Operation, tokens: int = 70) -> dict[str, Any]:
    """Arguments under which every part of it counts."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    if operation in (scans.convolution_step, scans.delta_rule_step):
        tokens = 1
    if operation in (scans.convolution, scans.convolution_step):
        own = {"conv_state": random(2, 6, 4)} if operation is scans.convolution_step else {}
        return own | {
            "hidden_states": random(2, 6, tokens),
            "weight": random(6, 4),
            "bias": random(6),
            "activation": "silu",
        }
    if operation in (scans.delta_rule, scans.delta_rule_step):
        return {
            **{"query": random(2, tokens, 4, 5), "key": random(2, tokens, 4, 5), "value": random(2, tokens, 4, 3)},
            **{"g": -random(2, tokens, 4).abs() / 10, "beta": random(2, tokens, 4).sigmoid()},
            **{"initial_state": random(2, 4, 5, 3), "output_final_state": True, "use_qk_l2norm_in_kernel": True},
        }
    if operation is scans.mamba2:
        return {
            **{"hidden_states": random(2, tokens, 4, 3), "B": random(2, tokens, 2, 5), "C": random(2, tokens, 2, 5)},
            **{"dt": random(2, tokens, 4), "dt_bias": random(4), "dt_softplus": True, "dt_limit": (0.1, 2.0)},
            **{"A": -random(4).abs() / 10, "D": random(4), "chunk_size": 16},
            **{"initial_states": random(2, 4, 3, 5), "return_final_states": True},
        }
    return {
        **{"hidden_states": random(2, 4, 3), "B": random(2, 2, 5), "C": random(2, 2, 5), "z": random(2, 4, 3)},
        **{"dt": random(2, 4, 1).expand(-1, -1, 3), "dt_bias": random(4, 1).expand(-1, 3), "dt_softplus": True},
        **{"A": -random(4, 1, 1).abs().expand(-1, 3, 5), "D": random(4, 1).expand(-1, 3), "state": random(2, 4, 3, 5)},
    }
