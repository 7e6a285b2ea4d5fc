"""Penalties from -1 to 0, counted in tokens."""

from typing import Any

from covey.errors import UsageError
from covey.rewards._contract import Reward


def soft_length_penalty(max_length: int, ramp: int | None = None) -> Reward:
    """0 up to `max_length - ramp` tokens, then falling in a line to -1 at `max_length` (DAPO, Yu et al. 2025).

    ramp: by default a fifth of `max_length`.
    """
    width = max(max_length // 5, 1) if ramp is None else ramp
    if not 0 < width <= max_length:
        raise UsageError(f"soft_length_penalty needs 0 < ramp <= max_length, and got {width} and {max_length}.")

    def soft_length_penalty(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [max(-1.0, min(0.0, (max_length - width - len(ids)) / width)) for ids in completion_ids]

    return soft_length_penalty


def repetition_penalty(ngram: int = 3) -> Reward:
    """Minus the share of the completion's token n-grams that repeat an earlier one."""
    if not isinstance(ngram, int) or ngram < 1:
        raise UsageError(f"repetition_penalty needs a whole ngram of 1 or more, and got {ngram!r}.")

    def score(ids: list[int]) -> float:
        grams = [tuple(ids[start : start + ngram]) for start in range(len(ids) - ngram + 1)]
        return len(set(grams)) / len(grams) - 1 if grams else 0.0

    def repetition_penalty(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [score(ids) for ids in completion_ids]

    return repetition_penalty
