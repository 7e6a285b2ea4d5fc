"""From a config and a trainer's arguments to a run. Whatever can be checked before the model loads, is.

Only this module reads a whole config. A part gets plain values, or sees the config as the one section that concerns it.
Where a run records its config, or hands it to callbacks, it does not look inside.
"""

import dataclasses
import functools
import os
from typing import Any

import torch
import transformers

from covey.algorithms.base import Algorithm
from covey.arguments import Arguments, listed
from covey.config.common import TrainerConfig
from covey.config.plan import Plan
from covey.console import log
from covey.data.encoding import PromptEncoder
from covey.data.rows import open_rows
from covey.data.stream import PromptStream
from covey.errors import UsageError
from covey.generate import options as sampling
from covey.generate.graphs import Graphs
from covey.generate.paged import PagedGenerator, check_cache_budget
from covey.generate.plain import PlainGenerator
from covey.generate.probe import probe_decoding
from covey.generate.protocol import Generator
from covey.generate.vllm import VLLMGenerator
from covey.learn.correction import Correction
from covey.learn.learner import Learner
from covey.learn.measurer import GeneratorTrust, Measurer
from covey.learn.optimizers import adopt_optimizer, make_optimizer
from covey.learn.passes import Limits, Passes
from covey.learn.reference import Reference, Sync
from covey.learn.schedule import Schedule
from covey.models import roles
from covey.models.loading import Loader, adapted, context_of, fingerprint, is_name, name_of
from covey.models.network import Capability, Network, layers_of
from covey.models.probe import probe_training
from covey.parallel.choosing import choose_engine, launcher_flag
from covey.parallel.world import World
from covey.rollout.agents import AgentFactory, single_turns
from covey.rollout.chat import ChatFormat
from covey.rollout.environments import EnvironmentAgents
from covey.rollout.reward_model import RewardModel, load_reward_model
from covey.rollout.rewards import RewardRule
from covey.rollout.sampler import Sampler
from covey.rollout.scorer import ENVIRONMENT, Scorer, distinct_names
from covey.rollout.tools import ToolAgents
from covey.run.callbacks import Callbacks, trackers
from covey.run.logbook import Logbook
from covey.run.metrics import Meter
from covey.run.run import Run

_ONLY_IN_SOME_PLANS = ("generation_batch_size", "steps_per_generation", "num_mini_batches")
# What a model that is only evaluated does without.
_UNUSED_BY_A_BASELINE: dict[str, Any] = {
    **{"sft_model_path": None, "reward_model_path": None, "value_model_path": None},
    **{"beta": 0.0, "sync_ref_model": False, "adap_kl_ctrl": False, "use_vllm": False, "report_to": "none"},
    **{"eval_strategy": "no", "eval_on_start": False, "save_strategy": "no"},
    **{"metric_for_best_model": None, "load_best_model_at_end": False},
}


def build(args: TrainerConfig, algorithm: type[Algorithm[Any]], given: Arguments) -> Run:
    args._check()
    sampling.apply_generation_kwargs(args)
    args._check()
    given = _completed(args, given)
    _check(args, given)
    return _Builder(args, algorithm(args, given.advantage_estimator, given.objective), given).build()


def build_baseline(args: TrainerConfig, given: Arguments, run: Run, model: Any) -> Run:
    """A run that evaluates another model as `run` does its own."""
    names = {field.name for field in dataclasses.fields(args)}
    args = dataclasses.replace(args, **{name: x for name, x in _UNUSED_BY_A_BASELINE.items() if name in names})
    same_task = Arguments(
        model=model,
        rewards=list(run.scorer.sources.values()),
        tokenizer=None if is_name(model) else run.tokenizer,
        tools=given.tools,
        environment=given.environment,
    )
    return build(args, type(run.algorithm), same_task)


