"""The bytes that a run holds on each GPU. It is arithmetic on counts, so no weight is loaded."""

from dataclasses import dataclass, replace

USABLE = 0.9  # of a card. The rest goes to CUDA, NCCL and the allocator's gaps
CACHE_SHARE = 0.7  # of what is free on a card, which is all that the KV cache takes
SHARE_FOR_COPIES = 0.25  # of a card, for the copies of weights that sampling could do without
_STATES = {"sgd": 0, "adafactor": 0, "adagrad": 1, "rmsprop": 1, "lion": 1, "adamw": 2, "ademamix": 3}  # per weight
_QUANTISED_BYTES = {4: 0.5 + 4 / 64, 8: 1.0}  # a block of 64 has an fp32 scale


@dataclass(frozen=True)
class Size:
    """One model. The counts are of weights, and all but `adapter` are of its base."""

    weights: int
    towers: int  # unless the run sees pictures: what text does not reach
    trained: int  # besides the adapter
    adapter: int
    matrices: int  # that autocast casts and nothing else reads
    linears: int  # in linear layers, the head included
    adapted_or_merged: int  # in those with LoRA, and those that sampling joins: q, k and v; gate and up
    experts: int  # in tensors that hold all of a layer's
    layer: int  # the largest
    outside_layers: int
    layers: int
    hidden: int
    inner: int  # the width of the MLP, or of all the experts that a token visits
    query: int  # the width of a token's queries in one layer
    key_and_value: int  # and of its keys and values
    windows: tuple[int | None, ...]  # of each layer that attends
    vocabulary: int
    trains_head: bool
    weight_bytes: int = 4
    bits: int | None = None  # if quantised
    keeps_fp32: bool = False  # some of its weights, even in a bf16 model

    @property
    def head(self) -> int:
        return self.vocabulary * self.hidden


@dataclass(frozen=True)
class Setup:
    """One run, as one of its processes sees it."""

    policy: Size
    card: int  # bytes
    prompts: int  # decoded at once
    rows: int  # their completions
    prompt_tokens: int
    completion_tokens: int
    microbatch_tokens: int
    tile: int  # the most logits that the head holds
    engine: str = "DDP"
    processes: int = 1
    autocast: str | None = "bfloat16"
    optimizer: str = "adamw_torch_fused"
    checkpointing: bool = True
    reference: Size | None = None  # one that was named
    copies_reference: bool = False
    syncs_reference: bool = False
    teachers: tuple[Size, ...] = ()
    critic: Size | None = None
    reward_models: tuple[Size, ...] = ()
    narrows_rewards: bool = True  # under autocast
    cache_tokens: int | None = None  # the most
    gathers: bool = True  # sharded weights, for sampling
    vllm_share: float | None = None  # of the card, if vLLM samples
    vllm_sleeps: bool = False
    sees: bool = False  # pictures. A tower's weights then count as any others, but its activations do not

    @property
    def weight_shards(self) -> int:
        return self.processes if self.engine in ("FSDP2", "ZeRO-3") else 1

    @property
    def state_shards(self) -> int:
        return self.processes if self.engine in ("FSDP2", "ZeRO-2", "ZeRO-3") else 1

    @property
    def gathers_in_bf16(self) -> bool:
        return self.casts_whole_layers(*self.learners)

    def casts_whole_layers(self, *sizes: Size) -> bool:
        """Of models that are sharded together."""
        return self.engine == "FSDP2" and self.autocast == "bfloat16" and not any(size.keeps_fp32 for size in sizes)

    @property
    def learners(self) -> list[Size]:
        return [self.policy] if self.critic is None else [self.policy, self.critic]

    def product_bytes(self, size: Size) -> int:
        return 2 if self.autocast else size.weight_bytes

    def is_all_half(self, size: Size) -> bool:
        """Whether a pass reads every weight in half precision, and not just the matrices."""
        return size.weight_bytes == 2 or self.gathers_in_bf16

    def at_its_least(self) -> "Setup":
        """What the run steps down to by itself: one row in the cache, and in a micro-batch if a pass can be retried."""
        row = self.prompt_tokens + self.completion_tokens
        tokens = min(row, self.microbatch_tokens) if self.state_shards == 1 else self.microbatch_tokens
        return replace(self, prompts=1, rows=1, microbatch_tokens=tokens)


