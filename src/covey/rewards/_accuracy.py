"""TRL's rewards for a mathematical answer. They read the column `solution` and a completion's first message."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from covey.errors import UsageError
from covey.rewards._answers import reference_texts
from covey.rewards._contract import Reward, Text, first_text
from covey.rewards._grader import Grade, grade, need_math_verify

LogExtra = Callable[[str, list[Any]], None]
_STILL_REASONING = Grade(0.0, "[incomplete reasoning]", "[incomplete reasoning]")


def accuracy_reward(
    completions: list[Text], solution: list[Any], log_extra: LogExtra | None = None, **_: Any
) -> list[float | None]:
    """1 if the completion's marked-up answer, such as a `\\boxed{}`, equals the solution, else 0.

    A solution that cannot be parsed scores None.
    """
    need_math_verify("accuracy_reward")
    return _scores([first_text(completion) for completion in completions], solution, log_extra)


def reasoning_accuracy_reward(
    completions: list[Text],
    solution: list[Any],
    reasoning_delimiters: list[str] | None = None,
    log_extra: LogExtra | None = None,
    **_: Any,
) -> list[float | None]:
    """`accuracy_reward` of what follows the reasoning. A completion whose reasoning does not end scores 0.

    reasoning_delimiters: what ends the reasoning, `</think>` by default. The first of them that occurs is used.
    """
    need_math_verify("reasoning_accuracy_reward")
    ends = ["</think>"] if reasoning_delimiters is None else reasoning_delimiters
    if isinstance(ends, str):
        raise UsageError(f"reasoning_delimiters is a list. Write [{ends!r}].")

    def after_reasoning(text: str) -> str | None:
        return next((text.rpartition(end)[2] for end in ends if end in text), None)

    return _scores([after_reasoning(first_text(completion)) for completion in completions], solution, log_extra)


def _scores(answers: Sequence[str | None], solutions: list[Any], log_extra: LogExtra | None) -> list[float | None]:
    grades = [
        _STILL_REASONING if answer is None else grade(reference_texts(solution), answer, marked_up=True)
        for answer, solution in zip(answers, solutions, strict=True)
    ]
    if log_extra is not None:
        log_extra("solution", list(solutions))
        log_extra("gold_parsed", [each.reference for each in grades])
        log_extra("answer_parsed", [each.answer for each in grades])
    return [each.score for each in grades]


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Reward:
    """`accuracy_reward`, scaled by length along half a cosine from 0 to `max_len` tokens (Yeo et al. 2025).

    A right answer falls from its max to its min as it grows. A wrong one rises from its min to its max.
    """
    if max_len <= 0:
        raise UsageError(f"get_cosine_scaled_reward needs a max_len above 0, and got {max_len}.")
    need_math_verify("get_cosine_scaled_reward")
    right = _Cosine(max_len, shortest=max_value_correct, longest=min_value_correct)
    wrong = _Cosine(max_len, shortest=min_value_wrong, longest=max_value_wrong)
    return _CosineScaled(right, wrong)


class _Cosine(NamedTuple):
    max_length: int
    shortest: float
    longest: float

    def at(self, length: int) -> float:
        angle = math.pi * min(length / self.max_length, 1.0)
        return self.longest + (self.shortest - self.longest) * (1 + math.cos(angle)) / 2


@dataclass(frozen=True)
class _CosineScaled:
    right: _Cosine
    wrong: _Cosine
    __name__ = "cosine_scaled_reward"

    def __call__(
        self, completions: list[Text], solution: list[Any], completion_ids: list[list[int]], **_: Any
    ) -> list[float | None]:
        rows = zip(accuracy_reward(completions, solution), completion_ids, strict=True)
        return [None if score is None else (self.right if score else self.wrong).at(len(ids)) for score, ids in rows]