def _completed(args: TrainerConfig, given: Arguments) -> Arguments:
    """With the models that the config names."""
    model = given.model
    if is_name(model) and args.sft_model_path not in (None, str(model)):
        log.info(f"The policy and the reference start from sft_model_path, {args.sft_model_path}, not from {model}.")
    if model is None or is_name(model):
        model = args.sft_model_path or model
    rewards = given.rewards
    if args.reward_model_path and all(callable(reward) and not hasattr(reward, "config") for reward in rewards):
        rewards = [*rewards, args.reward_model_path]
    tokenizers = given.reward_tokenizers or [None]
    if len(tokenizers) == 1:  # one serves every reward model
        tokenizers = tokenizers * len(rewards)
    value_model = getattr(args, "value_model_path", None) if given.value_model is None else given.value_model
    return dataclasses.replace(
        given, model=model, rewards=rewards, reward_tokenizers=tokenizers, value_model=value_model
    )


def _check(args: TrainerConfig, given: Arguments) -> None:
    rewards = len(given.rewards)
    only_in_generate = ", ".join(sampling.only_in_generate(args))
    rules = {
        "Name a model, or set sft_model_path.": given.model is None,
        "There is no reward. Pass reward_funcs or reward_model.": (
            not rewards and given.environment is None and given.train_dataset is not None
        ),
        "Each reward must be a function, a model or a model's name.": not all(
            is_name(source) or callable(source) or isinstance(source, RewardModel) for source in given.rewards
        ),
        f"There are {rewards} rewards, so reward_weights must have {rewards} entries.": (
            args.reward_weights is not None and len(args.reward_weights) != rewards
        ),
        "reward_processing_classes must have one entry per reward.": len(given.reward_tokenizers) != rewards,
        "Pass one of tools, environment and rollout_func, not several.": (
            sum(map(bool, (given.tools, given.environment, given.rollout_func))) > 1
        ),
        "environment must be a class, or a function that makes one.": (
            given.environment and not callable(given.environment)
        ),
        "rollout_func does the sampling, so use_vllm would do nothing.": given.rollout_func and args.use_vllm,
        f"generation_kwargs: {only_in_generate} needs `generate`, so it cannot go with use_vllm.": (
            only_in_generate and args.use_vllm
        ),
        "eval_strategy and eval_on_start need an eval_dataset.": (
            given.eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start)
        ),
        "quantization_config needs the model by name.": given.quantization_config and not is_name(given.model),
        "A scheduler needs its optimizer: pass optimizers=(optimizer, scheduler).": (
            given.scheduler is not None and given.optimizer is None
        ),
    }
    if broken := [rule for rule, is_broken in rules.items() if is_broken]:
        raise UsageError(" ".join(broken))


