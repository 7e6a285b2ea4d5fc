import copy
import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import generation

from covey import trials
from covey.concurrency import run_all
from covey.generate import paged_attention
from covey.generate.draws import Filters, draw
from covey.generate.graphs import Graphs
from covey.generate.paged import PagedGenerator
from covey.generate.plain import PlainGenerator
from covey.generate.protocol import Request
from covey.trace import Segment
from tests import plain, tiny

cached_model = functools.cache(tiny.model)


def paged(filters=None, stops=(tiny.EOS,), **options):
    return PagedGenerator(filters or Filters(), stops, **options)


def by_generate(filters=None):
    return PlainGenerator(filters or Filters(), [tiny.EOS], 1.0, {})


def sample(model, prompts, group, limit=9, rows=64, generator=None):
    """The segments, and the tokens computed."""
    limits = limit if isinstance(limit, list) else [limit] * len(prompts)
    requests = [
        Request(Segment(tuple(ids)), limits[place], (0, place, sibling))
        for place, ids in enumerate(prompts)
        for sibling in range(group)
    ]
    generator = generator or paged()

    async def single_turn(request):
        segment = await generator.generate(request)
        generator.forget(request.key)
        return segment

    with generator.serving(tiny.network(model), rows):
        return run_all(map(single_turn, requests)), generator.tokens_computed


def ids_of(rows):
    return [list(row.ids) for row in getattr(rows, "completions", rows)]


@pytest.mark.parametrize("family", [*tiny.FAST, *tiny.PLAIN])
def test_greedy_sampling_equals_generate(family):
    model = tiny.model(family)
    rollouts = tiny.trainer(model=model, top_k=1, num_generations=2, max_completion_length=12).sample(tiny.PROMPTS)
    for prompt, row in zip(rollouts.prompts, rollouts.completions, strict=True):
        ids = torch.tensor([prompt.ids])
        out = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False, pad_token_id=0
        )
        assert row.ids == out[0, len(prompt.ids) :].tolist()


