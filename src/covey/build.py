"""From a config and a trainer's arguments to a run, and from later edits to that run's parts.

Only this module and `wiring` read a whole config. A part gets plain values, or the one section that concerns it, of a
copy that users cannot reach: so an edit is seen by every part, through `follow`, or by none.
"""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers

from covey.algorithms.base import Algorithm
from covey.arguments import Arguments, listed
from covey.config.common import TrainerConfig
from covey.config.fields import edited, fixed_options, snapshot
from covey.console import set_level
from covey.errors import UsageError
from covey.footprint import Setup
from covey.learn.schedule import Schedule
from covey.learn.teachers import Teachers
from covey.models import roles
from covey.models.loading import context_of, fingerprint, is_name, name_of
from covey.models.network import Network
from covey.models.precision import Types
from covey.models.probe import allow_for_rows
from covey.models.towers import drop_weights, picture_weights, unused_weights
from covey.parallel.choosing import choose_engine, world_of
from covey.run.callbacks import Callbacks
from covey.run.logbook import Logbook
from covey.run.metrics import Meter
from covey.run.opening import describe, set_length, start_schedule
from covey.run.record import Record
from covey.run.run import Run
from covey.run.signals import Signals
from covey.run.trackers import trackers
from covey.wiring import edits, learning
from covey.wiring.checks import check, checked_config, completed, in_use, tell_of_unused, with_a_tokenizer_each
from covey.wiring.footprint import planned_setup
from covey.wiring.models import loader_of, network_of, place_reference, set_quantised_types, widen_to_sync
from covey.wiring.pictures import edited_datasets, first_datasets, see_alike
from covey.wiring.prompts import Datasets, training_rows
from covey.wiring.provenance import Provenance, model_settings
from covey.wiring.rollouts import sampler_of, scorer_of
from covey.wiring.teachers import Source, check_teachers, load_teachers, shared_context, sources_of

# What a model that is only evaluated does without.
_UNUSED_BY_A_BASELINE: dict[str, Any] = {
    **{"sft_model_path": None, "reward_model_path": None, "value_model_path": None},
    **{"beta": 0.0, "sync_ref_model": False, "adap_kl_ctrl": False, "use_vllm": False, "report_to": "none"},
    **{"eval_strategy": "no", "eval_on_start": False, "save_strategy": "no"},
    **{"metric_for_best_model": None, "load_best_model_at_end": False, "router_aux_loss_coef": 0.0},
    "max_staleness": 0,
}