class _Builder:
    """Making one does all that needs no weights. `build` then loads them, and wires the parts."""

    def __init__(self, args: TrainerConfig, algorithm: Algorithm[Any], given: Arguments) -> None:
        self.args = args
        self.algorithm = algorithm
        self.given = given
        self.trackers = trackers(listed(args.report_to))
        rows = None if given.train_dataset is None else open_rows(given.train_dataset, prompt_column=args.prompt_column)

        self.world = World(args.use_cpu or launcher_flag("ACCELERATE_USE_CPU"), args.ddp_backend, args.ddp_timeout)
        self.plan = Plan.of(
            args,
            processes=self.world.size,
            group_size=args.num_generations,
            epochs=args.num_iterations,
            step_is_rollout=algorithm.step_is_rollout,
            **{name: getattr(args, name) for name in _ONLY_IN_SOME_PLANS if hasattr(args, name)},
        )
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
        shows_bars = self.world.is_main and not args.disable_tqdm
        self.prompts = None
        if rows is not None:
            seed = args.seed if args.data_seed is None else args.data_seed
            self.prompts = PromptStream(
                rows, self.encoder, shuffle=args.shuffle_dataset, seed=seed, progress=shows_bars
            )
        self.open_held_out = functools.partial(_held_out, self.encoder, args.prompt_column, shows_bars)
        self.held_out = self.open_held_out(given.eval_dataset)

    def build(self) -> Run:
        args = self.args
        given = self.given
        engine = self.engine
        world = self.world
        transformers.set_seed(args.seed)
        if args.tf32 is not None:
            torch.backends.cuda.matmul.allow_tf32 = args.tf32
        longest = self._longest_row()
        network = self._network(longest)
        frozen = roles.load_reference(network, given.ref_model, self.loader, longest) if args.beta else None
        frozen_fingerprint = fingerprint(frozen or network)
        if frozen is not None:
            engine.place_frozen(frozen)
        if given.optimizer is None:
            engine.place(network, lambda weights: make_optimizer(weights, args))
        else:
            engine.place(network, lambda weights: adopt_optimizer(weights, given.optimizer, network.value_head))
        sync = Sync(args.ref_model_sync_steps, args.ref_model_mixup_alpha) if args.sync_ref_model else None

        state = transformers.TrainerState()
        state.is_world_process_zero = world.is_main
        state.is_local_process_zero = int(os.environ.get("LOCAL_RANK", 0)) <= 0
        listeners = self.trackers + given.callbacks
        callbacks = Callbacks(listeners, args, state, network.policy.model, self.tokenizer, engine.optimizer)
        callbacks.handler.lr_scheduler = given.scheduler

        sampler = self._sampler(network, longest)
        scorer, reward_rule = self._scorer()
        measurer = self._measurer(frozen, sampler.generator)
        run = Run(
            algorithm=self.algorithm,
            plan=self.plan,
            prompts=self.prompts,
            held_out=self.held_out,
            open_held_out=self.open_held_out,
            tokenizer=self.tokenizer,
            sampler=sampler,
            scorer=scorer,
            reward_rule=reward_rule,
            engine=engine,
            measurer=measurer,
            learner=self._learner(measurer, callbacks),
            reference=None if frozen is None else Reference(frozen, engine, sync),
            schedule=Schedule(engine.optimizer, args, given.scheduler, network.value_head is not None),
            state=state,
            callbacks=callbacks,
            logbook=Logbook(args, state, callbacks),
            meter=Meter(world.device),
            length=args,
            output=args,
            seed=args.seed,
            refill_factor=args.dynamic_sampling_max_factor if args.dynamic_sampling else None,
            model_name=name_of(given.model),
            frozen_fingerprint=frozen_fingerprint,
        )
        if world.size > 1:
            transformers.set_seed((args.seed + world.rank) % 2**32)  # for dropout and users' functions
        return run

    def _loader(self) -> Loader:
        options: dict[str, Any] = dict(self.args.model_init_kwargs or {})  # type: ignore[arg-type]
        if options and not is_name(self.given.model):
            log.warning("model_init_kwargs does not apply to a model that is already loaded.")
        if quantization := self.given.quantization_config or options.get("quantization_config"):
            options = {"device_map": {"": self.world.device}} | options | {"quantization_config": quantization}
        return Loader(self.args.trust_remote_code, options)

    def _longest_prompt(self) -> int | None:
        """Where the datasets tell."""
        lengths = [stream.lengths for stream in filter(None, (self.prompts, *self.held_out.values()))]
        if not lengths or any(each is None for each in lengths) or self.given.environment or self.given.rollout_func:
            return None
        return max(int(each.max()) for each in lengths if each is not None)

    def _longest_row(self) -> int | None:
        """The most tokens that a prompt with its completion can have, where that is known."""
        prompt = self._longest_prompt() or self.args.max_prompt_length
        return min(filter(None, (prompt and prompt + self.args.max_completion_length, self.context)), default=None)

    def _compute_type(self) -> torch.dtype | None:
        if self.args.fp16:
            return torch.float16
        if self.args.bf16 is not None:
            return torch.bfloat16 if self.args.bf16 else None
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
        if launched == "fp16":
            return torch.float16
        has_bf16 = self.world.device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        return torch.bfloat16 if launched == "bf16" or has_bf16 else None

    def _network(self, longest: int | None) -> Network:
        given = self.given
        model = adapted(self.loader.causal(given.model), given.peft_config)
        network = Network(model, self.args.temperature, self._compute_type())
        if self.algorithm.has_critic and given.value_model is None:
            network.value_head = roles.value_head_for(network.policy)
        elif self.algorithm.has_critic:
            network.critic = roles.load_critic(given.value_model, self.loader, self.tokenizer, given.rewards)
        self.world.broadcast_([weight for weight in network.parameters() if weight.requires_grad])
        if not self.engine.shards_weights:
            self.engine.place_frozen(network)  # so that it is probed on the device that it will run on
        probe_training(network, longest)
        probe_decoding(network)
        return network

    def _sampler(self, network: Network, longest: int | None) -> Sampler:
        args = self.args
        engine = self.engine
        stop_ids = sampling.stop_ids(args, network.policy.model, self.tokenizer)
        from_shards = engine.shards_weights and not (args.ds3_gather_for_generation and engine.can_gather())
        if from_shards:
            log.info("Sampling from the shards, which gathers each layer once per token.")
        return Sampler(
            self._generator(network, stop_ids, longest, from_shards),
            self._agents(stop_ids),
            engine,
            self.tokenizer,
            stop_ids,
            max_tokens=args.max_completion_length,
            context=min(filter(None, (self.context, args.use_vllm and args.vllm_max_model_length)), default=None),
            rows=args.local_rollout_forward_batch_size or (256 if self.world.device.type == "cuda" else 64),
            from_shards=from_shards,
            rollout_func=self.given.rollout_func,
        )

    def _generator(self, network: Network, stop_ids: list[int], longest: int | None, from_shards: bool) -> Generator:
        args = self.args
        filters = sampling.filters_of(args)
        only_in_generate = sampling.only_in_generate(args)
        is_paged = network.policy.has(Capability.PAGED_DECODING) and not (args.use_vllm or only_in_generate)
        if args.max_cache_tokens and (self.given.rollout_func or not is_paged):
            raise UsageError("max_cache_tokens is the budget of paged decoding, which this run does not use. Unset it.")
        if is_paged:
            if args.max_cache_tokens and longest and self._longest_prompt():
                check_cache_budget(args.max_cache_tokens, longest)
            return PagedGenerator(
                filters,
                stop_ids,
                args.temperature,
                max_cache_tokens=args.max_cache_tokens,
                graphs=Graphs() if self.world.device.type == "cuda" and not from_shards else None,
                swaps_linears=not from_shards,
                can_retry=not from_shards,
            )
        if from_shards:
            raise UsageError(
                "vLLM and `generate` need the whole model on each device, but its weights are not gathered."
            )
        if args.use_vllm:
            return VLLMGenerator(network, filters, stop_ids, self._vllm_options(longest))
        if only_in_generate:
            log.info(f"Sampling with `generate`, as paged decoding lacks {', '.join(only_in_generate)}.")
        return PlainGenerator(filters, stop_ids, args.temperature, only_in_generate)

    def _vllm_options(self, longest: int | None) -> dict[str, Any]:
        args = self.args
        options = {
            "gpu_memory_utilization": args.vllm_gpu_memory_utilization,
            "max_model_len": args.vllm_max_model_length or longest,
            "enable_sleep_mode": args.vllm_enable_sleep_mode,
            "model_impl": args.vllm_model_impl,
            "trust_remote_code": args.trust_remote_code,
        }
        if args.local_rollout_forward_batch_size:
            options["max_num_seqs"] = args.local_rollout_forward_batch_size
        return options | dict(args.vllm_engine_kwargs or {})  # type: ignore[arg-type]

    def _agents(self, stop_ids: list[int]) -> AgentFactory:
        args = self.args
        given = self.given
        template_options: dict[str, Any] = dict(args.chat_template_kwargs or {})  # type: ignore[arg-type]
        if given.tools:
            chat = ChatFormat(self.tokenizer, stop_ids, template_options | {"tools": given.tools})
            return ToolAgents(given.tools, chat, args.max_tool_calling_iterations, args.tool_timeout)
        if given.environment:
            chat = ChatFormat(self.tokenizer, stop_ids, template_options)
            return EnvironmentAgents(given.environment, chat, args.max_tool_calling_iterations, self.encoder.encode)
        return single_turns

    def _scorer(self) -> tuple[Scorer, RewardRule]:
        args = self.args
        given = self.given
        load = functools.partial(
            load_reward_model,
            policy_tokenizer=self.tokenizer,
            loader=self.loader,
            engine=self.engine,
            rows=args.local_rollout_forward_batch_size or args.per_device_train_batch_size,
            may_read_ids=self.algorithm.reward_models_read_ids,
        )

        def is_model(source: Any) -> bool:
            return is_name(source) or isinstance(source, transformers.PreTrainedModel) or hasattr(source, "peft_config")

        pairs = zip(given.rewards, given.reward_tokenizers, strict=True)
        sources = [load(source, tokenizer) if is_model(source) else source for source, tokenizer in pairs]
        names = distinct_names(sources, taken=(ENVIRONMENT,) if given.environment else ())
        rule = RewardRule(
            weights=dict(zip(names, args.reward_weights or (), strict=False)),
            unfinished_score=args.penalty_reward_value if args.non_eos_penalty else None,
            unfinished_penalty=args.missing_eos_penalty or 0.0,
        )
        return Scorer(dict(zip(names, sources, strict=True)), self.tokenizer, self.world), rule

    def _measurer(self, reference: Network | None, generator: Generator) -> Measurer:
        args = self.args
        network = self.engine.network
        is_fp32 = network.is_fp32 and not args.tf32
        corrects = args.vllm_importance_sampling_correction
        correction = Correction(
            args.vllm_importance_sampling_mode,
            lowest=args.vllm_importance_sampling_clip_min,
            highest=args.vllm_importance_sampling_clip_max,
        )
        trust = GeneratorTrust(
            is_exact=is_fp32 and not network.policy.rows_alone,
            temperature=generator.logprob_temperature,
            correction=correction if (args.use_vllm if corrects is None else corrects) else None,
            largest_gap=(args.vllm_max_logprob_gap or (0.01 if is_fp32 else 0.2)) if args.use_vllm else None,
        )
        limits = Limits(
            padded_rows=args.per_device_train_batch_size,
            tokens=args.max_tokens_per_microbatch,
            measured_rows=args.local_rollout_forward_batch_size,
        )
        passes = Passes(self.world, limits, can_retry=not self.engine.in_lockstep)
        return Measurer(self.engine, passes, reference, trust, args.mask_truncated_completions)

    def _learner(self, measurer: Measurer, callbacks: Callbacks) -> Learner:
        args = self.args
        network = self.engine.network
        checkpoints = args.gradient_checkpointing
        if checkpoints is None:
            already = any(getattr(layer, "gradient_checkpointing", False) for layer in layers_of(network))
            checkpoints = already or self.world.device.type == "cuda" or launcher_flag("FSDP_ACTIVATION_CHECKPOINTING")
        return Learner(
            self.engine,
            measurer.passes,
            measurer,
            self.algorithm.objective,
            announce=callbacks.fire,
            dropout=not args.disable_dropout,
            checkpointing=dict(args.gradient_checkpointing_kwargs or {}) if checkpoints else None,  # type: ignore[arg-type]
            compiled=network.compiled_parts() if args.torch_compile else [],
        )


def _held_out(encoder: PromptEncoder, prompt_column: str, shows_bars: bool, dataset: Any) -> dict[str, PromptStream]:
    """By the infix of their metrics: none for one dataset, and the names for a dict of them."""
    named = {f"{name}_": part for name, part in dataset.items()} if isinstance(dataset, dict) else {"": dataset}
    streams = {}
    for infix, part in named.items():
        if part is not None:
            rows = open_rows(part, prompt_column=prompt_column, name="eval_dataset")
            streams[infix] = PromptStream(rows, encoder, shuffle=False, seed=0, progress=shows_bars)
    return streams