@given(
    st.sampled_from(["gpt2", "gemma2"]),
    st.lists(
        st.tuples(st.lists(st.integers(0, 11), min_size=1, max_size=12), st.integers(1, 12)), min_size=1, max_size=5
    ),
    st.integers(1, 4),
    st.integers(1, 9),
)
def test_any_schedule_gives_the_same_samples_and_computes_each_token_once(family, work, group, rows):
    model, (prompts, limits) = cached_model(family), map(list, zip(*work, strict=True))
    ours, computed = sample(model, prompts, group, limits, rows)
    theirs, _ = sample(model, prompts, group, limits, generator=by_generate())
    assert ids_of(ours) == ids_of(theirs)
    in_prompts = computed - sum(len(row.ids) - 1 for row in ours)
    assert in_prompts <= sum(map(len, prompts))
    assert in_prompts == plain.distinct_prefixes(prompts) or rows < len(ours)
    for i, row in enumerate(ours):
        assert row.logprobs == pytest.approx(plain.logprobs(model, prompts[i // group], [*row.ids]).tolist(), abs=1e-4)
        assert tiny.EOS not in row.ids[:-1]
        assert row.ids[-1] == tiny.EOS or len(row.ids) == limits[i // group]


def test_the_cache_grows_with_long_completions():
    model = cached_model("llama")
    for row in sample(model, [[4, 5, 6]], 2, 100, generator=paged(stops=[]))[0]:
        assert row.logprobs == pytest.approx(plain.logprobs(model, [4, 5, 6], [*row.ids]).tolist(), abs=1e-4)
        assert len(row.ids) == 100


def test_waiting_prompts_take_the_place_of_finished_rows():
    model, sizes = tiny.model(), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: sizes.append(ids[0].numel()))
    sample(model, [[4], [5], [6], [7]], 1, [9, 3, 3, 3], rows=2, generator=paged(stops=[]))
    assert sizes == [2, 2, 2, 1, 2, 2, 1, 2, 2, 1, 1]  # the later 1s between 2s are prefills


def test_samples_follow_the_policy():
    model, count = cached_model("llama"), 4000
    rows, _ = sample(model, [[4, 5]], count, 2, rows=count, generator=paged(stops=[]))
    expected = torch.stack([plain.distribution(model, [4, 5], [first, 0]) for first in range(12)]).detach().double()
    expected = (expected[0, 0][:, None] + expected[:, 1]).exp().flatten()
    seen = torch.bincount(torch.tensor([row.ids[0] * 12 + row.ids[1] for row in rows]), minlength=144)
    common = expected * count >= 5
    bins = [torch.cat([x[common], x[~common].sum()[None]]).numpy() for x in (seen, expected / expected.sum() * count)]
    assert chisquare(*bins).pvalue > 0.01


@pytest.mark.parametrize(
    ("filters", "theirs"),
    [
        (Filters(top_k=3), generation.TopKLogitsWarper(3)),
        (Filters(top_p=0.7), generation.TopPLogitsWarper(0.7)),
        (Filters(min_p=0.2), generation.MinPLogitsWarper(0.2)),
        (Filters(repetition_penalty=1.5), generation.RepetitionPenaltyLogitsProcessor(1.5)),
    ],
)
def test_filters_are_those_of_transformers(filters, theirs):
    torch.manual_seed(0)
    logits, so_far = 2 * torch.randn(20, 12), torch.randint(12, (20, 4))
    seen = torch.zeros(20, 12, dtype=torch.bool).scatter(1, so_far, True)
    torch.testing.assert_close(filters(logits, seen), theirs(so_far, logits.clone()))
    model, prompts = cached_model("llama"), [[4, 5], [6, 7, 8, 9]]
    ours, _ = sample(model, prompts, 4, generator=paged(filters))
    assert ids_of(ours) == ids_of(sample(model, prompts, 4, generator=by_generate(filters))[0])


@given(st.integers(0, 99), st.integers(1, 40), st.floats(0.05, 0.99))
def test_top_p_after_top_k_needs_no_sort_of_the_vocabulary_also_with_ties(seed, top_k, top_p):
    logits = torch.randn(8, 50, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).round(decimals=1)
    assert Filters(top_k, top_p)(logits).equal(Filters(top_p=top_p)(Filters(top_k)(logits)))


def test_filters_shape_the_draw_but_not_the_logprob():
    logits = torch.tensor([[0.5, 0.3, 0.2]] * 3).log()
    tokens, logprobs, _ = draw(logits, Filters(top_k=2)(logits), torch.tensor([0.0, 0.6, 1 - 2**-24]))
    assert tokens.tolist() == [0, 0, 1]
    assert logprobs[0].item() == pytest.approx(math.log(0.5))


@given(st.sampled_from([1, 5, 128, 129, 1000]), st.integers(1, 1000), st.integers(0, 99))
def test_a_draw_inverts_the_distribution_over_any_vocabulary(vocabulary, kept, seed):
    torch.manual_seed(seed)
    logits = 3 * torch.randn(40, vocabulary)
    filtered = Filters(top_k=kept)(logits)
    uniforms = torch.cat([torch.rand(38), torch.tensor([0, 1 - 2**-24])])
    tokens = draw(logits, filtered, uniforms).tokens[:, None]
    weights = filtered.double().softmax(-1)
    share, end = (x.gather(1, tokens)[:, 0] for x in (weights, weights.cumsum(-1)))
    assert (share > 0).all() and (end - share - 1e-6 <= uniforms).all() and (uniforms <= end + 1e-6).all()


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_raw_logits_in_half_precision_are_drawn_from_as_if_widened_and_scaled(dtype, is_traced):
    torch.manual_seed(0)
    raw, uniforms = (3 * torch.randn(30, 500)).to(dtype), torch.rand(30)
    logits = raw.float() / 0.7
    torch.testing.assert_close(draw(raw, raw, uniforms, is_traced, 1 / 0.7), draw(logits, logits, uniforms))


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_checkpoints_generation_config_gives_stop_ids_and_nothing_else(family):
    clean, loaded = tiny.model(family), tiny.model(family)
    for model in (clean, loaded):
        model.generation_config.eos_token_id = [0, 7]
    vars(loaded.generation_config).update(
        top_k=1, min_p=0.5, repetition_penalty=3.0, no_repeat_ngram_size=1, min_new_tokens=8
    )
    rollouts = tiny.trainer(model=loaded).sample(tiny.PROMPTS)
    assert ids_of(rollouts) == ids_of(tiny.trainer(model=clean).sample(tiny.PROMPTS))
    assert {row.ids[-1] for row in rollouts.completions if row.finished} == {0, 7}
    assert not any(7 in row.ids[:-1] for row in rollouts.completions)


@pytest.mark.parametrize(
    ("options", "stop"), [({"stop_token_id": 0}, 0), ({"truncate_token": "eos"}, 0), ({"stop_token": "c"}, 6)]
)
def test_a_stop_token_replaces_the_default_ones(options, stop):
    model = tiny.model(eos_token_id=7)
    rows = tiny.trainer(model=model, **options).sample(tiny.PROMPTS).completions
    assert {row.ids[-1] for row in rows if row.finished} == {stop}
    assert any(7 in row.ids[:-1] for row in rows)


def test_a_completion_that_reaches_the_contexts_end_is_unfinished():
    for options in ({}, {"generation_kwargs": {"min_new_tokens": 1}}):
        trainer = tiny.trainer(model=tiny.model("gpt2", max_position_embeddings=12), **options)
        rollouts = trainer.sample(["beef cafe", "a"])
        assert [max(len(row.ids) for row in group.completions) for group in rollouts.groups] == [3, 9]


def test_pad_and_eos_ids_inside_a_prompt_count():
    trainer = tiny.sgd_trainer(train_dataset=[{"input_ids": [4, 0, 5]}])
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    assert rollouts.prompts[0].ids == [4, 0, 5]
    assert len({str(ids_of(group)) for group in rollouts.groups}) == 3  # one prompt, drawn three times
    trainer.update(rollouts)
    plain.assert_same_update(
        start, trainer.model, plain.grpo(start, rollouts, plain.grpo_advantages(trainer.score(rollouts), 4))
    )


def test_sampled_ids_are_trained_even_where_the_text_would_tokenise_otherwise():
    words = tiny.tokenizer("abcdefg")
    words.add_tokens(["ab"])

    def a_then_b(prompts, trainer):
        return {"prompt_ids": [[6]] * 12, "completion_ids": [[4, 5], [6], [7], [8]] * 3, "logprobs": None}

    trainer = tiny.sgd_trainer(processing_class=words, rollout_func=a_then_b)
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    assert (rollouts.completions[0].text, rollouts.completions[0].ids, words.encode("ab")) == ("ab", [4, 5], [11])
    trainer.update(rollouts)
    plain.assert_same_update(
        start, trainer.model, plain.grpo(start, rollouts, plain.grpo_advantages(trainer.score(rollouts), 4))
    )


@pytest.mark.parametrize("adapter", [None, LoraConfig(target_modules="all-linear")])
def test_the_sampler_follows_a_large_update(adapter):
    trainer = tiny.trainer(peft_config=adapter, learning_rate=0.05, gradient_checkpointing=True)
    trainer.update(trainer.sample())
    for prompt, row in zip((rollouts := trainer.sample()).prompts, rollouts.completions, strict=True):
        assert row.logprobs == pytest.approx(plain.logprobs(trainer.model, prompt.ids, row.ids).tolist(), abs=1e-4)


def test_checkpointing_and_the_decode_batch_do_not_change_the_samples():
    expected = ids_of(tiny.trainer().sample())
    assert ids_of(tiny.trainer(gradient_checkpointing=True, local_rollout_forward_batch_size=3).sample()) == expected
    assert ids_of(tiny.trainer(seed=1, data_seed=42).sample()) != expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sampling_never_touches_a_frozen_base(dtype):
    config = LoraConfig(init_lora_weights=False)
    trainer = tiny.trainer(model=tiny.model().to(dtype), peft_config=config, max_completion_length=1)
    before = tiny.weights(trainer.model)
    for _ in range(100):
        trainer.sample(["a"])
    torch.testing.assert_close(tiny.weights(trainer.model), before, atol=0, rtol=0)


def traced(step):
    """Stands in for a CUDA graph: it replays fixed operations on fixed tensors, and fails on any read by the host."""
    return make_fx(lambda: step())()


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_the_decode_step_can_be_captured_and_replayed(family, said):
    model = get_peft_model(tiny.model(family), LoraConfig(init_lora_weights=False))
    prompts, filters, captured = [[4, 5], [6, 7, 8, 9, 4, 4, 5], [5]], Filters(repetition_penalty=1.2), []

    def capture(step):
        captured.append(len(step()))
        return traced(step)

    generator = paged(filters, graphs=Graphs(lambda: capture), find_kernel=paged_attention.plain_kernel)
    for _ in range(2):  # the second rollout has new weights
        ours, _ = sample(model, prompts, 4, 20, 10, generator)
        assert ids_of(ours) == ids_of(sample(model, prompts, 4, 20, generator=paged(filters))[0])
        model.load_state_dict(tiny.nudged(model, 0.1).state_dict())
    assert set(captured) == {8, 10} and not said.messages


def test_a_wrong_graph_steps_down_with_a_warning(said, monkeypatch):
    monkeypatch.setattr(trials, "outcomes", {})
    model, graphs = tiny.model(), Graphs(lambda: lambda step: lambda: -step())
    ours, _ = sample(model, [[4, 5]], 4, generator=paged(graphs=graphs))
    assert ids_of(ours) == ids_of(sample(model, [[4, 5]], 4)[0])
    assert said.text.count("CUDA graph failed its check") == 1 and not graphs.usable


def test_a_wrong_kernel_steps_down_with_a_warning(said, monkeypatch):
    monkeypatch.setattr(paged_attention.cpu_decode, "attention_kernel", lambda *_: lambda layer, query, *_: query)
    monkeypatch.setattr(trials, "outcomes", {})
    chosen = paged_attention._fastest.__wrapped__(torch.device("cpu"), torch.float32, 2, 16, 16)
    assert chosen is paged_attention.by_gathering and "decode attention failed its check" in said.text
