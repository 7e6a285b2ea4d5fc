"""The one owner of a run's parts and of its progress."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainerState

from covey.algorithms.base import Algorithm
from covey.config.common import LengthAndBatch, Output
from covey.config.plan import Plan
from covey.data.stream import PromptStream
from covey.errors import TrainingError
from covey.learn.batch import Experience
from covey.learn.learner import Begun, Learner, Minibatch
from covey.learn.measurer import Measurer
from covey.learn.reference import Reference
from covey.learn.schedule import Schedule
from covey.models.leftovers import Leftovers
from covey.parallel.engine import Engine
from covey.parallel.world import World
from covey.report.findings.of_episodes import CUT_OFF_PREFERRED, cut_off_preferred
from covey.report.findings.of_rewards import NO_REWARD
from covey.report.findings.of_updates import AGAINST_SKIPS, SKIPPED
from covey.rollout.rewards import RewardRule, Rewards
from covey.rollout.sampler import Sampler
from covey.rollout.scorer import Scorer
from covey.rollout.scoring import scored_now
from covey.run.callbacks import Callbacks
from covey.run.draw import Draw, Rollout
from covey.run.folder import RunFolder
from covey.run.group_records import group_records
from covey.run.logbook import Logbook
from covey.run.metrics import Meter, Metrics, describe
from covey.run.randomness import SPLITTING, random_state, set_random_state
from covey.run.record import Record
from covey.run.signals import Signals
from covey.trace import Group, Prompt, ScoredGroup, prompts_of, traces_of

_MOST_SKIPS = 8  # in a row


@dataclass
class Counters:
    """A run's totals so far."""

    draws: int = 0  # calls to the sampler, each of which has its own random stream
    tokens: int = 0
    episodes: int = 0
    skipped_steps: int = 0
    skips_in_a_row: int = 0


@dataclass(frozen=True)
class _Position:
    """All that moves between two updates."""

    prompts: dict[str, Any] | None
    draws: int
    random: dict[str, Any]
    kl_coefficient: float
    meter: dict[str, Any]


