"""The public trainers: TRL's surface over one run."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from transformers.trainer_utils import TrainOutput

from covey import by_hand
from covey.algorithms.base import Algorithm
from covey.algorithms.grpo import GRPO
from covey.algorithms.ppo import PPO
from covey.algorithms.rloo import RLOO
from covey.arguments import Arguments, listed
from covey.build import build, build_baseline
from covey.by_hand import OpenRun, Rollouts
from covey.config.algorithms import GRPOConfig, PPOConfig, RLOOConfig
from covey.config.common import TrainerConfig
from covey.console import log
from covey.errors import UsageError
from covey.loop import learn
from covey.models.overrides import overridden
from covey.rollout.rewards import Rewards
from covey.run import evaluation, files, hub
from covey.run.hooks import Hooks
from covey.run.metrics import group_records
from covey.run.opening import opened, start_schedule
from covey.run.randomness import random_state_kept
from covey.run.terminal import completion_rows, show_completions, show_table


class Trainer:
    """What GRPOTrainer, RLOOTrainer and PPOTrainer share, which is all but the algorithm."""

    _config: ClassVar[type[TrainerConfig]]
    _algorithm: ClassVar[type[Algorithm[Any]]]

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
        rollout_func: Callable[[list[Any], Any], dict[str, Any]] | None = None,
        advantage_estimator: Callable[..., Any] | None = None,
        objective: Callable[..., Any] | None = None,
        **older: Any,
    ) -> None:
        name = type(self).__name__
        args = older.pop("config", args)
        model = older.pop("policy", model)
        ref_model = older.pop("ref_policy", ref_model)
        processing_class = older.pop("tokenizer", processing_class)
        if older.pop("data_collator", None) is not None:
            log.info("Accepted, but with no job in Covey: data_collator.")
        if unknown := [key for key, value in older.items() if value is not None]:
            raise UsageError(f"{name} takes no {', '.join(unknown)}. Options go in {self._config.__name__}.")
        self.args = self._config() if args is None else args
        if not isinstance(self.args, self._config):
            raise UsageError(
                f"args must be a covey.{self._config.__name__}, not a {type(args).__module__}.{type(args).__name__}."
            )
        if value_model is not None and not self._algorithm.has_critic:
            raise UsageError(f"{name} has no critic, so it takes no value_model.")

        self._given = Arguments(
            model=model,
            rewards=listed(reward_funcs) + listed(reward_model),
            reward_tokenizers=listed(reward_processing_classes),
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            tokenizer=processing_class,
            callbacks=list(callbacks or ()),
            optimizer=optimizers[0],
            scheduler=optimizers[1],
            ref_model=ref_model,
            value_model=value_model,
            peft_config=peft_config,
            quantization_config=quantization_config,
            tools=tools,
            environment=environment,
            rollout_func=rollout_func and functools.partial(self._call_rollout_func, rollout_func),
            advantage_estimator=advantage_estimator,
            objective=objective,
        )
        self._run = build(self.args, self._algorithm, self._given)
        self._is_open = False
        self._hooks: Hooks | None = None  # inside open_run(), between its updates
        self.state = self._run.state
        self.model = self._run.engine.network.policy.model
        self.processing_class = self._run.tokenizer
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.num_generations = self.args.num_generations
        self.num_generations_eval = self.args.num_generations_eval or self.args.num_generations
        self._run.callbacks.fire("on_init_end")

    def _call_rollout_func(self, function: Callable[..., Any], prompts: list[Any], group_size: int) -> Any:
        self.num_generations = group_size  # so that it is right in evaluation too
        try:
            return function(prompts, self)
        finally:
            self.num_generations = self.args.num_generations

    @functools.cached_property
    def accelerator(self) -> Any:
        """An `accelerate.Accelerator` for the same processes, for scripts that use its helpers."""
        from accelerate import Accelerator

        return Accelerator(cpu=self._run.world.device.type == "cpu")

    def add_callback(self, callback: Any) -> None:
        self._run.callbacks.handler.add_callback(callback)

    def train(self, resume_from_checkpoint: bool | str | Path | None = None) -> TrainOutput:
        """Trains to the configured length. Unless save_strategy is "no", the final model is saved in output_dir."""
        run = self._run
        if run.prompts is None:
            raise UsageError("train() needs a train_dataset.")
        started = time.perf_counter()
        with self._opened(resume_from_checkpoint) as hooks:
            first_step = run.step
            learn(run, hooks, run.next_rollout, last_step=run.state.max_steps)
            seconds = time.perf_counter() - started
        metrics = run.logbook.losses.means() | {
            "train_runtime": seconds,
            "train_steps_per_second": (run.step - first_step) / seconds,
            "epoch": run.state.epoch,
        }
        return TrainOutput(run.step, metrics.get("train_loss", 0.0), metrics)

    @contextmanager
    def open_run(self, resume_from_checkpoint: bool | str | Path | None = None) -> Iterator[OpenRun]:
        """Inside this block `update()` does all that a step of `train()` does: callbacks, logs, checkpoints and more.

        It gives a handle with `should_stop` and `save_checkpoint()`. The final model is saved as by `train()`.
        """
        run = self._run
        with self._opened(resume_from_checkpoint) as hooks:
            learn(run, hooks, run.next_rollout, last_step=run.step + len(run.steps_left))  # if saved inside a rollout
            with overridden("_hooks", [(self, hooks)]):
                yield OpenRun(run, hooks, is_open=lambda: self._is_open)

    @contextmanager
    def _opened(self, resume: bool | str | Path | None) -> Iterator[Hooks]:
        if self._is_open:
            raise UsageError("This trainer's run is open already. Inside open_run(), use sample() and update().")
        self.args._check()
        self._run.tokenizer = self.processing_class
        resume = self.args.resume_from_checkpoint if resume is None else resume
        with (
            overridden("_is_open", [(self, True)]),
            opened(self._run, resume, self.evaluate, self.generate_completions) as hooks,
        ):
            yield hooks
        if self.args.push_to_hub:
            log.info(f"Uploaded: {self.push_to_hub()}")
        elif self.args.save_strategy != "no":
            self.save_model()

    def sample(self, prompts: Sequence[Any] | None = None) -> Rollouts:
        """A group of completions for each prompt: texts, chats or dataset rows; by default train_dataset's next."""
        run = self._run
        if prompts is not None:
            rows = [row if isinstance(row, dict) else {self.args.prompt_column: row} for row in prompts]
            encoded = list(run.open_held_out(rows)[""].each())
        elif run.prompts is not None:
            encoded = run.next_prompts(run.plan.prompts)
        else:
            raise UsageError("sample() needs prompts, as the trainer has no train_dataset.")
        return by_hand.handed_out(run.sample(encoded))

    def score(self, rollouts: Rollouts) -> list[float]:
        """Runs the reward functions. Returns each completion's weighted reward, NaN where it has none."""
        if not self._run.scorer.sources and self._given.environment is None:
            raise UsageError("The trainer has no reward functions. Pass your own rewards to update().")
        scored, logged = self._run.score(by_hand.taken_back(rollouts))
        by_hand.write_scores(rollouts, scored, logged)
        return Rewards(scored, self._run.reward_rule).totals.flatten().tolist()

    def update(self, rollouts: Rollouts, rewards: Sequence[Any] | None = None) -> dict[str, float]:
        """All the updates that the rollouts feed. rewards: one per completion; by default the reward functions'."""
        run = self._run
        hooks = self._hooks
        if hooks and hooks.should_stop:
            raise UsageError(f"The run ended at step {run.step}. Go on only while its `should_stop` is false.")
        if rewards is not None:
            by_hand.write_rewards(rollouts, rewards, run)
        elif not by_hand.is_scored(rollouts):
            self.score(rollouts)
        rollout = by_hand.rollout_of(rollouts, run.reward_rule)
        if not run.schedule.started:
            start_schedule(run, run.length.max_steps if run.length.max_steps > 0 else None)
        run.steps_left = []  # of a rollout that train() stopped in
        with overridden("_hooks", [(self, None)]):  # so that a callback's own update does not call the callbacks
            metrics = learn(run, hooks or Hooks(), lambda: rollout, last_step=run.step + run.plan.steps_per_rollout)
        if hooks is None:
            run.log()
        return metrics

    def evaluate(
        self, eval_dataset: Any = None, metric_key_prefix: str = "eval", *, compare_to: Any = None
    ) -> dict[str, float]:
        """Scores each prompt once. compare_to: a second model, for the same prompts and the paired gain over it."""
        run = self._run
        streams = run.held_out if eval_dataset is None else run.open_held_out(eval_dataset)
        if not streams:
            raise UsageError("evaluate() needs an eval_dataset.")
        with random_state_kept(run.world.device):
            baseline = None if compare_to is None else build_baseline(self.args, self._given, run, compare_to)
        return evaluation.evaluate_and_log(run, streams, metric_key_prefix, baseline)

    def generate_completions(self, sampling: bool = True) -> list[dict[str, Any]]:
        """Shows and returns a table of prompt, completion and score, for the first held-out or training prompts.

        sampling: taken because TRL's method has it. The table is always short, and sampled as training is.
        """
        run = self._run
        stream = next(iter(run.held_out.values()), run.prompts)
        if stream is None:
            raise UsageError("generate_completions() needs an eval_dataset or a train_dataset.")
        prompts = list(itertools.islice(stream.each(), min(8, run.output.num_completions_to_print or 5)))
        groups, _ = evaluation.sample_and_score(run, prompts, group_size=1)
        rows = completion_rows(group_records(groups, Rewards(groups, run.reward_rule)))
        show_completions(f"Step {run.step}", rows)
        return rows

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """An ordinary Hugging Face folder: the policy or its adapter, and the tokenizer. Call it on every process."""
        self._run.tokenizer = self.processing_class
        self._run.write_model(Path(output_dir or self.args.output_dir))

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Writes README.md in output_dir."""
        card = hub.model_card(
            name=model_name or Path(self.args.output_dir).resolve().name,
            algorithm=self._algorithm.name,
            base=self._run.model_name,
            dataset=dataset_name,
            tags=listed(tags),
            adapter=hasattr(self.model, "peft_config"),
            config=self.args.to_dict(),
            state=self.state,
        )
        self._write("README.md", card)

    def push_to_hub(self, commit_message: str = "End of training", token: str | None = None, **card: Any) -> str:
        """Saves the model and its card, and uploads those alone. card: for `create_model_card`."""
        args = self.args
        folder = Path(args.output_dir)
        self.save_model()
        self.create_model_card(**card)
        upload = functools.partial(
            hub.upload,
            folder,
            repository=args.hub_model_id or folder.resolve().name,
            message=commit_message,
            token=token or args.hub_token,
            private=args.hub_private_repo,
            revision=args.hub_revision,
        )
        return self._run.world.on_main(upload)

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        show_table(f"{split} metrics", ("metric", "value"), sorted(metrics.items()))

    def save_metrics(self, split: str, metrics: dict[str, float]) -> None:
        self._write(f"{split}_results.json", files.to_json(metrics, indent=2))

    def save_state(self) -> None:
        self._write("trainer_state.json", files.to_json(dataclasses.asdict(self.state), indent=2))

    def _write(self, name: str, text: str) -> None:
        if self._run.world.is_main:
            Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
            files.replace(Path(self.args.output_dir) / name, [text])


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
