"""The paged generator under any callers and any budget, against one sequence at a time."""

import asyncio
import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from covey import UsageError
from covey.concurrency import run_all
from covey.generate.draws import draw
from covey.generate.graphs import Graphs
from covey.generate.pages import PAGE
from covey.generate.protocol import Request
from covey.models.network import Network
from covey.trace import Segment
from tests import plain, tiny
from tests.generate.test_generators import cached_model, paged, sample
from tests.models.test_forests import forests


@torch.no_grad()
def assert_sampled_from(model, request, segment):
    """Each token is the one that the plain distribution gives for its uniform."""
    logprobs = plain.distribution(model, list(request.context.path()), list(segment.ids))
    expected = draw(logprobs, logprobs, torch.from_numpy(request.uniforms()[: len(segment.ids)]))
    assert list(segment.ids) == expected.tokens.tolist()
    assert segment.logprobs == pytest.approx(expected.logprobs.tolist(), abs=1e-4)
    assert segment.entropy == pytest.approx(expected.entropy.tolist(), abs=1e-4)


def pools(generator):
    return generator.scheduler.cache.pools


def watch(model, look):
    """Calls `look` at each forward pass, for the length of a `with` block."""
    return model.get_input_embeddings().register_forward_hook(lambda *_: look() and None)


turns = st.lists(st.tuples(st.integers(0, 3), st.integers(1, 20), st.integers(0, 18)), min_size=1, max_size=3)


def answers_to_any_callers(generator, prompts, data):
    """Each prompt has a caller, whose waits, turns and replies are drawn from the data. Gives (request, segment)s."""
    answers = []

    async def caller(key, prompt, script):
        context, offset = Segment(prompt), 0
        for delay, max_tokens, reply in script:
            for _ in range(delay):
                await asyncio.sleep(0)
            request = Request(context, max_tokens, key, offset)
            answers.append((request, segment := await generator.generate(request)))
            context, offset = Segment((5,) * reply, segment), offset + max_tokens + reply
        generator.forget(key)

    run_all([caller((place,), prompt, data.draw(turns)) for place, prompt in enumerate(prompts)])
    return answers


def assert_released_by_sampling(trainer, tensors_of):
    """tensors_of: from the cache to some of its tensors."""
    held = []

    def look():
        held.extend(map(weakref.ref, tensors_of(trainer._run.sampler.generator.scheduler.cache)))

    gc.disable()  # it must not wait for the collector
    try:
        with watch(trainer.model, look):
            trainer.sample()
        assert held and not any(tensor() is not None for tensor in held)
    finally:
        gc.enable()


@pytest.mark.parametrize(("family", "window"), [("llama", None), ("mistral", 4), ("gemma2", 21)])
@settings(max_examples=20)
@given(forests(), st.data(), st.integers(1, 8), st.sampled_from([None, 220]), st.booleans())
def test_any_callers_at_any_time_get_the_plain_samples(family, window, prompts, data, rows, budget, in_bursts):
    model = cached_model(family, max_position_embeddings=256, **{"sliding_window": window} if window else {})
    graphs = Graphs(lambda: lambda step: step) if in_bursts else None
    generator = paged(stops=[], max_cache_tokens=budget, graphs=graphs)
    with generator.serving(tiny.network(model), rows):
        answers = answers_to_any_callers(generator, prompts, data)
        assert [pool.in_use for pool in pools(generator).values()] == [0] * len(pools(generator))
    for request, segment in answers:
        assert len(segment.ids) == request.max_tokens
        assert_sampled_from(model, request, segment)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_full_cache_sets_rows_aside_and_the_samples_stay(family):
    model, prompts, sizes = cached_model(family), [[4] * 20, [5] * 3, [4] * 18], []
    roomy, once = sample(model, prompts, 3, 60, generator=paged(stops=[]))
    generator = paged(stops=[], max_cache_tokens=10 * PAGE)
    with watch(model, lambda: sizes.extend(pool.size for pool in pools(generator).values())):
        tight, computed = sample(model, prompts, 3, 60, generator=generator)
    assert [row.ids for row in tight] == [row.ids for row in roomy]
    assert max(sizes) == 10 and computed > once


def test_the_default_budget_is_in_bytes(monkeypatch):
    model, sizes = cached_model("llama"), []
    page_bytes = PAGE * 2 * 2 * 2 * 8 * 4  # layers x (key, value) x heads x head size x fp32
    monkeypatch.setattr("covey.generate.paged.default_budget", lambda device: 12 * page_bytes)
    generator = paged(stops=[])
    with watch(model, lambda: sizes.append(pools(generator)[None].size)):
        sample(model, [[4]], 6, 100, generator=generator)
    assert max(sizes) == 12


