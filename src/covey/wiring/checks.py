"""A trainer's arguments, held against its config."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch

from covey.algorithms.base import Algorithm
from covey.arguments import Arguments
from covey.config.algorithms import DistillationConfig, GRPOConfig, PPOConfig, RLOOConfig
from covey.config.common import TrainerConfig
from covey.config.fields import edited, refuse_stray_options, snapshot
from covey.console import log
from covey.errors import UsageError
from covey.generate import options as sampling
from covey.models.loading import is_name
from covey.models.teachers import has_head, shares_layers
from covey.rollout.reward_model import RewardModel, is_reward_model
from covey.trace import LONE, teacher_name
from covey.wiring.agents import own_reward_names
from covey.wiring.vllm import tell_of_unused_options

# A script may well keep a value of its own under a plain word, such as `target`.
# Nor are distillation's names here: a script for GRPO may have a teacher of its own making.
_CONFIGS = (GRPOConfig, RLOOConfig, PPOConfig)
_ANY_ALGORITHMS = {field.name for config in _CONFIGS for field in dataclasses.fields(config) if "_" in field.name}


def checked_config(config: TrainerConfig, before: TrainerConfig | None = None) -> TrainerConfig:
    """A copy of it as it is now. before: such a copy from the last time, which serves again if nothing has changed."""
    refuse_stray_options(config, _ANY_ALGORITHMS)
    if before is not None and not edited(before, config):
        return before
    config._check()
    assigned = snapshot(config)
    sampling.apply_generation_kwargs(config)
    config._check()
    if before and (lost := set(edited(before, assigned)) & set(edited(assigned, config))):
        raise UsageError(f"{', '.join(sorted(lost))} was assigned, but generation_kwargs sets it. Change it there.")
    return snapshot(config)


def in_use(config: TrainerConfig, context: int | None) -> TrainerConfig:
    """A copy in which what was left to the model has been filled in."""
    args = snapshot(config)
    if args.max_completion_length is None:
        if context is None:
            raise UsageError("max_completion_length is None, but the model states no context length. Set it.")
        args.max_completion_length = context - 1
    return args


def with_a_tokenizer_each(given: Arguments, changed: Collection[str]) -> Arguments:
    """After an edit. A reward model that is loaded has its tokenizer, so it is loaded again only to get another."""
    if "reward_tokenizers" not in changed:
        return dataclasses.replace(given, reward_tokenizers=[None] * len(given.rewards))
    pairs = zip(given.rewards, given.reward_tokenizers, strict=False)
    if any(isinstance(source, RewardModel) and source.processing_class is not own for source, own in pairs):
        raise UsageError("A reward model that is loaded keeps its tokenizer. Pass reward_processing_classes at first.")
    return given


def tell_of_unused(args: TrainerConfig, given: Arguments) -> None:
    if args.use_vllm or given.train_dataset is not None:  # a baseline has its trainer's options, and no vLLM
        tell_of_unused_options(args)
    if given.ref_model is not None and not args.beta:
        log.warning("ref_model is not used, as beta (kl_coef) is 0. Raise that, or leave ref_model out.")
    if given.rewards and not args._learns_from_rewards:
        say = log.warning if args.num_generations > 1 else log.info
        say("The rewards are only logged, as reward_coef is 0.")
    if _named_teacher(args) not in (None, given.teacher_model):
        log.warning("teacher_model_name_or_path is not used, as the trainer was given another teacher_model.")
    if given.optimizer is not None:
        first = given.optimizer.param_groups[0]
        default = type(args).__dataclass_fields__["learning_rate"].default
        if args.learning_rate not in (default, rate := first.get("initial_lr", first["lr"])):
            log.warning(f"learning_rate is not used, as the optimizer that you passed has its own, {rate}.")


def _named_teacher(args: TrainerConfig) -> Any:
    return args.teacher_model_name_or_path if isinstance(args, DistillationConfig) else None


def completed(args: TrainerConfig, given: Arguments) -> Arguments:
    """With the models that the config names."""
    model = given.model
    if is_name(model) and args.sft_model_path not in (None, str(model)):
        log.info(f"The policy and the reference start from sft_model_path, {args.sft_model_path}, not from {model}.")
    if model is None or is_name(model):
        model = args.sft_model_path or model
    rewards = given.rewards
    if args.reward_model_path and not any(isinstance(x, RewardModel) or is_reward_model(x) for x in rewards):
        rewards = [*rewards, args.reward_model_path]
    tokenizers = given.reward_tokenizers or [None]
    if len(tokenizers) == 1:  # one serves every reward model
        tokenizers = tokenizers * len(rewards)
    value_model = getattr(args, "value_model_path", None) if given.value_model is None else given.value_model
    teacher = _named_teacher(args) if given.teacher_model is None else given.teacher_model
    return dataclasses.replace(
        given,
        model=model,
        rewards=rewards,
        reward_tokenizers=tokenizers,
        value_model=value_model,
        teacher_model=teacher,
    )


def check(args: TrainerConfig, algorithm: type[Algorithm[Any]], given: Arguments, is_built: bool = False) -> None:
    rewards = len(given.rewards)
    only_in_generate = ", ".join(sampling.only_in_generate(args))
    rules = {
        "Name a model, or set sft_model_path.": given.model is None,
        "Each reward must be a function, a model or a model's name.": not all(
            is_name(source) or callable(source) or isinstance(source, RewardModel) for source in given.rewards
        ),
        f"There are {rewards} rewards, so reward_weights must have {rewards} entries.": (
            args.reward_weights is not None and len(args.reward_weights) != rewards
        ),
        "reward_processing_classes must have one entry per reward.": len(given.reward_tokenizers) != rewards,
        "Pass one of tools, environment, agent and rollout_func, not several. environment_factory counts as tools.": (
            sum(map(bool, (given.tools or given.factories, given.environment, given.agent, given.rollout_func))) > 1
        ),
        "tools must be a list of functions, each with a __name__.": not isinstance(given.tools or [], Collection)
        or not all(callable(tool) and hasattr(tool, "__name__") for tool in given.tools or ()),
        "environment_factory must be a class, a function that makes one, or a dict of them by name.": (
            given.environment_factory is not None and not _is_one_factory_or_a_dict(given.factories)
        ),
        "max_turn_length needs tools, an environment or an agent. For one turn, set max_completion_length.": (
            args.max_turn_length and not given.has_turns
        ),
        "environment must be a class, or a function that makes one.": (
            given.environment and not callable(given.environment)
        ),
        "agent must be a function.": given.agent is not None and not callable(given.agent),
        "rollout_func does the sampling, so use_vllm would do nothing.": given.rollout_func and args.use_vllm,
        f"generation_kwargs: {only_in_generate} needs `generate`, so it cannot go with use_vllm.": (
            only_in_generate and args.use_vllm
        ),
        "eval_strategy and eval_on_start need an eval_dataset.": (
            given.eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start)
        ),
        "quantization_config needs the model by name.": given.quantization_config and not is_name(given.model),
        "ReduceLROnPlateau needs a metric. Lower args.learning_rate in a callback's on_evaluate.": (
            isinstance(given.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        ),
        "A scheduler needs its optimizer: pass optimizers=(optimizer, scheduler).": (
            given.scheduler is not None and given.optimizer is None and not is_built
        ),
    }
    if algorithm.has_teacher:
        rules |= _rules_for_teachers(args, given)
    if broken := [rule for rule, is_broken in rules.items() if is_broken]:
        raise UsageError(" ".join(broken))
    has_prompts = given.train_dataset is not None or None in given.factories
    needs_a_reward = has_prompts and args._learns_from_rewards
    if not own_reward_names(given) and not rewards and needs_a_reward:  # last, as it calls the factories
        or_a_method = ", or give the environment a get_reward()" if given.factories else ""
        raise UsageError(f"There is no reward. Pass reward_funcs or reward_model{or_a_method}.")


def _rules_for_teachers(args: TrainerConfig, given: Arguments) -> dict[str, Any]:
    teachers = given.teachers
    loaded = [each for each in teachers.values() if isinstance(each, torch.nn.Module)]
    are_models = all(is_name(each) or isinstance(each, torch.nn.Module) for each in teachers.values())
    is_adapted_in_place = given.peft_config is not None and isinstance(given.model, torch.nn.Module)
    names = set(map(teacher_name, teachers))
    return {
        "Pass teacher_model, or set teacher_model_name_or_path.": not teachers,
        "teacher_model must be a model, a model's name, or a dict of those by teacher_id.": not are_models,
        "A teacher must be a language model with its head, but this one has no output embeddings.": (
            not all(map(has_head, loaded))
        ),
        "The student and a teacher share layers, which peft_config would change for both. Pass a copy.": (
            is_adapted_in_place and any(shares_layers(given.model, each) for each in loaded)
        ),
        "Each teacher in a dict needs an id of its own, which is not None or empty.": (
            isinstance(given.teacher_model, Mapping) and (len(names) < len(teachers) or LONE in names)
        ),
        "A dict of teachers needs a dataset, whose teacher_id column picks among them.": (
            given.choices and given.train_dataset is None and None in given.factories
        ),
        "Distillation has no reference, so it takes no ref_model.": given.ref_model is not None,
        "advantage_estimator and objective make the rewards' term of the loss, so set reward_coef above 0.": (
            (given.advantage_estimator or given.objective) and not args._learns_from_rewards
        ),
    }


def _is_one_factory_or_a_dict(factories: dict[Any, Any]) -> bool:
    has_names = len(factories) == 1 or (len(factories) > 1 and None not in factories)
    return has_names and all(map(callable, factories.values()))
