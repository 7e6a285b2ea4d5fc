"""The attributes that TRL's trainers have. They are plain ones, and what a script assigns to them is read back."""

import copy
from collections.abc import Mapping, Sized
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from covey.arguments import Arguments, listed
from covey.config.common import TrainerConfig
from covey.digests import Identity
from covey.errors import UsageError
from covey.models.processors import is_processor
from covey.rollout.reward_model import RewardModel
from covey.run.run import Run

_SAME_NAME = """
    beta temperature top_p top_k min_p repetition_penalty max_completion_length max_prompt_length generation_kwargs
    num_generations num_generations_eval num_iterations epsilon_high loss_type scale_rewards importance_sampling_level
    multi_objective_aggregation mask_truncated_completions top_entropy_quantile entropy_coef normalize_advantages
    reward_clip_range reward_weights shuffle_dataset chat_template_kwargs max_tool_calling_iterations log_completions
    log_unique_prompts num_completions_to_print hub_model_id use_vllm vllm_mode vllm_importance_sampling_correction
    vllm_importance_sampling_mode vllm_importance_sampling_clip_min vllm_importance_sampling_clip_max
    router_aux_loss_coef reward_coef
    """.split()  # noqa: SIM905
_OPTIONS = {name: name for name in _SAME_NAME} | {"epsilon_low": "epsilon"}
_ARGUMENTS = {name: name for name in ("train_dataset", "eval_dataset", "tools", "environment", "rollout_func")}
_ARGUMENTS |= {name: name for name in ("environment_factory", "agent", "advantage_estimator", "objective", "optimizer")}
_ARGUMENTS |= {"lr_scheduler": "scheduler", "processing_class": "tokenizer", "tokenizer": "tokenizer"}
_ARGUMENTS |= {"reward_funcs": "rewards", "reward_processing_classes": "reward_tokenizers"}
_IN_GENERATION_CONFIG = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_IN_GENERATION_CONFIG["max_new_tokens"] = "max_completion_length"
_OFF = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}  # what None means there
_ALWAYS_SET = ("state", "model", "processing_class", "train_dataset", "eval_dataset", "num_generations")
_FIXED = {
    **dict.fromkeys(("model", "model_wrapped"), "Build a new trainer on that model, with any peft_config"),
    **dict.fromkeys(
        ("ref_model", "value_model", "teacher_model", "teacher_models"), "Pass it when the trainer is built"
    ),
    "state": "Set its fields, or resume from a checkpoint",
    "callback_handler": "Use add_callback and remove_callback",
    "reward_func_names": "Set each function's __name__",
    "environment_factories": "Assign environment_factory",
    "aux_loss_enabled": "Set router_aux_loss_coef",
    "eos_token_ids": "Set stop_token_id, or eos_token_id in generation_kwargs",
}


