"""Methods and attributes of TRL's trainers that Covey never uses. To override or to assign one is an error."""

import inspect
from typing import Any

from covey.config.spellings import unsupported
from covey.console import warn_once
from covey.errors import UsageError

_INSTEAD = {
    "pass objective= for a loss of your own, or call sample() and update() in a loop": """
        compute_loss _compute_loss compute_liger_loss compute_loss_func training_step get_gamma_weights
        _get_per_token_logps _get_per_token_logps_and_entropies _get_last_hidden_state get_high_entropy_mask
        get_off_policy_mask _get_num_items_in_batch loss_is_scaled_for_ga""",
    "pass rollout_func= or advantage_estimator=, or override sample()": """
        _generate_and_score_completions _generate _generate_single_turn _tokenize_prompts _prepare_inputs
        _prepare_input _move_model_to_vllm vllm_generation""",
    "pass tools=, environment= or environment_factory=": "_tool_call_loop _get_tool_suffix_ids",
    "pass reward_funcs=, which can call log_metric and log_extra, or override score()": """
        _calculate_rewards _log_metric _log_completion_extra compute_metrics preprocess_logits_for_metrics""",
    "pass optimizers=(optimizer, scheduler), or set the config's optim and lr_scheduler_type": """
        create_optimizer create_optimizer_and_scheduler create_scheduler get_optimizer_cls_and_kwargs
        optimizer_cls_and_kwargs get_decay_parameter_names _get_learning_rate""",
    "set max_grad_norm, or use a callback's on_pre_optimizer_step": """
        _clip_grad_norm _get_grad_norm _has_mixed_mesh_grads _mixed_mesh_grad_norm""",
    "order train_dataset yourself with shuffle_dataset=False, or give prompts to sample()": """
        get_train_dataloader _get_train_sampler _get_dataloader get_resumed_dataloader get_batch_samples data_collator
        _get_collator_with_removed_columns _remove_unused_columns _set_signature_columns_if_needed num_examples""",
    "pass eval_dataset=, or override evaluate()": """
        get_eval_dataloader _get_eval_sampler evaluation_loop prediction_step _evaluate _determine_best_metric""",
    "use a callback's on_save, and ExportableState for what a resume should bring back": """
        _save _save_checkpoint _save_optimizer_and_scheduler _save_rng_state _save_scaler _get_output_dir
        _load_from_checkpoint _load_best_model _load_callback_state _load_optimizer_and_scheduler _load_rng_state
        _load_scaler _issue_warnings_after_load _push_from_checkpoint _finish_current_push init_hf_repo""",
    "use a callback, or write the loop inside open_run()": """
        _inner_training_loop _run_epoch _maybe_log_save_evaluate _init_training_state _prepare_for_training
        _finalize_training set_initial_training_values get_total_train_batch_size _update_auto_batch_size
        floating_point_ops store_flos _track_num_input_tokens _validate_args
        _hp_search_setup _report_to_hp_search _tune_save_checkpoint""",
    "prepare the model before the trainer is built, and set bf16, fsdp or deepspeed in the config": """
        _wrap_model call_model_init model_init _move_model_to_device create_accelerator_and_postprocess
        _build_accelerator_args autocast_smart_context_manager compute_loss_context_manager
        _defer_fsdp_gradient_reduction _sync_replicated_trainable_parameters _prepare_context_parallel_inputs
        get_cp_size get_sp_size get_tp_size""",
}
NEVER_USED = {name: advice for advice, names in _INSTEAD.items() for name in names.split()}
# A subclass may well have thought of these by itself, for a loop by hand.
_PLAIN_WORDS = {"training_step", "num_examples", "_generate", "_save", "_save_checkpoint", "_evaluate", "_run_epoch"}
_said: set[str] = set()


def refuse_overrides(trainer: Any) -> None:
    members: dict[str, Any] = {}
    for owner in (*type(trainer).__mro__[::-1], trainer):
        members |= vars(owner)
    found = {name for name in members.keys() & NEVER_USED.keys() if members[name] is not None}
    title = type(trainer).__name__
    for name in [name for name in found & _PLAIN_WORDS if _is_called_by_the_subclass(name, members)]:
        warn_once(_said, f"{title}.{name}", f"Only {title}'s own methods call its {name}. Covey never does.")
        found.remove(name)
    problems = [f"In place of {name}: {NEVER_USED[name]}." for name in sorted(found)]
    if problems := problems + [f"{problem}." for problem in unsupported(vars(trainer))]:
        raise UsageError(f"{title} sets what Covey never uses, so it would be ignored. {' '.join(problems)}")


def _is_called_by_the_subclass(name: str, members: dict[str, Any]) -> bool:
    """And does not hand on to a base class's, which would show it to be an override."""
    codes = {each: member.__code__ for each, member in members.items() if inspect.isfunction(member)}
    callers = [each for each, code in codes.items() if name in code.co_names]
    is_override = any("super" in codes[each].co_names for each in callers)
    return name in codes and bool(callers) and not is_override and NEVER_USED.keys().isdisjoint(callers)
