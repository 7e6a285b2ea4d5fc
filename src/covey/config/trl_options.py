"""What the parser must know of TRL's own options: their types, and which of Covey's are not among them."""

from typing import Any

from covey.config.algorithms import DistillationConfig, GRPOConfig, PPOConfig, RLOOConfig

# The options with no job whose text could be misread. The others are switches, or are what they look like.
_IDLE_TYPES: dict[Any, str] = {
    int | None: """
        dataloader_num_workers dataloader_prefetch_factor dataset_num_proc ddp_bucket_cap_mb eval_accumulation_steps
        local_rank torch_empty_cache_steps""",
    float | None: """
        entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target label_smoothing_factor neftune_noise_alpha
        off_policy_mask_threshold""",
    str | None: "exp_name length_column_name log_completions_hub_repo trackio_bucket_id trackio_space_id vllm_device",
    list[str] | None: "include_for_metrics label_names optim_target_modules",
}
IDLE_HINTS = {name: hint for hint, names in _IDLE_TYPES.items() for name in names.split()}

# Covey's options that TRL's config of the same name lacks. A TRL script may use these names for something else.
_ADDED_TO_ALL = """
    as_chat dynamic_sampling dynamic_sampling_max_factor max_cache_tokens max_prompt_length max_tokens_per_microbatch
    non_eos_penalty overlong_prompts overwrite_output_dir pass_threshold penalty_reward_value prompt_column
    logging_dir prompts_per_step system_prompt tool_timeout vllm_engine_kwargs vllm_max_logprob_gap
    max_staleness score_by_group max_turn_length processor_kwargs hide_image_column"""
_FROM_PPO = """
    local_rollout_forward_batch_size missing_eos_penalty num_sample_generations reward_model_path sft_model_path
    stop_token stop_token_id total_episodes"""
_FROM_GRPO = """
    max_tool_calling_iterations vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
    vllm_importance_sampling_correction vllm_importance_sampling_mode"""
_ADDED_TO_PPO = """
    adap_kl_ctrl chat_template_kwargs disable_dropout epsilon_high generation_kwargs horizon log_completions
    mask_truncated_completions min_p model_init_kwargs num_completions_to_print num_generations num_generations_eval
    ref_model_mixup_alpha ref_model_sync_steps repetition_penalty reward_weights shuffle_dataset sync_ref_model target
    top_k top_p use_vllm value_model_path vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_max_model_length
    vllm_mode vllm_model_impl router_aux_loss_coef vllm_group_port vllm_server_base_url vllm_server_host
    vllm_server_port vllm_server_timeout vllm_tensor_parallel_size log_unique_prompts"""
_ADDED_TO_DISTILLATION = """
    epsilon epsilon_high mask_truncated_completions num_generations num_generations_eval num_iterations
    ref_model_mixup_alpha ref_model_sync_steps reward_coef reward_weights router_aux_loss_coef scale_rewards
    sync_ref_model vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
    vllm_importance_sampling_correction vllm_importance_sampling_mode"""
_ADDED = {
    DistillationConfig: (_ADDED_TO_ALL, _FROM_PPO, _ADDED_TO_DISTILLATION),
    GRPOConfig: (_ADDED_TO_ALL, _FROM_PPO),
    RLOOConfig: (_ADDED_TO_ALL, _FROM_PPO, _FROM_GRPO, "num_mini_batches"),
    PPOConfig: (_ADDED_TO_ALL, _FROM_GRPO, _ADDED_TO_PPO),
}


def added_options(owner: type) -> set[str]:
    """The options of this dataclass that only Covey has. One that a subclass declares again is the script's own."""
    for config, groups in _ADDED.items():
        if issubclass(owner, config):
            ours = config.__dataclass_fields__
            return {name for name in " ".join(groups).split() if owner.__dataclass_fields__[name] is ours[name]}
    return set()
