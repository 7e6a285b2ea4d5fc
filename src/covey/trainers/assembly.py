"""Wiring: from what a trainer is given to a loop. Whatever can be checked before the model loads, is."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from covey.algorithms.base import Algorithm
from covey.config.common import TrainerConfig
from covey.config.plan import Plan
from covey.console import log
from covey.data.encoding import PromptEncoder
from covey.data.rows import open_rows
from covey.data.stream import PromptStream
from covey.distributed.choosing import choose_engine, launcher_flag
from covey.distributed.world import World
from covey.errors import UsageError
from covey.learning.correction import Correction
from covey.learning.learner import Learner, Limits
from covey.learning.optimizers import make_optimizer
from covey.learning.preparing import Preparer
from covey.learning.reference import Reference
from covey.loop import Loop
from covey.models.loading import Loader, context_of, fingerprint, is_name, name_of
from covey.models.network import Network, layers_of
from covey.models.probe import choose_paths
from covey.sampling.source import Source
from covey.scoring.model import RewardModel
from covey.scoring.rewards import RewardRule
from covey.scoring.scorer import ENVIRONMENT, Scorer, distinct_names
from covey.trainers import networks, samplers


@dataclass
class Given:
    """A trainer's arguments."""

    model: Any
    rewards: list[Any]
    reward_tokenizers: list[Any]
    train_dataset: Any
    eval_dataset: Any
    tokenizer: Any
    ref_model: Any = None
    value_model: Any = None
    peft_config: Any = None
    quantization_config: Any = None
    optimizer: Any = None
    tools: list[Callable[..., Any]] | None = None
    environment: Any = None
    rollout_func: Any = None

    def check(self, args: TrainerConfig) -> None:
        rewards, turns = len(self.rewards), [self.tools, self.environment, self.rollout_func]
        rules = {
            "Name a model, or set sft_model_path.": self.model is None,
            "Each reward must be a function, a model or a model's name.": not all(
                is_name(source) or callable(source) or isinstance(source, RewardModel) for source in self.rewards
            ),
            f"There are {rewards} rewards, so reward_weights must have {rewards} entries.": (
                args.reward_weights is not None and len(args.reward_weights) != rewards
            ),
            "reward_processing_classes must have one entry per reward.": len(self.reward_tokenizers) != rewards,
            "Pass one of tools, environment and rollout_func, not several.": sum(map(bool, turns)) > 1,
            "environment must be a class, or a function that makes one.": self.environment
            and not callable(self.environment),
            "rollout_func does the sampling, so use_vllm would do nothing.": self.rollout_func and args.use_vllm,
            "eval_strategy and eval_on_start need an eval_dataset.": (
                self.eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start)
            ),
            "quantization_config needs the model by name.": self.quantization_config and not is_name(self.model),
        }
        if broken := [rule for rule, is_broken in rules.items() if is_broken]:
            raise UsageError(" ".join(broken))


