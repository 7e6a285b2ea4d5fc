"""Attention of one range of queries to one range of keys. Tiles are merged by their log-sum-exps (Dao et al. 2022).

Queries, keys, values and outputs are [tokens, heads, head size]. A log-sum-exp is [tokens, heads], in fp32 or wider.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from covey import trials
from covey.models.attention import Layer


@dataclass(frozen=True)
class TileInputs:
    """One tile's tensors, and which of its keys each query sees."""

    query: Tensor
    key: Tensor
    value: Tensor
    visible: Tensor | None = None  # [queries, keys]
    causal: bool = False  # in place of a mask, where the queries and the keys are the same tokens
    dropout_seed: int = 0


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _far_below(dtype: torch.dtype) -> float:
    """The score of a hidden key. It is finite, so that a query which sees no key of a tile makes no NaN."""
    return torch.finfo(dtype).min / 2


class ProductKernel:
    """Plain torch, for any device and any layer. It holds the tile's scores, so its tiles must be small."""

    def forward(self, layer: Layer, tile: TileInputs) -> tuple[Tensor, Tensor]:
        """(output, log-sum-exp)."""
        scores = self._scores(layer, tile, tile.query, tile.key)
        return self._mix(layer, tile, scores.softmax(-1), tile.value), scores.logsumexp(-1).flatten(0, 1).T

    def backward(
        self, layer: Layer, tile: TileInputs, out: Tensor, log_sum: Tensor, d_out: Tensor
    ) -> tuple[Tensor, ...]:
        """This tile's share of the gradients of query, key and value. out and log_sum: those of all tiles merged."""
        with torch.enable_grad():
            query, key, value = (at_least_fp32(x).detach().requires_grad_() for x in (tile.query, tile.key, tile.value))
            scores = self._scores(layer, tile, query, key)
            weights = (scores - log_sum.T.reshape(*scores.shape[:-1], 1)).exp()
            mass = weights.sum(-1).flatten(0, 1).T[..., None]
            # The output is (sum of weights x values) / (sum of weights), and the latter is now 1.
            change = self._mix(layer, tile, weights, value) - mass * out
            return torch.autograd.grad(change, (query, key, value), at_least_fp32(d_out))

    @staticmethod
    def _scores(layer: Layer, tile: TileInputs, query: Tensor, key: Tensor) -> Tensor:
        """[key heads, query heads for each, queries, keys]."""
        grouped = at_least_fp32(query).unflatten(1, (key.shape[1], -1))
        scores = layer.scores(torch.einsum("qhgd,khd->hgqk", grouped, at_least_fp32(key)))
        visible = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril() if tile.causal else tile.visible
        return scores if visible is None else scores.masked_fill(~visible, _far_below(scores.dtype))

    @staticmethod
    def _mix(layer: Layer, tile: TileInputs, weights: Tensor, value: Tensor) -> Tensor:
        if layer.dropout:
            generator = torch.Generator(weights.device).manual_seed(tile.dropout_seed)
            kept = torch.rand(weights.shape, generator=generator, device=weights.device) >= layer.dropout
            weights = weights * kept / (1 - layer.dropout)
        return torch.einsum("hgqk,khd->qhgd", weights, at_least_fp32(value)).flatten(1, 2)


class CpuFlashKernel:
    """The kernel behind torch's own attention on a CPU, called directly for its log-sum-exp. It holds no scores."""

    def forward(self, layer: Layer, tile: TileInputs) -> tuple[Tensor, Tensor]:
        inputs = map(self._batched, (tile.query, tile.key, tile.value))
        out, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *inputs, 0.0, tile.causal, attn_mask=self._bias(tile), scale=layer.scale
        )
        return out[0].transpose(0, 1), log_sum[0].T

    def backward(
        self, layer: Layer, tile: TileInputs, out: Tensor, log_sum: Tensor, d_out: Tensor
    ) -> tuple[Tensor, ...]:
        inputs = map(self._batched, (d_out, tile.query, tile.key, tile.value, out))
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, log_sum.T[None], 0.0, tile.causal, attn_mask=self._bias(tile), scale=layer.scale
        )
        return tuple(grad[0].transpose(0, 1) for grad in grads)

    @staticmethod
    def _batched(x: Tensor) -> Tensor:
        x = x if x.stride(-1) == 1 else x.contiguous()  # the kernel assumes this, and does not check
        return x.transpose(0, 1)[None]

    @staticmethod
    def _bias(tile: TileInputs) -> Tensor | None:
        if tile.visible is None:
            return None
        return tile.query.new_zeros(tile.visible.shape).masked_fill_(~tile.visible, _far_below(tile.query.dtype))


TileKernel = ProductKernel | CpuFlashKernel


def tile_kernel(layer: Layer, query: Tensor, value: Tensor) -> TileKernel:
    fits_flash = query.is_cpu and layer.softcap is None and not layer.dropout and query.shape[-1] == value.shape[-1]
    return CpuFlashKernel() if fits_flash and _cpu_flash_works() else ProductKernel()


@functools.cache
def _cpu_flash_works() -> bool:
    """It is not a public part of torch, so it is held to the products before it is used."""
    layer = Layer(torch.nn.Identity(), scale=0.3)

    def results(kernel: TileKernel) -> tuple[Tensor, ...]:
        generator = torch.Generator().manual_seed(0)
        query, key, value = (torch.randn(5, heads, 8, generator=generator, device="cpu") for heads in (4, 2, 2))
        tile = TileInputs(query, key, value, causal=True)
        out, log_sum = kernel.forward(layer, tile)
        return out, log_sum, *kernel.backward(layer, tile, out, log_sum, d_out=query)

    def trial() -> None:
        with trials.outside_the_pass():
            torch.testing.assert_close(results(CpuFlashKernel()), results(ProductKernel()), atol=1e-2, rtol=1e-2)

    return trials.passes("Torch's fused attention on a CPU", trial)
