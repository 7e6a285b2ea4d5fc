"""Calling the reward functions, and checking what they return."""

import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from covey.calling import call_with, keywords_for, parameters_of, taken_by
from covey.concurrency import run_all
from covey.data.copies import own_copies, survives_sending
from covey.errors import RewardError, UsageError
from covey.generate.text import decoded
from covey.parallel.world import World
from covey.rollout.reward_model import RewardModel
from covey.trace import Group, Score, ScoredGroup, Scores, Trace, prompts_of, traces_of

ENVIRONMENT = "environment"  # the names of the rewards that episodes bring with them
AGENT = "agent"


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
    """What reward functions log while they score some rows.

    is_sent: other processes will get it, so a value that cannot be pickled is kept as its text.
    """

    def __init__(self, is_sent: bool) -> None:
        self.is_sent = is_sent
        self.metrics: list[tuple[str, float]] = []
        self.extra: dict[int, dict[str, Any]] = {}  # by row

    def hooks(self, rows: int) -> dict[str, Callable[..., None]]:
        def log_extra(column: str, values: list[Any]) -> None:
            values = values.tolist() if hasattr(values, "tolist") else list(values)
            if len(values) != rows:
                raise ValueError(f"log_extra got {len(values)} values of {column} for {rows} completions")
            for row, value in enumerate(own_copies(values)):
                is_stuck = self.is_sent and not survives_sending(value)
                self.extra.setdefault(row, {})[str(column)] = str(value) if is_stuck else value

        def log_metric(name: str, value: float) -> None:
            self.metrics.append((str(name), float(value)))

        return {"log_metric": log_metric, "log_extra": log_extra}


class Scorer:
    """Gives each episode its score from every reward function and reward model.

    Plain functions run one after another on the calling thread, and then the async ones side by side.
    said: the run's warnings so far.
    """

    def __init__(
        self, sources: dict[str, Callable[..., Any] | RewardModel], tokenizer: Any, world: World, said: set[str]
    ) -> None:
        self.said = said
        self.sources = sources
        self.tokenizer = tokenizer
        self.world = world
        self.functions = {name: source for name, source in sources.items() if not isinstance(source, RewardModel)}
        self.models = {name: source for name, source in sources.items() if isinstance(source, RewardModel)}

    def score(self, groups: Sequence[Group], trainer_state: Any) -> tuple[list[ScoredGroup], dict[str, float]]:
        """The groups with their scores, and the means of what the functions logged. Each process does a share."""
        notes = _Notes(is_sent=self.world.size > 1)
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
            for name, reward in traces[row].rewards.items():
                (rewards[name],) = checked_scores(name, [reward], [traces[row]])
            return Scores(rewards, dict(notes.extra.get(row, {})))

        scores = map(scores_of, range(len(traces)))
        return [tuple(next(scores) for _ in group.traces) for group in groups]

    def _inputs(self, name: str, groups: list[Group], hooks: dict[str, Any]) -> dict[str, Any]:
        """Those that the function takes. Each completion's are its own, so that editing them harms nothing."""
        function = self.functions[name]
        wanted = parameters_of(function)
        prompts = prompts_of(groups)
        traces = traces_of(groups)
        pairs = list(zip(prompts, traces, strict=True))
        given: dict[str, list[Any]] = {
            "prompts": [prompt.content for prompt in prompts],
            "completions": [trace.messages() if prompt.is_chat else trace.text for prompt, trace in pairs],
            "completion_ids": [trace.ids for trace in traces],
        }
        if "raw_prompts" in wanted:
            given["raw_prompts"] = [decoded(self.tokenizer, prompt.ids) for prompt in prompts]
        if "raw_completions" in wanted:
            given["raw_completions"] = [decoded(self.tokenizer, trace.ids) for trace in traces]

        rows = [{**prompt.columns, **trace.columns} for prompt, trace in pairs]
        columns = dict.fromkeys(column for row in rows for column in row)
        for keyword, column in keywords_for(function, columns, [*given, *hooks], self.said).items():
            given[keyword] = [row.get(column) for row in rows]

        required = [key for key, parameter in wanted.items() if parameter.default is parameter.empty]
        if lacking := [key for key in required if key not in given and key not in hooks]:
            offered = dict.fromkeys(map(str, [*columns, *given, *hooks]))
            raise UsageError(f"The reward {name} needs {', '.join(lacking)}, but is given {', '.join(offered)}.")
        return {keyword: own_copies(given[keyword]) for keyword in taken_by(function, given)} | hooks

    def _call_functions(self, groups: list[Group], trainer_state: Any, notes: _Notes) -> dict[str, list[Score]]:
        traces = traces_of(groups)
        hooks = {"trainer_state": trainer_state, **notes.hooks(len(traces))}
        scores = {}
        awaited = {}
        with ExitStack() as if_one_raises:
            for name, function in self.functions.items() if groups else ():
                inputs = self._inputs(name, groups, hooks)
                with _blamed(name):
                    returned = call_with(function, **inputs)
                    if inspect.iscoroutine(returned):
                        if_one_raises.callback(returned.close)
                    if inspect.isawaitable(returned):
                        awaited[name] = returned
                    else:
                        scores[name] = checked_scores(name, returned, traces)
            if_one_raises.pop_all()

        async def finish(name: str, pending: Awaitable[Any]) -> list[Score]:
            with _blamed(name):
                return checked_scores(name, await pending, traces)

        if awaited:
            scores |= zip(awaited, run_all(map(finish, awaited, awaited.values())), strict=True)
        return scores
