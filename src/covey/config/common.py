"""The options that all the algorithms share."""

import re
from dataclasses import dataclass
from types import NoneType
from typing import Any, ClassVar

from covey.compat.training_arguments import TrainingArgumentsSurface
from covey.config.fields import Options, option

Dictionary = str | dict | None  # text is JSON, from a flag, and is parsed when the config is made
POSITIVE = "(0, inf)"
COUNT = "[1, inf)"
SHARE = "[0, 1]"
NOT_NEGATIVE = "[0, inf)"
WHEN = ("no", "steps", "epoch")
OPTIMIZERS = (
    *("adamw_torch", "adamw_torch_fused", "sgd", "adafactor", "adagrad", "rmsprop"),
    *("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"),
    *("lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit"),
    *("ademamix", "ademamix_8bit", "paged_ademamix_8bit", "paged_ademamix_32bit"),
    *("rmsprop_bnb", "rmsprop_bnb_8bit", "rmsprop_bnb_32bit"),
)
SCHEDULES = (
    *("linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"),
    *("cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay"),
)
CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
LOG_LEVELS = ("passive", "detail", "debug", "info", "warning", "error", "critical")
UPLOADS = ("end", "every_save", "checkpoint", "all_checkpoints")
_NONE_IS_THE_DEFAULT = (  # released programs may pass None for these
    *("vllm_server_host", "vllm_server_port", "vllm_server_timeout", "vllm_group_port", "vllm_tensor_parallel_size"),
)
LENGTH_HELP = "The most tokens in a completion, with replies but not an agent's. None leaves it to the model's context."


@dataclass(kw_only=True)
class LengthAndBatch(Options):
    """Length and batch"""

    max_steps: int = option(-1, "Steps to train. If positive, it overrides the two below.", free=True)
    total_episodes: int | None = option(None, "Completions to train on, rounded up to rollouts.", COUNT, free=True)
    num_train_epochs: float = option(3.0, "Passes over the prompts.", POSITIVE, free=True)
    per_device_train_batch_size: int = option(8, "Completions per process and accumulation step.", COUNT, free=True)
    gradient_accumulation_steps: int = option(1, "Multiplies the completions in a step.", COUNT, free=True)
    prompts_per_step: int | None = option(None, "Sets a step's size directly, over all processes.", COUNT, free=True)
    max_tokens_per_microbatch: int | None = option(
        None, "Tokens in one forward pass. It sets the memory, and never changes the update.", COUNT, free=True
    )
    local_rollout_forward_batch_size: int | None = option(
        None, "The most rows decoded or scored at once. Decoding takes 64 by default, 256 on CUDA.", COUNT, free=True
    )
    max_cache_tokens: int | None = option(
        None, "The KV cache's budget. By default it follows the memory. It never changes the samples.", COUNT, free=True
    )
    seed: int = option(42, "Seeds the samples, the prompts' order and new weights.", "[0, 4294967295]")


@dataclass(kw_only=True)
class Prompts(Options):
    """Prompts"""

    prompt_column: str = option("prompt", "The column that holds the prompts.")
    as_chat: bool = option(False, "Wrap each plain prompt as a user's message.")
    system_prompt: str | None = option(None, "Put before each chat that has none. Implies as_chat.")
    chat_template_kwargs: Dictionary = option(None, "Passed to the chat template.")
    max_prompt_length: int | None = option(None, "Cut longer prompts' text from the left.", COUNT)
    overlong_prompts: str = option("error", "With skip, over-long prompts are left out.", ("error", "skip"))
    shuffle_dataset: bool = option(True, "Shuffle the prompts in each epoch.")
    data_seed: int | None = option(None, "Seeds the prompts' order, in place of seed.", NOT_NEGATIVE)


