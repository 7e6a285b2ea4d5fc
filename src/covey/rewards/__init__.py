"""Ready-made rewards. Each name here is a factory: call it, and pass what it returns in `reward_funcs`."""

from covey.rewards._answers import exact_match, math_answer
from covey.rewards._classifier import classifier
from covey.rewards._fan_out import per_completion
from covey.rewards._formats import regex_format, tag_format, valid_json
from covey.rewards._penalties import repetition_penalty, soft_length_penalty

__all__ = [
    "classifier",
    "exact_match",
    "math_answer",
    "per_completion",
    "regex_format",
    "repetition_penalty",
    "soft_length_penalty",
    "tag_format",
    "valid_json",
]
