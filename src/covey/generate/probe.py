"""Whether a model can decode in the paged generator: it samples a little, and is held to the model's plain pass."""

import torch

from covey.concurrency import run_all
from covey.generate.draws import Filters
from covey.generate.paged import PagedGenerator
from covey.generate.paged_attention import plain_kernel
from covey.generate.protocol import Request
from covey.models.forest import Reading
from covey.models.inputs import Inputs
from covey.models.network import Capability, Network
from covey.models.overrides import overridden
from covey.models.probe import logprobs_of, mismatch, probe, sample_ids, watched_pass
from covey.trace import Segment

_TOKENS = 3


def probe_decoding(network: Network) -> None:
    """Call it after `probe_training`, which decides the head that decoding uses."""
    probe(network.policy, Capability.PAGED_DECODING, lambda: _trial_fault(network))


def _trial_fault(network: Network) -> str | None:
    policy = network.policy
    modules = watched_pass(policy).modules
    if len(set(modules)) < len(modules):  # the cache knows a layer by its module
        return "it runs a layer more than once in a pass"
    ids = sample_ids(policy, 9)
    contexts = [ids[:5], ids[:3] + ids[5:7], ids[7:]]
    requests = [Request(Segment(context), _TOKENS, key=(place,)) for place, context in enumerate(contexts)]
    # With these there is no kernel to build.
    generator = PagedGenerator(Filters(), stop_ids=[], swaps_linears=False, find_kernel=plain_kernel)
    with (
        overridden("temperature", [(network, 1.0)]),
        overridden("autocast", [(network, None)]),
        generator.serving(network, rows=len(requests)),
    ):
        segments = run_all(map(generator.generate, requests))
        if generator.scheduler and (states := generator.scheduler.cache.states):
            policy.state_bytes = sum(x[0].nbytes for x in states.tensors())

    readings = [
        Reading(segment.path()[:-1], range(len(context) - 1, len(context) - 1 + _TOKENS))
        for context, segment in zip(contexts, segments, strict=True)
    ]
    tokens = torch.tensor([segment.ids for segment in segments]).view(-1, 1)
    plain = logprobs_of(network, Inputs.padded(readings, policy.device)).cpu().gather(1, tokens)
    return mismatch(policy, torch.tensor([segment.logprobs for segment in segments]).view(-1, 1), plain)
