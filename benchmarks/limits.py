"""What this machine can do at best, to hold a measured time against."""

import timeit

import torch
import torch.nn.functional as F

TRIES = 6


def matrix_rate(dtype: torch.dtype = torch.float32) -> float:
    """FLOP/s of a 2048-square product, by the faster of torch's two libraries."""
    square = torch.randn(2048, 2048, dtype=dtype)
    layouts = [square, square.to_mkldnn()] if torch.backends.mkldnn.is_available() else [square]
    seconds = min(min(timeit.repeat(lambda x=x: F.linear(x, x), number=1, repeat=TRIES)) for x in layouts)
    return 2 * len(square) ** 3 / seconds


def memory_rate() -> float:
    """Bytes/s of reading a gigabyte, which no cache holds."""
    gigabyte = torch.ones(2**28)
    return gigabyte.nbytes / min(timeit.repeat(gigabyte.sum, number=1, repeat=TRIES))


def matrix_weights(model: torch.nn.Module) -> tuple[int, int]:
    """The weights that multiply a token in the layers, and in the head."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    head = model.get_output_embeddings().weight
    layers = [p for p in model.parameters() if p.ndim == 2 and id(p) not in tables and p is not head]
    return sum(p.numel() for p in layers), head.numel()
