"""What a device can do at best, to hold a measured time against."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

TRIES = 6
CPU = torch.device("cpu")


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = clock()
    work()
    return clock() - start


def matrix_rate(dtype: torch.dtype = torch.float32, device: torch.device = CPU) -> float:
    """FLOP/s of a large square product. On a CPU, by the faster of torch's two libraries."""
    side = 8192 if device.type == "cuda" else 2048
    square = torch.randn(side, side, dtype=dtype, device=device)
    is_for_onednn = square.is_cpu and torch.backends.mkldnn.is_available() and dtype in _onednn_types()
    layouts = [square, square.to_mkldnn()] if is_for_onednn else [square]
    products = [functools.partial(F.linear, x, x) for x in layouts]
    return 2 * side**3 / min(seconds_of(product, device) for product in products for _ in range(TRIES))


def _onednn_types() -> list[torch.dtype]:
    return [torch.float32, torch.bfloat16] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else [torch.float32]


def memory_rate(device: torch.device = CPU) -> float:
    """Bytes/s of reading a gigabyte, which no cache holds."""
    gigabyte = torch.ones(2**28, device=device)
    return gigabyte.nbytes / min(seconds_of(gigabyte.sum, device) for _ in range(TRIES))


def matrix_weights(model: Any) -> tuple[int, int]:
    """The weights that multiply a token in the layers, and in the head."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    head = model.get_output_embeddings().weight
    layers = [p for p in model.parameters() if p.ndim == 2 and id(p) not in tables and p is not head]
    return sum(p.numel() for p in layers), head.numel()