@dataclass(kw_only=True)
class Sampling(Options):
    """Sampling"""

    num_generations: int = option(8, "Completions per prompt.", COUNT)
    max_completion_length: int = option(512, LENGTH_HELP, COUNT, also=NoneType)
    temperature: float = option(1.0, "For sampling and every log-prob. For greedy text set top_k=1.", POSITIVE)
    top_p: float = option(1.0, "Draw from the likeliest tokens that hold this much probability.", "(0, 1]")
    top_k: int | None = option(0, "Draw from this many tokens; 0 is all.", "[-1, inf)")
    min_p: float | None = option(None, "Leave out tokens below this share of the likeliest one.", SHARE)
    repetition_penalty: float = option(1.0, "Above 1, tokens already in the row are drawn less.", POSITIVE)
    generation_kwargs: Dictionary = option(None, "A key that paged decoding lacks selects `generate`.")
    stop_token: str | None = option(None, "The token that ends a completion. `eos` means the tokenizer's.")
    stop_token_id: int | None = option(None, "The same, by id. By default every EOS id ends one.", NOT_NEGATIVE)
    dynamic_sampling: bool = option(False, "Replace groups whose rewards all tie with fresh prompts.")
    dynamic_sampling_max_factor: int = option(4, "Sample at most this many times a rollout's prompts.", COUNT)
    max_staleness: int = option(0, "The steps that sampling may run ahead, so as not to wait.", NOT_NEGATIVE)
    max_tool_calling_iterations: int | None = option(None, "The most replies in a completion.", NOT_NEGATIVE)
    max_turn_length: int | None = option(None, "A turn is ended at this many tokens, and the episode goes on.", COUNT)
    tool_timeout: float = option(
        60.0, "Seconds for a tool; if set, for an environment or agent too.", POSITIVE, free=True
    )


@dataclass(kw_only=True)
class Learning(Options):
    """Rewards and the update"""

    reward_weights: list[float] | None = option(None, "One per reward function.")
    score_by_group: bool | None = option(
        None,
        "Call reward functions on each group alone. By default per_completion's, and async ones if there are turns.",
        free=True,
    )
    reward_model_path: str | None = option(None, "A reward model, used when the trainer is given none.", free=True)
    non_eos_penalty: bool = option(False, "An unfinished completion scores penalty_reward_value.")
    penalty_reward_value: float = option(-1.0, "See non_eos_penalty.", "(-inf, inf)")
    missing_eos_penalty: float | None = option(None, "Taken off an unfinished completion's score.", NOT_NEGATIVE)
    mask_truncated_completions: bool = option(False, "Do not train on unfinished completions.")
    beta: float = option(0.0, "The weight of the KL from the reference. At 0 there is no reference.", NOT_NEGATIVE)
    epsilon: float = option(0.2, "The ratio is clipped at 1 - epsilon.", NOT_NEGATIVE)
    epsilon_high: float | None = option(
        None, "And at 1 + this, by default epsilon. Under cispo it is the cap itself, by default 5.", NOT_NEGATIVE
    )
    num_iterations: int = option(1, "Passes over each rollout.", COUNT)
    sync_ref_model: bool = option(False, "Move the reference toward the policy now and then.")
    ref_model_sync_steps: int = option(512, "Steps between those moves.", COUNT)
    ref_model_mixup_alpha: float = option(0.6, "The policy's share in such a move.", SHARE)
    router_aux_loss_coef: float | None = option(
        0.0, "The weight of a mixture of experts' balance loss. `None` takes its config's.", NOT_NEGATIVE
    )
    disable_dropout: bool = option(True, "No dropout of any kind in the policy or the critic.")


@dataclass(kw_only=True)
class Optimizer(Options):
    """Optimizer"""

    learning_rate: float = option(1e-6, "The peak learning rate.", NOT_NEGATIVE)
    optim: str = option("adamw_torch_fused", "Those after rmsprop need bitsandbytes.", OPTIMIZERS)
    adam_beta1: float = option(0.9, "Adam's decay for the gradient.", "[0, 1)")
    adam_beta2: float = option(0.999, "Adam's decay for its square.", "[0, 1)")
    adam_epsilon: float = option(1e-8, "Adam's epsilon.", POSITIVE)
    weight_decay: float = option(0.0, "On matrices, not on biases or norms.", NOT_NEGATIVE)
    max_grad_norm: float = option(1.0, "The gradient is clipped to this norm; 0 is off.", "[0, inf]")
    lr_scheduler_type: str = option("linear", "A schedule of transformers.", SCHEDULES)
    lr_scheduler_kwargs: Dictionary = option(None, "Passed to the schedule.")
    warmup_steps: float = option(0, "Steps of warm-up; below 1, a share of the run.", NOT_NEGATIVE)


