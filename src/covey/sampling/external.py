"""Reading what a user's `rollout_func` returns."""

from typing import Any

from covey.console import log
from covey.errors import UsageError
from covey.rollouts import Completion, Group, Prompt

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


def _plain(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def groups_from(output: dict[str, Any], prompts: list[Prompt], group: int, stop_ids: list[int]) -> list[Group]:
    """The function was given each prompt `group` times in a row, and returns one completion for each."""
    if not isinstance(output, dict) or not set(_REQUIRED) <= set(output):
        raise UsageError(f"rollout_func must return a dict with the keys {', '.join(_REQUIRED)}.")
    count, returned = len(prompts) * group, len(output["completion_ids"])
    if returned not in (count, count * group):
        raise UsageError(f"rollout_func got {count} prompts and returned {returned} completions. Return one for each.")
    if returned != count:
        log.warning("rollout_func gets each prompt num_generations times, so one completion for each is enough.")
    picks = range(count) if returned == count else [row // group * group * group + row % group for row in range(count)]

    def column(name: str) -> list[Any]:
        values = output[name]
        if isinstance(values, str) or not hasattr(values, "__len__") or isinstance(values, dict):
            return [values] * count
        if len(values) == returned:
            return [values[i] for i in picks]
        if len(values) * group == returned:
            return [values[i // group] for i in picks]
        raise UsageError(f"rollout_func returned {len(values)} entries of {name} for {returned} completions.")

    columns = {name: column(name) for name in output if name != "logprob_token_ids"}
    rows, prompt_ids = [], [_plain(ids) for ids in columns.pop("prompt_ids")]
    for i in range(count):
        extra = {name: values[i] for name, values in columns.items()}
        ids, logprobs, mask = _plain(extra.pop("completion_ids")), extra.pop("logprobs"), extra.pop("env_mask", None)
        written = [True] * len(ids) if mask is None else [bool(x) for x in mask]
        logprobs = [] if logprobs is None else [x[0] if isinstance(x, list) else x for x in _plain(logprobs)]
        if not ids or not prompt_ids[i] or len(written) != len(ids) or len(logprobs) not in (0, len(ids)):
            raise UsageError(
                f"rollout_func: row {i} needs a prompt, a completion, and a log-prob and a mask per token."
            )
        if prompt_ids[i] != prompt_ids[i - i % group]:
            raise UsageError(f"rollout_func: row {i} has other prompt_ids than its siblings. A group shares a prompt.")
        logprobs = [] if None in logprobs else [float(x) for x in logprobs]
        rows.append(Completion(ids, written, logprobs, finished=ids[-1] in stop_ids, columns=extra))
    return [
        Group(Prompt(prompt_ids[i * group], prompt.content, prompt.columns), rows[i * group : (i + 1) * group])
        for i, prompt in enumerate(prompts)
    ]
