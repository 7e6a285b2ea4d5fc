"""The paged generator on models with recurrent states, sinks, chunks and shared keys."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.concurrency import run_all
from covey.generate.graphs import Graphs
from covey.generate.pages import PAGE
from covey.generate.protocol import Request
from covey.models.network import Network
from covey.models.probe import probe_training
from covey.trace import Segment
from tests import families, tiny
from tests.generate.test_generators import by_generate, ids_of, paged, sample
from tests.generate.test_paged import (
    answers_to_any_callers,
    assert_released_by_sampling,
    assert_sampled_from,
    pools,
    watch,
)
from tests.models.test_forests import forests


@functools.cache
def network_of(kind):
    probe_training(network := Network(families.model(kind)), longest=None)
    return network


def in_bursts():
    """Graphs' own logic, with a capture that tries the step once, as CUDA's does."""
    return Graphs(lambda: lambda step: (step(), step)[1])


@pytest.mark.parametrize("kind", ["olmo_hybrid", "lfm3", "mamba2", "jamba", "llama4"])
@settings(max_examples=8)
@given(forests(), st.data(), st.integers(1, 8), st.sampled_from([None, 220]), st.booleans())
def test_any_callers_at_any_time_get_the_plain_samples(kind, prompts, data, rows, budget, bursts):
    network = network_of(kind)
    generator = paged(stops=[tiny.EOS], max_cache_tokens=budget, graphs=in_bursts() if bursts else None)
    with generator.serving(network, rows):
        answers = answers_to_any_callers(generator, prompts, data)
        states = generator.scheduler.cache.states
        assert not states or not (states.rows or states._held)
    assert not bursts or generator.graphs.usable
    for request, segment in answers:
        assert_sampled_from(network.policy.model, request, segment)


def episodes(generator, network, count, next_context, rows=64, lengths=None):
    """Four turns each. Returns the tokens computed."""
    answers = []

    async def episode(place):
        context = Segment((4 + place,) * 40)
        for turn in range(4):
            request = Request(context, lengths[place] if lengths else 11, (place,), offset=100 * turn)
            answers.append((request, segment := await generator.generate(request)))
            context = next_context(context, segment)
        generator.forget((place,))

    with generator.serving(network, rows):
        run_all(map(episode, range(count)))
    for request, segment in answers:
        assert_sampled_from(network.policy.model, request, segment)
    return generator.tokens_computed


def with_a_reply(context, segment):
    return Segment((5,) * 20, segment)


def test_a_turn_goes_on_from_the_state_that_the_last_one_left():
    assert episodes(paged(stops=[]), network_of("lfm2"), 3, with_a_reply) == 3 * (40 + 4 * 11 + 3 * 20 - 1)


def test_a_state_that_ran_past_its_turn_is_not_used_and_only_that_turn_is_computed_again():
    computed = episodes(paged(stops=[], graphs=in_bursts()), network_of("lfm2"), 2, with_a_reply, lengths=[11, 17])
    assert computed == (40 + 4 * 16 + 3 * (11 + 20)) + (40 + 4 * 17 + 3 * 20 - 1)  # the second fills its bursts


def test_a_history_whose_end_is_rewritten_goes_on_from_where_it_last_parted():
    def rewritten(context, segment):
        return Segment((*context.path()[:-2], *(6,) * 49, 7))

    computed = episodes(paged(stops=[]), network_of("lfm2"), 1, rewritten)
    assert computed == 4 * 10 + 40 + 88 + (136 - 2 * PAGE) + (184 - 5 * PAGE)


@pytest.mark.parametrize("rows", [1, 3, 64])
def test_a_shared_start_is_computed_at_most_twice_however_requests_are_batched(rows):
    prompts = [[4, 5, 6] * 16 + [question] * 4 for question in range(7, 12)]
    _, computed = sample(network_of("lfm2").policy.model, prompts, 4, 3, rows, paged(stops=[]))
    assert computed == 48 * (1 if rows == 64 else 2) + 5 * 4 + 20 * 2


def test_states_keep_to_their_budget_and_the_samples_stay(monkeypatch):
    trainer, sizes = tiny.trainer(model=families.model("mamba2")), []
    roomy = tiny.trainer(model=families.model("mamba2")).sample(tiny.PROMPTS)
    state_bytes = 2 * (8 * 8 * 8 + (64 + 2 * 2 * 8) * 4) * 4  # layers x (the matrix + the convolution's inputs) x fp32
    monkeypatch.setattr("covey.generate.paged.default_budget", lambda device: 2 * 6 * state_bytes)

    def look():
        states = trainer._run.sampler.generator.scheduler.cache.states
        sizes.append(states.slots + len(states._snapshots()))

    with watch(trainer.model, look):
        tight = trainer.sample(tiny.PROMPTS)
    assert ids_of(tight) == ids_of(roomy) and max(sizes) == 6


def test_states_are_released_before_the_update():
    assert_released_by_sampling(tiny.trainer(model=families.model("lfm2")), lambda cache: cache.states.tensors())


def test_layers_that_share_keys_share_pages():
    model, generator, stores = families.model("gemma4"), paged(stops=[]), []
    with watch(model, lambda: stores.append(sum(len(pool.layers) for pool in pools(generator).values()))):
        sample(model, [[4, 5]], 2, 3, generator=generator)
    assert stores[-1] == 2


def test_generate_pads_no_row_of_a_model_that_would_count_the_padding():
    model, prompts = families.model("llama4"), [[4], [5, 6] * 9, [7]]
    for place, segment in enumerate(sample(model, prompts, 1, 6, generator=by_generate())[0]):
        assert_sampled_from(model, Request(Segment(tuple(prompts[place])), 6, (0, place, 0)), segment)


def test_a_model_in_bf16_that_keeps_its_stream_in_fp32_has_every_fast_path():
    trainer = tiny.trainer(model=families.model("mamba2").bfloat16())
    assert not trainer._run.engine.network.policy.lacks
