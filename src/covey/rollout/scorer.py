"""Calling one reward function on some groups, and checking what it returns. `scoring.py` says when."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from covey.calling import cause_of, keywords_for, parameters_of, taken_by
from covey.data.copies import own_copies, picture_copies, survives_sending
from covey.data.picture_rows import PICTURE_COLUMNS
from covey.errors import RewardError, UsageError
from covey.generate.text import decoded
from covey.parallel.world import World
from covey.pictures import has_pictures, plain_ids
from covey.rollout.reward_model import RewardModel
from covey.trace import FailedScore, Group, Score, Trace, prompts_of, traces_of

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
    """One finite float, None, FailedScore, or list of floats per token, for each row."""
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
        if isinstance(value, FailedScore):
            scores.append(value)
            continue
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list | tuple) and len(value) != row.length:
            raise RewardError(
                f"The reward {name} gave {len(value)} values for completion {i}, which has {row.length} tokens. "
                "A per-token reward has one for each entry of completion_ids."
            )
        scores.append([number(x, i) or 0.0 for x in value] if isinstance(value, list | tuple) else number(value, i))
    return scores


class RewardRaised(RewardError):
    """A function raised, as a judge does whose service is down. Returning the wrong thing is a plain RewardError."""


@contextmanager
def blamed(name: str) -> Iterator[None]:
    try:
        yield
    except RewardError:
        raise
    except Exception as error:
        kind = RewardError if isinstance(error, UsageError) else RewardRaised
        raise kind(f"The reward {name} raised {cause_of(error)}") from error


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Notes:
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


@dataclass(frozen=True)
class Scorer:
    """A run's reward functions and reward models, by name.

    by_group: whether functions are called on each group alone. None leaves that to `takes_each_group`.
    said: the run's warnings so far.
    """

    sources: dict[str, Callable[..., Any] | RewardModel]
    tokenizer: Any
    world: World
    said: set[str]
    by_group: bool | None = None
    has_turns: bool = False  # the episodes
    on_calling_thread: set[str] = field(default_factory=set)  # async functions that have been seen to need it
    on_users_loop: set[str] = field(default_factory=set)  # functions that have been sent there

    @property
    def runs_alone(self) -> bool:
        """Whether none of the user's code can be at work on another thread."""
        return not (self.has_turns or self.on_users_loop or any(map(is_async, self.functions.values())))

    @functools.cached_property
    def functions(self) -> dict[str, Callable[..., Any]]:
        return {name: source for name, source in self.sources.items() if not isinstance(source, RewardModel)}

    @functools.cached_property
    def models(self) -> dict[str, RewardModel]:
        return {name: source for name, source in self.sources.items() if isinstance(source, RewardModel)}

    def takes_each_group(self, name: str) -> bool:
        """A function may compare the rows that it is shown, so a rollout is split only where waiting is at stake."""
        function = self.functions[name]
        if self.by_group is None:
            return getattr(function, "scores_rows_alone", False) or (self.has_turns and is_async(function))
        return self.by_group

    def inputs(self, name: str, groups: list[Group], hooks: dict[str, Any]) -> dict[str, Any]:
        """Those that the function takes. Each completion's are its own, so that editing them harms nothing."""
        function = self.functions[name]
        wanted = parameters_of(function)
        prompts = prompts_of(groups)
        traces = traces_of(groups)
        pairs = list(zip(prompts, traces, strict=True))
        given: dict[str, list[Any]] = {
            "prompts": [prompt.content for prompt in prompts],
            "completions": [trace.messages() if prompt.is_chat else trace.text for prompt, trace in pairs],
            "completion_ids": [plain_ids(trace.ids) for trace in traces],
        }
        if "raw_prompts" in wanted:
            given["raw_prompts"] = [decoded(self.tokenizer, plain_ids(prompt.ids)) for prompt in prompts]
        if "raw_completions" in wanted:
            given["raw_completions"] = [decoded(self.tokenizer, plain_ids(trace.ids)) for trace in traces]

        if any(trace.lease for trace in traces):  # the very instances, so they go with the hooks and are not copied
            hooks = hooks | {"environments": [trace.lease and trace.lease.environment for trace in traces]}

        rows = [{**prompt.columns, **trace.columns} for prompt, trace in pairs]
        columns = dict.fromkeys(column for row in rows for column in row)
        for keyword, column in keywords_for(function, columns, [*given, *hooks], self.said).items():
            given[keyword] = [row.get(column) for row in rows]

        required = [key for key, parameter in wanted.items() if parameter.default is parameter.empty]
        if lacking := [key for key in required if key not in given and key not in hooks]:
            offered = dict.fromkeys(map(str, [*columns, *given, *hooks]))
            raise UsageError(f"The reward {name} needs {', '.join(lacking)}, but is given {', '.join(offered)}.")
        of_pictures = PICTURE_COLUMNS if any(has_pictures(group.prompt.ids) for group in groups) else ()
        taken = taken_by(function, given)
        return {key: (picture_copies if key in of_pictures else own_copies)(given[key]) for key in taken} | hooks
