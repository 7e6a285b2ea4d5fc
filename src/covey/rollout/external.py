"""Reading what a user's `rollout_func` returns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from covey.console import log
from covey.errors import UsageError
from covey.trace import Group, Prompt, Trace, segments_of

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


def groups_from(
    output: dict[str, Any], prompts: list[Prompt], group_size: int, stop_ids: Sequence[int], tokenizer: Any
) -> list[Group]:
    """The function was given each prompt `group_size` times in a row, and returns one completion for each."""
    rows = _rows(output, len(prompts) * group_size, group_size)
    groups = []
    for place, prompt in enumerate(prompts):
        numbers = range(place * group_size, (place + 1) * group_size)
        prompt_ids = _plain(rows[numbers[0]]["prompt_ids"])
        traces = tuple(_trace(rows[number], number, prompt_ids, stop_ids, tokenizer) for number in numbers)
        groups.append(Group(replace(prompt, ids=prompt_ids), traces))
    return groups


def _plain(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _rows(output: dict[str, Any], count: int, group_size: int) -> list[dict[str, Any]]:
    """From columns, which may have one entry for each completion, for each prompt, or for all."""
    if not isinstance(output, dict) or not set(_REQUIRED) <= set(output):
        raise UsageError(f"rollout_func must return a dict with the keys {', '.join(_REQUIRED)}.")
    returned = len(output["completion_ids"])
    picks = list(range(count))
    if returned not in (count, count * group_size):
        raise UsageError(f"rollout_func got {count} prompts and returned {returned} completions. Return one for each.")
    if returned != count:
        log.warning("rollout_func gets each prompt num_generations times, so one completion for each is enough.")
        picks = [row // group_size * group_size**2 + row % group_size for row in picks]

    def column(name: str) -> list[Any]:
        values = output[name]
        if isinstance(values, str | dict) or not hasattr(values, "__len__"):
            return [values] * count
        if len(values) == returned:
            return [values[pick] for pick in picks]
        if len(values) * group_size == returned:
            return [values[pick // group_size] for pick in picks]
        raise UsageError(f"rollout_func returned {len(values)} entries of {name} for {returned} completions.")

    columns = {name: column(name) for name in output if name != "logprob_token_ids"}
    return [{name: values[row] for name, values in columns.items()} for row in range(count)]


def _trace(row: dict[str, Any], number: int, prompt_ids: list[int], stop_ids: Sequence[int], tokenizer: Any) -> Trace:
    ids = _plain(row["completion_ids"])
    by_policy = [True] * len(ids) if row.get("env_mask") is None else [bool(x) for x in row["env_mask"]]
    logprobs = [] if row["logprobs"] is None else [x[0] if isinstance(x, list) else x for x in _plain(row["logprobs"])]
    if not ids or not prompt_ids or len(by_policy) != len(ids) or len(logprobs) not in (0, len(ids)):
        raise UsageError(
            f"rollout_func: row {number} needs a prompt, a completion, and a log-prob and a mask per token."
        )
    if _plain(row["prompt_ids"]) != prompt_ids:
        raise UsageError(f"rollout_func: row {number} has other prompt_ids than its siblings. A group shares a prompt.")
    return Trace(
        segments_of(prompt_ids, ids, by_policy, [] if None in logprobs else [float(x) for x in logprobs]),
        text=tokenizer.decode(ids, skip_special_tokens=True),
        finished=ids[-1] in stop_ids,
        columns={name: value for name, value in row.items() if name not in (*_REQUIRED, "env_mask")},
    )