class Assembly:
    def __init__(self, args: TrainerConfig, algorithm: Algorithm, given: Given, trainer_state: Any) -> None:
        self.args, self.algorithm, self.given = args, algorithm, given
        given.check(args)
        rows = None if given.train_dataset is None else open_rows(given.train_dataset, prompt_column=args.prompt_column)
        self.world = World(args.use_cpu or launcher_flag("ACCELERATE_USE_CPU"), args.ddp_backend, args.ddp_timeout)
        self.shows_bars = self.world.is_main and not args.disable_tqdm
        plan = Plan.of(args, self.world.size, algorithm.step_is_rollout)
        self.engine = choose_engine(self.world, args.fsdp, args.deepspeed, args.max_grad_norm)
        if given.optimizer is not None and self.engine.in_lockstep:
            raise UsageError(
                f"{self.engine.name} makes the optimizer after sharding. Use the config's, not optimizers=."
            )

        self.loader = self._loader()
        self.tokenizer = given.tokenizer or self.loader.tokenizer(given.model, "processing_class")
        self.context = context_of(self.loader.config(given.model))
        self.encoder = PromptEncoder(
            self.tokenizer,
            context=self.context,
            max_prompt_length=args.max_prompt_length,
            overlong_prompts=args.overlong_prompts,  # type: ignore[arg-type]
            chat_template_kwargs=args.chat_template_kwargs,  # type: ignore[arg-type]
            as_chat=args.as_chat,
            system_prompt=args.system_prompt,
            tools=given.tools,
        )
        seed = args.seed if args.data_seed is None else args.data_seed
        order: dict[str, Any] = {"shuffle": args.shuffle_dataset, "seed": seed, "progress": self.shows_bars}
        stream = None if rows is None else PromptStream(rows, self.encoder, **order)
        self.eval_streams = self.held_out(given.eval_dataset)
        longest = self._longest([*filter(None, [stream]), *self.eval_streams.values()])

        transformers.set_seed(args.seed)
        if args.tf32 is not None:
            torch.backends.cuda.matmul.allow_tf32 = args.tf32
        network, reference = self._networks(longest)
        source = self._source(network, longest)
        scorer, rule = self._scorer()
        learner = self._learner(network)
        preparer = self._preparer(learner, reference, source)
        refill = args.dynamic_sampling_max_factor if args.dynamic_sampling else None
        self.loop = Loop(
            algorithm, plan, stream, source, scorer, rule, preparer, learner, trainer_state, args.seed, refill
        )
        self.model, self.model_name = network.policy.model, name_of(given.model)
        if self.world.size > 1:
            transformers.set_seed((args.seed + self.world.rank) % 2**32)  # for dropout and users' functions

    def held_out(self, dataset: Any) -> dict[str, PromptStream]:
        """By the infix of their metrics: none for one dataset, and the names for a dict of them."""
        named = {f"{name}_": part for name, part in dataset.items()} if isinstance(dataset, dict) else {"": dataset}
        opened = {
            k: open_rows(v, prompt_column=self.args.prompt_column, name="eval_dataset")
            for k, v in named.items()
            if v is not None
        }
        return {
            k: PromptStream(v, self.encoder, shuffle=False, seed=0, progress=self.shows_bars) for k, v in opened.items()
        }

    def _loader(self) -> Loader:
        options: dict[str, Any] = dict(self.args.model_init_kwargs or {})  # type: ignore[arg-type]
        if options and not is_name(self.given.model):
            log.warning("model_init_kwargs does not apply to a model that is already loaded.")
        if quantization := self.given.quantization_config or options.get("quantization_config"):
            options = {"device_map": {"": self.world.device}} | options | {"quantization_config": quantization}
        return Loader(self.args.trust_remote_code, options)

    def _longest(self, streams: list[PromptStream]) -> int | None:
        """The most tokens that a row can have, where that is known."""
        known = (
            streams
            and all(s.lengths is not None for s in streams)
            and not (self.given.environment or self.given.rollout_func)
        )
        prompt = max(int(s.lengths.max()) for s in streams) if known else self.args.max_prompt_length  # type: ignore[union-attr]
        return min(filter(None, (prompt and prompt + self.args.max_completion_length, self.context)), default=None)

    def _networks(self, longest: int | None) -> tuple[Network, Reference | None]:
        args, given, engine = self.args, self.given, self.engine
        network = networks.policy_network(given.model, given.peft_config, self.loader, args, self.world.device)
        if self.algorithm.has_critic:
            networks.add_critic(network, given.value_model, self.loader, self.tokenizer, given.rewards)
        self.world.broadcast_([p for p in network.parameters() if p.requires_grad])
        if not engine.shards_weights:
            engine.place_frozen(network)
        choose_paths(network, longest)
        reference = networks.reference_network(network, given.ref_model, self.loader, longest) if args.beta else None
        self.frozen = fingerprint(reference or network)
        if reference is not None:
            engine.place_frozen(reference)
        engine.place(network, self._optimizer)
        sync = (args.ref_model_sync_steps, args.ref_model_mixup_alpha) if args.sync_ref_model else None
        return network, None if reference is None else Reference(reference, engine, sync)

    def _optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        args, optimizer = self.args, self.given.optimizer
        if optimizer is None:
            betas = (args.adam_beta1, args.adam_beta2)
            return make_optimizer(
                parameters, args.optim, args.learning_rate, betas, args.adam_epsilon, args.weight_decay
            )
        theirs = {p for group in optimizer.param_groups for p in group["params"]}
        if not theirs & set(parameters):
            raise UsageError("The optimizer holds none of the weights that train. Make it after adding the adapter.")
        if (head := self.engine.network.value_head) is not None:
            optimizer.add_param_group({"params": list(head.parameters())})
        return optimizer

    def _source(self, network: Network, longest: int | None) -> Source:
        args, given, engine = self.args, self.given, self.engine
        stops = samplers.stop_ids(args, network.policy.model, self.tokenizer)
        gather = not engine.shards_weights or (args.ds3_gather_for_generation and engine.can_gather())
        if not gather:
            log.info("Sampling from the shards, which gathers each layer once per token.")
        sampler = samplers.choose_sampler(
            args, network, engine, stops, samplers.apply_generation_kwargs(args), longest, gather
        )
        rows = args.local_rollout_forward_batch_size or (256 if self.world.device.type == "cuda" else 64)
        episodes = samplers.choose_episodes(args, given.tools, given.environment, self.encoder, stops)
        context = min(filter(None, (self.context, args.use_vllm and args.vllm_max_model_length)), default=None)
        return Source(
            sampler,
            engine,
            self.tokenizer,
            stops,
            args.max_completion_length,
            context,
            rows,
            gather,
            episodes,
            given.rollout_func,
        )

    def _scorer(self) -> tuple[Scorer, RewardRule]:
        args, given = self.args, self.given
        rows = args.local_rollout_forward_batch_size or args.per_device_train_batch_size
        load = functools.partial(
            networks.reward_model,
            policy_tokenizer=self.tokenizer,
            loader=self.loader,
            engine=self.engine,
            rows=rows,
            may_read_ids=self.algorithm.reward_models_read_ids,
        )
        sources = [
            load(source, tokenizer)
            if is_name(source) or isinstance(source, transformers.PreTrainedModel) or hasattr(source, "peft_config")
            else source
            for source, tokenizer in zip(given.rewards, given.reward_tokenizers, strict=True)
        ]
        names = distinct_names(sources, (ENVIRONMENT,) if given.environment else ())
        weights = dict(zip(names, args.reward_weights or (), strict=False))
        rule = RewardRule(
            weights, args.penalty_reward_value if args.non_eos_penalty else None, args.missing_eos_penalty or 0.0
        )
        return Scorer(dict(zip(names, sources, strict=True)), self.tokenizer, self.world), rule

    def _learner(self, network: Network) -> Learner:
        args, checkpoints = self.args, self.args.gradient_checkpointing
        if checkpoints is None:
            already = any(getattr(layer, "gradient_checkpointing", False) for layer in layers_of(network))
            checkpoints = already or self.world.device.type == "cuda" or launcher_flag("FSDP_ACTIVATION_CHECKPOINTING")
        return Learner(
            self.engine,
            self.algorithm.objective,
            Limits(
                args.per_device_train_batch_size, args.max_tokens_per_microbatch, args.local_rollout_forward_batch_size
            ),
            args.max_grad_norm,
            dropout=not args.disable_dropout,
            checkpointing=dict(args.gradient_checkpointing_kwargs or {}) if checkpoints else None,  # type: ignore[arg-type]
            compiled=network.compiled_parts() if args.torch_compile else [],
        )

    def _preparer(self, learner: Learner, reference: Reference | None, source: Source) -> Preparer:
        args, fp32 = self.args, learner.network.is_fp32 and not self.args.tf32
        corrects = (
            args.use_vllm
            if args.vllm_importance_sampling_correction is None
            else args.vllm_importance_sampling_correction
        )
        bounds = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
        return Preparer(
            learner,
            reference,
            args.mask_truncated_completions,
            sampler_is_exact=fp32 and not learner.network.policy.rows_alone,
            sampler_temperature=getattr(source.sampler, "logprob_temperature", args.temperature),
            correction=Correction(args.vllm_importance_sampling_mode, *bounds) if corrects else None,
            largest_gap=(args.vllm_max_logprob_gap or (0.01 if fp32 else 0.2)) if args.use_vllm else None,
        )

    def opening_lines(self, steps: int) -> list[str]:
        network, world = self.engine.network, self.world
        precision = str(network.autocast or next(network.parameters()).dtype).removeprefix("torch.")
        processes = f", {world.size} processes under {self.engine.name}" if world.size > 1 else ""
        reason = network.policy.plain_reason
        path = (
            f"plain (generate, padded rows), as {reason}"
            if reason
            else "fast (shared prompts, no padding, chunked head)"
        )
        lines = [
            f"Covey {self.algorithm.name.upper()} on {self.model_name or type(self.model).__name__}",
            f"Device: {world.device}, {precision}{processes}",
            f"Path: {path}" + ("; sampling with vLLM" if self.args.use_vllm else ""),
            f"Batch: {self.loop.plan}; {steps} steps, into {self.args.output_dir}",
        ]
        if network.critic and not network.critic.fast:
            lines.append(f"The critic runs on padded rows, as {network.critic.plain_reason}")
        return lines
