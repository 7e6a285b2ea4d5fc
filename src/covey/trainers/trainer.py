"""The public face of the loop."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from transformers import TrainerState
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_utils import TrainOutput

from covey.algorithms.base import Algorithm
from covey.algorithms.grpo import GRPO
from covey.algorithms.ppo import PPO
from covey.algorithms.rloo import RLOO
from covey.config.algorithms import GRPOConfig, PPOConfig, RLOOConfig
from covey.config.common import TrainerConfig
from covey.console import log
from covey.errors import UsageError
from covey.metrics import Window, group_records
from covey.models.loading import is_name
from covey.rollouts import Rollouts
from covey.run import evaluation, files, hub, snapshots
from covey.run.terminal import completion_rows, show_completions, show_table
from covey.scoring.rewards import Rewards
from covey.scoring.scorer import checked_scores
from covey.trainers.assembly import Assembly, Given
from covey.trainers.samplers import apply_generation_kwargs
from covey.trainers.session import Session


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


class Trainer:
    """What GRPOTrainer, RLOOTrainer and PPOTrainer share, which is all but the algorithm."""

    _config: ClassVar[type[TrainerConfig]]
    _algorithm: ClassVar[type[Algorithm]]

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
        args, processing_class = older.pop("config", args), older.pop("tokenizer", processing_class)
        model, ref_model = older.pop("policy", model), older.pop("ref_policy", ref_model)
        if older.pop("data_collator", None) is not None:
            log.info("Accepted, but with no job in Covey: data_collator.")
        if older := {name: value for name, value in older.items() if value is not None}:
            raise UsageError(
                f"{type(self).__name__} takes no {', '.join(older)}. Options go in {self._config.__name__}."
            )
        self.args = args = self._config() if args is None else args
        if not isinstance(args, self._config):
            raise UsageError(
                f"args must be a covey.{self._config.__name__}, not a {type(args).__module__}.{type(args).__name__}."
            )
        if value_model is not None and not self._algorithm.has_critic:
            raise UsageError(f"{type(self).__name__} has no critic, so it takes no value_model.")
        args._check()
        apply_generation_kwargs(args)
        args._check()
        if is_name(model) and args.sft_model_path not in (None, str(model)):
            log.info(
                f"The policy and the reference start from sft_model_path, {args.sft_model_path}, not from {model}."
            )
        rewards = _listed(reward_funcs) + _listed(reward_model)
        if args.reward_model_path and all(callable(r) and not hasattr(r, "config") for r in rewards):
            rewards.append(args.reward_model_path)
        if not rewards and environment is None and train_dataset is not None:
            raise UsageError("There is no reward. Pass reward_funcs or reward_model.")
        tokenizers = _listed(reward_processing_classes) or [None] * len(rewards)
        if len(tokenizers) == 1:  # one serves every reward model
            tokenizers *= len(rewards)
        given = Given(
            model=args.sft_model_path or model if model is None or is_name(model) else model,
            rewards=rewards,
            reward_tokenizers=tokenizers,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            tokenizer=processing_class,
            ref_model=ref_model,
            value_model=getattr(args, "value_model_path", None) if value_model is None else value_model,
            peft_config=peft_config,
            quantization_config=quantization_config,
            optimizer=optimizers[0],
            tools=tools,
            environment=environment,
            rollout_func=rollout_func and functools.partial(self._call_rollout_func, rollout_func),
        )
        if optimizers[1] is not None and optimizers[0] is None:
            raise UsageError("A scheduler needs its optimizer: pass optimizers=(optimizer, scheduler).")
        callbacks = self._trackers() + list(callbacks or ())
        self.state = TrainerState()
        self._parts = Assembly(args, self._algorithm(args, advantage_estimator, objective), given, self.state)
        self._loop, self._world = self._parts.loop, self._parts.world
        self.state.is_world_process_zero = self._world.is_main
        self.state.is_local_process_zero = int(os.environ.get("LOCAL_RANK", 0)) <= 0
        self.model, self.processing_class = self._parts.model, self._parts.tokenizer
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.num_generations = args.num_generations
        self.num_generations_eval = args.num_generations_eval or args.num_generations
        self._session = Session(self, self._parts, callbacks, optimizers[1])
        self._session.fire("on_init_end")

    def _trackers(self) -> list[Any]:
        names = [name for name in _listed(self.args.report_to) if name != "none"]
        try:
            return [tracker() for name in names for tracker in get_reporting_integration_callbacks(name)]
        except (ValueError, RuntimeError) as error:
            raise UsageError(f"report_to: {error}") from error

    def _call_rollout_func(self, function: Callable[..., Any], prompts: list[Any], group: int) -> Any:
        self.num_generations = group  # so that it is right in evaluation too
        try:
            return function(prompts, self)
        finally:
            self.num_generations = self.args.num_generations

    @functools.cached_property
    def accelerator(self) -> Any:
        """An `accelerate.Accelerator` for the same processes, for scripts that use its helpers."""
        from accelerate import Accelerator

        return Accelerator(cpu=self._world.device.type == "cpu")

    def add_callback(self, callback: Any) -> None:
        self._session.callbacks.add_callback(callback)

    def train(self, resume_from_checkpoint: bool | str | Path | None = None) -> TrainOutput:
        """Trains to the configured length. Unless save_strategy is "no", the final model is saved in output_dir."""
        if self._loop.stream is None:
            raise UsageError("train() needs a train_dataset.")
        self.args._check()
        metrics = self._session.train(
            self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        )
        if self.args.push_to_hub:
            log.info(f"Uploaded: {self.push_to_hub()}")
        elif self.args.save_strategy != "no":
            self.save_model()
        return TrainOutput(self.state.global_step, metrics.get("train_loss", 0.0), metrics)

    def sample(self, prompts: Sequence[Any] | None = None) -> Rollouts:
        """A group of completions for each prompt: texts, chats or dataset rows; by default train_dataset's next."""
        if prompts is not None:
            rows = [row if isinstance(row, dict) else {self.args.prompt_column: row} for row in prompts]
            return self._loop.sample(list(self._parts.held_out(rows)[""].each()))
        if self._loop.stream is None:
            raise UsageError("sample() needs prompts, as the trainer has no train_dataset.")
        return self._loop.sample(self._loop.stream.take(self._loop.plan.prompts))

    def score(self, rollouts: Rollouts) -> list[float]:
        """Runs the reward functions. Returns each completion's weighted reward, NaN where it has none."""
        if not self._loop.scorer.sources and self._parts.given.environment is None:
            raise UsageError("The trainer has no reward functions. Pass your own rewards to update().")
        self._loop.score(rollouts)
        return Rewards(rollouts, self._loop.rule).totals.flatten().tolist()

    def update(self, rollouts: Rollouts, rewards: Sequence[Any] | None = None) -> dict[str, float]:
        """All the updates that the rollouts feed. rewards: one per completion; by default the reward functions'."""
        loop, rows, session = self._loop, rollouts.completions, self._session
        scored = all(row.rewards for row in rows)
        if rewards is not None:
            scores = checked_scores("passed to update()", rewards, rows)
            # score()'s own result has the weights and penalties in it already
            if not scored or scores != checked_scores("", Rewards(rollouts, loop.rule).totals.flatten(), rows):
                for row, score in zip(rows, scores, strict=True):
                    row.rewards = {"given": score}
        elif not scored:
            self.score(rollouts)
        if not session.scheduled:
            session.schedule(self.args.max_steps if self.args.max_steps > 0 else None)
        window, metrics = Window(), loop.estimate(rollouts, rollouts)
        while loop.progress.steps:
            window.add(session.step(metrics))
            metrics = {}
        session.log_window()
        return window.means()

    def evaluate(
        self, eval_dataset: Any = None, metric_key_prefix: str = "eval", *, compare_to: Any = None
    ) -> dict[str, float]:
        """Scores each prompt once. compare_to: a second model, for the same prompts and the paired gain over it."""
        streams = self._parts.eval_streams if eval_dataset is None else self._parts.held_out(eval_dataset)
        if not streams:
            raise UsageError("evaluate() needs an eval_dataset.")
        with snapshots.random_state_kept(self._world.device):
            baseline = None if compare_to is None else self._baseline(compare_to)
        metrics: dict[str, float] = {}
        records: list[dict[str, Any]] = []
        for infix, stream in streams.items():
            result = self._evaluate(stream)
            found, records = result.metrics, records + result.records
            if baseline is not None:
                other = baseline._evaluate(baseline._parts.held_out(stream.rows)[""])
                if other.rewards.shape != result.rewards.shape:
                    raise UsageError("The two models skip different prompts as too long. Cut them, or remove them.")
                found = found | evaluation.compare(result, other)
            metrics |= {f"{metric_key_prefix}_{infix}{name}": value for name, value in found.items()}
            log.info(
                f"Step {self.state.global_step}: held-out {infix}reward {found['reward']:.4g} "
                f"(95% interval {found['reward_ci_low']:.4g} to {found['reward_ci_high']:.4g}, "
                f"{found['prompts']} prompts)"
            )
        self._session.record(metrics, "eval", records)
        self._session.fire("on_evaluate", metrics)
        return metrics

    def _evaluate(self, stream: Any) -> evaluation.Evaluation:
        args, group = self.args, self.args.num_generations_eval or self.args.num_generations
        return evaluation.evaluate(
            self._loop, stream, group, args.per_device_eval_batch_size, args.pass_threshold, self._parts.shows_bars
        )

    def _baseline(self, model: Any) -> "Trainer":
        unused = {"sft_model_path": None, "beta": 0.0, "sync_ref_model": False, "report_to": "none", "use_vllm": False}
        unused |= {"eval_strategy": "no", "eval_on_start": False, "metric_for_best_model": None, "save_strategy": "no"}
        unused |= {"load_best_model_at_end": False, "adap_kl_ctrl": False, "value_model_path": None}
        names = {field.name for field in dataclasses.fields(self.args)}
        given, tokenizer = self._parts.given, None if is_name(model) else self.processing_class
        return _BY_CONFIG[self._config](
            model,
            list(self._loop.scorer.sources.values()),
            dataclasses.replace(self.args, reward_model_path=None, **{k: v for k, v in unused.items() if k in names}),
            processing_class=tokenizer,
            tools=given.tools,
            environment=given.environment,
        )

    def generate_completions(self, sampling: bool = True) -> list[dict[str, Any]]:
        """Shows and returns a table of prompt, completion and score, for the first held-out or training prompts.

        sampling: taken because TRL's method has it. The table is always short, and sampled as training is.
        """
        stream = next(iter(self._parts.eval_streams.values()), self._loop.stream)
        if stream is None:
            raise UsageError("generate_completions() needs an eval_dataset or a train_dataset.")
        prompts = list(itertools.islice(stream.each(), min(8, self.args.num_completions_to_print or 5)))
        rollouts = evaluation.sample_and_score(self._loop, prompts, 1)[0]
        rows = completion_rows(group_records(rollouts, Rewards(rollouts, self._loop.rule)))
        show_completions(f"Step {self.state.global_step}", rows)
        return rows

    def _write_model(self, folder: Path) -> None:
        with self._parts.engine.whole(for_saving=True) as network:

            def write() -> None:
                network.policy.model.save_pretrained(folder)  # type: ignore[operator]
                self.processing_class.save_pretrained(folder)

            self._world.on_main(write)

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """An ordinary Hugging Face folder: the policy or its adapter, and the tokenizer. Call it on every process."""
        self._write_model(Path(output_dir or self.args.output_dir))

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Writes README.md in output_dir."""
        folder, adapter = Path(self.args.output_dir), hasattr(self.model, "peft_config")
        facts = (
            self._algorithm.name,
            self._parts.model_name,
            dataset_name,
            _listed(tags),
            adapter,
            self.args.to_dict(),
        )
        self._write("README.md", hub.model_card(model_name or folder.resolve().name, *facts, self.state))

    def push_to_hub(self, commit_message: str = "End of training", token: str | None = None, **card: Any) -> str:
        """Saves the model and its card, and uploads those alone. card: for `create_model_card`."""
        args, folder = self.args, Path(self.args.output_dir)
        self.save_model()
        self.create_model_card(**card)
        where = (args.hub_model_id or folder.resolve().name, commit_message, token or args.hub_token)
        return self._world.on_main(lambda: hub.upload(folder, *where, args.hub_private_repo, args.hub_revision))

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        show_table(f"{split} metrics", ("metric", "value"), sorted(metrics.items()))

    def save_metrics(self, split: str, metrics: dict[str, float]) -> None:
        self._write(f"{split}_results.json", files.to_json(metrics, indent=2))

    def save_state(self) -> None:
        self._write("trainer_state.json", files.to_json(dataclasses.asdict(self.state), indent=2))

    def _write(self, name: str, text: str) -> None:
        if self._world.is_main:
            Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
            files.replace(Path(self.args.output_dir) / name, [text])


class GRPOTrainer(Trainer):
    """Trains with GRPO or one of its variants."""

    _config, _algorithm = GRPOConfig, GRPO


class RLOOTrainer(Trainer):
    """Trains with REINFORCE and a leave-one-out baseline."""

    _config, _algorithm = RLOOConfig, RLOO


class PPOTrainer(Trainer):
    """Trains with PPO. The critic is a value head on the policy, unless `value_model` is given."""

    _config, _algorithm = PPOConfig, PPO


_BY_CONFIG: dict[type, type[Trainer]] = {trainer._config: trainer for trainer in (GRPOTrainer, RLOOTrainer, PPOTrainer)}
