"""What `--dry_run` says of memory."""

from collections.abc import Iterator
from dataclasses import replace

from covey.footprint import USABLE, Setup, Size, fits, footprint, kv_cache

_LORA_SHARE = 0.01  # of the weights, about, at rank 16 on every linear layer


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.2f}"


def table(run: Setup, device: str) -> list[str]:
    found = footprint(run)
    parts = {name: (count, count) for name, count in found.held.items()}
    parts |= {name: (found.sampling.get(name, 0), found.update.get(name, 0)) for name in found.sampling | found.update}
    parts["total"] = (found.while_sampling, found.while_updating)
    per_token = kv_cache(replace(run, prompts=0, rows=1, completion_tokens=1))
    limit = f", up to {run.cache_tokens:,} tokens" if run.cache_tokens else ""
    return [
        f"Memory per process in GB, estimated, for {device} with {_gigabytes(run.card)}:",
        f"  {'':<18}{'sampling':>10}{'update':>10}",
        *(
            f"  {name:<18}" + "".join(f"{_gigabytes(count) if count else '':>10}" for count in counts).rstrip()
            for name, counts in parts.items()
            if any(counts)
        ),
        f"The cache is for {run.rows} rows of {run.prompt_tokens} + {run.completion_tokens} tokens, at {per_token:,} "
        f"bytes a token{limit}. A micro-batch has {run.microbatch_tokens:,} tokens.",
        *["The vision tower's activations and the pictures' tensors come on top."] * run.sees,
    ]


def can_run(run: Setup) -> bool:
    least = run.at_its_least()
    return fits(least) or (run.vllm_share is None and fits(replace(least, gathers=False)))


def verdict(run: Setup) -> str:
    room = f"the {_gigabytes(USABLE * run.card)} GB that can be used"
    least = run.at_its_least()
    if fits(run):
        return f"It fits: the peak is {_gigabytes(footprint(run).peak)} of {room}."
    if fits(least):
        found = footprint(run)
        phases = {
            "rows will wait for the cache": found.while_sampling,
            "micro-batches will shrink": found.while_updating,
        }
        costs = [cost for cost, count in phases.items() if count > USABLE * run.card]
        return f"It fits in {room}, but {' and '.join(costs)}."
    if can_run(run):
        return "It fits only by sampling from the shards, which is slow. The whole policy needs a larger card."
    needed = min(footprint(replace(least, gathers=gathers)).peak for gathers in (run.gathers, False))
    remedies = [flags for flags, changed in _changes(run) if can_run(changed)]
    advice = (
        f"Any one of these would do: {'; '.join(remedies)}." if remedies else "Use a smaller model or a larger card."
    )
    return f"IT WILL NOT FIT: it needs at least {_gigabytes(needed)} GB, against {room}. {advice}"


def _changes(run: Setup) -> Iterator[tuple[str, Setup]]:
    """Each with the flags that make it. One that changes nothing does not help, so is never shown."""
    policy = run.policy
    row = run.prompt_tokens + run.completion_tokens
    yield "--gradient_checkpointing", replace(run, checkpointing=True)
    yield f"--max_tokens_per_microbatch {row}", replace(run, microbatch_tokens=row)
    yield "--beta 0", replace(run, reference=None, copies_reference=False)
    yield "--vllm_enable_sleep_mode", replace(run, vllm_sleeps=True)
    if run.engine != "FSDP2":
        yield "--optim adamw_8bit", replace(run, optimizer="adamw_8bit")
    lora = "" if policy.adapter else "--use_peft "
    adapted = replace(_with_lora(policy), weight_bytes=2)
    yield f"{lora}--dtype bfloat16", replace(run, policy=adapted)
    if run.weight_shards == 1 and run.vllm_share is None:
        yield f"{lora}--load_in_4bit", replace(run, policy=replace(adapted, bits=4))
    if not (policy.bits or run.optimizer.endswith(("bit", "adafactor"))):
        sharded = (replace(run, engine="FSDP2", processes=2**power) for power in range(1, 11))
        if enough := next(filter(can_run, sharded), None):
            yield f"--fsdp full_shard on {enough.processes} GPUs", enough


def _with_lora(size: Size) -> Size:
    return (
        size if size.adapter else replace(size, trained=0, trains_head=False, adapter=int(_LORA_SHARE * size.weights))
    )
