"""Ready-made rewards. Most are factories: call one, and pass what it returns in `reward_funcs`.

TRL's `accuracy_reward`, `reasoning_accuracy_reward` and `think_format_reward` are passed as they are.
"""

from covey.rewards._accuracy import accuracy_reward, get_cosine_scaled_reward, reasoning_accuracy_reward
from covey.rewards._answers import exact_match, math_answer
from covey.rewards._classifier import classifier
from covey.rewards._fan_out import per_completion
from covey.rewards._formats import regex_format, tag_format, think_format_reward, valid_json
from covey.rewards._penalties import (
    get_repetition_penalty_reward,
    get_soft_overlong_punishment,
    repetition_penalty,
    soft_length_penalty,
)

__all__ = [
    "accuracy_reward",
    "classifier",
    "exact_match",
    "get_cosine_scaled_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "math_answer",
    "per_completion",
    "reasoning_accuracy_reward",
    "regex_format",
    "repetition_penalty",
    "soft_length_penalty",
    "tag_format",
    "think_format_reward",
    "valid_json",
]