@dataclass(frozen=True)
class Footprint:
    """Bytes by their use: held all along, and added in each of the two phases."""

    held: dict[str, float]
    sampling: dict[str, float]
    update: dict[str, float]

    @property
    def while_sampling(self) -> float:
        return sum(self.held.values()) + sum(self.sampling.values())

    @property
    def while_updating(self) -> float:
        return sum(self.held.values()) + sum(self.update.values())

    @property
    def peak(self) -> float:
        return max(self.while_sampling, self.while_updating)


def footprint(run: Setup) -> Footprint:
    policy = run.policy
    trained = sum(size.trained + size.adapter for size in run.learners) / run.state_shards
    in_half = sum(_trained_in_half(size, run) for size in run.learners) / run.state_shards
    rewards = sum((_narrowed if run.narrows_rewards else _stored)(size, run) for size in run.reward_models)
    held = {
        "weights": _stored(policy, run) / run.weight_shards,
        "critic": _stored(run.critic, run) / run.weight_shards if run.critic else 0,
        "reference": _reference(run) / run.weight_shards,
        "teachers": sum(_frozen(size, run) for size in run.teachers) / run.weight_shards,
        "reward models": rewards / run.weight_shards,
        "fp32 masters": 4 * (trained if run.engine == "ZeRO-2" else in_half),
        "optimizer": optimizer_bytes(run.optimizer) * trained,
    }
    sampling = {
        "gathered weights": _narrowed(policy, run, run.gathers_in_bf16) if _is_gathered(run) else 0,
        "layers in flight": _in_flight(policy, run) if run.weight_shards > 1 and not run.gathers else 0,
        "sampling copy": sampling_copy(run),
        "KV cache": kv_cache(run),
    }
    update = {
        "gradients": 4 * trained + 2 * in_half,  # a half-precision one is added to its master's
        "layers in flight": sum(_in_flight(size, run, learns=True) for size in run.learners) * (run.weight_shards > 1),
        "activations": sum(activations(size, run) for size in run.learners),
        "head": _head(run),
        "teacher's outputs": max((_taught(size, run) for size in run.teachers), default=0),
    }
    if run.vllm_share is not None:
        sampling |= {"sampling copy": 0, "KV cache": 0}
        (sampling if run.vllm_sleeps else held)["vLLM"] = run.vllm_share * run.card
    return Footprint(held, sampling, update)


def fits(run: Setup) -> bool:
    return footprint(run).peak <= USABLE * run.card


def optimizer_bytes(name: str) -> int:
    """Per weight. Adafactor's rows and columns, and an 8-bit state's scales, are left out."""
    (states,) = (count for kind, count in _STATES.items() if kind in name)
    return states * (1 if name.endswith("8bit") else 4)


def kv_cache(run: Setup) -> int:
    """Siblings share their prompt, and a window forgets."""
    size = run.policy
    whole = run.prompts * run.prompt_tokens + run.rows * run.completion_tokens
    whole = min(whole, run.cache_tokens or whole)
    tokens = sum(min(whole, run.rows * window) if window else whole for window in size.windows)
    return tokens * size.key_and_value * run.product_bytes(size)


def sampling_copy(run: Setup) -> int:
    """What autocast needs anyway; and the copies that only make it faster, if they are small beside the card."""
    size = run.policy
    if run.weight_shards > 1 and not run.gathers:
        return 0
    is_cast = run.autocast is not None and not run.is_all_half(size)
    if is_cast and not (size.bits or _is_gathered(run)):
        return 2 * (size.linears + size.experts)
    needed = 2 * (size.experts + (size.head if size.bits else size.linears - size.matrices)) if is_cast else 0
    if size.bits:
        optional = 2 * (size.linears - size.head) if size.bits == 4 and run.autocast else 0  # unpacked
    else:
        optional = run.product_bytes(size) * size.adapted_or_merged
    return needed + (optional if optional <= SHARE_FOR_COPIES * run.card else 0)


