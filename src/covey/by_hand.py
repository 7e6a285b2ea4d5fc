"""What a loop by hand is given: a handle on the open run, and ways to score its rollouts and learn from them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey import trace
from covey.editable import Rollouts, taken_back
from covey.errors import UsageError
from covey.rollout.scorer import checked_scores
from covey.rollout.scoring import tell_of_failures
from covey.run import snapshots
from covey.run.draw import Rollout
from covey.run.hooks import Hooks
from covey.run.randomness import IN_ROLLOUT_FUNC
from covey.run.run import Run
from covey.trace import FailedScore, Score, ScoredGroup, traces_of

_GIVEN = "given"  # the name of rewards that are passed to update()


class OpenRun:
    """What `with trainer.open_run() as run` gives."""

    def __init__(self, run: Run, hooks: Hooks) -> None:
        self._run = run
        self._hooks = hooks

    @property
    def should_stop(self) -> bool:
        """Whether the run has reached its length, or a callback has ended it."""
        return self._hooks.should_stop

    def save_checkpoint(self) -> Path:
        """Saves one now, between two updates, and returns its folder. Call it on every process."""
        if not self._run.open_folder:
            raise UsageError("This run is closed. Save a checkpoint inside its `with trainer.open_run()` block.")
        return snapshots.save(self._run)


class InRolloutFunc:
    """Samples for one call of a user's `rollout_func`, which each process makes alone."""

    def __init__(self, run: Run, group_size: int) -> None:
        self.run = run
        self.group_size = group_size
        self._calls = itertools.count()

    def sample(self, prompts: list[trace.Prompt], group_size: int | None) -> list[trace.Group]:
        run = self.run
        if run.engine.shards_weights:
            raise UsageError(f"Under {run.engine.name} a rollout_func cannot sample. Use tools or an environment.")
        key = (run.seed, IN_ROLLOUT_FUNC, run.counters.draws, run.world.rank, next(self._calls))
        with run.world.alone():
            sampler = replace(run.sampler, rollout_func=None)
            return sampler.sample(prompts, checked_group_size(group_size) or self.group_size, key)


def checked_group_size(num_generations: int | None) -> int | None:
    if num_generations is not None and not (isinstance(num_generations, int) and num_generations > 0):
        raise UsageError(f"num_generations is {num_generations!r}, but must be 1 or more.")
    return num_generations


def encoded(run: Run, prompts: Any) -> list[trace.Prompt]:
    """From a list of texts, chats or rows; or from one of them alone."""
    if prompts is None:
        raise UsageError("Inside a rollout_func, sample() needs prompts.")
    column = run.output.prompt_column  # type: ignore[attr-defined]
    items = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if items and all(isinstance(item, Mapping) and "role" in item and column not in item for item in items):
        items = [items]
    rows = [row if isinstance(row, Mapping) else {column: row} for row in items]
    return list(run.open_held_out(rows, "sample()'s prompts")[""].each())


def write_scores(rollouts: Rollouts, scored: Sequence[ScoredGroup], logged: dict[str, float]) -> None:
    rollouts._logged = logged
    rollouts._penalty_is_in = False
    for group, found in zip(rollouts.groups, scored, strict=True):
        for row, scores in zip(group.completions, found.scores, strict=True):
            row.rewards = dict(scores.rewards)
            row._judges_failure = scores.failure
            row.extra = row.extra | dict(scores.extra)


def is_scored(rollouts: Rollouts) -> bool:
    return all(row.rewards or row.failure for row in rollouts.completions)


def rollout_of(rollouts: Rollouts, run: Run) -> Rollout:
    rule = run.reward_rule
    if any(not row.ids or len(row.written) != len(row.ids) for row in rollouts.completions):
        raise UsageError("Each completion needs ids, and one entry of `written` for each of them.")
    if rollouts._penalty_is_in:
        rule = replace(rule, unfinished_penalty=0.0)
    groups = taken_back(rollouts, run.sampler.placeholders)
    tell_of_failures(groups, rule.said)
    return Rollout.of(groups, rule, rollouts._logged)


def write_rewards(rollouts: Rollouts, rewards: Sequence[Any], run: Run) -> None:
    """After `score()` they are taken to come from its result, which has `missing_eos_penalty` in it."""
    given = checked_scores("passed to update()", rewards, traces_of(taken_back(rollouts, run.sampler.placeholders)))
    if is_scored(rollouts) and not any(_GIVEN in row.rewards for row in rollouts.completions):
        if all(map(_is_same, given, rollout_of(rollouts, run).rewards.totals.flatten().tolist())):
            return  # each function's own scores stay, for the metrics and per token
        rollouts._penalty_is_in = True
        if run.reward_rule.unfinished_penalty:
            run.logbook.warn_once(
                "penalty",
                "update() was given other rewards than score() returned. They are taken to come from those, so "
                "missing_eos_penalty is not subtracted again. If they do not, subtract it yourself.",
            )
    for row, score in zip(rollouts.completions, given, strict=True):
        if score is not None:  # which is what `score` gave for a judge's failure
            row._judges_failure = score.cause if isinstance(score, FailedScore) else None
        row.rewards = {_GIVEN: None if row.failure or row._judges_failure else score}


def _is_same(given: Score, total: float) -> bool:
    """To the rounding of an fp32 tensor."""
    if given is None:
        return math.isnan(total)
    return not isinstance(given, list) and math.isclose(given, total, rel_tol=1e-6)
