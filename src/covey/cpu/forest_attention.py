"""The kernels of forest_attention.c, which compute in fp32. Tensors are [tokens, heads, head size]."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey import trials
from covey.cpu.build import library
from covey.cpu.products import suits_vectors

_LARGEST_HEAD = 512  # a block of queries lies on a thread's stack


def kernels_for(query: Tensor, key: Tensor, value: Tensor) -> Any:
    """None where they do not apply, cannot be built, or fail their trial."""
    size = query.shape[-1]
    applies = query.is_cpu and suits_vectors(query.dtype) and query.dtype == key.dtype == value.dtype
    fits = size % 16 == 0 and size <= _LARGEST_HEAD and size == key.shape[-1] == value.shape[-1]
    return _tried_kernels(size) if applies and fits else None


@functools.cache
def _tried_kernels(size: int) -> Any:
    if (kernels := library("forest_attention", SIZE=size)) is None:
        return None
    with trials.outside_the_pass():
        return kernels if trials.passes("The C kernel for attention", lambda: _try(kernels, size)) else None


def _try(kernels: Any, size: int) -> None:
    """On a trunk of 30 tokens with two leaves of 20, in a window of 40, against a masked softmax in fp64."""
    places = torch.arange(70, dtype=torch.int32, device="cpu")
    in_first_leaf = (places >= 30) & (places < 50)
    ends = torch.full_like(places, 70).masked_fill(in_first_leaf, 50)
    positions = torch.where(places < 50, places, places - 20)
    whole = WholeForest(kernels, size**-0.5, ends, positions, positions - 39)
    sees = (places <= places[:, None]) & (places[:, None] < ends) & (positions >= whole.oldest[:, None])

    numbers = torch.randn(70, 6, size, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    query, key, value, d_out = numbers.split([2, 1, 1, 2], dim=1)
    out, log_sum = whole.forward(query, key, value, None)
    ours = out, *whole.backward(query, key, value, out, log_sum, d_out)

    query, key, value = leaves = [x.double().requires_grad_() for x in (query, key, value)]
    scores = whole.scale * query @ key[:, 0].T
    plain = scores.masked_fill(~sees[:, None], -torch.inf).softmax(-1) @ value[:, 0]
    expected = plain, *torch.autograd.grad(plain, leaves, d_out.double())
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


@dataclass(frozen=True)
class WholeForest:
    """One layer's attention in a single call. The queries are those of the last keys. Indices are int32."""

    kernels: Any
    scale: float
    ends: Tensor  # [keys]: of each one's subtree
    positions: Tensor  # [keys]
    oldest: Tensor  # [queries]: the first position that each sees

    def forward(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        out = query.new_empty(query.shape, dtype=torch.float32)
        log_sum = out.new_empty(query.shape[:2])
        sinks = None if sinks is None else sinks.float().contiguous()
        self.kernels.forward(*_laid_out(query, key, value), sinks, out, log_sum, *self._sizes(query, key))
        return out.to(query.dtype), log_sum

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sum: Tensor, d_out: Tensor
    ) -> tuple[Tensor, ...]:
        count, key_heads, size = key.shape
        parts = -(-2 * torch.get_num_threads() // key_heads)  # so that each thread has two tasks or more
        d_query = log_sum.new_empty(query.shape)
        d_keys, d_values = log_sum.new_zeros(2, parts, key_heads, count, size)
        given = (*_laid_out(query, key, value), *map(_dense, (out, log_sum, d_out)))
        self.kernels.backward(*given, d_query, d_keys, d_values, parts, *self._sizes(query, key))
        return d_query, d_keys.sum(0).transpose(0, 1), d_values.sum(0).transpose(0, 1)

    def _sizes(self, query: Tensor, key: Tensor) -> tuple[Any, ...]:
        tokens, heads, _ = query.shape
        count, key_heads, _ = key.shape
        shape = tokens, count - tokens, key_heads, heads // key_heads
        return self.ends, self.positions, self.oldest, *shape, torch.get_num_threads(), self.scale


def _laid_out(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    return _dense(query), _dense(key.transpose(0, 1)), _dense(value.transpose(0, 1))


def _dense(x: Tensor) -> Tensor:
    return x.contiguous().float()