class Attributes:
    """Shows a run on its trainer, and finds what has been assigned or edited there since."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.subclasses_own = set(dir(trainer)) - set(_ALWAYS_SET)  # left as they are, though later edits count
        self._shown: dict[str, Any] = {}
        self._marks: dict[str, Any] = {}
        self._was_edited = False

    @property
    def values(self) -> dict[str, Any]:
        return vars(self._trainer)

    def show(self, run: Run, config: TrainerConfig, given: Arguments) -> None:
        values = {name: getattr(config, option) for name, option in _OPTIONS.items() if hasattr(config, option)}
        if not run.algorithm.has_teacher:  # then any such option is a subclass's own
            values.pop("reward_coef", None)
        values |= {name: getattr(given, argument) for name, argument in _ARGUMENTS.items()}
        values |= _from_the_run(run, config, given)
        if teachers := run.measurer.teachers:
            models = {teacher.key: teacher.network.policy.model for teacher in teachers.by_name.values()}
            values |= {"teacher_models": models, "teacher_model": models.get(None)}
        self.values.update({name: value for name, value in values.items() if name not in self.subclasses_own})
        self._shown = {name: self.values[name] for name in values if name in self.values}
        self._marks = {name: _mark(name, value) for name, value in self._shown.items()}
        self._was_edited = False

    def are_stale(self, run: Run) -> bool:
        """Whether to show them again though no option has changed: for a new schedule, or an edit that did nothing."""
        return self._was_edited or self._shown.get("lr_scheduler") is not run.schedule.scheduler

    def take_edits(self, run: Run, config: TrainerConfig) -> dict[str, Any]:
        """Sets the options that were assigned on the config, and returns the other arguments that were."""
        replaced = {}
        for name, mark in self._marks.items():
            value = self.values.get(name, self._shown[name])
            if _mark(name, value) == mark:
                continue
            self._was_edited = True
            if name in _FIXED:
                raise UsageError(f"trainer.{name} was changed, which a run cannot follow. {_FIXED[name]}.")
            if name == "generation_config":
                _set_generation_options(config, before=mark, after=vars(value))
            elif name in _OPTIONS:
                setattr(config, _OPTIONS[name], value.tolist() if hasattr(value, "tolist") else value)
            else:
                replaced[_ARGUMENTS[name]] = value
        if "rewards" in replaced:
            loaded = {id(x.model): x for x in run.scorer.sources.values() if isinstance(x, RewardModel)}
            replaced["rewards"] = [loaded.get(id(source), source) for source in listed(replaced["rewards"])]
        if "reward_tokenizers" in replaced:
            replaced["reward_tokenizers"] = listed(replaced["reward_tokenizers"])
        return replaced


def _from_the_run(run: Run, config: TrainerConfig, given: Arguments) -> dict[str, Any]:
    network = run.engine.network
    sources = run.scorer.sources
    return {
        "state": run.state,
        "model": network.policy.model,
        "model_wrapped": network.policy.model,
        "ref_model": run.reference and run.reference.network.policy.model,
        "value_model": network.critic and network.critic.model,
        "optimizer": run.engine.optimizer,
        "lr_scheduler": run.schedule.scheduler,
        "callback_handler": run.callbacks.handler,
        "tools": list(given.tools or ()),
        "environment_factories": given.factories or None,
        "reward_funcs": [source.model if isinstance(source, RewardModel) else source for source in sources.values()],
        "reward_processing_classes": [
            x.processing_class if isinstance(x, RewardModel) else None for x in sources.values()
        ],
        "reward_func_names": list(sources),
        "reward_weights": torch.tensor(config.reward_weights or [1.0] * len(sources), dtype=torch.float64),
        "num_generations_eval": config.num_generations_eval or config.num_generations,
        "epsilon_high": run.algorithm.objective.high,
        "router_aux_loss_coef": run.learner.balance.coefficient,
        "aux_loss_enabled": bool(run.learner.balance.coefficient),
        "eos_token_ids": list(run.sampler.stop_ids),
        "generation_config": _generation_config(run, config),
    }


def _generation_config(run: Run, config: TrainerConfig) -> GenerationConfig:
    """With which `trainer.model.generate` draws as the run does. Neutral values keep the model's own from applying."""
    options = {key: getattr(config, option) for key, option in _IN_GENERATION_CONFIG.items()}
    options |= {"max_new_tokens": run.sampler.max_tokens, "top_k": max(config.top_k or 0, 0)}
    neutral = {"num_beams": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0, "typical_p": 1.0}
    tokens = {"eos_token_id": list(run.sampler.stop_ids) or None, "pad_token_id": run.tokenizer.pad_token_id}
    given: dict[str, Any] = dict(config.generation_kwargs or {})  # type: ignore[arg-type]
    return GenerationConfig(**neutral | given | options | tokens | {"do_sample": True, "min_p": config.min_p or 0.0})


def _set_generation_options(config: TrainerConfig, before: dict[str, Any], after: dict[str, Any]) -> None:
    given: dict[str, Any] = dict(config.generation_kwargs or {})  # type: ignore[arg-type]
    for key, value in after.items():
        if value == before.get(key) or key.startswith("_"):
            continue
        if key in _IN_GENERATION_CONFIG:
            setattr(config, _IN_GENERATION_CONFIG[key], _OFF.get(key) if value is None else value)
        if key in given or key not in _IN_GENERATION_CONFIG:
            config.generation_kwargs = given = given | {key: value}


def _mark(name: str, value: Any) -> Any:
    """What differs once the value is replaced, or edited in the ways that scripts do."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, GenerationConfig):
        return copy.deepcopy(vars(value))
    if isinstance(value, PreTrainedTokenizerBase):
        return Identity(value), value.chat_template, value.eos_token
    if is_processor(value):
        return Identity(value), value.chat_template, _mark(name, value.tokenizer)
    if name.endswith("dataset"):
        is_listed = isinstance(value, Sized) and hasattr(value, "__getitem__") and not hasattr(value, "set_epoch")
        return Identity(value), len(value) if is_listed else None
    if name.startswith(("environment_factor", "teacher_model")) and isinstance(value, Mapping):
        return {key: Identity(item) for key, item in value.items()}
    if isinstance(value, list | tuple | torch.Tensor):
        return [_mark(name, item) for item in (value.tolist() if isinstance(value, torch.Tensor) else value)]
    return Identity(value)
