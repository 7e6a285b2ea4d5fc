"""Wiring: from a config to where its rollouts come from."""

from collections.abc import Callable
from typing import Any

import transformers

from covey.config.common import TrainerConfig
from covey.console import log
from covey.data.encoding import PromptEncoder
from covey.distributed.replicated import Replicated
from covey.errors import UsageError
from covey.models.loading import stop_ids_of
from covey.models.network import Network
from covey.sampling.choice import Choice
from covey.sampling.episodes import Dialogue, EnvironmentEpisodes
from covey.sampling.generate import GenerateSampler
from covey.sampling.graphs import Graphs
from covey.sampling.request import Sampler
from covey.sampling.shared import SharedPromptSampler
from covey.sampling.tools import ToolEpisodes

_SAME_AS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_SAME_AS["max_new_tokens"] = "max_completion_length"
_IDLE = ("do_sample", "eos_token_id", "pad_token_id", "bos_token_id", "use_cache", "disable_compile")
_REFUSED = (
    "num_beams",
    "num_return_sequences",
    "max_length",
    "penalty_alpha",
    "stop_strings",
    "guidance_scale",
    "max_time",
)


def apply_generation_kwargs(args: TrainerConfig) -> dict[str, Any]:
    """Moves the keys that are options of ours into the config, and returns those that only `generate` has."""
    given = args.generation_kwargs if isinstance(args.generation_kwargs, dict) else {}
    for key in set(given) & set(_SAME_AS):
        setattr(args, _SAME_AS[key], given[key])
    if given.get("do_sample") is False:
        args.top_k = 1
    rest = {key: value for key, value in given.items() if key not in _SAME_AS and key not in _IDLE}
    if bad := [key for key in rest if key in _REFUSED or not hasattr(transformers.GenerationConfig(), key)]:
        raise UsageError(f"generation_kwargs: {', '.join(bad)} is unknown, or does not draw one sample token by token.")
    if rest and args.use_vllm:
        raise UsageError(f"generation_kwargs: {', '.join(rest)} needs `generate`, so it cannot go with use_vllm.")
    return rest


def stop_ids(args: TrainerConfig, model: Any, tokenizer: Any) -> list[int]:
    given = args.generation_kwargs.get("eos_token_id") if isinstance(args.generation_kwargs, dict) else None
    if args.stop_token_id is not None:
        ids = [args.stop_token_id]
    elif args.stop_token is None:
        return stop_ids_of(model, tokenizer) if given is None else given if isinstance(given, list) else [given]
    else:
        token = tokenizer.eos_token if args.stop_token == "eos" else args.stop_token
        ids = tokenizer.encode(token or "", add_special_tokens=False)
    if len(ids) != 1 or ids[0] >= len(tokenizer):
        raise UsageError(f"The stop token {args.stop_token or args.stop_token_id!r} is not one token of the tokenizer.")
    return ids


def choose_sampler(
    args: TrainerConfig,
    network: Network,
    engine: Replicated,
    stops: list[int],
    only_generate: dict[str, Any],
    longest: int | None,
    gather: bool,
) -> Sampler:
    choice = Choice(max(args.top_k or 0, 0), args.top_p, args.min_p or None, args.repetition_penalty)
    if not gather and (args.use_vllm or only_generate or not network.policy.fast):
        raise UsageError("vLLM and `generate` need the whole model on each device, but its weights are not gathered.")
    if args.use_vllm:
        from covey.sampling.vllm import VLLMSampler

        options = {
            "gpu_memory_utilization": args.vllm_gpu_memory_utilization,
            "max_model_len": args.vllm_max_model_length or longest,
            "enable_sleep_mode": args.vllm_enable_sleep_mode,
            "model_impl": args.vllm_model_impl,
            "trust_remote_code": args.trust_remote_code,
        }
        if args.local_rollout_forward_batch_size:
            options["max_num_seqs"] = args.local_rollout_forward_batch_size
        return VLLMSampler(network, choice, stops, options | dict(args.vllm_engine_kwargs or {}))  # type: ignore[arg-type]
    if only_generate:
        log.info(f"Sampling with `generate`, as the fast sampler lacks {', '.join(only_generate)}.")
    if only_generate or not network.policy.fast:
        return GenerateSampler(choice, stops, only_generate)
    graphs = Graphs() if engine.world.device.type == "cuda" and gather else None
    return SharedPromptSampler(choice, stops, graphs, copy_weights=gather)


def choose_episodes(
    args: TrainerConfig,
    tools: list[Callable[..., Any]] | None,
    environment: Any,
    encoder: PromptEncoder,
    stops: list[int],
) -> Any:
    options = dict(args.chat_template_kwargs or {}) | ({"tools": tools} if tools else {})  # type: ignore[arg-type]
    dialogue, replies = Dialogue(encoder.tokenizer, stops, options), args.max_tool_calling_iterations
    if tools:
        return ToolEpisodes(tools, dialogue, replies, args.tool_timeout)
    return environment and EnvironmentEpisodes(environment, dialogue, replies, encoder.encode)
