"""The public trainers. Each is a face over one run; what they have only because TRL's have it is in `compat`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from transformers import TrainerState
from transformers.trainer_utils import TrainOutput

from covey import by_hand, editable
from covey.algorithms.base import Algorithm
from covey.algorithms.distillation import Distillation
from covey.algorithms.grpo import GRPO
from covey.algorithms.ppo import PPO
from covey.algorithms.rloo import RLOO
from covey.arguments import Arguments, listed
from covey.build import Builder
from covey.by_hand import InRolloutFunc, OpenRun
from covey.compat.attributes import Attributes
from covey.compat.overrides import refuse_overrides
from covey.compat.trainer_keywords import respelt
from covey.compat.trainer_surface import TrainerSurface
from covey.config.algorithms import DistillationConfig, GRPOConfig, PPOConfig, RLOOConfig
from covey.config.common import TrainerConfig
from covey.console import log
from covey.editable import Rollouts
from covey.errors import UsageError
from covey.loop import learn
from covey.models.overrides import overridden
from covey.rollout.rewards import Rewards
from covey.rollout.scoring import tell_of_failures
from covey.run import evaluation, hub, saving
from covey.run.group_records import group_records
from covey.run.hooks import Hooks, OpenRunHooks, Owner
from covey.run.opening import opened, start_schedule
from covey.run.randomness import random_state_kept
from covey.run.sampling import sample_now
from covey.run.supply import DatasetSupply, Supply
from covey.run.terminal import completion_rows, show_completions
from covey.wiring.agents import own_reward_names


class Trainer(TrainerSurface):
    """What the trainers share, which is all but the algorithm.

    Each method first makes the run follow whatever has been assigned to the trainer or to its `args`.
    """

    _config: ClassVar[type[TrainerConfig]]
    _algorithm: ClassVar[type[Algorithm[Any]]]
    _before_loading: Any = None  # for a dry run

    model: Any  # these two, and the others that TRL's trainers have, are set by `Attributes`
    state: TrainerState

    def __init__(
        self,
        model: Any = None,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        *,
        peft_config: Any = None,
        quantization_config: Any = None,
        reward_model: Any = None,
        ref_model: Any = None,
        value_model: Any = None,
        tools: list[Callable[..., Any]] | None = None,
        environment: Callable[[], Any] | None = None,
        environment_factory: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
        agent: Callable[..., Any] | None = None,
        rollout_func: Callable[[list[Any], Any], dict[str, Any]] | None = None,
        advantage_estimator: Callable[..., Any] | None = None,
        objective: Callable[..., Any] | None = None,
        **older: Any,
    ) -> None:
        refuse_overrides(self)
        teacher_model = older.pop("teacher_model", None) if self._algorithm.has_teacher else None
        main = respelt(self, older, args=args, model=model, ref_model=ref_model, processing_class=processing_class)
        self.args = self._config() if main["args"] is None else main["args"]
        self._check_config()
        if value_model is not None and not self._algorithm.has_critic:
            raise UsageError(f"{type(self).__name__} has no critic, so it takes no value_model.")
        given = Arguments(
            model=main["model"],
            rewards=listed(reward_funcs) + listed(reward_model),
            reward_tokenizers=listed(reward_processing_classes),
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            tokenizer=main["processing_class"],
            callbacks=list(callbacks or ()),
            optimizer=optimizers[0],
            scheduler=optimizers[1],
            ref_model=main["ref_model"],
            value_model=value_model,
            teacher_model=teacher_model,
            peft_config=peft_config,
            quantization_config=quantization_config,
            tools=tools,
            environment=environment,
            environment_factory=environment_factory,
            agent=agent,
            rollout_func=self._given_the_trainer(rollout_func),
            advantage_estimator=advantage_estimator,
            objective=objective,
            trainer_class=None if type(self).__module__ == __name__ else type(self),
        )
        self._builder = Builder(self.args, self._algorithm, given, self._before_loading)
        self._run = self._builder.run
        self._hooks: Hooks | None = None  # inside open_run(), between its updates
        self._in_rollout_func: InRolloutFunc | None = None
        self._run.logbook.send = self._send_to_log
        self._attributes = Attributes(self)
        self._show()
        self._run.callbacks.fire("on_init_end")

    def _check_config(self) -> None:
        if not isinstance(self.args, self._config):
            kind = f"{type(self.args).__module__}.{type(self.args).__name__}"
            raise UsageError(f"args must be a covey.{self._config.__name__}, not a {kind}.")

    def _show(self) -> None:
        given = self._builder.given
        users_own = dataclasses.replace(given, rollout_func=getattr(given.rollout_func, "__wrapped__", None))
        self._attributes.show(self._run, self.args, users_own)

    def _follow_edits(self, will_train: bool = False) -> None:
        refuse_overrides(self)
        self._check_config()
        replaced = self._attributes.take_edits(self._run, self.args)
        if "rollout_func" in replaced:
            replaced["rollout_func"] = self._given_the_trainer(replaced["rollout_func"])
        has_changed = self._builder.follow(self.args, replaced, will_train)
        if has_changed or self._attributes.are_stale(self._run):
            self._show()

    def _given_the_trainer(self, rollout_func: Callable[..., Any] | None) -> Callable[..., Any] | None:
        return None if rollout_func is None else _RolloutFunc(rollout_func, self)

    # Training

    def train(
        self,
        resume_from_checkpoint: bool | str | Path | None = None,
        trial: None = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Trains to the configured length. Unless save_strategy is "no", the final model is saved in output_dir.

        ignore_keys_for_eval: taken because TRL's method has it. No output of the model enters an evaluation.
        """
        if trial is not None:
            raise UsageError("train() takes no trial. Build a trainer for each set of options.")
        self._follow_edits(will_train=True)
        run = self._run
        own_stages = [name for name in _STAGES if self._overrides(name)]
        if run.prompts is None and "sample" not in own_stages:
            raise UsageError("train() needs a train_dataset.")
        if own_stages and run.refill_factor:
            raise UsageError(f"dynamic_sampling would not call your {own_stages[0]}(). Refill the groups there.")
        if own_stages:
            self._refuse_staleness()
        with self._opened(resume_from_checkpoint) as hooks:
            if own_stages:
                self._train_by_hand(hooks, scores="score" in own_stages)
            else:
                learn(run, hooks, DatasetSupply(run))
        return TrainOutput(run.step, hooks.summary["train_loss"], hooks.summary)

    def _overrides(self, name: str) -> bool:
        return getattr(getattr(self, name), "__func__", None) is not _STAGES[name]

    def _refuse_staleness(self) -> None:
        if self._run.max_staleness:
            raise UsageError("max_staleness is for train() with its own stages. A loop by hand says when to sample.")

    def _train_by_hand(self, hooks: Hooks, scores: bool) -> None:
        with self._updating_with(hooks):
            while not hooks.should_stop:
                rollouts = self.sample()
                self.update(rollouts, *[self.score(rollouts)] if scores else [])

    @contextmanager
    def open_run(self, resume_from_checkpoint: bool | str | Path | None = None) -> Iterator[OpenRun]:
        """Inside this block `update()` does all that a step of `train()` does: callbacks, logs, checkpoints and more.

        It gives a handle with `should_stop` and `save_checkpoint()`. The final model is saved as by `train()`.
        """
        self._follow_edits(will_train=True)
        self._refuse_staleness()
        with self._opened(resume_from_checkpoint) as hooks, self._updating_with(hooks):
            yield OpenRun(self._run, hooks)

    @contextmanager
    def _updating_with(self, hooks: Hooks) -> Iterator[None]:
        run = self._run
        run.drop_ahead()
        learn(run, hooks, Supply(run), last_step=run.step + len(run.steps_left))  # if saved inside a rollout
        with overridden("_hooks", [(self, hooks)]):
            yield

    @contextmanager
    def _opened(self, resume: bool | str | Path | None) -> Iterator[OpenRunHooks]:
        if self._run.open_folder:
            raise UsageError("This trainer's run is open already. Inside open_run(), use sample() and update().")
        if self.args.push_to_hub:
            self._create_repository()
        owner = Owner(
            evaluate=lambda: self.evaluate(),
            show_completions=lambda: self.generate_completions(),
            follow_edits=functools.partial(self._follow_edits, will_train=True),
            upload_checkpoint=self._upload_checkpoint,
            save_final_model=self._save_final_model,
        )
        with opened(self._run, self.args.resume_from_checkpoint if resume is None else resume, owner) as hooks:
            yield hooks

    def _create_repository(self) -> None:
        """So that a wrong token shows before the first step, and not after the last."""
        args = self.args
        self._run.world.on_main(lambda: hub.create(self._repository, args.hub_token, args.hub_private_repo))

    def _save_final_model(self, is_there: bool) -> None:
        if self.args.push_to_hub:
            url = self._upload(self._output_dir, "End of training") if is_there else self.push_to_hub()
            log.info(f"Uploaded: {url}")
        elif self.args.save_strategy != "no" and not is_there:
            self.save_model()

    # A loop by hand

    def sample(self, prompts: Sequence[Any] | None = None, *, num_generations: int | None = None) -> Rollouts:
        """A group of completions for each prompt: texts, chats or dataset rows; by default train_dataset's next.

        Inside a `rollout_func` it samples from the present policy, on this process alone.
        """
        run = self._run
        if inside := self._in_rollout_func:
            return editable.handed_out(inside.sample(by_hand.encoded(run, prompts), num_generations), run.sampler)
        self._follow_edits()
        if prompts is None and run.prompts is None:
            raise UsageError("sample() needs prompts, as the trainer has no train_dataset.")
        encoded = run.next_prompts(run.plan.prompts) if prompts is None else by_hand.encoded(run, prompts)
        groups = sample_now(run, encoded, by_hand.checked_group_size(num_generations))
        return editable.handed_out(groups, run.sampler)

    def score(self, rollouts: Rollouts) -> list[float]:
        """Runs the reward functions. Returns each completion's weighted reward, NaN where it has none."""
        if self._in_rollout_func:
            raise UsageError("Inside a rollout_func, call your reward functions yourself, not score().")
        self._follow_edits()
        has_rewards = self._run.scorer.sources or own_reward_names(self._builder.given)
        if not has_rewards and self._run.algorithm.learns_from_rewards:
            raise UsageError("The trainer has no reward functions. Pass your own rewards to update().")
        scored, logged = self._run.score(editable.taken_back(rollouts, self._run.sampler.placeholders))
        by_hand.write_scores(rollouts, scored, logged)
        return Rewards(scored, self._run.reward_rule).totals.flatten().tolist()

    def update(self, rollouts: Rollouts, rewards: Sequence[Any] | None = None) -> dict[str, float]:
        """All the updates that the rollouts feed. rewards: one per completion; by default the reward functions'."""
        run = self._run
        hooks = self._hooks
        run.steps_left = []  # of a rollout that train() stopped in
        self._follow_edits(will_train=True)
        self._refuse_staleness()
        if hooks and hooks.should_stop:
            raise UsageError(f"The run ended at step {run.step}. Go on only while its `should_stop` is false.")
        if rewards is not None:
            if not run.algorithm.learns_from_rewards:
                run.logbook.warn_once(
                    "only logged", "The rewards passed to update() are only logged: reward_coef is 0."
                )
            by_hand.write_rewards(rollouts, rewards, run)
        elif not by_hand.is_scored(rollouts):
            self.score(rollouts)
        rollout = by_hand.rollout_of(rollouts, run)
        if not run.schedule.started:
            start_schedule(run, run.length.max_steps if run.length.max_steps > 0 else None)
            self._show()
        with overridden("_hooks", [(self, None)]):  # so that a callback's own update does not call the callbacks
            metrics = learn(
                run, hooks or Hooks(), Supply(run, rollout), last_step=run.step + run.plan.steps_per_rollout
            )
        editable.release(rollouts, run.sampler)
        if hooks is None:
            run.log()
        return metrics

    # Results

    def evaluate(
        self,
        eval_dataset: Any = None,
        metric_key_prefix: str = "eval",
        *in_trls_order: str,
        compare_to: Any = None,
        ignore_keys: list[str] | None = None,
    ) -> dict[str, float]:
        """Scores each prompt once. compare_to: a second model, for the same prompts and the paired gain over it.

        eval_dataset: also the name of one of the trainer's own. ignore_keys: as `ignore_keys_for_eval` in `train`.
        in_trls_order: the prefix, where `ignore_keys` comes second.
        """
        prefixes = [each for each in (metric_key_prefix, *in_trls_order) if isinstance(each, str)]
        self._follow_edits()
        run = self._run
        own = self._builder.given.eval_dataset
        if isinstance(eval_dataset, str) and isinstance(own, Mapping) and eval_dataset in own:
            eval_dataset = own[eval_dataset]
        streams = run.held_out if eval_dataset is None else run.open_held_out(eval_dataset)
        if not streams:
            raise UsageError("evaluate() needs an eval_dataset.")
        with random_state_kept(run.world.device):
            baseline = None if compare_to is None else self._builder.baseline(compare_to)
        return evaluation.evaluate_and_log(run, streams, prefixes[-1] if prefixes else "eval", baseline)

    def generate_completions(self, sampling: bool = True) -> list[dict[str, Any]]:
        """Shows and returns a table of prompt, completion and score, for the first held-out or training prompts.

        sampling: taken because TRL's method has it. The table is always short, and sampled as training is.
        """
        self._follow_edits()
        run = self._run
        stream = next(iter(run.held_out.values()), run.prompts)
        if stream is None:
            raise UsageError("generate_completions() needs an eval_dataset or a train_dataset.")
        prompts = list(itertools.islice(stream.each(), min(8, run.output.num_completions_to_print or 5)))
        trial = evaluation.sample_and_score(run, prompts, group_size=1)
        tell_of_failures(trial.groups, run.scorer.said, trial.first_error)
        rows = completion_rows(group_records(trial.groups, Rewards(trial.groups, run.reward_rule), run.tokenizer))
        show_completions(f"Step {run.step}", rows)
        return rows

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """A Hugging Face folder: `model` or its adapter, and the tokenizer. Sharded weights need every process."""
        run = self._run
        model = vars(self).get("model")
        other = None if model is run.engine.network.policy.model else model  # a merged adapter, for one
        with overridden("processing_class", [(run, vars(self).get("processing_class") or run.processing_class)]):
            saving.save_model(run, Path(output_dir or self._output_dir), other)


