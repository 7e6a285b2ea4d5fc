"""Attention over a forest as one masked softmax in fp64, with the mask read off each sequence's own path."""

import torch

from covey.models.attention import Layer
from covey.models.forest import Forest
from covey.models.forest_attention import ForestAttention


def visible(forest, past=0, start=0, window=None, chunked=False, both_ways=False):
    """[queries, keys]. start: the position of the forest's roots, which the `past` keys come just before."""
    seen = torch.zeros(len(forest), past + len(forest), dtype=torch.bool)
    for path in forest.paths:
        places = torch.tensor([*range(past), *(past + path)])
        for depth, token in enumerate(path):
            count = (start + depth) % window + 1 if chunked else window or len(places)
            seen[token, places[: past + depth + 1][-count:]] = True
            for later in range(depth + 1, len(path)) if both_ways and forest.ids[token] > 2**62 else ():
                if forest.ids[path[later]] != forest.ids[token] + later - depth:
                    break
                seen[token, past + path[later]] = True
    return seen


def forest_with_pictures():
    """One picture in a trunk, again after a fork, and twice in a row; and another at a root."""
    large, small = (tuple(range(2**62 + first, 2**62 + first + size)) for first, size in ((100, 9), (900, 2)))
    trunk = (1, 2, 3, *large, 4)
    return Forest([(*trunk, 5, 6), (*trunk, 7, *large), (1, 9, *large, *large, 2), (*small, 1)])


def attend(seen, scale, softcap, query, key, value, sinks=None):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = scale * torch.einsum("qhd,khd->hqk", query, key)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


def random_inputs(tokens, past=0, key_heads=2, group=2, size=16, value_size=None, sinks=False):
    generator = torch.Generator().manual_seed(0)
    heads = key_heads * group
    shapes = [(tokens, heads, size), (past + tokens, key_heads, size), (past + tokens, key_heads, value_size or size)]
    return [torch.randn(shape, generator=generator) for shape in shapes + [(heads,)] * sinks]


def with_huge_scores(inputs, scale):
    """As in Pythia: a bias that all queries and keys share puts every score near 80,000, and they differ by a few."""
    for x in inputs[:2]:
        x[..., 0] = (80_000 / scale) ** 0.5
    return inputs


def errors(forest, inputs, way="attend", start=0, scale=0.3, softcap=None, **reach):
    """Of the output and of each input's gradient: the largest, as a share of the largest true number."""

    def ours(query, key, value, sinks=None):
        layout = ForestAttention(forest, query.device, start)
        return getattr(layout, way)(Layer(None, scale, softcap=softcap, sinks=sinks, **reach), query, key, value)

    def results(function, leaves):
        out = function(*(x.requires_grad_() for x in leaves))
        assert out.dtype == leaves[0].dtype
        return [x.detach().cpu().double() for x in (out, *torch.autograd.grad(out, leaves, upstream.to(out)))]

    query, key, value, *_ = inputs
    shape = value.shape[-1], query.shape[1], len(query)
    upstream = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(query.dtype).permute(2, 1, 0)
    seen = visible(forest, len(key) - len(query), start, **reach)
    found = results(ours, [x.detach() for x in inputs])
    true = results(lambda *x: attend(seen, scale, softcap, *x), [x.detach().cpu().double() for x in inputs])
    pairs = zip(found, true, strict=True)
    return torch.stack([(a - b).abs().max() / b.abs().max().clamp(min=1) for a, b in pairs])


# Which input is spoiled, where, and with what. All else is above 0, so that -inf makes each of a query's scores -inf.
SPOILED = {
    "a NaN query": (0, 1, torch.nan),
    "an infinite query": (0, 1, -torch.inf),
    "a NaN key": (1, 1, torch.nan),
    "an infinite first key": (1, 0, -torch.inf),
    "a NaN value": (2, 1, torch.nan),
    "a NaN sink": (3, 0, torch.nan),
}


def hidden_faults(forest, spoiled, way, dtype, device="cpu", **shape):
    """How many outputs are finite though the true ones are not."""
    which, place, number = SPOILED[spoiled]
    inputs = [x.abs().to(dtype) for x in random_inputs(len(forest), sinks=which == 3, **shape)]
    inputs[which][place] = number
    seen = visible(forest)
    is_faulty = ~attend(seen, 0.3, None, *(x.double() for x in inputs)).isfinite().all(-1)
    if which in (1, 2):  # the reference's products with a weight of 0 spoil the queries that do not see it, too
        is_faulty &= seen[:, place, None]
    assert is_faulty.any()
    query, key, value, *sinks = (x.to(device) for x in inputs)
    layer = Layer(None, 0.3, sinks=sinks[0] if sinks else None)
    out = getattr(ForestAttention(forest, query.device), way)(layer, query, key, value)
    return int(out.cpu()[is_faulty].isfinite().sum())
