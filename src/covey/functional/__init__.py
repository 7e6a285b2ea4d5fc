"""The maths of Covey as plain tensor functions. It needs torch and nothing else.

Axes: P prompts, G completions per prompt, N rows, T tokens, H hidden size, V vocabulary.
"""

from covey.functional._advantages import gae, group_advantages, leave_one_out, whiten
from covey.functional._distillation import chunked_distillation_loss
from covey.functional._head import token_logprobs
from covey.functional._kl import kl_estimate
from covey.functional._loss import chunked_grpo_loss

__all__ = [
    "chunked_distillation_loss",
    "chunked_grpo_loss",
    "gae",
    "group_advantages",
    "kl_estimate",
    "leave_one_out",
    "token_logprobs",
    "whiten",
]
