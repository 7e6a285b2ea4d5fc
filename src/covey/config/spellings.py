"""Every name that a config takes beside its own fields: older spellings, and options that have no job here."""

import difflib
import os
from collections.abc import Collection, Mapping
from types import SimpleNamespace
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
    "wandb_log_unique_prompts": "log_unique_prompts",
    "log_with": "report_to",
    "vllm_importance_sampling_cap": "vllm_importance_sampling_clip_max",
}

# In TRL these choose how the work is done, or are read by scripts and trackers. No value of one changes a result.
_IDLE = """
    accelerator_config auto_find_batch_size average_tokens_across_devices batch_eval_metrics cache_implementation
    dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
    dataloader_pin_memory dataloader_prefetch_factor dataset_num_proc ddp_broadcast_buffers ddp_bucket_cap_mb
    ddp_find_unused_parameters ddp_static_graph do_eval do_predict do_train enable_jit_checkpoint entropy_coef_delta
    entropy_coef_max entropy_coef_min entropy_target eval_accumulation_steps eval_do_concat_batches
    eval_use_gather_object exp_name hub_always_push ignore_bias_buffers include_for_metrics label_names
    length_column_name liger_kernel_config local_rank log_level_replica log_multimodal log_on_each_node
    logging_nan_inf_filter pad_to_multiple_of prediction_loss_only torch_empty_cache_steps trackio_bucket_id
    trackio_space_id trackio_static_space_id transformers_continuous_batching_config use_cache use_liger_kernel
    use_liger_loss use_transformers_continuous_batching use_transformers_paged vllm_device
    """.split()  # noqa: SIM905
_READ_AS = {"dataloader_num_workers": 0, "do_eval": False, "do_predict": False, "do_train": False}

# Covey does what the first value says. Another gets a warning, and no error, since released programs may pass it.
NOT_FOLLOWED: dict[str, tuple[Any, str]] = {
    "bf16_full_eval": (False, "evaluation has training's precision"),
    "fp16_full_eval": (False, "evaluation has training's precision"),
    "dataloader_drop_last": (False, "an epoch's last prompts share a rollout with the next one's first"),
    "debug": ("", "steps that are not finite are always skipped and counted"),
    "deepspeed3": (False, "set deepspeed='zero3'"),
    "fsdp_config": (None, "FSDP2 shards layer by layer"),
    "include_num_input_tokens_seen": ("no", "every log has num_tokens"),
    "log_completions_hub_repo": (None, "completions go to completions.jsonl in output_dir"),
    "remove_unused_columns": (False, "reward functions get every column"),
    "save_on_each_node": (False, "checkpoints go to one output_dir, which all machines must share"),
    "save_safetensors": (True, "weights are always saved as safetensors"),
    "skip_memory_metrics": (True, "measure memory in a callback"),
    "torch_compile_backend": (None, "torch_compile uses torch's default"),
    "torch_compile_mode": (None, "torch_compile uses torch's default"),
    "train_sampling_strategy": ("random", "shuffle_dataset sets the order"),
}
NO_JOB = frozenset((*_IDLE, *NOT_FOLLOWED))

# These would change the update and Covey lacks them, so only the value that switches them off is taken.
ONLY_OFF: dict[str, tuple[Any, str]] = {
    "use_adaptive_entropy": (False, "use a fixed entropy_coef"),
    "off_policy_mask_threshold": (None, "pass an objective of your own"),
    "cast_lm_head_to_fp32": (False, "the softmax is always fp32; for an fp32 product too, set bf16=False"),
    "neftune_noise_alpha": (None, "noise would make the trained policy differ from the sampled one"),
    "label_smoothing_factor": (0, "there are no labels"),
    "optim_args": (None, "pass optimizers= to the trainer"),
    "optim_target_modules": (None, "pass optimizers= to the trainer"),
    "parallelism_config": (None, "use fsdp or deepspeed"),
    "gradient_checkpointing_use_reentrant": (False, "activations are checkpointed without it"),
    "model_adapter_name": (None, "the active adapter is trained"),
    "ref_adapter_name": (None, "the reference is the starting policy, or ref_model"),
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
        elif key in NO_JOB or key in ONLY_OFF:
            idle[key] = value
        else:
            meant = misspelt(key, fields)
            problems.append(f"unknown option {key}" + (f" (did you mean {meant}?)" if meant else ""))
    if problems := problems + unsupported(idle):
        raise UsageError(f"{owner}: {'; '.join(problems)}.")
    return options, idle


def misspelt(name: str, fields: Collection[str], likeness: float = 0.8) -> str | None:
    """The option that the name is a slip for, if any."""
    known = [*fields, *(old for old, new in ALIASES.items() if new in fields)]
    return next(iter(difflib.get_close_matches(name, known, n=1, cutoff=likeness)), None)


def unsupported(values: Mapping[str, Any]) -> list[str]:
    return [
        f"{name}={values[name]!r} is not supported: {why}"
        for name, (off, why) in ONLY_OFF.items()
        if values.get(name) not in (None, off)
    ]


def tell_of_idle(values: Mapping[str, Any]) -> None:
    """Says which of these options are taken and do nothing."""
    harmless = []
    for name, value in values.items():
        done, why = NOT_FOLLOWED.get(name, (value, ""))
        if value is None or value == done or not (value or done is True):
            harmless.append(name)
        else:
            log.warning(f"{name}={value!r} is not followed: {why}.")
    if harmless:
        log.info(f"Accepted, but with no job in Covey: {', '.join(harmless)}.")


def unset_value(name: str) -> Any:
    """What a script reads for an option with no job that it never set."""
    if name == "accelerator_config":
        return SimpleNamespace(dispatch_batches=False, split_batches=False)
    if name == "local_rank":
        return int(os.environ.get("LOCAL_RANK", -1))
    return (ONLY_OFF | NOT_FOLLOWED).get(name, [_READ_AS.get(name)])[0]
