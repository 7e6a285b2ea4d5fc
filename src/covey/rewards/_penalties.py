"""Penalties, counted in tokens. Each comes under Covey's name and under TRL's, and can be pickled."""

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
    return _Overlong("soft_length_penalty", max_length, width)


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Reward:
    """`soft_length_penalty`, with a ramp of `soft_punish_cache`. With none, only a longer completion scores -1."""
    if soft_punish_cache < 0:
        raise UsageError(f"soft_punish_cache is a number of tokens, and cannot be {soft_punish_cache}.")
    return _Overlong("soft_overlong_punishment_reward", max_completion_len, soft_punish_cache)


def repetition_penalty(ngram: int = 3) -> Reward:
    """Minus the share of the completion's token n-grams that repeat an earlier one."""
    return _Repetition("repetition_penalty", ngram, worst=-1.0)


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> Reward:
    """`max_penalty` times the share of the completion's token n-grams that repeat an earlier one."""
    if max_penalty > 0:
        raise UsageError(f"max_penalty is {max_penalty}, which would reward repeats. Give 0 or less.")
    return _Repetition("repetition_penalty_reward", ngram_size, worst=max_penalty)


class _Overlong:
    def __init__(self, name: str, max_length: int, ramp: int) -> None:
        self.__name__ = name
        self.max_length = max_length
        self.ramp = ramp

    def __call__(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [self._score(len(ids)) for ids in completion_ids]

    def _score(self, length: int) -> float:
        excess = length - (self.max_length - self.ramp)
        if excess <= 0:
            return 0.0
        return -1.0 if excess >= self.ramp else -excess / self.ramp


class _Repetition:
    def __init__(self, name: str, ngram: int, worst: float) -> None:
        if not isinstance(ngram, int) or ngram < 1:
            raise UsageError(f"{name} needs a whole ngram of 1 or more, and got {ngram!r}.")
        self.__name__ = name
        self.ngram = ngram
        self.worst = worst

    def __call__(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [self._score(ids) for ids in completion_ids]

    def _score(self, ids: list[int]) -> float:
        grams = [tuple(ids[start : start + self.ngram]) for start in range(len(ids) - self.ngram + 1)]
        distinct = len(set(grams))
        return self.worst * (1 - distinct / len(grams)) if distinct < len(grams) else 0.0
