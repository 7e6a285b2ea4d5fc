"""Calling the reward functions, and checking what they return."""

import copy
import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from covey.calling import call_with, parameters_of
from covey.concurrency import run_all
from covey.errors import RewardError, UsageError
from covey.parallel.world import World
from covey.rollout.reward_model import RewardModel
from covey.trace import Group, Score, ScoredGroup, Scores, Trace, prompts_of, traces_of

ENVIRONMENT = "environment"


def distinct_names(sources: list[Any], taken: tuple[str, ...] = ()) -> list[str]:
    names = list(taken)
    for source in sources:
        while isinstance(source, functools.partial) and not hasattr(source, "__name__"):
            source = source.func
        base = name = getattr(source, "__name__", type(source).__name__).strip("<>")
        for count in range(2, len(names) + 2):
            name = f"{base}_{count}" if name in names else name
        names.append(name)
    return names[len(taken) :]


def checked_scores(name: str, returned: Any, rows: Sequence[Trace]) -> list[Score]:
    """One finite float, None, or list of floats per token, for each row."""
    returned = returned.tolist() if hasattr(returned, "tolist") else returned
    returned = list(returned) if isinstance(returned, Iterator) else returned
    if not isinstance(returned, list | tuple) or len(returned) != len(rows):
        got = f"{len(returned)} scores" if isinstance(returned, list | tuple) else f"a {type(returned).__name__}"
        raise RewardError(f"The reward {name} returned {got} for {len(rows)} completions. Return a list with one each.")

    def number(value: Any, i: int) -> float | None:
        if value is not None and (
            isinstance(value, str | bytes) or not hasattr(value, "__float__") or math.isinf(value)
        ):
            raise RewardError(f"The reward {name} gave {value!r:.80} for completion {i}. Give a finite number or None.")
        return None if value is None or math.isnan(value) else float(value)

    scores: list[Score] = []
    for i, (value, row) in enumerate(zip(returned, rows, strict=True)):
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list | tuple) and len(value) != row.length:
            raise RewardError(
                f"The reward {name} gave {len(value)} values for completion {i}, which has {row.length} tokens. "
                "A per-token reward has one for each entry of completion_ids."
            )
        scores.append([number(x, i) or 0.0 for x in value] if isinstance(value, list | tuple) else number(value, i))
    return scores


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    try:
        yield
    except RewardError:
        raise
    except Exception as error:
        where = inspect.trace(0)[-1]
        raise RewardError(
            f"The reward {name} raised {type(error).__name__}: {error} ({where.filename}, line {where.lineno})"
        ) from error


class _Notes:
    """What reward functions log while they score some rows."""

    def __init__(self) -> None:
        self.metrics: list[tuple[str, float]] = []
        self.extra: dict[int, dict[str, Any]] = {}  # by row

    def hooks(self, rows: int) -> dict[str, Callable[..., None]]:
        def log_extra(column: str, values: list[Any]) -> None:
            for row, value in zip(range(rows), values, strict=True):
                self.extra.setdefault(row, {})[column] = value

        def log_metric(name: str, value: float) -> None:
            self.metrics.append((name, float(value)))

        return {"log_metric": log_metric, "log_extra": log_extra}