class Builder:
    """Makes `run`, and keeps it in step with its config. Whatever can be checked before the model loads, is.

    before_loading: is told what the run will hold, by the models' configs.
    expects_pictures: prompts that it is not given yet will have some.
    teachers: those of `given`, if another run has loaded them.
    """

    def __init__(
        self,
        config: TrainerConfig,
        algorithm: type[Algorithm[Any]],
        given: Arguments,
        before_loading: Callable[[Setup, torch.device], None] | None = None,
        expects_pictures: bool = False,
        teachers: Teachers | None = None,
    ) -> None:
        self.algorithm = algorithm
        self.seen = args = checked_config(config)  # as the user last had it
        set_level(args.log_level)
        given = completed(args, given)
        check(args, algorithm, given)
        tell_of_unused(args, given)
        self.trackers = trackers(listed(args.report_to), args.logging_dir)
        self.rows = training_rows(args, given)

        world = world_of(args.use_cpu, args.ddp_backend, args.ddp_timeout)
        plan = learning.plan_of(args, algorithm, world.size)
        self.engine = engine = choose_engine(world, args.fsdp, args.deepspeed, args.max_grad_norm)
        if given.optimizer is not None and engine.in_lockstep:
            raise UsageError(f"{engine.name} makes the optimizer after sharding. Use the config's, not optimizers=.")
        self.loader = loader_of(args, given, engine)
        sources = sources_of(args, given, engine)
        self.context = shared_context(sources, context_of(self.loader.config(given.model)))
        self.args = args = in_use(args, self.context)
        with_rows = dataclasses.replace(given, train_dataset=self.rows)
        shows_bars = world.is_main and not args.disable_tqdm
        self.datasets = first_datasets(args, with_rows, self.loader, self.context, shows_bars, expects_pictures)
        check_teachers(sources, given.model, self.loader, self.datasets)
        tokenizer = self.datasets.processing_class
        self.given = given = dataclasses.replace(given, tokenizer=tokenizer)
        if before_loading:
            before_loading(planned_setup(args, given, engine, self.loader, self.datasets, plan, sources), world.device)

        from_the_models = self._load_models(sources, teachers)
        self.provenance = Provenance(self.teachers)
        state = transformers.TrainerState()
        state.is_world_process_zero = world.is_main
        state.is_local_process_zero = int(os.environ.get("LOCAL_RANK", 0)) <= 0
        model = engine.network.policy.model
        callbacks = Callbacks(self.trackers + given.callbacks, config, state, model, tokenizer, engine.optimizer)
        callbacks.handler.lr_scheduler = given.scheduler
        parts = self._parts(args, given, self.datasets, callbacks, running=None)
        made_from = self.provenance.of(given, self.datasets, parts["scorer"].sources)
        record = Record(made_from, model_settings(engine.network))
        self.run = Run(
            **parts,
            **from_the_models,
            plan=plan,
            engine=engine,
            schedule=Schedule(engine.optimizer, args, given.scheduler),
            state=state,
            callbacks=callbacks,
            logbook=Logbook(args, state, callbacks, record),
            meter=Meter(world.device),
            signals=Signals(world),
            record=record,
            seed=args.seed,
            model_name=name_of(given.model),
        )
        if world.size > 1:
            transformers.set_seed((args.seed + world.rank) % 2**32)  # for dropout and users' functions

    def _datasets(self, args: TrainerConfig, given: Arguments, rows: Any) -> Datasets:
        shows_bars = self.engine.world.is_main and not args.disable_tqdm
        return edited_datasets(args, dataclasses.replace(given, train_dataset=rows), self.datasets, shows_bars)

    def _load_models(self, sources: list[Source], teachers: Teachers | None) -> dict[str, Any]:
        """Returns the fields of a run that can be taken only before the weights are sharded."""
        args = self.args
        given = self.given
        engine = self.engine
        (transformers.enable_full_determinism if args.full_determinism else transformers.set_seed)(args.seed)
        if args.tf32 is not None:
            torch.backends.cuda.matmul.fp32_precision = "tf32" if args.tf32 else "ieee"
        longest = self.datasets.longest_row(args.max_completion_length)
        network = network_of(args, given, engine, self.loader, longest, self.algorithm.has_critic, self.datasets)
        self.frozen = None
        if args._kl_weight:
            self.frozen = roles.load_reference(network, given.ref_model, self.loader, longest, engine.shards_weights)
        unchanging = self.frozen or network
        beside_text = unused_weights(unchanging) | picture_weights(unchanging)
        towers = {name for name in beside_text if name.startswith("policy.")}
        fields = {
            "frozen_fingerprint": fingerprint(unchanging),
            "fingerprint_of_text": fingerprint(unchanging, left_out=towers) if towers else None,
            "leftovers": self.loader.leftovers(given.model, network.policy.model),
        }
        # Only now is anything cast, since checkpoints hold the fingerprints of the weights as they were loaded.
        set_quantised_types(args, network, is_own=is_name(given.model), is_policy=True)
        self.narrowed: Types = {}
        self.reference_masters: dict[str, torch.Tensor] = {}
        if self.frozen is not None:
            set_quantised_types(args, self.frozen, is_own=is_name(given.ref_model or given.model))
            is_own_copy = is_name(given.ref_model) or (given.ref_model is None and engine.shards_weights)
            if is_own_copy and not network.policy.sight:
                drop_weights(self.frozen, towers)  # which it cannot share with the policy
            self.narrowed = place_reference(args, given, engine, self.frozen, network)
        self.teachers = teachers or load_teachers(sources, network, engine, longest)
        learning.place_with_optimizer(args, given, engine, network)
        self.weights = edits.weights_that_train(engine)
        return fields

    def _parts(
        self, args: TrainerConfig, given: Arguments, datasets: Datasets, callbacks: Callbacks, running: Run | None
    ) -> dict[str, Any]:
        """The fields of a run that hold no state of it, and so can be made again. running: the run, if it exists."""
        engine = self.engine
        algorithm = self.algorithm(args, given.advantage_estimator, given.objective)
        sampler = sampler_of(args, given, engine, datasets, running.sampler if running else None)
        tokenizer = datasets.encoder.tokenizer
        scorer, rule = scorer_of(
            args, given, engine, tokenizer, self.loader, algorithm.reward_models_read_ids, sampler.has_turns
        )
        passes = learning.passes_of(args, engine, running.measurer.passes if running else None)
        measurer = learning.measurer_of(args, engine, passes, self.frozen, self.teachers, sampler.generator)
        return {
            "algorithm": algorithm,
            "prompts": datasets.train,
            "held_out": datasets.held_out,
            "open_held_out": datasets.open_held_out,
            "tokenizer": tokenizer,
            "processing_class": given.tokenizer,
            "sampler": sampler,
            "scorer": scorer,
            "reward_rule": dataclasses.replace(rule, is_only_logged=not algorithm.learns_from_rewards),
            "measurer": measurer,
            "learner": learning.learner_of(args, measurer, algorithm, callbacks, running.learner if running else None),
            "reference": learning.reference_of(args, self.frozen, engine, self.reference_masters),
            "length": args,
            "output": args,
            "max_staleness": args.max_staleness,
            "refill_factor": args.dynamic_sampling_max_factor if args.dynamic_sampling else None,
        }

    def baseline(self, model: Any) -> Run:
        """A run that evaluates another model as this one does its own."""
        names = {field.name for field in dataclasses.fields(self.args)}
        args = snapshot(self.args)
        vars(args).update({name: value for name, value in _UNUSED_BY_A_BASELINE.items() if name in names})
        has_pictures = self.datasets.has_pictures or bool(self.datasets.processor and self.datasets.may_have_pictures)
        finder = self.datasets.encoder.finder
        vars(args)["hide_image_column"] |= finder.wants_pixels and not finder.has_pictures
        may_see = has_pictures or bool(self.datasets.processor and not (self.datasets.train or self.given.has_turns))
        reads_alike = not is_name(model) or (may_see and see_alike(self.loader, model, self.given.model))
        if reads_alike:
            vars(args)["processor_kwargs"] = None  # which the processor has had
        if self.teachers:
            args.beta = self.args.beta  # it picks the divergence that the two are compared by
        same_task = Arguments(
            model=model,
            rewards=list(self.run.scorer.sources.values()),
            tokenizer=self.run.processing_class if reads_alike else None,
            quantization_config=self.given.quantization_config if is_name(model) else None,
            tools=self.given.tools,
            environment=self.given.environment,
            environment_factory=self.given.environment_factory,
            agent=self.given.agent,
            teacher_model=self.given.teacher_model,
        )
        return Builder(args, self.algorithm, same_task, expects_pictures=has_pictures, teachers=self.teachers).run

    # Later edits

    def follow(self, config: TrainerConfig, replaced: dict[str, Any], will_train: bool) -> bool:
        """Makes the run that of this config and these other arguments, or refuses. Every process must call it.

        Returns whether there was anything to follow.
        """
        run = self.run
        wanted = checked_config(config, before=self.seen)
        changed = {*edited(self.seen, wanted), *replaced}
        waiting = changed & edits.AFTER_THE_ROLLOUT if run.steps_left else set()
        run.record.waiting = {name: getattr(wanted, name) for name in waiting}
        for name in () if will_train else changed & edits.USED_IN_LOADING:  # one config may serve a whole sweep
            run.logbook.warn_once(name, f"{name} has changed in the config, but this trainer keeps its own.")
            waiting.add(name)
        vars(wanted).update({name: getattr(self.seen, name) for name in waiting})
        changed -= waiting
        if will_train and edits.weights_that_train(self.engine) != self.weights:
            changed.add(edits.WEIGHTS)
        run.callbacks.config = config
        if not (changed := self._on_any_process(changed, wanted)):
            return bool(waiting)

        loaded: dict[str, Any] = {"rewards": list(run.scorer.sources.values())}
        given = with_a_tokenizer_each(dataclasses.replace(self.given, **loaded | replaced), changed)
        args = in_use(wanted, self.context)
        check(args, self.algorithm, given, is_built=True)
        edits.refuse_what_cannot_change(run, args, given, changed)
        before = fixed_options(self.args) | run.record.given
        self._rewire(args, given, changed)
        self.seen = wanted
        self._record(before, changed)
        return True

    def _on_any_process(self, changed: set[str], wanted: TrainerConfig) -> set[str]:
        world = self.engine.world
        found = world.gather((changed, fixed_options(wanted) if changed else None))
        if not (changed := set().union(*(names for names, _ in found))):
            return changed
        options = [each or fixed_options(self.seen) for _, each in found]
        if uneven := [name for name in options[0] if any(each[name] != options[0][name] for each in options)]:
            raise UsageError(f"{', '.join(uneven)} differs between the processes. Make the same edit on each.")
        return changed

    def _rewire(self, args: TrainerConfig, given: Arguments, changed: set[str]) -> None:
        run = self.run
        engine = self.engine
        if changed & edits.OF_ROLLOUTS_AHEAD:
            run.drop_ahead()
        if args.sync_ref_model and self.frozen is not None:
            widen_to_sync(engine, self.frozen, self.narrowed, self.reference_masters)
        rows = training_rows(args, given) if changed & {"train_dataset", "prompt_column"} else self.rows
        datasets = self._datasets(args, given, rows) if changed & edits.OF_THE_PROMPTS else self.datasets
        if "tokenizer" in changed:
            check_teachers(sources_of(args, given, engine), given.model, self.loader, datasets)
        plan = learning.plan_of(args, self.algorithm, engine.world.size) if changed & edits.OF_THE_PLAN else run.plan
        if datasets.train and run.prompts and "train_dataset" not in changed:
            datasets.train.go_on_from(run.prompts)
        for network in self._networks():
            allow_for_rows(network, datasets.longest_row(args.max_completion_length))
        self._follow_optimizer(args, given, changed)
        parts = self._parts(args, given, datasets, run.callbacks, running=run)

        if "beta" not in changed:
            parts["algorithm"].kl_coefficient = run.algorithm.kl_coefficient
        for network in self._networks():
            network.temperature = args.temperature
        vars(run).update(parts, plan=plan)
        run.logbook.output = run.schedule.options = self.args = args
        run.callbacks.handler.processing_class = given.tokenizer
        self.given = given
        self.rows = rows
        self.datasets = datasets
        if changed & edits.OF_THE_PROMPTS:
            run.keep_position()
        if changed & {"report_to", "logging_dir"}:
            self._swap_trackers()
        if "log_level" in changed:
            set_level(args.log_level)
        if changed & edits.OF_THE_LENGTH and run.open_folder:
            set_length(run)
        elif changed & edits.OF_THE_LENGTH and run.schedule.started:
            start_schedule(run, args.max_steps if args.max_steps > 0 else run.schedule.total_steps)

    def _networks(self) -> list[Network]:
        teachers = self.teachers.by_name.values() if self.teachers else ()
        return [*filter(None, (self.engine.network, self.frozen)), *(teacher.network for teacher in teachers)]

    def _follow_optimizer(self, args: TrainerConfig, given: Arguments, changed: set[str]) -> None:
        run = self.run
        engine = self.engine
        if edits.WEIGHTS in changed and not edits.weights_that_train(engine).items() <= self.weights.items():
            raise UsageError("Weights can be frozen now, but not added, unfrozen or cast. Do that before the trainer.")
        if changed & edits.OF_A_NEW_OPTIMIZER:
            learning.place_with_optimizer(args, given, engine, engine.network)
            self.weights = edits.weights_that_train(engine)
            run.callbacks.handler.optimizer = engine.optimizer
        elif tuned := changed & edits.OF_THE_OPTIMIZER:
            learning.retune_optimizer(args, engine, only_the_rate=tuned == {"learning_rate"})
        if changed & (edits.OF_A_NEW_OPTIMIZER | {"scheduler"}):
            run.schedule = Schedule(engine.optimizer, args, given.scheduler)
            run.callbacks.handler.lr_scheduler = given.scheduler
        engine.max_norm = args.max_grad_norm

    def _swap_trackers(self) -> None:
        listeners = self.run.callbacks.handler.callbacks
        others = [callback for callback in listeners if callback not in self.trackers]
        self.trackers = trackers(listed(self.args.report_to), self.args.logging_dir)
        listeners[:] = [*others[:1], *self.trackers, *others[1:]]

    def _record(self, before: dict[str, Any], changed: set[str]) -> None:
        run = self.run
        record = run.record
        record.given = self.provenance.of(self.given, self.datasets, run.scorer.sources)
        if run.step:
            record.note_changes(run.step, before, fixed_options(self.args) | record.given)
        if folder := run.open_folder:
            values = self.args.to_dict()
            record.edits |= {name: values[name] for name in changed & {*before, *record.length, *edits.OF_THE_PLAN}}
            run.world.on_main(lambda: describe(run, folder))