@dataclass(kw_only=True)
class ModelAndDevice(Options):
    """Model and device"""

    sft_model_path: str | None = option(None, "Where the policy and the reference start.", free=True)
    model_init_kwargs: Dictionary = option(None, "For from_pretrained. dtype is float32 unless set.", free=True)
    processor_kwargs: Dictionary = option(None, "For the processor of a run with pictures, such as do_image_splitting.")
    hide_image_column: bool = option(False, "Give the image column to rewards alone, and not to the model.", free=True)
    trust_remote_code: bool = option(False, "Let models run code from their repository.", free=True)
    use_cpu: bool = option(False, "Leave any accelerator unused.", free=True)
    bf16: bool | None = option(
        None, "Compute in bf16. By default on CUDA only, as most CPUs are slow at it.", free=True
    )
    fp16: bool = option(False, "Compute in fp16, with loss scaling.", free=True)
    tf32: bool | None = option(None, "Allow TF32 products on CUDA.", free=True)
    gradient_checkpointing: bool | None = option(
        None, "Recompute activations. By default on CUDA, or if a vision tower trains.", free=True
    )
    gradient_checkpointing_kwargs: Dictionary = option(None, "For torch's non-reentrant checkpoint.", free=True)
    torch_compile: bool = option(False, "Compile the MLPs and norms of the training pass.", free=True)
    full_determinism: bool = option(False, "Let torch use deterministic kernels only.", free=True)


@dataclass(kw_only=True)
class ScalingOut(Options):
    """Several processes, and vLLM"""

    ddp_backend: str | None = option(None, "By default nccl on CUDA and gloo elsewhere.", ("nccl", "gloo"), free=True)
    ddp_timeout: int = option(1800, "Seconds that a process waits for the others.", COUNT, free=True)
    fsdp: str | None = option(None, "full_shard (or true) shards with FSDP2.", free=True, also=bool | list)
    deepspeed: str | dict | None = option(None, "zero2, zero3, or a DeepSpeed config or its file.", free=True)
    ds3_gather_for_generation: bool = option(True, "Sample from gathered weights if they fit.", free=True)
    use_vllm: bool = option(False, "Sample with vLLM.")
    vllm_mode: str = option("colocate", "colocate: in the training processes. server: from `vllm serve`.", free=True)
    vllm_server_base_url: str | None = option(None, "Such as http://node2:8000. It replaces the next two.", free=True)
    vllm_server_host: str = option("0.0.0.0", "The server's host; by default this machine.", free=True)
    vllm_server_port: int = option(8000, "Its port.", free=True)
    vllm_server_timeout: float = option(240.0, "Seconds to wait for it to start or to go on.", free=True)
    vllm_group_port: int = option(51216, "Where its workers meet the trainer, for NCCL.", free=True)
    vllm_tensor_parallel_size: int = option(1, "The processes that share one colocated engine.", COUNT, free=True)
    vllm_model_impl: str = option("vllm", "vLLM's model code, or transformers'.", ("vllm", "transformers"), free=True)
    vllm_gpu_memory_utilization: float = option(0.3, "vLLM's share of the device's memory.", "(0, 1]", free=True)
    vllm_max_model_length: int | None = option(None, "By default the run's longest row.", COUNT, free=True)
    vllm_enable_sleep_mode: bool = option(False, "Free vLLM's memory during the update.", free=True)
    vllm_engine_kwargs: Dictionary = option(None, "Passed to vllm.LLM.", free=True)
    vllm_importance_sampling_correction: bool | None = option(
        None, "Weight the loss by trainer over sampler probability. By default with vLLM only."
    )
    vllm_importance_sampling_mode: str = option("token_truncate", "How that weight is formed.", CORRECTIONS)
    vllm_importance_sampling_clip_max: float | None = option(3.0, "Its upper bound.", POSITIVE)
    vllm_importance_sampling_clip_min: float | None = option(None, "Its lower bound.", NOT_NEGATIVE)
    vllm_max_logprob_gap: float | None = option(
        None,
        "A larger mean gap to the trainer stops the run. By default 0.01 if both are fp32, else 0.2.",
        "(0, inf]",
        free=True,
    )