_STAGES = {name: getattr(Trainer, name) for name in ("sample", "score", "update")}


class _RolloutFunc:
    """A user's, as the sampler calls it. A closure would go on with the first trainer in a deep copy of that."""

    def __init__(self, function: Callable[..., Any], trainer: Trainer) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.trainer = trainer

    def __call__(self, prompts: list[Any], group_size: int) -> Any:
        trainer = self.trainer
        with (
            overridden("num_generations", [(trainer, group_size)]),  # so that it is right in evaluation too
            overridden("_in_rollout_func", [(trainer, InRolloutFunc(trainer._run, group_size))]),
        ):
            return self.function(prompts, trainer)


class GRPOTrainer(Trainer):
    """Trains with GRPO or one of its variants."""

    _config = GRPOConfig
    _algorithm = GRPO


class RLOOTrainer(Trainer):
    """Trains with REINFORCE and a leave-one-out baseline."""

    _config = RLOOConfig
    _algorithm = RLOO


class PPOTrainer(Trainer):
    """Trains with PPO. The critic is a value head on the policy, unless `value_model` is given."""

    _config = PPOConfig
    _algorithm = PPO


class DistillationTrainer(Trainer):
    """Trains a student, on its own samples, to predict as a teacher does.

    teacher_model: a name, a model, or a dict of them, among which each row's `teacher_id` picks.
    others: the further keywords of GRPOTrainer, such as `reward_funcs`, `environment` and `agent`.
    """

    _config = DistillationConfig
    _algorithm = Distillation

    def __init__(
        self,
        model: Any = None,
        teacher_model: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: list[Callable[..., Any]] | None = None,
        environment_factory: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
        **others: Any,
    ) -> None:
        super().__init__(
            model,
            teacher_model=teacher_model,
            args=args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
            tools=tools,
            environment_factory=environment_factory,
            **others,
        )
