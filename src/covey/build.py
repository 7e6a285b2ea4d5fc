"""From a config and a trainer's arguments to a run. Whatever can be checked before the model loads, is.

Only this module reads a whole config. A part gets plain values, or sees the config as the one section that concerns it.
Where a run records its config, or hands it to callbacks, it does not look inside.
"""

import dataclasses
import os
from typing import Any

import torch
import transformers

from covey.algorithms.base import Algorithm
from covey.arguments import Arguments, listed
from covey.config.common import TrainerConfig
from covey.config.plan import Plan
from covey.console import log
from covey.data.rows import open_rows
from covey.errors import UsageError
from covey.generate import options as sampling
from covey.generate.probe import probe_decoding
from covey.generate.protocol import Generator
from covey.learn.correction import Correction
from covey.learn.learner import Learner
from covey.learn.measurer import GeneratorTrust, Measurer
from covey.learn.optimizers import adopt_optimizer, make_optimizer
from covey.learn.passes import Limits, Passes
from covey.learn.reference import Reference, Sync
from covey.learn.schedule import Schedule
from covey.models import roles
from covey.models.loading import Loader, adapted, context_of, fingerprint, is_name, name_of
from covey.models.network import Network, layers_of
from covey.models.probe import probe_training
from covey.parallel.choosing import choose_engine, launcher_flag
from covey.parallel.world import World
from covey.run.callbacks import Callbacks, trackers
from covey.run.logbook import Logbook
from covey.run.metrics import Meter
from covey.run.run import Run
from covey.wiring.checks import check, completed
from covey.wiring.prompts import Datasets
from covey.wiring.rollouts import sampler_of, scorer_of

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
    given = completed(args, given)
    check(args, given)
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


class _Builder:
    """Making one does all that needs no weights. `build` then loads them, and wires the parts."""

    def __init__(self, args: TrainerConfig, algorithm: Algorithm[Any], given: Arguments) -> None:
        self.args = args
        self.algorithm = algorithm
        self.given = given
        self.trackers = trackers(listed(args.report_to))
        if given.train_dataset is not None:
            rows = open_rows(given.train_dataset, prompt_column=args.prompt_column)
            self.given = given = dataclasses.replace(given, train_dataset=rows)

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
        context = context_of(self.loader.config(given.model))
        shows_bars = self.world.is_main and not args.disable_tqdm
        self.datasets = Datasets(args, given, self.tokenizer, context, shows_bars)

    def build(self) -> Run:
        args = self.args
        given = self.given
        engine = self.engine
        world = self.world
        transformers.set_seed(args.seed)
        if args.tf32 is not None:
            torch.backends.cuda.matmul.allow_tf32 = args.tf32
        longest = self.datasets.longest_row(args.max_completion_length)
        network = self._network(longest)
        frozen = roles.load_reference(network, given.ref_model, self.loader, longest) if args.beta else None
        frozen_fingerprint = fingerprint(frozen or network)
        if frozen is not None:
            engine.place_frozen(frozen)
        if given.optimizer is None:
            engine.place(network, lambda weights: make_optimizer(weights, args))
        else:
            engine.place(network, lambda weights: adopt_optimizer(weights, given.optimizer, network))
        sync = Sync(args.ref_model_sync_steps, args.ref_model_mixup_alpha) if args.sync_ref_model else None

        state = transformers.TrainerState()
        state.is_world_process_zero = world.is_main
        state.is_local_process_zero = int(os.environ.get("LOCAL_RANK", 0)) <= 0
        listeners = self.trackers + given.callbacks
        callbacks = Callbacks(listeners, args, state, network.policy.model, self.tokenizer, engine.optimizer)
        callbacks.handler.lr_scheduler = given.scheduler

        sampler = sampler_of(args, given, engine, self.datasets)
        scorer, reward_rule = scorer_of(
            args, given, engine, self.tokenizer, self.loader, self.algorithm.reward_models_read_ids
        )
        measurer = self._measurer(frozen, sampler.generator)
        run = Run(
            algorithm=self.algorithm,
            plan=self.plan,
            prompts=self.datasets.train,
            held_out=self.datasets.held_out,
            open_held_out=self.datasets.open_held_out,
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
