"""Ops, and forms of ops, that only CUDA has, written for host tensors."""

import itertools
import math

import torch

aten = torch.ops.aten


def _widening(op):
    """A softmax from fp16 to fp32."""
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def _narrowing(op):
    """The backward pass of that."""
    return lambda gradient, output, dim, dtype: op(gradient, output, dim, gradient.dtype).to(dtype)


def _with_out_dtype(product):
    def run(*arguments, out=None, **scales):
        *operands, dtype = arguments
        if dtype not in (operands[-1].dtype, torch.float32) or operands[-2].dtype != operands[-1].dtype:
            raise RuntimeError("The operands must have one type, and out_dtype must be that or fp32.")
        result = product(*(operand.float() for operand in operands), **scales).to(dtype)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return run


def _histogram(x, *bins):
    return aten.histc(x if x.is_floating_point() else x.double(), *bins).to(x.dtype)


def _sequences(query, key, value, query_edges, key_edges, is_causal, options):
    """Each sequence's slices, its values [H, K, D] and its masked scores [H, Q, K], in fp32."""
    if query.element_size() != 2 or query.shape[-1] % 8 or query.shape[-1] > 256 or query_edges.dtype != torch.int32:
        raise RuntimeError("FlashAttention takes fp16 or bf16, int32 edges, and heads of 8, 16, ... 256.")
    left, right = (options.get(f"window_size_{side}") for side in ("left", "right"))
    left = math.inf if left is None or left < 0 else left
    right = 0 if is_causal else math.inf if right is None or right < 0 else right
    group = query.shape[1] // key.shape[1]
    edges = (itertools.pairwise(x.tolist()) for x in (query_edges, key_edges))
    for own, seen in zip(*edges, strict=True):
        own, seen = slice(*own), slice(*seen)
        queries = query[own].float().transpose(0, 1)
        keys, values = (x[seen].float().repeat_interleave(group, 1).transpose(0, 1) for x in (key, value))
        back = torch.arange(-queries.shape[1], 0)[:, None] - torch.arange(-keys.shape[1], 0)
        scores = queries @ keys.mT * _scale(query, options)
        yield own, seen, queries, keys, values, scores.masked_fill((back > left) | (-back > right), -math.inf)


def _scale(query, options):
    return options.get("scale") or query.shape[-1] ** -0.5


def _flash(
    query, key, value, query_edges, key_edges, _most_queries, _most_keys, _dropout, is_causal, _debug, **options
):
    output, normalizers = torch.zeros_like(query), torch.zeros(query.shape[1], len(query))
    for own, _, _, _, values, scores in _sequences(query, key, value, query_edges, key_edges, is_causal, options):
        output[own] = (scores.softmax(-1) @ values).transpose(0, 1)
        normalizers[:, own] = scores.logsumexp(-1)
    return output, normalizers, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _flash_backward(gradient, query, key, value, _output, _normalizers, query_edges, key_edges, *rest, **options):
    is_causal = rest[3]
    to_query, to_key, to_value = (torch.zeros_like(x) for x in (query, key, value))
    sequences = _sequences(query, key, value, query_edges, key_edges, is_causal, options)
    for own, seen, queries, keys, values, scores in sequences:
        weights, to_output = scores.softmax(-1), gradient[own].float().transpose(0, 1)
        to_weights = to_output @ values.mT
        to_scores = weights * (to_weights - (weights * to_weights).sum(-1, keepdim=True)) * _scale(query, options)
        to_query[own] = (to_scores @ keys).transpose(0, 1)
        for target, per_head in (to_key, to_scores.mT @ queries), (to_value, weights.mT @ to_output):
            target[seen] = per_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return to_query, to_key, to_value


STAND_INS = {
    aten._softmax.default: _widening(aten._softmax),
    aten._log_softmax.default: _widening(aten._log_softmax),
    aten._softmax_backward_data.default: _narrowing(aten._softmax_backward_data),
    aten._log_softmax_backward_data.default: _narrowing(aten._log_softmax_backward_data),
    aten.histc.default: _histogram,
    aten.record_stream.default: lambda tensor, stream: None,
    aten._flash_attention_forward.default: _flash,
    aten._flash_attention_backward.default: _flash_backward,
} | {
    getattr(product, overload): _with_out_dtype(product)
    for product in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
    for overload in ("dtype", "dtype_out")
}
