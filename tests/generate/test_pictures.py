"""Sampling after pictures, against the model's own forward on each row alone."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig

from covey.concurrency import run_all
from covey.cpu import blocks
from covey.generate import paged_attention
from covey.generate.draws import Filters
from covey.generate.graphs import Graphs
from covey.generate.pages import PAGE
from covey.generate.plain import PlainGenerator
from covey.generate.protocol import Request
from covey.generate.text import StopStrings
from covey.models import kept
from covey.models.backbone import Capability
from covey.pictures import PictureToken
from covey.trace import Segment
from tests import plain, vision
from tests.generate.scenes import WORD, Scene, groups, mixed_contexts
from tests.generate.test_generators import ids_of, paged, traced
from tests.generate.test_tapes import played  # noqa: F401

scene_of = functools.cache(Scene)
families = pytest.mark.parametrize("family", vision.FAMILIES)


@families
@pytest.mark.parametrize("rows", [1, 16])
def test_each_distinct_token_is_computed_once_and_samples_are_the_models(family, rows):
    scene, generator = scene_of(family), paged(stops=[])
    contexts = mixed_contexts(scene)
    assert scene.network.policy.has(Capability.PAGED_DECODING)
    scene.sample(generator, groups(contexts), rows)
    in_contexts = generator.tokens_computed - 5 * 2 * len(contexts)
    assert in_contexts == plain.distinct_prefixes(contexts) or (rows == 1 and in_contexts <= sum(map(len, contexts)))


@families
def test_a_picture_runs_through_the_tower_once_for_all_who_share_it(family):
    scene, calls = scene_of(family), []
    mlp = next(part for name, part in scene.model.named_modules() if "vis" in name and name.endswith(".mlp"))
    with mlp.register_forward_hook(lambda *_: calls.append(1)):
        scene.sample(paged(stops=[]), groups([scene.shown(7) + (WORD,) * count for count in (1, 2, 3)], size=4), rows=3)
    assert len(calls) == 1 or family == "qwen3_5"  # whose states are kept where contexts have been seen to part


turns = st.lists(
    st.tuples(st.integers(0, 20), st.sampled_from([(), (0,), (1,), (0, 1)]), st.integers(1, 20)), min_size=1, max_size=3
)


@families
@settings(max_examples=4)
@given(st.lists(turns, min_size=2, max_size=4), st.integers(1, 4), st.sampled_from([None, 280]), st.booleans())
def test_pictures_in_any_turn_under_any_budget(family, scripts, rows, budget, in_bursts):
    scene, answers = scene_of(family), []
    graphs = Graphs(lambda: lambda step: step) if in_bursts else None
    generator = paged(stops=[], max_cache_tokens=budget, graphs=graphs)

    async def episode(key, script):
        context = None
        for words, seeds, limit in script:
            context = Segment((WORD,) * words + (scene.shown(*seeds) if seeds else ()) + (WORD,), context)
            request = Request(context, limit, key, offset=len(context.path()))
            answers.append((request, context := await generator.generate(request)))
        generator.forget(key)

    with generator.serving(scene.network, rows):
        run_all(episode((place,), script) for place, script in enumerate(scripts))
    scene.check(answers)


@families
def test_a_prefix_that_is_left_of_a_picture_is_computed_again_from_its_start(family):
    """The picture lies across two pages, and only the first is still to be found."""
    scene, generator = scene_of(family), paged(stops=[])
    shown = scene.shown(0)
    before = PAGE - 2 - [isinstance(token, PictureToken) for token in shown].index(True)
    first, second = groups([(WORD,) * before + shown + (WORD,)], limit=1)
    with generator.serving(scene.network, 1):
        run_all([generator.generate(first)])
        for pool in generator.scheduler.cache.pools.values():
            for page, content in list(pool._contents.items()):
                if content.ids[0] != WORD or len(content.ids) < PAGE:
                    pool._unlist(page)
        start = generator.tokens_computed
        scene.check([(second, *run_all([generator.generate(second)]))])
    cached = 0 if family == "qwen3_5" else PAGE - 2
    assert generator.tokens_computed - start == len(second.context.ids) - cached


def test_a_recurrent_state_is_kept_at_the_end_of_a_picture_in_which_the_page_ends():
    scene, generator = scene_of("qwen3_5"), paged(stops=[])
    start = (WORD,) * 9 + scene.shown(0)  # its tokens end one before that
    scene.sample(generator, groups([(*start, WORD + number) for number in range(4)], size=1, limit=1), rows=1)
    assert generator.tokens_computed == 2 * (len(start) + 1) + 2 * 2


@families
def test_a_full_cache_sets_rows_with_pictures_aside(family):
    scene, roomy, tight = scene_of(family), paged(stops=[]), paged(stops=[], max_cache_tokens=8 * PAGE)
    requests = groups([(*scene.shown(seed), WORD) for seed in range(3)], size=1, limit=70)
    assert ids_of(scene.sample(roomy, requests)) == ids_of(scene.sample(tight, requests))
    assert tight.tokens_computed > roomy.tokens_computed


@pytest.mark.skipif(not blocks.are_built(), reason="no compiler")
@families
def test_a_tape_plays_the_steps_after_pictures_though_a_hook_is_on_the_tower(family, played):  # noqa: F811
    scene = scene_of(family)
    with next(iter(scene.network.policy.towers)).register_forward_hook(lambda *_: None):
        segments = scene.sample(paged(stops=[]), groups(mixed_contexts(scene), size=1, limit=30))
    assert len(played) > 25
    assert any(vision.PLACEHOLDER in segment.ids[:-1] for segment in segments)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_captured_step_takes_each_rows_own_rotary_position(family, said):
    scene = scene_of(family)
    generator = paged(stops=[], graphs=Graphs(lambda: traced), find_kernel=paged_attention.plain_kernel)
    scene.sample(generator, groups(mixed_contexts(scene), size=1, limit=12), rows=4)
    assert generator.graphs.usable and not said.messages


@families
def test_generate_draws_the_same_with_siblings_in_one_batch(family):
    scene, filters, batches = scene_of(family), Filters(repetition_penalty=1.5), []
    contexts = mixed_contexts(scene)
    requests = groups(contexts, size=3, limit=10, stop_strings=StopStrings(["a", "b"], scene.processor.tokenizer))
    with scene.model.lm_head.register_forward_hook(lambda _, __, out: batches.append(len(out))):
        theirs = scene.sample(PlainGenerator(filters, [], 1.0, {}), requests)
    assert ids_of(theirs) == ids_of(scene.sample(paged(filters, stops=[]), requests))
    assert batches[0] == (1 if "qwen" in family else 3)  # whose pixels come patch by patch
    assert len({len(segment.ids) for segment in theirs}) > 1


@families
def test_generate_takes_a_placeholder_that_it_draws_for_a_word(family):
    scene = scene_of(family)
    generator = PlainGenerator(Filters(top_k=1), [], 1.0, {"sequence_bias": [[[vision.PLACEHOLDER], 50.0]]})
    assert ids_of(scene.sample(generator, groups([scene.shown(0)], limit=3))) == [[vision.PLACEHOLDER] * 3] * 2


@pytest.mark.skipif(not blocks.are_built(), reason="no compiler")
@pytest.mark.parametrize("adapter", [None, LoraConfig(target_modules=r".*text_model.*\.(q|v)_proj")])
def test_the_update_takes_its_products_from_sampling(adapter, monkeypatch):
    verdicts, is_output = [], kept._is_output
    monkeypatch.setattr(kept, "_is_output", lambda *x: verdicts.append(is_output(*x)) or verdicts[-1])
    vision.trainer("idefics3", peft_config=adapter, max_steps=1).train()
    assert verdicts == [True] * (2 * 7 - 3)  # the last MLP runs on the few tokens that are read
