"""Calling the reward functions, and checking what they return."""

import asyncio
import copy
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from covey.calling import call_with, parameters_of
from covey.distributed.world import World
from covey.errors import RewardError, UsageError
from covey.rollouts import Completion, Rollouts, Score
from covey.scoring.model import RewardModel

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


def checked_scores(name: str, returned: Any, rows: list[Completion]) -> list[Score]:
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
        if isinstance(value, list | tuple) and len(value) != len(row.ids):
            raise RewardError(
                f"The reward {name} gave {len(value)} values for completion {i}, which has {len(row.ids)} tokens. "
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


class Scorer:
    def __init__(self, sources: dict[str, Callable[..., Any] | RewardModel], tokenizer: Any, world: World) -> None:
        self.sources, self.tokenizer, self.world = sources, tokenizer, world
        self.functions = {name: source for name, source in sources.items() if not isinstance(source, RewardModel)}
        self._loop: asyncio.AbstractEventLoop | None = None  # one for the run, as clients bind to theirs

    def score(self, rollouts: Rollouts, trainer_state: Any) -> dict[str, float]:
        """Fills in every completion's rewards, on all processes. Returns what the functions logged."""
        costs = [sum(len(row.ids) for row in group.completions) for group in rollouts.groups]
        logged: list[tuple[str, float]] = []

        def work(indices: list[int]) -> list[Any]:
            mine = Rollouts([rollouts.groups[i] for i in indices])
            for row in mine.completions:
                row.rewards = dict.fromkeys(self.sources)
                if row.environment_reward is not None:
                    row.rewards |= {ENVIRONMENT: checked_scores(ENVIRONMENT, [row.environment_reward], [row])[0]}
            self.world.together(lambda: self._call_functions(mine, trainer_state, logged) if indices else None)
            for name, model in self.sources.items():
                if isinstance(model, RewardModel):
                    self._record(name, model.score(mine), mine.completions)
            return [[(row.rewards, row.extra) for row in group.completions] for group in mine.groups]

        found = (pair for group in self.world.map(work, costs) for pair in group)
        for row, (rewards, extra) in zip(rollouts.completions, found, strict=True):
            row.rewards, row.extra = rewards, extra
        values: dict[str, list[float]] = {}
        for name, value in (pair for share in self.world.gather(logged) for pair in share):
            values.setdefault(name, []).append(value)
        return {name: sum(numbers) / len(numbers) for name, numbers in values.items()}

    @staticmethod
    def _record(name: str, returned: Any, rows: list[Completion]) -> None:
        for row, score in zip(rows, checked_scores(name, returned, rows), strict=True):
            row.rewards[name] = score

    def _inputs(self, rollouts: Rollouts, wanted: dict[str, inspect.Parameter]) -> dict[str, Any]:
        """Made afresh for each function, so that one which edits its arguments harms nothing."""
        rows, prompts = rollouts.completions, rollouts.prompts
        columns = [prompt.columns | row.columns for prompt, row in zip(prompts, rows, strict=True)]
        inputs = {name: [row.get(name) for row in columns] for name in dict.fromkeys(k for row in columns for k in row)}
        inputs["prompts"] = copy.deepcopy([prompt.content for prompt in prompts])
        inputs["completions"] = [
            row.text if isinstance(prompt.content, str) else copy.deepcopy(row.as_messages())
            for prompt, row in zip(prompts, rows, strict=True)
        ]
        inputs["completion_ids"] = [list(row.ids) for row in rows]
        for name, records in (("raw_prompts", prompts), ("raw_completions", rows)):
            if name in wanted:
                inputs[name] = [self.tokenizer.decode(record.ids) for record in records]
        return inputs

    def _call_functions(self, rollouts: Rollouts, trainer_state: Any, logged: list[tuple[str, float]]) -> None:
        rows = rollouts.completions

        def log_extra(column: str, values: list[Any]) -> None:
            for row, value in zip(rows, values, strict=True):
                row.extra[column] = value

        def log_metric(name: str, value: float) -> None:
            logged.append((name, float(value)))

        hooks = {"trainer_state": trainer_state, "log_metric": log_metric, "log_extra": log_extra}
        awaited = {}
        for name, function in self.functions.items():
            wanted = parameters_of(function)
            inputs = self._inputs(rollouts, wanted) | hooks
            kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
            if lacking := [
                n for n, p in wanted.items() if p.kind in kinds and p.default is p.empty and n not in inputs
            ]:
                raise UsageError(f"The reward {name} needs {', '.join(lacking)}, but is given {', '.join(inputs)}.")
            with _blamed(name):
                returned = call_with(function, **inputs)
                if inspect.isawaitable(returned):
                    awaited[name] = returned
                else:
                    self._record(name, returned, rows)
        if awaited:
            self._await(awaited, rows)

    def _await(self, awaited: dict[str, Any], rows: list[Completion]) -> None:
        async def one(name: str) -> None:
            with _blamed(name):
                self._record(name, await awaited[name], rows)

        async def all_of_them() -> None:
            for outcome in await asyncio.gather(*map(one, awaited), return_exceptions=True):
                if outcome is not None:
                    raise outcome

        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, self._loop.close)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            in_notebook = False
        else:
            in_notebook = True  # its own loop has this thread
        if not in_notebook:
            return self._loop.run_until_complete(all_of_them())
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self._loop.run_until_complete, all_of_them()).result()
