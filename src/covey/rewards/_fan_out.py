"""A scorer of one completion, run over a batch concurrently."""

import asyncio
import inspect
import math
import random
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from covey.calling import cause_of, keywords_for, reward_being_called
from covey.concurrency import in_thread, needs_calling_thread, result_of
from covey.console import warn_once
from covey.digests import made_from
from covey.errors import UsageError
from covey.rewards._contract import Text
from covey.trace import FailedScore

_SINGULAR = {"prompts": "prompt", "raw_prompts": "raw_prompt", "raw_completions": "raw_completion"}
_SHARED = ("trainer_state", "log_metric")
_LONGEST_DELAY = 60.0  # seconds, past which a delay stops doubling


class _TooLate(TimeoutError):
    """A call outlasted `timeout`. A TimeoutError of the function's own is an error like any other."""


def per_completion(
    function: Callable[..., Any],
    limit: int = 32,
    timeout: float | None = None,
    *,
    retries: int = 0,
    retry_delay: float = 1.0,
    fail_on_timeout: bool = False,
) -> Callable[..., Coroutine[Any, Any, list[Any]]]:
    """An async reward that calls `function` once for each completion, `limit` calls at a time over all batches.

    function: sync (run in threads) or async. It gets the keywords that it names, out of `completion`, `prompt`,
        `completion_ids`, `raw_prompt`, `raw_completion`, the row's columns, `environment`, `trainer_state` and
        `log_metric`. If it raises, that episode has failed. Only a UsageError stops the run.
    timeout: seconds for one call, from when it starts. A call that takes longer is abandoned and scores None, or
        fails its episode if `fail_on_timeout`. The share of such calls is logged as `rewards/<name>/timeouts`.
    retries: further tries after an error or a timeout. The first waits up to `retry_delay` seconds, and each later
        one twice as long. Their number per completion is logged as `rewards/<name>/retries`.
    """
    if limit < 1 or (timeout is not None and timeout <= 0):
        raise UsageError(f"per_completion needs limit >= 1 and timeout > 0 or None, and got {limit} and {timeout}.")
    if not (isinstance(retries, int) and retries >= 0 and 0 <= retry_delay < math.inf):
        raise UsageError(
            f"per_completion needs retries >= 0 and retry_delay >= 0, and got {retries} and {retry_delay}."
        )
    if fail_on_timeout and timeout is None:
        raise UsageError("per_completion got fail_on_timeout, but no timeout. Give one in seconds.")
    name = getattr(function.func if isinstance(function, partial) else function, "__name__", type(function).__name__)
    signature = inspect.signature(function)
    said: set[str] = set()
    # A semaphore belongs to one loop. It lasts while any batch on that loop holds it.
    slots_by_loop: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakValueDictionary()

    def keywords(batch: dict[str, Any], completion: Text, index: int) -> dict[str, Any]:
        offered = {_SINGULAR.get(k, k): v if k in _SHARED else v[index] for k, v in batch.items() if v is not None}
        offered["completion"] = completion  # over a dataset column of that name
        if "environments" in offered:  # a column keeps the name, as it may be what chose the environment
            offered.setdefault("environment", offered["environments"])
        chosen = {keyword: offered[key] for keyword, key in keywords_for(function, offered, (), said).items()}
        try:
            signature.bind(**chosen)
        except TypeError as error:
            raise UsageError(f"Cannot call {name}: {error}. Its parameters may be {sorted(offered)}.") from None
        return chosen

    async def score(arguments: dict[str, Any], counts: Counter[str], errors: list[Exception]) -> Any:
        slots = slots_by_loop.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(limit))
        delays = _delays(retry_delay, retries)
        while True:
            counts["calls"] += 1
            try:
                async with slots:
                    return await _within(timeout, _call(function, arguments))
            except Exception as error:
                if isinstance(error, UsageError) or needs_calling_thread(error):  # no other try here would end better
                    raise
                counts["timeouts"] += isinstance(error, _TooLate)
                if (delay := next(delays, None)) is None:
                    if isinstance(error, _TooLate) and not fail_on_timeout:
                        return None
                    errors.append(error)
                    return FailedScore(_cause(name, error))
            await asyncio.sleep(delay)

    async def reward(
        completions: list[Text],
        raw_prompts: list[str] | None = None,
        raw_completions: list[str] | None = None,
        **batch: Any,
    ) -> list[Any]:
        batch |= {"raw_prompts": raw_prompts, "raw_completions": raw_completions, "log_extra": None}
        counts: Counter[str] = Counter()
        errors: list[Exception] = []
        calls = [keywords(batch, completion, index) for index, completion in enumerate(completions)]
        tasks = [asyncio.create_task(score(arguments, counts, errors)) for arguments in calls]
        try:
            scores = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        if scores and (log_metric := batch.get("log_metric")):
            if timeout is not None:
                log_metric(f"rewards/{name}/timeouts", counts["timeouts"] / counts["calls"])
            if retries:
                log_metric(f"rewards/{name}/retries", counts["calls"] / len(scores) - 1)
        if errors and reward_being_called.get() is not reward:  # they may never reach a trainer, to tell of them
            if len(errors) == len(scores) and batch.get("trainer_state") is None:
                raise errors[0]
            warn_once(said, "failure", f"{_cause(name, errors[0])}. Such a completion scores NaN.")
        return scores

    reward.__name__ = name
    reward.scores_rows_alone = True  # type: ignore[attr-defined]  # so each group is scored as soon as it ends
    return made_from(reward, function)


def _delays(first: float, count: int) -> Iterator[float]:
    """Each is cut by up to half, so that calls which failed together do not come back together."""
    jitter = random.SystemRandom()  # the seeded generator is part of a run's state
    delay = first
    for _ in range(count):
        yield delay * jitter.uniform(0.5, 1)
        delay = max(delay, min(2 * delay, _LONGEST_DELAY))


async def _within(timeout: float | None, work: Coroutine[Any, Any, Any]) -> Any:
    call = asyncio.create_task(work)
    try:
        done, _ = await asyncio.wait([call], timeout=timeout)  # wait_for would wait out the cancellation
    finally:
        call.cancel()
    if not done:
        raise _TooLate(f"no answer in {timeout:g} s")
    try:
        return call.result()
    except asyncio.CancelledError as error:  # of something that it awaited, which must not cancel the batch
        raise RuntimeError("its call was cancelled") from error


async def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(**arguments)
    result = await result_of(in_thread(lambda: function(**arguments)))
    return await result if inspect.isawaitable(result) else result


def _cause(name: str, error: Exception) -> str:
    if isinstance(error, _TooLate):
        return f"The reward {name} gave {error}"
    return f"The reward {name} raised {cause_of(error)}"
