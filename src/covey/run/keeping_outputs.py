"""How many tokens' outputs a rollout keeps for its update. `models/kept.py` holds them."""

from collections.abc import Sequence

from torch import nn

from covey.learn.learner import Learner
from covey.learn.microbatches import distinct_tokens
from covey.models.backbone import Capability
from covey.rollout.sampler import Sampler
from covey.trace import Prompt

_MICROBATCHES = 2
_WORTH_TRYING = 4  # times the room. A rollout that may be longer is unlikely to keep any


def tokens_to_keep(sampler: Sampler, learner: Learner, prompts: Sequence[Prompt], group_size: int) -> int:
    if sampler.rollout_func or not _computes_as_sampling_does(learner):
        return 0
    longest_row = max(len(prompt.ids) for prompt in prompts) + sampler.max_tokens
    room = _MICROBATCHES * learner.passes.usual_tokens(longest_row)
    in_prompts = distinct_tokens(tuple(prompt.ids) for prompt in prompts)
    longest_rollout = in_prompts + len(prompts) * group_size * sampler.max_tokens
    return min(room, longest_rollout) if longest_rollout <= _WORTH_TRYING * room else 0


def _computes_as_sampling_does(learner: Learner) -> bool:
    """And in fp32 on a CPU, where a kept output can be checked, and costs less to keep than to compute."""
    network = learner.engine.network
    policy = network.policy
    if policy.device.type != "cpu" or not network.is_fp32 or learner.engine.shards_weights:
        return False
    drops = learner.dropout and any(isinstance(part, nn.Dropout) and part.p for part in policy.modules())
    is_changed = drops or learner.checkpointing is not None or learner.compiled
    return policy.has(Capability.SHARED_PREFIXES) and not is_changed
