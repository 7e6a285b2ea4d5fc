"""The size of a rollout, the passes that measure it, and the learner."""

import dataclasses
import functools
from typing import Any

import torch

from covey.algorithms.base import Algorithm
from covey.arguments import Arguments
from covey.config.common import TrainerConfig
from covey.config.plan import Plan
from covey.console import log
from covey.errors import UsageError
from covey.generate.protocol import Generator
from covey.learn.balance import Balance
from covey.learn.correction import Correction
from covey.learn.learner import Learner
from covey.learn.measurer import GeneratorTrust, Measurer
from covey.learn.optimizers import adopt_optimizer, make_optimizer
from covey.learn.passes import Limits, Passes
from covey.learn.reference import Reference, Sync
from covey.learn.teachers import Teachers
from covey.models.backbone import layers_of
from covey.models.network import Network
from covey.models.routers import NO_ROUTER, find_routers
from covey.models.towers import trains_a_large_tower
from covey.parallel.choosing import launcher_flag
from covey.parallel.engine import Engine
from covey.run.callbacks import Callbacks
from covey.wiring.vllm import check_tensor_parallel_size, samples_coarsely

_ONLY_IN_SOME_PLANS = ("generation_batch_size", "steps_per_generation", "num_mini_batches")


def plan_of(args: TrainerConfig, algorithm: type[Algorithm[Any]], processes: int) -> Plan:
    check_tensor_parallel_size(args, processes)
    return Plan.of(
        args,
        processes=processes,
        group_size=args.num_generations,
        epochs=args.num_iterations,
        step_is_rollout=algorithm.step_is_rollout,
        **{name: getattr(args, name) for name in _ONLY_IN_SOME_PLANS if hasattr(args, name)},
    )


def place_with_optimizer(args: TrainerConfig, given: Arguments, engine: Engine, network: Network) -> None:
    if given.optimizer is None:
        engine.place(network, lambda weights: make_optimizer(weights, args))
    else:
        engine.place(network, lambda weights: adopt_optimizer(weights, given.optimizer, network))


def retune_optimizer(args: TrainerConfig, engine: Engine, only_the_rate: bool) -> None:
    """Gives it the config's settings, and leaves it its state."""
    groups = engine.optimizer.param_groups
    if not only_the_rate:
        for group, fresh in zip(groups, make_optimizer(list(engine.trained.values()), args).param_groups, strict=True):
            group.update(fresh | {"params": group["params"]})
    for group in groups:
        group["lr"] = group["initial_lr"] = args.learning_rate


def reference_of(
    args: TrainerConfig, frozen: Network | None, engine: Engine, masters: dict[str, torch.Tensor]
) -> Reference | None:
    sync = Sync(args.ref_model_sync_steps, args.ref_model_mixup_alpha) if args.sync_ref_model else None
    return None if frozen is None else Reference(frozen, engine, sync, masters)


def passes_of(args: TrainerConfig, engine: Engine, running: Passes | None) -> Passes:
    """running: those so far, which may have learnt how much fits in memory."""
    limits = Limits(
        padded_rows=args.per_device_train_batch_size,
        tokens=args.max_tokens_per_microbatch,
        measured_rows=args.local_rollout_forward_batch_size,
    )
    return running if running and running.limits == limits else Passes(engine.world, limits, not engine.in_lockstep)


def measurer_of(
    args: TrainerConfig,
    engine: Engine,
    passes: Passes,
    reference: Network | None,
    teachers: Teachers | None,
    generator: Generator,
) -> Measurer:
    network = engine.network
    is_fp32 = network.is_fp32 and not args.tf32
    corrects = args.vllm_importance_sampling_correction
    correction = Correction(
        args.vllm_importance_sampling_mode,
        lowest=args.vllm_importance_sampling_clip_min,
        highest=args.vllm_importance_sampling_clip_max,
    )
    usual_gap = 0.01 if is_fp32 and not samples_coarsely(args, generator) else 0.2
    trust = GeneratorTrust(
        is_exact=is_fp32 and not network.policy.rows_alone,
        temperature=generator.logprob_temperature,
        correction=correction if (args.use_vllm if corrects is None else corrects) else None,
        largest_gap=(args.vllm_max_logprob_gap or usual_gap) if args.use_vllm else None,
    )
    return Measurer(engine, passes, reference, trust, args.mask_truncated_completions, teachers)


def learner_of(
    args: TrainerConfig, measurer: Measurer, algorithm: Algorithm[Any], callbacks: Callbacks, running: Learner | None
) -> Learner:
    """running: the learner so far, whose compiled parts serve again."""
    engine = measurer.engine
    checkpoints = args.gradient_checkpointing
    if checkpoints is None:
        already = any(getattr(layer, "gradient_checkpointing", False) for layer in layers_of(engine.network))
        checkpoints = already or engine.world.device.type == "cuda" or launcher_flag("FSDP_ACTIVATION_CHECKPOINTING")
        checkpoints = checkpoints or trains_a_large_tower(engine.network)
    compiled: list[Any] = []
    if args.torch_compile:
        compiled = running.compiled if running and running.compiled else engine.network.compiled_parts()
    return Learner(
        engine,
        measurer.passes,
        measurer,
        algorithm.objective,
        before_optimizer_step=functools.partial(callbacks.fire, "on_pre_optimizer_step"),
        balance=_balance_of(args.router_aux_loss_coef, engine.network, running.balance if running else Balance()),
        dropout=not args.disable_dropout,
        checkpointing=dict(args.gradient_checkpointing_kwargs or {}) if checkpoints else None,  # type: ignore[arg-type]
        compiled=compiled,
    )


def _balance_of(asked: float | None, network: Network, before: Balance) -> Balance:
    """What the user asks for is done or refused. What only the model's config asks for may be left out, aloud."""
    declared = getattr(network.policy.config, "router_aux_loss_coef", None) or 0.0
    balance = dataclasses.replace(before, asked=asked, declared=declared)
    if not balance.wanted:
        return balance
    routers = balance.routers or find_routers(network)
    if asked and routers.fault:
        raise UsageError(
            f"router_aux_loss_coef is {asked}, which this model cannot have: {routers.fault}. Set it to 0."
        )
    is_news = balance.wanted != before.wanted or before.coefficient
    if is_news and not routers.can_learn and routers.fault != NO_ROUTER:  # a dense model's config may declare one too
        why = routers.fault or "no weight that trains comes before a router"
        log.warning(f"The routers' balance loss is left out, as {why}. router_aux_loss_coef=0 ends this warning.")
    return dataclasses.replace(balance, routers=routers)
