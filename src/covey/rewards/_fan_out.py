"""A scorer of one completion, run over a batch concurrently."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from covey.calling import keywords_for
from covey.concurrency import in_thread, result_of
from covey.errors import UsageError
from covey.rewards._contract import Text

_SINGULAR = {"prompts": "prompt", "raw_prompts": "raw_prompt", "raw_completions": "raw_completion"}
_SHARED = ("trainer_state", "log_metric")


def per_completion(
    function: Callable[..., Any], limit: int = 32, timeout: float | None = None
) -> Callable[..., Coroutine[Any, Any, list[Any]]]:
    """An async reward that calls `function` once for each completion, `limit` calls at a time.

    function: sync (run in threads) or async. It gets the keywords that it names, out of `completion`, `prompt`,
        `completion_ids`, `raw_prompt`, `raw_completion`, the row's columns, `trainer_state` and `log_metric`.
    timeout: seconds for one call. A call that takes longer is abandoned and scores None, and the share of such
        calls is logged as `rewards/<name>/timeouts`.
    """
    if limit < 1 or (timeout is not None and timeout <= 0):
        raise UsageError(f"per_completion needs limit >= 1 and timeout > 0 or None, and got {limit} and {timeout}.")
    name = getattr(function.func if isinstance(function, partial) else function, "__name__", type(function).__name__)
    signature = inspect.signature(function)
    said: set[str] = set()

    def keywords(batch: dict[str, Any], completion: Text, index: int) -> dict[str, Any]:
        offered = {_SINGULAR.get(k, k): v if k in _SHARED else v[index] for k, v in batch.items() if v is not None}
        offered["completion"] = completion  # over a dataset column of that name
        chosen = {keyword: offered[key] for keyword, key in keywords_for(function, offered, (), said).items()}
        try:
            signature.bind(**chosen)
        except TypeError as error:
            raise UsageError(f"Cannot call {name}: {error}. Its parameters may be {sorted(offered)}.") from None
        return chosen

    async def reward(
        completions: list[Text],
        raw_prompts: list[str] | None = None,
        raw_completions: list[str] | None = None,
        **batch: Any,
    ) -> list[Any]:
        batch |= {"raw_prompts": raw_prompts, "raw_completions": raw_completions, "log_extra": None}
        slots = asyncio.Semaphore(limit)
        timeouts = 0

        async def score(arguments: dict[str, Any]) -> Any:
            nonlocal timeouts
            async with slots:
                call = asyncio.create_task(_call(function, arguments))
                try:
                    done, _ = await asyncio.wait([call], timeout=timeout)  # wait_for would wait out the cancellation
                finally:
                    call.cancel()
                timeouts += not done
                return call.result() if done else None

        calls = [keywords(batch, completion, index) for index, completion in enumerate(completions)]
        tasks = [asyncio.create_task(score(arguments)) for arguments in calls]
        try:
            scores = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        if timeout is not None and scores and batch.get("log_metric"):
            batch["log_metric"](f"rewards/{name}/timeouts", timeouts / len(scores))
        return scores

    reward.__name__ = name
    return reward


async def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(**arguments)
    result = await result_of(in_thread(lambda: function(**arguments)))
    return await result if inspect.isawaitable(result) else result