@dataclass(kw_only=True)
class Output(Options):
    """Logs, checkpoints and evaluation"""

    output_dir: str = option("trainer_output", "The run folder.", free=True)
    overwrite_output_dir: bool = option(False, "Move even an unfinished run in it to previous-N/.", free=True)
    run_name: str | None = option(None, "For trackers and reports.", free=True)
    project: str = option("covey", "For trackers that take a project's name.", free=True)
    report_to: list[str] | str | None = option("none", "Trackers, such as tensorboard or wandb.", free=True)
    disable_tqdm: bool | None = option(None, "No progress bars.", free=True)
    log_level: str = option("passive", "Of Covey's messages and of transformers'.", LOG_LEVELS, free=True)
    logging_dir: str | None = option(None, "TensorBoard's folder; by default in output_dir.", free=True)
    logging_strategy: str = option("steps", "When to log.", WHEN, free=True)
    logging_steps: float = option(10, "Steps between logs; below 1, a share of the run.", POSITIVE, free=True)
    logging_first_step: bool = option(False, "Log the first step too.", free=True)
    log_completions: bool = option(False, "A table of completions at each log, in trackers too.", free=True)
    num_completions_to_print: int | None = option(None, "Rows of it to print; 8 by default.", NOT_NEGATIVE, free=True)
    log_unique_prompts: bool = option(False, "The trackers' table has one row for each prompt.", free=True)
    num_sample_generations: int = option(0, "Times in a run that generate_completions runs.", NOT_NEGATIVE, free=True)
    save_strategy: str = option("steps", "When to save a checkpoint.", (*WHEN, "best"), free=True)
    save_steps: float = option(500, "Steps between checkpoints; below 1, a share; 0, none.", NOT_NEGATIVE, free=True)
    save_total_limit: int | None = option(None, "Checkpoints to keep, beside the best.", NOT_NEGATIVE, free=True)
    save_only_model: bool = option(False, "Checkpoints leave out the optimizer, so they cannot resume.", free=True)
    resume_from_checkpoint: str | None = option(None, "A checkpoint, or true for the latest.", free=True, also=bool)
    ignore_data_skip: bool = option(False, "A resume starts train_dataset afresh, so it may be another.", free=True)
    restore_callback_states_from_checkpoint: bool = option(
        False, "A resume restores callbacks' `args` too. Their `attributes` it always does.", free=True
    )
    eval_strategy: str = option("no", "When to evaluate.", WHEN, free=True)
    eval_steps: float | None = option(None, "Steps between evaluations; logging_steps by default.", POSITIVE, free=True)
    eval_delay: float = option(0, "Steps or epochs before the first evaluation.", NOT_NEGATIVE, free=True)
    eval_on_start: bool = option(False, "Evaluate before training.", free=True)
    num_generations_eval: int | None = option(None, "In evaluation, in place of num_generations.", COUNT, free=True)
    per_device_eval_batch_size: int | None = option(None, "Rows decoded at once in evaluation.", COUNT, free=True)
    pass_threshold: float = option(1.0, "The reward that counts as a pass for pass@k.", free=True)
    metric_for_best_model: str | None = option(None, "Keep the checkpoint that is best by this metric.", free=True)
    greater_is_better: bool | None = option(
        None, "Its direction; true but for a loss or a teacher's divergence.", free=True
    )
    load_best_model_at_end: bool = option(False, "End with the best checkpoint's weights.", free=True)
    push_to_hub: bool = option(False, "Upload the final model.", free=True)
    hub_strategy: str = option("end", "Whether it also uploads at each checkpoint, and what.", UPLOADS, free=True)
    hub_model_id: str | None = option(None, "By default the run folder's name.", free=True)
    hub_private_repo: bool | None = option(None, "Whether a new repository is private.", free=True)
    hub_revision: str | None = option(None, "The branch to upload to.", free=True)
    hub_token: str | None = option(None, "By default the one you are logged in with.", free=True)

    _has_teacher: ClassVar[bool] = False

    @property
    def _learns_from_rewards(self) -> bool:
        """If not, there need be none, and any that there are only get logged."""
        return True


