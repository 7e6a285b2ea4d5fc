"""The operations inside mixers, arranged for a CPU. Arguments are named as in the GPU libraries that have them.

transformers' stand-ins for those libraries are written to be read. Here a state is updated in place, and a loop over
chunks never indexes a whole sequence, whose backward pass would take time in the square of its length.
B: rows, T: tokens, H: heads, K and V: the sizes of a key and a value, C: channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from covey.models.attention_tiles import at_least_fp32

_CHUNK = 32  # tokens. The result does not depend on it
_FORGOTTEN = -30.0  # the log of a decay that leaves a millionth of fp32's rounding error


def convolution(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, dilation: int = 1
) -> Tensor:
    """Causal and depthwise, on [B, C, T]. As an image with its channels last, it needs no transposed copy."""
    reach = (weight.shape[-1] - 1) * dilation
    image = F.pad(hidden_states.mT.to(weight.dtype), (0, 0, reach, 0)).unsqueeze(1).permute(0, 3, 1, 2)
    out = F.conv2d(image, weight[:, None, None], bias, dilation=(1, dilation), groups=len(weight)).squeeze(2)
    return _activated(out, activation).to(hidden_states.dtype)


def convolution_step(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """On [B, C, 1]. conv_state: the last inputs, [B, C, width], which it moves on."""
    moved = conv_state.flatten().roll(-1).view(conv_state.shape)  # along a short last axis, torch is slow
    moved[..., -1:] = hidden_states
    conv_state.copy_(moved)
    products = at_least_fp32(moved[..., -weight.shape[-1] :]) * weight
    with torch.autocast("cpu", enabled=False):
        out = products @ products.new_ones(weight.shape[-1])
    return _activated(out if bias is None else out + bias, activation)[..., None].to(hidden_states.dtype)


def _activated(x: Tensor, activation: str | None) -> Tensor:
    return x if activation is None else ACT2FN[activation](x)


@torch.autocast("cpu", enabled=False)
def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = _CHUNK,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """S <- e^g S, then S <- S + k (beta (v - k S)), and the output is q S (Yang et al. 2025), a chunk at a time.

    query, key: [B, T, heads, K]. value: [B, T, H, V]. g, beta: [B, T, H]. The state is [B, H, K, V].
    """
    query, key = _queries_and_keys(query, key, value.shape[2], use_qk_l2norm_in_kernel)
    q, k, v, log_decay, rate = (_in_chunks(x, chunk_size) for x in (query, key, value, g[..., None], beta[..., None]))
    since_start, between, until_end = _decays(log_decay)
    identity = torch.eye(chunk_size).to(k)
    system = (rate * k) @ k.mT  # the decays factor out of its inverse
    corrections = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * rate.mT
    parts = (corrections * between) @ v, corrections @ k * since_start, k * until_end, since_start[..., -1:, :]

    state = v.new_zeros(*k.shape[1:3], k.shape[-1], v.shape[-1]) if initial_state is None else initial_state.to(v)
    states = []
    written = []
    for values, reads, keys, decay in zip(*parts, strict=True):
        states.append(state)
        written.append(values - reads @ state)
        state = torch.addcmul(keys.mT @ written[-1], state, decay)
    out = (q * since_start) @ torch.stack(states) + (q @ k.mT * between) @ torch.stack(written)
    return _joined(out, value.shape[1]).to(value.dtype), state if output_final_state else None


@torch.autocast("cpu", enabled=False)
def delta_rule_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """The same for one token. The state is read once for both the key and the query."""
    q, k = (x.transpose(1, 2) for x in _queries_and_keys(query, key, value.shape[2], use_qk_l2norm_in_kernel))
    decay, rate = (x.float().mT[..., None] for x in (g.float().exp(), beta))
    state = initial_state.float()
    by_key, by_query = (torch.cat([k, q], 2) @ state * decay).split(1, 2)
    written = rate * (value.transpose(1, 2) - by_key)
    state.mul_(decay).addcmul_(k.mT, written)
    out = torch.addcmul(by_query, (q * k).sum(-1, keepdim=True), written)
    return out.transpose(1, 2).to(value.dtype), state


def _queries_and_keys(query: Tensor, key: Tensor, heads: int, normalized: bool) -> tuple[Tensor, Tensor]:
    def prepared(x: Tensor, scale: float) -> Tensor:
        x = x.float()
        x = x * (scale * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() if normalized else scale)
        return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2)

    return prepared(query, query.shape[-1] ** -0.5), prepared(key, 1.0)


@torch.autocast("cpu", enabled=False)
def mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """S <- e^(dt A) S + dt x B, and the output is S C + D x (Dao and Gu 2024), a chunk at a time.

    hidden_states: [B, T, H, V]. dt: [B, T, H]. B, C: [B, T, groups of heads, K]. The state is [B, H, V, K].
    """
    chunk_size = min(chunk_size, 2 * _CHUNK)  # a model's own is sized for a GPU
    steps = _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit).float()[..., None]
    x, log_decay, keys, queries = (_in_chunks(y, chunk_size) for y in (hidden_states * steps, A[:, None] * steps, B, C))
    groups = (B.shape[2], -1)
    since_start, between, until_end = (y.unflatten(2, groups) for y in _decays(log_decay))
    x = x.unflatten(2, groups)  # [chunks, B, groups, heads of each, chunk, V]
    added = torch.einsum("nbghtv,nbgtk->nbghvk", x * until_end, keys)

    state = torch.zeros_like(added[0]) if initial_states is None else initial_states.float().unflatten(1, groups)
    states = []
    for new, decay in zip(added, since_start[..., -1:, :], strict=True):
        states.append(state)
        state = torch.addcmul(new, state, decay)
    carried = torch.einsum("nbgtk,nbghvk->nbghtv", queries, torch.stack(states))
    out = torch.addcmul(((queries @ keys.mT).unsqueeze(3) * between) @ x, carried, since_start)
    out = _joined(out.flatten(2, 3), hidden_states.shape[1])
    out = out if D is None else out + D[:, None] * hidden_states
    return (out, state.flatten(1, 2)) if return_final_states else out


@torch.autocast("cpu", enabled=False)
def mamba2_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
) -> Tensor:
    """The same for one token, with no axis T. dt, A, D and dt_bias come repeated along V, and A along K too."""
    steps = _time_steps(dt, dt_bias, dt_softplus).float()
    by_group = state.view(len(state), B.shape[1], -1, B.shape[2])  # [B, groups, heads of each x V, K]
    decay, x = (y.reshape(*by_group.shape[:3], 1) for y in ((steps * A[..., 0]).exp(), steps * hidden_states))
    by_group.mul_(decay).addcmul_(x, B[:, :, None])
    out = (C[:, :, None].to(state) @ by_group.mT).view(hidden_states.shape)
    out = out if D is None else out + D * hidden_states
    return (out if z is None else out * F.silu(z)).to(hidden_states.dtype)


def _time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return F.softplus(dt) if softplus else dt


def _in_chunks(x: Tensor, size: int) -> Tensor:
    """[B, T, H, D] to [chunks, B, H, size, D] in fp32. The padding neither decays a state nor adds to it."""
    if padding := -x.shape[1] % size:
        x = F.pad(x, (0, 0, 0, 0, 0, padding))
    return x.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).float().contiguous()


def _joined(x: Tensor, tokens: int) -> Tensor:
    return x.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :tokens].contiguous()


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What a chunk's decay leaves: from its start to each token, between any two, and from each token to its end.

    log_decay is [..., size, 1], and so are the first and the last. The second is [..., size, size].
    """
    total = log_decay.cumsum(-2)
    ahead = total.new_full((total.shape[-2],) * 2, -torch.inf).triu(1)
    return _decay(total), _decay(total - total.mT + ahead), _decay(total[..., -1:, :] - total)


def _decay(log_decay: Tensor) -> Tensor:
    """Zero once all is forgotten. Products of smaller numbers are subnormal, which many CPUs take 100 cycles over."""
    return F.threshold(log_decay, _FORGOTTEN, -torch.inf).exp()