def test_the_cache_follows_the_live_tokens():
    model, generator, sizes = cached_model("llama"), paged(stops=[]), []
    with watch(model, lambda: sizes.append(pools(generator)[None].size)):
        sample(model, [[4], *[[5]] * 7], 2, [120, *[1] * 7], generator=generator)
    assert max(sizes) <= 1.5 * 16  # two rows of 8 pages, where 16 rows x the longest would be 128


def test_siblings_share_their_prompts_pages():
    model, generator, in_use = cached_model("llama"), paged(stops=[]), []
    with watch(model, lambda: in_use.append(pools(generator)[None].in_use)):
        sample(model, [[4] * (5 * PAGE + 3)], 8, 4, generator=generator)
    assert set(in_use) == {5 + 8}


def test_a_sliding_window_gives_old_pages_back():
    model, generator, in_use = cached_model("gemma2"), paged(stops=[]), []
    with watch(model, lambda: in_use.append({window: pool.in_use for window, pool in pools(generator).items()})):
        sample(model, [[4]], 1, 120, generator=generator)
    assert max(counts[5] for counts in in_use) == 2 and in_use[-1][None] == 8


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("rows", [1, 3, 64])
def test_a_shared_start_is_computed_once_however_requests_are_batched(family, rows):
    prompts = [[4, 5, 6] * 13 + [question] * 4 for question in range(7, 11)]
    _, computed = sample(cached_model(family), prompts, 4, 3, rows, paged(stops=[]))
    assert computed == 39 + 4 * 4 + 16 * 2


def test_a_request_joins_the_batch_that_is_under_way_and_can_be_withdrawn():
    model, generator, sizes = tiny.model(), paged(stops=[]), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: sizes.append(ids[0].numel()))

    async def callers():
        first = asyncio.create_task(generator.generate(Request(Segment((4,)), 100, (0,))))
        while len(sizes) < 3:
            await asyncio.sleep(0)
        await generator.generate(Request(Segment((5,) * 7), 4, (1,)))
        first.cancel()
        await generator.generate(Request(Segment((6,) * 9), 3, (2,)))
        for key in range(3):
            generator.forget((key,))

    with generator.serving(Network(model), 4):
        run_all([callers()])
        assert pools(generator)[None].in_use == 0
    assert sizes[sizes.index(7) :] == [7, 2, 2, 2, 9, 1, 1]


def test_an_error_reaches_every_caller_and_the_generator_serves_again():
    model, generator = tiny.model(), paged()
    with watch(model, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        sample(model, [[4], [5]], 2, generator=generator)
    assert sample(model, [[4]], 2, generator=generator)[0][1].ids == sample(model, [[4]], 2)[0][1].ids


def test_the_cache_is_released_before_the_update():
    assert_released_by_sampling(tiny.trainer(), lambda cache: [x.keys for x in cache.pools[None].layers.values()])


def test_the_budget_is_honoured_or_refused():
    expected = [row.ids for row in tiny.trainer().sample().completions]
    assert [row.ids for row in tiny.trainer(max_cache_tokens=18).sample().completions] == expected
    with pytest.raises(UsageError, match=r"max_cache_tokens is 17.*can have 18"):
        tiny.trainer(max_cache_tokens=17)
    with pytest.raises(UsageError, match="can have 39"):
        tiny.trainer(max_cache_tokens=18).sample(["a" * 30])
    with pytest.raises(UsageError, match="paged decoding, which this run does not use"):
        tiny.trainer(model=tiny.model("bloom"), max_cache_tokens=1000)


@pytest.mark.parametrize("budget", [None, 12 * PAGE])
def test_episodes_under_way_go_first_so_few_hold_pages_and_none_is_computed_again(budget):
    model, generator, sizes = cached_model("llama"), paged(stops=[], max_cache_tokens=budget), []

    async def three_turns(place):
        context = Segment((4 + place % 8, place // 8))
        for turn in range(3):
            context = Segment((5,), await generator.generate(Request(context, 8, (place,), offset=9 * turn)))
        generator.forget((place,))

    with watch(model, lambda: sizes.append(pools(generator)[None].size)), generator.serving(Network(model), 3):
        run_all(map(three_turns, range(40)))
    assert max(sizes) <= 13 and generator.tokens_computed <= 40 * (2 + 3 * 9 - 2)