class Scorer:
    """Gives each episode its score from every reward function and reward model.

    Plain functions run one after another on the calling thread, and then the async ones side by side.
    """

    def __init__(self, sources: dict[str, Callable[..., Any] | RewardModel], tokenizer: Any, world: World) -> None:
        self.sources = sources
        self.tokenizer = tokenizer
        self.world = world
        self.functions = {name: source for name, source in sources.items() if not isinstance(source, RewardModel)}
        self.models = {name: source for name, source in sources.items() if isinstance(source, RewardModel)}

    def score(self, groups: Sequence[Group], trainer_state: Any) -> tuple[list[ScoredGroup], dict[str, float]]:
        """The groups with their scores, and the means of what the functions logged. Each process does a share."""
        notes = _Notes()
        found = self.world.map(
            lambda places: self._score_share([groups[place] for place in places], trainer_state, notes),
            costs=[sum(trace.length for trace in group.traces) for group in groups],
        )
        logged: dict[str, list[float]] = {}
        for share in self.world.gather(notes.metrics):
            for name, value in share:
                logged.setdefault(name, []).append(value)
        scored = [ScoredGroup(group.prompt, group.traces, scores) for group, scores in zip(groups, found, strict=True)]
        return scored, {name: sum(values) / len(values) for name, values in logged.items()}

    def _score_share(self, groups: list[Group], trainer_state: Any, notes: _Notes) -> list[tuple[Scores, ...]]:
        traces = traces_of(groups)
        by_source: dict[str, list[Score]] = {}
        # If a function fails on one process, all must know before any enters a sharded model's pass.
        self.world.together(lambda: by_source.update(self._call_functions(groups, trainer_state, notes)))
        for name, model in self.models.items():
            by_source[name] = checked_scores(name, model.score(groups), traces)

        def scores_of(row: int) -> Scores:
            rewards = {name: by_source[name][row] for name in self.sources}
            if (reward := traces[row].environment_reward) is not None:
                (rewards[ENVIRONMENT],) = checked_scores(ENVIRONMENT, [reward], [traces[row]])
            return Scores(rewards, notes.extra.get(row, {}))

        scores = map(scores_of, range(len(traces)))
        return [tuple(next(scores) for _ in group.traces) for group in groups]

    def _inputs(self, groups: list[Group], wanted: dict[str, inspect.Parameter]) -> dict[str, Any]:
        """Made afresh for each function, so that one which edits its arguments harms nothing."""
        prompts = prompts_of(groups)
        traces = traces_of(groups)
        rows = [{**prompt.columns, **trace.columns} for prompt, trace in zip(prompts, traces, strict=True)]
        names = dict.fromkeys(name for row in rows for name in row)
        inputs = {name: [row.get(name) for row in rows] for name in names}
        inputs["prompts"] = copy.deepcopy([prompt.content for prompt in prompts])
        inputs["completions"] = [
            copy.deepcopy(trace.messages()) if prompt.is_chat else trace.text
            for prompt, trace in zip(prompts, traces, strict=True)
        ]
        inputs["completion_ids"] = [trace.ids for trace in traces]
        if "raw_prompts" in wanted:
            inputs["raw_prompts"] = [self.tokenizer.decode(prompt.ids) for prompt in prompts]
        if "raw_completions" in wanted:
            inputs["raw_completions"] = [self.tokenizer.decode(trace.ids) for trace in traces]
        return inputs

    def _call_functions(self, groups: list[Group], trainer_state: Any, notes: _Notes) -> dict[str, list[Score]]:
        traces = traces_of(groups)
        hooks = {"trainer_state": trainer_state, **notes.hooks(len(traces))}
        scores = {}
        awaited = {}
        for name, function in self.functions.items() if groups else ():
            wanted = parameters_of(function)
            inputs = self._inputs(groups, wanted) | hooks
            _check_inputs(name, wanted, inputs)
            with _blamed(name):
                returned = call_with(function, **inputs)
                if inspect.isawaitable(returned):
                    awaited[name] = returned
                else:
                    scores[name] = checked_scores(name, returned, traces)

        async def finish(name: str, pending: Awaitable[Any]) -> list[Score]:
            with _blamed(name):
                return checked_scores(name, await pending, traces)

        if awaited:
            scores |= zip(awaited, run_all(map(finish, awaited, awaited.values())), strict=True)
        return scores


def _check_inputs(name: str, wanted: dict[str, inspect.Parameter], inputs: dict[str, Any]) -> None:
    by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    required = [key for key, each in wanted.items() if each.kind in by_keyword and each.default is each.empty]
    if lacking := [key for key in required if key not in inputs]:
        raise UsageError(f"The reward {name} needs {', '.join(lacking)}, but is given {', '.join(inputs)}.")