@dataclass(kw_only=True, eq=False)
class Run:
    """Owns every part of a run, and all its state that is not inside one of them.

    `build.py` makes it, `loop.py` drives it, and a trainer is a public face over it.
    """

    algorithm: Algorithm[Any]
    plan: Plan
    prompts: PromptStream | None
    held_out: dict[str, PromptStream]  # by the infix of their metrics
    open_held_out: Callable[..., dict[str, PromptStream]]
    tokenizer: Any
    processing_class: Any  # the tokenizer, or the processor that holds it
    sampler: Sampler
    scorer: Scorer
    reward_rule: RewardRule
    engine: Engine
    measurer: Measurer
    learner: Learner
    reference: Reference | None
    schedule: Schedule
    state: TrainerState
    callbacks: Callbacks
    logbook: Logbook
    meter: Meter
    signals: Signals
    record: Record

    length: LengthAndBatch  # two sections of the config as it is in use
    output: Output
    seed: int
    refill_factor: int | None  # dynamic sampling's bound
    max_staleness: int
    model_name: str
    leftovers: Leftovers
    frozen_fingerprint: float  # a checksum of the weights that stay as they are
    fingerprint_of_text: float | None  # the same without the towers, if there are any

    counters: Counters = field(default_factory=Counters)
    ahead: list[Draw] = field(default_factory=list)  # begun, and not yet in hand; the oldest first
    experience: Experience | None = None  # of the rollout in hand
    steps_left: list[list[list[int]]] = field(default_factory=list)  # that it feeds: minibatches of rows
    on_policy: bool = True  # no update has been made since it was sampled
    shown_groups: list[dict[str, Any]] = field(default_factory=list)  # a few of it, for the logs
    due: list[str] = field(default_factory=list)  # the flags for a log or an evaluation that was cut short
    step_has_begun: bool = False  # the callbacks have heard of the step under way
    open_folder: RunFolder | None = None  # while the run is open
    holds_the_best: bool = False  # the weights are the best checkpoint's, and not this step's
    unannounced: bool = False  # the callbacks have not heard of the newest checkpoint
    _begun: Begun | None = None  # of the next update
    _position: _Position | None = None  # to go back to, if the work under way comes to no update

    @property
    def world(self) -> World:
        return self.engine.world

    @property
    def step(self) -> int:
        return self.state.global_step

    @property
    def needs_old_logprobs(self) -> bool:
        return self.algorithm.reads_old_logprobs or self.plan.updates > 1

    def total_steps(self) -> int:
        return self.plan.total_steps(self.length, self.prompts.size if self.prompts else None)

    @property
    def epoch(self) -> float:
        """Of the prompts that have been learnt from."""
        assert self.prompts is not None
        return self.ahead[0].epoch if self.ahead else self.prompts.epoch

    # Rollouts

    def next_prompts(self, count: int) -> list[Prompt]:
        assert self.prompts is not None
        self._note_position()
        with self.signals.interruptible():  # a stream may keep us waiting
            return self.prompts.take(count)

    def end_epoch(self) -> None:
        """Passes over the rest of its prompts. A run whose length is in epochs ends with its last."""
        if self.prompts:
            self.drop_ahead()
            self.prompts.end_epoch()
            self.state.epoch = self.prompts.epoch
            counts_epochs = self.length.max_steps <= 0 and self.length.total_episodes is None
            if counts_epochs and self.state.epoch >= self.length.num_train_epochs:
                self.callbacks.control.should_training_stop = True

    @contextmanager
    def sampling(self) -> Iterator[None]:
        self._note_position()
        with self.meter.timing("sample"), self.signals.interruptible():
            yield

    @contextmanager
    def scoring(self) -> Iterator[None]:
        with self.signals.interruptible(), self.meter.timing("score"), self.meter.waiting():
            yield

    def score(self, groups: Sequence[Group]) -> tuple[list[ScoredGroup], Metrics]:
        """For a loop by hand."""
        with self.scoring():
            return scored_now(self.scorer, groups, self.state)

    def halt(self) -> None:
        """Stops all that is under way: episodes, environments and judges. The draws ahead can be taken up again."""
        for draw in self.ahead:
            draw.halt()
        self.sampler.desk.clear()

    def drop_ahead(self) -> None:
        """Gives their prompts back to the dataset, with any that dynamic sampling has taken since and used."""
        if self.ahead and self.prompts:
            self.halt()
            self.prompts.load_state_dict(self.ahead[0].position)
            self.counters.draws = self.ahead[0].number
            self.ahead = []
            self.keep_position()

    def _note_position(self) -> None:
        if self._position is None:
            prompts = self.prompts.state_dict() if self.prompts else None
            random = random_state(self.world.device)
            kl_coefficient = self.algorithm.kl_coefficient
            self._position = _Position(prompts, self.counters.draws, random, kl_coefficient, self.meter.state())

    def keep_position(self) -> None:
        """What has been sampled so far stays spent, whatever happens next."""
        self._position = None

    def rewind(self) -> None:
        """Makes the run stand as if the rollout or the update that was under way had not begun."""
        self.halt()
        self._begun = None
        if (before := self._position) is not None:
            self.ahead = [draw for draw in self.ahead if draw.number < before.draws]
            if self.prompts and before.prompts:
                self.prompts.load_state_dict(before.prompts)
            self.counters.draws = before.draws
            set_random_state(before.random, self.world.device)
            self.algorithm.kl_coefficient = before.kl_coefficient
            self.meter.load(before.meter)
            self.learner.passes.take_token_counts()
            self.engine.network.kept.clear()
        self.keep_position()

    # Steps

    def plan_steps(self, rollout: Rollout, experience: Experience, metrics: Metrics) -> None:
        """Takes a rollout in hand, in place of any other."""
        if rollout.rewards.totals.isnan().all() and not rollout.rewards.are_absent:
            self.logbook.tell(NO_REWARD)
        elif not experience.batch.mask.any():
            self.logbook.warn_once(
                "no tokens", "Every completion in a rollout was masked. Raise max_completion_length."
            )
        if metrics.get(CUT_OFF_PREFERRED):
            self.logbook.tell(cut_off_preferred(vars(self.output)))
        batch = experience.batch
        draws = rollout.draw.number + 1 if rollout.draw and self.max_staleness else self.counters.draws
        key = (self.seed, SPLITTING, draws)
        self.experience = experience
        self.steps_left = self.plan.steps(len(rollout.groups), batch.group_size, key, batch.failed)
        self.ahead = [draw for draw in self.ahead if draw is not rollout.draw]
        self.on_policy = not rollout.staleness
        self._begun = rollout.begun
        if self.max_staleness:
            self.meter.note({"staleness/max": rollout.staleness})
        self.shown_groups = group_records(
            rollout.groups, rollout.rewards, self.tokenizer, experience, every=self.output.log_completions
        )
        for prompt, trace in zip(prompts_of(rollout.drawn), traces_of(rollout.drawn), strict=True):
            self.counters.episodes += 1
            self.counters.tokens += len(prompt.ids) + trace.length
        self.meter.note(
            rollout.logged | metrics | describe(rollout.drawn, Rewards(rollout.drawn, rollout.rewards.rule))
        )
        self._count_tokens()
        self.keep_position()

    def _count_tokens(self) -> None:
        for name, tokens in self.learner.passes.take_token_counts().items():
            self.meter.count(name, tokens)

    def next_minibatches(self) -> Iterator[Minibatch]:
        """Those of the next step. Each stays in hand until `count_update` has counted it."""
        assert self.experience is not None
        self.meter.note({"learning_rate": self.schedule.rate})
        while updates := self.steps_left[0]:
            self._note_position()
            begun, self._begun = self._begun, None
            yield Minibatch(self.experience, updates[0], self.plan.minibatches, self.on_policy, begun)
        self.steps_left.pop(0)
        if not self.steps_left:
            self.experience = None

    def count_update(self, found: Metrics) -> None:
        self.steps_left[0].pop(0)
        self.on_policy = False
        self.meter.updates.add(self.algorithm.step_metrics(found))
        self._count_tokens()
        self.keep_position()
        if math.isfinite(found["grad_norm"]):
            self.counters.skips_in_a_row = 0
        else:
            self._count_skip(found["loss"])
        self.callbacks.fire("on_optimizer_step")

    def _count_skip(self, loss: float) -> None:
        self.counters.skipped_steps += 1
        self.counters.skips_in_a_row += 1
        cause = "the loss was finite but its gradient was not" if math.isfinite(loss) else f"the loss was {loss}"
        if self.counters.skips_in_a_row >= _MOST_SKIPS:
            raise TrainingError(
                f"{_MOST_SKIPS} updates in a row were skipped, as {cause}. The weights are those from before them. "
                f"{AGAINST_SKIPS}"
            )
        self.logbook.warn_once(SKIPPED, f"An update was skipped, as {cause}. skipped_steps counts these.")

    def end_step(self) -> Metrics:
        metrics = self.meter.take()
        self.logbook.add_step(metrics)
        self.schedule.advance()
        self.state.global_step += 1
        self.holds_the_best = False
        self.step_has_begun = False
        self.state.num_input_tokens_seen = self.counters.tokens
        if self.prompts:
            self.state.epoch = self.epoch
        if self.reference:
            self.reference.after_step(self.step)
        return metrics

    # Output

    def totals(self) -> dict[str, int]:
        counters = self.counters
        return {"num_tokens": counters.tokens, "episode": counters.episodes, "skipped_steps": counters.skipped_steps}

    def log(self) -> None:
        """One line for the steps since the last."""
        self.logbook.log_steps(self.totals(), self.shown_groups)