def activations(size: Size, run: Setup) -> int:
    """Of one micro-batch: what the backward pass is left, and the layer that it is working through."""
    working = _layer_activations(size, run) * run.microbatch_tokens
    return saved_for_backward(size, run) + working * (2 if run.checkpointing else 1)  # its values, and their gradients


def saved_for_backward(size: Size, run: Setup) -> int:
    is_half = run.is_all_half(size)
    stream = size.hidden * (2 if is_half else 4)
    last_norm = 4 * size.hidden + stream
    if run.checkpointing:
        return (size.layers * stream + last_norm) * run.microbatch_tokens  # each layer's input
    cast_weights = 2 * size.matrices if run.autocast and not (is_half or size.bits) else 0
    return (size.layers * _layer_activations(size, run) + last_norm) * run.microbatch_tokens + cast_weights


def _layer_activations(size: Size, run: Setup) -> int:
    """Per token, for a layer like Llama's."""
    stream = 2 if run.is_all_half(size) else 4
    product = run.product_bytes(size)
    norms = 2 * (4 + stream) * size.hidden  # the input in fp32, and the same normalised
    inputs = 2 * product * size.hidden  # of attention, and of the MLP
    attention = product * (3 * size.query + size.key_and_value)
    mlp = 4 * product * size.inner  # gate, up, the activation and their product
    return norms + inputs + attention + mlp


def _head(run: Setup) -> int:
    size = run.policy
    product = run.product_bytes(size)
    tile = product * min(run.tile, run.microbatch_tokens * size.vocabulary)
    cast = product * size.head if run.autocast and not run.is_all_half(size) else 0
    gradient = (4 + product) * size.head if size.trains_head else 0  # its sum over the tiles, and one tile's
    return tile + cast + gradient


def _is_gathered(run: Setup) -> bool:
    return run.weight_shards > 1 and run.gathers


def _adapter_bytes(size: Size, run: Setup) -> int:
    return size.weight_bytes if run.engine.startswith("ZeRO") else 4  # DeepSpeed keeps one type


def _trained_in_half(size: Size, run: Setup) -> int:
    return size.trained * (size.weight_bytes == 2) + size.adapter * (_adapter_bytes(size, run) == 2)


def _stored(size: Size, run: Setup) -> float:
    quantised = size.linears - size.head if size.bits else 0
    base = size.weight_bytes * (size.weights - quantised) + (
        _QUANTISED_BYTES[size.bits] * quantised if size.bits else 0
    )
    return base + _adapter_bytes(size, run) * size.adapter


def _narrowed(size: Size, run: Setup, casts_all: bool = False) -> float:
    """A copy that does not train."""
    if casts_all:
        return 2 * (size.weights + size.adapter)
    is_cast = run.autocast and size.weight_bytes == 4 and not size.bits
    return _stored(size, run) - (2 * size.matrices if is_cast else 0)


def _reference(run: Setup) -> float:
    size = run.reference or run.policy
    if not (run.reference or run.copies_reference):
        return 0
    if run.reference is None and size.adapter and run.weight_shards == 1:  # it shares the base
        return 4 * size.adapter + size.weight_bytes * size.trained
    if run.syncs_reference and not size.adapter:
        return _stored(replace(size, weights=size.weights - size.towers), run)
    return _frozen(size, run)


def _frozen(size: Size, run: Setup) -> float:
    text = replace(size, weights=size.weights - size.towers)
    casts_all = run.casts_whole_layers(size)
    return _narrowed(replace(text, adapter=0), run, casts_all) + (2 if casts_all else 4) * size.adapter


def _taught(size: Size, run: Setup) -> int:
    """A micro-batch's hidden states, and the head if it must be cast or gathered. Its tile shares the policy's room."""
    is_copied = run.weight_shards > 1 or (run.autocast and size.weight_bytes == 4)
    return 4 * size.hidden * run.microbatch_tokens + (run.product_bytes(size) * size.head if is_copied else 0)


def _in_flight(size: Size, run: Setup, learns: bool = False) -> int:
    """Sharded weights that are whole for a moment: those outside the layers, one layer, and the next."""
    gathered = 2 if run.is_all_half(size) else 4
    gradients = (gathered + 4) * max(size.outside_layers, size.layer) if learns and size.trained else 0
    return gathered * (size.outside_layers + 2 * size.layer) + gradients
