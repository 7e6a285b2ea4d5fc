"""Reading what a user's `rollout_func` returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from covey.console import warn_once
from covey.data.copies import own_copy
from covey.errors import UsageError
from covey.generate.text import StopStrings, decoded
from covey.pictures import PictureToken, has_pictures
from covey.trace import Group, Prompt, Trace, segments_of

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")
_PER_TOKEN = (*_REQUIRED, "env_mask")


@dataclass(frozen=True)
class OutputReader:
    """Turns the function's dict of columns into groups, for the sampler. It keeps nothing that is the function's."""

    tokenizer: Any
    vocab_size: int  # the model's
    stop_ids: Sequence[int]
    stop_strings: StopStrings | None
    said: set[str]  # the run's warnings so far

    def groups(self, output: Any, prompts: list[Prompt], group_size: int) -> list[Group]:
        """The function was given each prompt `group_size` times in a row, and returns one completion for each."""
        rows = self._rows(output, len(prompts) * group_size, group_size)
        groups = []
        for place, prompt in enumerate(prompts):
            numbers = range(place * group_size, (place + 1) * group_size)
            traces = tuple(self._trace(rows[number], number, prompt) for number in numbers)
            first_prompt = self._prompt_ids(rows[numbers[0]], numbers[0], prompt)
            groups.append(Group(replace(prompt, ids=first_prompt), traces))
        return groups

    def _rows(self, output: Any, count: int, group_size: int) -> list[dict[str, Any]]:
        """From columns, which may have one entry for each completion, for each prompt, or for all."""
        if not isinstance(output, Mapping) or not set(_REQUIRED) <= set(output):
            raise UsageError(f"rollout_func must return a dict with the keys {', '.join(_REQUIRED)}.")
        returned = len(output["completion_ids"])
        picks = list(range(count))
        if returned not in (count, count * group_size):
            raise UsageError(
                f"rollout_func got {count} prompts and returned {returned} completions. Return one for each."
            )
        if returned != count:
            advice = "rollout_func gets each prompt num_generations times, so one completion for each is enough."
            warn_once(self.said, "surplus completions", advice)
            picks = [row // group_size * group_size**2 + row % group_size for row in picks]

        def column(name: str) -> list[Any]:
            values = output[name]
            length = _length(values)
            if length == returned:
                return [values[pick] for pick in picks]
            if length * group_size == returned:
                return [values[pick // group_size] for pick in picks]
            if length and (isinstance(values, list) or name in _PER_TOKEN):
                raise UsageError(f"rollout_func returned {length} entries of {name} for {returned} completions.")
            return [values] * count

        columns = {name: column(name) for name in output if name != "logprob_token_ids"}
        return [{name: values[row] for name, values in columns.items()} for row in range(count)]

    def _ids(self, row: dict[str, Any], name: str, number: int) -> list[int]:
        ids = [_plain(token) for token in _plain(row[name])] if _length(row[name]) else []
        if not ids or not all(isinstance(token, int) and 0 <= token < self.vocab_size for token in ids):
            raise UsageError(
                f"rollout_func: row {number} has the {name} {row[name]!r:.60}. It needs a prompt and a completion, "
                f"each a list of one or more of the model's ids, 0 to {self.vocab_size - 1}."
            )
        return ids

    def _prompt_ids(self, row: dict[str, Any], number: int, prompt: Prompt) -> list[int]:
        """The row's pictures go to the placeholders in the function's ids, in order."""
        ids = self._ids(row, "prompt_ids", number)
        if not has_pictures(prompt.ids):
            return ids
        placeholders = _placeholders_in(prompt)
        own = [token for token in prompt.ids if isinstance(token, PictureToken) or token in placeholders]
        if (count := sum(token in placeholders for token in ids)) != len(own):
            raise UsageError(
                f"rollout_func: row {number} has {count} image tokens in its prompt_ids, but its pictures come to "
                f"{len(own)}. Return the ids that trainer.processing_class makes of the prompt with its pictures."
            )
        left = iter(own)
        return [next(left) if token in placeholders else token for token in ids]

    def _trace(self, row: dict[str, Any], number: int, prompt: Prompt) -> Trace:
        ids = self._ids(row, "completion_ids", number)
        by_policy = [True] * len(ids) if row.get("env_mask") is None else [bool(x) for x in row["env_mask"]]
        logprobs = [] if row["logprobs"] is None else [_logprob(x) for x in _plain(row["logprobs"])]
        if len(by_policy) != len(ids) or len(logprobs) not in (0, len(ids)):
            raise UsageError(f"rollout_func: row {number} needs a log-prob and a mask per token, if it has any.")
        replies = (token for token, is_own in zip(ids, by_policy, strict=True) if not is_own)
        if not _placeholders_in(prompt).isdisjoint(replies):
            raise UsageError(f"rollout_func: row {number} has a picture in a reply. For that, use tools or an agent.")
        if all(map(math.isnan, logprobs)):
            logprobs = []
        return Trace(
            segments_of(self._prompt_ids(row, number, prompt), ids, by_policy, logprobs),
            text=decoded(self.tokenizer, ids, skip_special_tokens=True),
            finished=self._is_finished(ids),
            columns=own_copy({name: value for name, value in row.items() if name not in _PER_TOKEN}),
        )

    def _is_finished(self, ids: list[int]) -> bool:
        """`generate` pads a row only once it has ended."""
        if ids[-1] in self.stop_ids or ids[-1] == self.tokenizer.pad_token_id:
            return True
        return self.stop_strings is not None and self.stop_strings.reached(ids, len(ids))


def _placeholders_in(prompt: Prompt) -> set[int]:
    return {token.placeholder for token in prompt.ids if isinstance(token, PictureToken)}


def _plain(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _length(values: Any) -> int:
    """0 for whatever is not a sequence of entries."""
    if isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0:
        return 0
    return len(values) if hasattr(values, "__len__") and hasattr(values, "__getitem__") else 0


def _logprob(entry: Any) -> float:
    """A number, or a list that starts with the sampled token's. NaN where the function has none."""
    entry = _plain(entry)
    if isinstance(entry, list | tuple):
        entry = entry[0] if entry else None
    return math.nan if entry is None else float(entry)
