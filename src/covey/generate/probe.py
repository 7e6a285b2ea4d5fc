"""How a model can decode: it samples a little, and is held to its own plain pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from covey.concurrency import run_all
from covey.generate.draws import Filters
from covey.generate.paged import PagedGenerator
from covey.generate.paged_attention import plain_kernel
from covey.generate.plain import PlainGenerator
from covey.generate.protocol import Generator, Request
from covey.models.backbone import Batching, Capability
from covey.models.forest import Reading
from covey.models.inputs import Inputs
from covey.models.network import Network
from covey.models.overrides import overridden
from covey.models.probe import fault_in_trial, logprobs_of, mismatch, probe, sample_ids, watched_pass
from covey.trace import Segment

_TOKENS = 3
_TEXTS = 3  # contexts, before any with a picture


def probe_decoding(network: Network) -> None:
    """Call it after `probe_training`, which decides the head that decoding uses."""
    policy = network.policy
    probe(policy, Capability.PAGED_DECODING, lambda: _paged_fault(network))
    if not policy.has(Capability.PAGED_DECODING):
        policy.batching = next((way for way in Batching if _generates_right(network, way)), Batching.PADDED)


def _paged_fault(network: Network) -> str | None:
    policy = network.policy
    modules = watched_pass(policy).modules
    if len(set(modules)) < len(modules):  # the cache knows a layer by its module
        return "it runs a layer more than once in a pass"
    generator = PagedGenerator(Filters(), stop_ids=[], swaps_linears=False, find_kernel=plain_kernel)
    with _serving(generator, network):
        segments = _sample(generator, network)
        if generator.scheduler and (states := generator.scheduler.cache.states):
            policy.state_bytes = sum(x[0].nbytes for x in states.tensors())
    return _mismatch(network, segments)


def _generates_right(network: Network, batching: Batching) -> bool:
    """Some recurrent layers take padding for tokens, or mix up the rows of a batch."""

    def find_fault() -> str | None:
        generator = PlainGenerator(Filters(), stop_ids=[], temperature=1.0, options={})
        with overridden("batching", [(network.policy, batching)]), _serving(generator, network):
            segments = _sample(generator, network)
        return _mismatch(network, segments)

    return fault_in_trial(network.policy, find_fault) is None


@contextmanager
def _serving(generator: Generator, network: Network) -> Iterator[None]:
    with (
        overridden("temperature", [(network, 1.0)]),
        overridden("autocast", [(network, None)]),
        generator.serving(network, rows=3),
    ):
        yield


def _sample(generator: Generator, network: Network) -> list[Segment]:
    ids = sample_ids(network.policy, 9)
    contexts = [ids[:5], ids[:3] + ids[5:7], ids[7:]]
    if sight := network.policy.sight:
        contexts += [sight.trial_ids] * 2
    requests = [Request(Segment(context), _TOKENS, key=(place,)) for place, context in enumerate(contexts)]
    return run_all(map(generator.generate, requests))


def _mismatch(network: Network, segments: list[Segment]) -> str | None:
    fed = [segment.path()[:-1] for segment in segments]
    readings = [Reading(ids, range(len(ids) - _TOKENS, len(ids))) for ids in fed]
    tokens = torch.tensor([segment.ids for segment in segments]).view(-1, 1)
    passes = [readings[:_TEXTS], *([reading] for reading in readings[_TEXTS:])]  # a row with pictures runs alone
    logprobs = [logprobs_of(network, Inputs.padded(each, network.policy.device)).cpu() for each in passes]
    plain = torch.cat(logprobs).gather(1, tokens)
    return mismatch(network.policy, torch.tensor([segment.logprobs for segment in segments]).view(-1, 1), plain)
