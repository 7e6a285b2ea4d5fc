"""TRL's module paths with the names that Covey has there, and what to write for those that it lacks."""

from covey.compat.packages import PACKAGES

_TEMPLATES = "SIMPLE_CHAT_TEMPLATE SIMPLE_QUERY_CHAT_TEMPLATE"
_SCRIPTS = "DatasetMixtureConfig ScriptArguments TrlParser get_dataset init_zero_verbose"
_MODEL_OPTIONS = "get_kbit_device_map get_peft_config get_quantization_config"
PATHS = {
    "chat_template_utils": "clone_chat_template _SUPPORTS_RESPONSE_TEMPLATE",
    "data_utils": """
        apply_chat_template extract_prompt is_conversational is_conversational_from_value maybe_apply_chat_template
        maybe_convert_to_chatml maybe_extract_prompt prepare_multimodal_messages""",
    "experimental": "",
    "experimental.distillation": "DistillationConfig DistillationTrainer",
    "experimental.ppo": "PPOConfig PPOTrainer",
    "experimental.utils": f"create_reference_model {_TEMPLATES}",
    "extras": "",
    "extras.profiling": "profiling_context profiling_decorator",
    "import_utils": " ".join(f"is_{package}_available" for package in PACKAGES),
    "models": "clone_chat_template create_reference_model",
    "scripts": _SCRIPTS,
    "scripts.utils": f"DatasetConfig {_SCRIPTS}",
    "trainer": f"ModelConfig {_MODEL_OPTIONS}",
    "trainer.distillation_config": "DistillationConfig",
    "trainer.distillation_trainer": "DistillationConfig DistillationTrainer",
    "trainer.grpo_config": "GRPOConfig",
    "trainer.grpo_trainer": "GRPOConfig GRPOTrainer RewardFunc",
    "trainer.model_config": "ModelConfig",
    "trainer.ppo_config": "PPOConfig",
    "trainer.ppo_trainer": "PPOConfig PPOTrainer",
    "trainer.rloo_config": "RLOOConfig",
    "trainer.rloo_trainer": "RLOOConfig RLOOTrainer RewardFunc",
    "trainer.utils": f"{_MODEL_OPTIONS} {_TEMPLATES}",
}

_OFFLINE = "It trains only on its own samples. Keep importing this from trl, which can be installed beside it."
_TOOLS = "Pass `tools` to the trainer, which reads the calls with the model's own chat template."
_INSTEAD = {
    "SFTConfig SFTTrainer DPOConfig DPOTrainer KTOConfig KTOTrainer RewardConfig RewardTrainer": _OFFLINE,
    "GKDConfig GKDTrainer": "Use DistillationConfig and DistillationTrainer, which are GKD with lmbda=1.",
    "BEMACallback pack_dataset unpair_preference_dataset maybe_unpair_preference_dataset": _OFFLINE,
    "AsyncGRPOConfig AsyncGRPOTrainer": "Use GRPOConfig and GRPOTrainer, which take async rewards and tools.",
    "AutoModelForCausalLMWithValueHead": "Give PPOTrainer a plain causal model: it adds the value head itself.",
    "LogCompletionsCallback WeaveCallback": "Set log_completions=True, or call trainer.generate_completions().",
    "RichProgressCallback": "Leave it out: the trainer has a progress bar of its own.",
    "SyncRefModelCallback": "Set sync_ref_model=True, with ref_model_sync_steps and ref_model_mixup_alpha.",
    "add_response_schema get_training_chat_template parse_response supports_tool_calling": _TOOLS,
    "setup_chat_format": "Use clone_chat_template.",
    "set_seed": "Import it from transformers.",
    "unwrap_model_for_generation": "trainer.model is never wrapped: call its generate, or trainer.sample.",
    "prepare_deepspeed prepare_fsdp": "Set deepspeed or fsdp in the config: the trainer places every model.",
    "pad": "Use torch.nn.utils.rnn.pad_sequence.",
    "selective_log_softmax entropy_from_logits": "Pass the trainer an `objective`, which is given the log-probs.",
}
LACKING = {name: instead for names, instead in _INSTEAD.items() for name in names.split()}
OTHERWISE = "docs/coming-from-trl.md says what to write in place of TRL's internals."