SECTIONS = (LengthAndBatch, Prompts, Sampling, Learning, Optimizer, ModelAndDevice, ScalingOut, Output)


@dataclass(kw_only=True)
class TrainerConfig(
    Output, ScalingOut, ModelAndDevice, Optimizer, Learning, Sampling, Prompts, LengthAndBatch, TrainingArgumentsSurface
):
    """Every section at once. Each algorithm's config adds its own options."""

    @property
    def _kl_weight(self) -> float:
        """Of the KL from the reference. At 0 there is no reference."""
        return self.beta

    def _check(self) -> None:
        self.output_dir = self.output_dir or "trainer_output"
        for name in _NONE_IS_THE_DEFAULT:
            value = getattr(self, name)
            default = getattr(ScalingOut, name)
            if value is None:
                setattr(self, name, default)
            elif isinstance(value, str) and not isinstance(default, str) and re.fullmatch(r"\d+(\.\d*)?", value):
                setattr(self, name, float(value))  # as from an environment variable
        super()._check()

    def _conflicts(self) -> list[str]:
        wants_best = self.metric_for_best_model or self.load_best_model_at_end or self.save_strategy == "best"
        rules = {
            "set stop_token or stop_token_id, not both": self.stop_token is not None and self.stop_token_id is not None,
            "set bf16 or fp16, not both": self.bf16 and self.fp16,
            "set fsdp or deepspeed, not both": self.fsdp and self.deepspeed,
            "set non_eos_penalty or missing_eos_penalty, not both": self.non_eos_penalty and self.missing_eos_penalty,
            "max_steps is 0, which would train nothing": self.max_steps == 0,
            "sync_ref_model needs a reference, so set beta above 0": self.sync_ref_model and not self.beta,
            "dynamic_sampling needs num_generations of 2 or more": self.dynamic_sampling and self.num_generations < 2,
            "the best checkpoint is found by evaluating, so set eval_strategy": wants_best
            and self.eval_strategy == "no",
            "dr_grpo divides by max_completion_length, so set that": self.max_completion_length is None
            and getattr(self, "loss_type", None) == "dr_grpo",
            "reward_weights must be finite numbers": not all(map(_is_number, self.reward_weights or ())),
        }
        rules |= self._vllm_rules() if self.use_vllm else {}
        return [rule for rule, broken in rules.items() if broken]

    def _vllm_rules(self) -> dict[str, Any]:
        has_server = self.vllm_mode == "server"
        url = self.vllm_server_base_url if has_server else None
        ports = ("vllm_group_port",) if url else ("vllm_group_port", "vllm_server_port")
        engine = self.vllm_engine_kwargs if isinstance(self.vllm_engine_kwargs, dict) else {}
        size = self.vllm_tensor_parallel_size
        return {
            "vllm_mode must be colocate or server": self.vllm_mode not in ("colocate", "server"),
            **{f"{name} must lie in [1, 65535]": has_server and not 0 < getattr(self, name) < 65536 for name in ports},
            "vllm_server_timeout must be above 0 and finite": has_server
            and not 0 < self.vllm_server_timeout < float("inf"),
            "vllm_server_base_url must start with http:// or https://": url and not re.match(r"https?://[^/]", url),
            "vllm_server_base_url is saved with the run, so it cannot hold a password: use VLLM_API_KEY": (
                url and "@" in url
            ),
            "set vllm_tensor_parallel_size, not tensor_parallel_size in vllm_engine_kwargs": (
                engine.get("tensor_parallel_size", size) != size
            ),
        }


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < float("inf")
