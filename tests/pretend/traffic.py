"""The bytes that an aten op must move: each input read once, and each output written once."""

import math

from torch import Tensor

from tests.pretend import rules
from tests.pretend.memory import tensors_in

# These touch only a part of their first argument.
_GATHERS = {"index", "_unsafe_index", "index_select", "gather", "embedding", "take"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "exponential_", "random_", "bernoulli_"}


def bytes_moved(name: str, arguments: dict, written: list[Tensor], made: list[Tensor]) -> int:
    first, *others = [value for key, value in arguments.items() if key != "out"] or [None]
    outputs = _bytes([written, made])
    if name in _GATHERS:
        return _bytes(others) + 2 * outputs
    if name in _SCATTERS:
        adds = "add" in name or arguments.get("accumulate")
        return _bytes(others) + (2 if adds else 1) * _scattered(name, arguments) * first.element_size()
    if name in _OVERWRITES or rules.takes_only_a_shape(name):
        return _bytes(others) + outputs
    return _bytes([first, others]) + outputs


def _scattered(name: str, arguments: dict) -> int:
    """How many elements are written."""
    if "indices" in arguments:
        return arguments["self"][tuple(slice(None) if x is None else x for x in arguments["indices"])].numel()
    return arguments["index" if name.startswith("scatter") else "source"].numel()


def _bytes(value) -> int:
    """An expanded axis counts once, and so does a tensor that is passed twice."""
    distinct = {(x.data_ptr(), x.shape, x.stride()): x for x in tensors_in(value) if x.numel()}
    return sum(
        x.element_size() * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in distinct.values()
    )
