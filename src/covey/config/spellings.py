"""Every name that a config takes beside its own fields: older spellings, and options that have no job here."""

import difflib
from collections.abc import Collection
from typing import Any

from covey.console import log
from covey.errors import UsageError

ALIASES = {
    "rloo_k": "num_generations",
    "kl_coef": "beta",
    "init_kl_coef": "beta",
    "response_length": "max_completion_length",
    "cliprange": "epsilon",
    "num_ppo_epochs": "num_iterations",
    "ppo_epochs": "num_iterations",
    "truncate_token": "stop_token",
    "truncate_token_id": "stop_token_id",
    "torch_dtype": "dtype",
    "warmup_ratio": "warmup_steps",
    "activation_checkpointing": "gradient_checkpointing",
    "activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
    "evaluation_strategy": "eval_strategy",
    "normalize_advantage": "normalize_advantages",
    "log_with": "report_to",
    "vllm_importance_sampling_cap": "vllm_importance_sampling_clip_max",
}

NO_JOB = frozenset(
    """
    accelerator_config auto_find_batch_size average_tokens_across_devices batch_eval_metrics bf16_full_eval
    cache_implementation dataloader_drop_last dataloader_in_order dataloader_multiprocessing_context
    dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor
    dataset_num_proc ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph debug
    deepspeed3 do_eval do_predict do_train enable_jit_checkpoint eval_accumulation_steps eval_do_concat_batches
    eval_use_gather_object exp_name fp16_full_eval fsdp_config full_determinism hub_always_push hub_strategy
    ignore_bias_buffers ignore_data_skip include_for_metrics include_num_input_tokens_seen label_names
    length_column_name liger_kernel_config local_rank log_completions_hub_repo log_level log_level_replica
    log_multimodal log_on_each_node log_unique_prompts logging_dir logging_nan_inf_filter pad_to_multiple_of
    prediction_loss_only remove_unused_columns restore_callback_states_from_checkpoint save_on_each_node
    save_only_model save_safetensors skip_memory_metrics torch_compile_backend torch_compile_mode
    torch_empty_cache_steps trackio_bucket_id trackio_space_id trackio_static_space_id train_sampling_strategy
    transformers_continuous_batching_config use_cache use_liger_kernel use_liger_loss
    use_transformers_continuous_batching use_transformers_paged vllm_device vllm_group_port vllm_server_base_url
    vllm_server_host vllm_server_port vllm_server_timeout wandb_log_unique_prompts
    entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target
    """.split()  # noqa: SIM905
)

# These would change the update and Covey lacks them, so only the value that switches them off is taken.
ONLY_OFF: dict[str, tuple[Any, str]] = {
    "router_aux_loss_coef": (0, "a router loss depends on how a step is split into micro-batches"),
    "use_adaptive_entropy": (False, "use a fixed entropy_coef"),
    "off_policy_mask_threshold": (None, "pass an objective of your own"),
    "cast_lm_head_to_fp32": (False, "the softmax is always fp32; for an fp32 product too, set bf16=False"),
    "neftune_noise_alpha": (None, "noise would make the trained policy differ from the sampled one"),
    "label_smoothing_factor": (0, "there are no labels"),
    "optim_args": (None, "pass optimizers= to the trainer"),
    "optim_target_modules": (None, "pass optimizers= to the trainer"),
    "parallelism_config": (None, "use fsdp or deepspeed"),
    "model_adapter_name": (None, "the active adapter is trained"),
    "ref_adapter_name": (None, "the reference is the starting policy, or ref_model"),
    "vllm_tensor_parallel_size": (1, "each process runs a whole vLLM engine"),
    "vllm_structured_outputs_regex": (None, "constrained samples would not follow the policy"),
}


def translate(given: dict[str, Any], fields: Collection[str], owner: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """(the options under their present names, those that have no job). Every bad key is named in one error."""
    options: dict[str, Any] = {}
    spelt: dict[str, str] = {}
    idle = {}
    problems = []
    for key, value in given.items():
        name = key if key in fields else ALIASES.get(key, key)
        if name in fields:
            if name in options and options[name] != value:
                problems.append(f"{spelt[name]} and {key} are one option, but have different values")
            if key == "warmup_ratio" and isinstance(value, int | float) and value >= 1:
                problems.append("warmup_ratio must be below 1")
            options[name] = value
            spelt[name] = key
        elif key in NO_JOB or (key in ONLY_OFF and value in (None, ONLY_OFF[key][0])):
            idle[key] = value
        elif key in ONLY_OFF:
            problems.append(f"{key}={value!r} is not supported: {ONLY_OFF[key][1]}")
        else:
            known = [*fields, *(old for old, new in ALIASES.items() if new in fields)]
            nearest = difflib.get_close_matches(key, known, n=1, cutoff=0.4)
            problems.append(f"unknown option {key}" + (f" (did you mean {nearest[0]}?)" if nearest else ""))
    if problems:
        raise UsageError(f"{owner}: {'; '.join(problems)}.")
    if idle:
        log.info(f"Accepted, but with no job in Covey: {', '.join(idle)}.")
    return options, idle
