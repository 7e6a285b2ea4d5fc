"""From a config and its models to the counts that `covey.footprint` takes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import psutil
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from covey.arguments import Arguments
from covey.config.common import TrainerConfig
from covey.config.plan import Plan
from covey.footprint import CACHE_SHARE, Setup, Size, kv_cache, sampling_copy
from covey.functional._head import _TILE_ELEMENTS
from covey.models.attention import windows_of
from covey.models.backbone import layers_of, unwrapped
from covey.models.loading import Loader, is_name
from covey.models.precision import kept_in_fp32, matrices
from covey.models.routers import is_of_experts
from covey.models.towers import is_wrapped
from covey.parallel.engine import Engine
from covey.wiring import learning
from covey.wiring.models import compute_type, named_type, reward_type
from covey.wiring.prompts import Datasets
from covey.wiring.teachers import Source

_MERGED = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_FEW_ROWS = 4


def count_of(weights: Any) -> int:
    """The numbers in these tensors, each whole even if ZeRO-3 has sharded it."""
    return sum(getattr(weight, "ds_numel", weight.numel()) for weight in set(weights))


def size_of(model: Any, sees: bool = False) -> Size:
    """Of an unquantised model, which may be sharded or on the meta device. sees: pictures, so its towers are in use."""
    core = unwrapped(model)
    config = core.config.get_text_config()
    head = core.get_output_embeddings()
    adapters = set(getattr(model, "peft_config", ()))
    named = dict(model.named_parameters())
    adapter = {weight for name, weight in named.items() if adapters & {*name.split(".")}}
    base = set(named.values()) - adapter
    decoder = core.get_decoder() if is_wrapped(core.config) else core
    text = {weight for part in (decoder, head or decoder) for weight in part.parameters()}
    used = set(named.values()) if sees else text
    linears = {
        name: part.weight
        for name, part in model.named_modules()
        if type(part) in (nn.Linear, Conv1D) and part.weight in base & text
    }
    layers = layers_of(decoder)
    in_layers = {weight for layer in layers_of(core) for weight in layer.parameters()}
    return Size(
        weights=count_of(base),
        towers=count_of(base - used),
        trained=count_of(weight for weight in base & used if weight.requires_grad),
        adapter=count_of(adapter & used),
        matrices=count_of({named[name] for name in matrices(model, torch.bfloat16)} & base),
        linears=count_of(linears.values()),
        adapted_or_merged=count_of(w for name, w in linears.items() if name.endswith((*_MERGED, "base_layer"))),
        experts=count_of(weight for weight in base & text if is_of_experts(weight)),
        layer=max((count_of(layer.parameters()) for layer in layers), default=0),
        outside_layers=count_of(used - in_layers),
        layers=len(layers),
        trains_head=head is not None and any(weight.requires_grad for weight in head.parameters()),
        weight_bytes=core.get_input_embeddings().weight.element_size(),
        keeps_fp32=bool(kept_in_fp32(model)),
        **_widths(config),
    )


def _widths(config: Any) -> dict[str, Any]:
    """Where layers differ, the widest's."""
    layers = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]

    def setting(name: str, default: int = 0) -> int:
        values = (getattr(layer, name, None) or default for layer in layers)
        return max(max(value) if isinstance(value, list) else value for value in values)

    hidden = setting("hidden_size")
    heads = setting("num_attention_heads", 1)
    head = setting("head_dim", hidden // heads)
    key = setting("qk_nope_head_dim") + setting("qk_rope_head_dim")  # latent attention is cached as it expands
    expert = setting("moe_intermediate_size", setting("intermediate_size", 4 * hidden))
    return {
        "hidden": hidden,
        "inner": expert * setting("num_experts_per_tok", 1) + setting("shared_expert_intermediate_size"),
        "query": heads * (key or head),
        "key_and_value": heads * (key + setting("v_head_dim"))
        if key
        else 2 * head * setting("num_key_value_heads", heads),
        "windows": tuple(windows_of(config)) if setting("num_attention_heads") else (),
        "vocabulary": config.vocab_size,
    }


def rows_at_once(args: TrainerConfig, device: torch.device) -> int:
    return args.local_rollout_forward_batch_size or (256 if device.type == "cuda" else 64)


def card_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return psutil.virtual_memory().total


def setup_of(args: TrainerConfig, engine: Engine, datasets: Datasets, policy: Size, prompts: int, rows: int) -> Setup:
    """With no model but the policy. prompts, rows: this process's, in a rollout."""
    device = engine.world.device
    autocast = compute_type(args, device)
    prompt = datasets.longest_prompt() or args.max_prompt_length or 0
    at_once = min(rows, rows_at_once(args, device))
    row = prompt + args.max_completion_length
    is_colocated = args.vllm_mode == "colocate"
    return Setup(
        policy,
        card_bytes(device),
        prompts=-(-at_once * prompts // rows),
        rows=at_once,
        prompt_tokens=prompt,
        completion_tokens=args.max_completion_length,
        microbatch_tokens=max(
            row, args.max_tokens_per_microbatch or learning.passes_of(args, engine, None).usual_tokens(row)
        ),
        tile=_TILE_ELEMENTS["cuda" if device.type == "cuda" else "cpu"],
        engine=engine.name,
        processes=engine.world.size,
        autocast=str(autocast).removeprefix("torch.") if autocast else None,
        optimizer=args.optim,
        checkpointing=device.type == "cuda" if args.gradient_checkpointing is None else args.gradient_checkpointing,
        copies_reference=bool(args._kl_weight),
        syncs_reference=args.sync_ref_model,
        narrows_rewards=reward_type(args, device) is not None,
        cache_tokens=args.max_cache_tokens,
        gathers=args.ds3_gather_for_generation and not args.use_vllm,
        vllm_share=args.vllm_gpu_memory_utilization * is_colocated if args.use_vllm else None,
        vllm_sleeps=args.vllm_enable_sleep_mode,
        sees=datasets.processor is not None,
    )


def room_to_sample(args: TrainerConfig, engine: Engine, datasets: Datasets) -> int:
    """The bytes that sampling needs beside gathered weights. With a cache of a few rows it still beats the shards."""
    policy = size_of(engine.network.policy.model, sees=datasets.processor is not None)
    run = setup_of(args, engine, datasets, policy, prompts=1, rows=_FEW_ROWS)
    if args.max_cache_tokens:
        run = dataclasses.replace(run, prompts=0, rows=1, completion_tokens=args.max_cache_tokens)
    return sampling_copy(run) + int(kv_cache(run) / CACHE_SHARE)


def planned_setup(
    args: TrainerConfig,
    given: Arguments,
    engine: Engine,
    loader: Loader,
    datasets: Datasets,
    plan: Plan,
    teachers: Sequence[Source] = (),
) -> Setup:
    """Of a run whose models are all named, from their configs."""

    def size(model: Any, loader: Loader = loader) -> Size:
        dtype = _weight_type(loader, stated=unwrapped(model).config.dtype)
        return dataclasses.replace(size_of(model.float(), datasets.processor is not None), weight_bytes=dtype.itemsize)

    def causal(name: str, peft_config: Any = None, loader: Loader = loader) -> Size:
        model = loader.skeleton(name, peft_config)
        stored = getattr(unwrapped(model).config, "quantization_config", None)
        if not (bits := _bits(loader.options.get("quantization_config") or stored)):
            return size(model, loader)
        is_cast = compute_type(args, engine.world.device) and not named_type(args)
        found = dataclasses.replace(size(model, loader), bits=bits)
        return dataclasses.replace(found, weight_bytes=2) if is_cast else found

    def classifier(name: str) -> Size:
        return size(loader.skeleton(name, kind=transformers.AutoModelForSequenceClassification))

    prompts = -(-plan.prompts // engine.world.size)
    return dataclasses.replace(
        setup_of(args, engine, datasets, causal(given.model, given.peft_config), prompts, prompts * plan.group_size),
        reference=causal(given.ref_model) if args._kl_weight and given.ref_model else None,
        teachers=tuple(causal(each.model, loader=each.loader) for each in teachers),
        critic=classifier(given.value_model) if given.value_model else None,
        reward_models=tuple(classifier(source) for source in given.rewards if is_name(source)),
    )


def _weight_type(loader: Loader, stated: Any) -> torch.dtype:
    asked = loader.options["dtype"]
    dtype = (stated or "float32") if asked == "auto" else asked
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def _bits(quantization: Any) -> int | None:
    options = quantization if isinstance(quantization, dict) else quantization.to_dict() if quantization else {}
    return 4 if options.get("load_in_4bit") else 8 if options.get("load_in_8bit") else None
