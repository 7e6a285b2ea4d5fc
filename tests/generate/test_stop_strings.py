import os
import sys
import types

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

from covey import UsageError
from covey.concurrency import run_all
from covey.generate import paged_attention
from covey.generate.draws import Filters
from covey.generate.graphs import Graphs
from covey.generate.protocol import Request
from covey.generate.text import StopStrings, decoded
from covey.generate.vllm import VLLMGenerator
from covey.generate.vllm_sampling import Sampling
from covey.models.network import Network
from covey.trace import Segment
from tests import plain, tiny
from tests.generate.test_generators import paged, traced
from tests.rollout.test_turns import turn_trainer

STRINGS = ["ab", "c d", "ee", "<user>f"]


def until_a_string(ids, strings=STRINGS):
    """(the ids up to the first token after which the whole text holds one, whether there is such a token)."""
    words = tiny.tokenizer()
    ends = [end for end in range(1, len(ids) + 1) if any(x in words.decode(list(ids[:end])) for x in strings)]
    return list(ids[: min(ends, default=len(ids))]), bool(ends)


@pytest.mark.parametrize("generator", [{}, {"min_length": 0}], ids=["paged", "generate"])
@pytest.mark.parametrize("given", [STRINGS, "fa"])
def test_the_samples_are_those_without_strings_cut_at_the_first(generator, given):
    def trainer(**more):
        return tiny.trainer(generation_kwargs=generator | more, max_completion_length=14, num_generations=12)

    strings = [given] if isinstance(given, str) else given
    stopping = trainer(stop_strings=given)
    assert stopping._run.sampler.stop_strings == strings
    whole, cut = (each.sample(tiny.PROMPTS).completions for each in (trainer(), stopping))
    for uncut, row in zip(whole, cut, strict=True):
        ids, is_found = until_a_string(uncut.ids, strings)
        assert (row.ids, row.finished) == (ids, uncut.finished or is_found)
        assert row.logprobs == pytest.approx(uncut.logprobs[: len(ids)], abs=1e-5)
    assert any(len(row.ids) < len(uncut.ids) for uncut, row in zip(whole, cut, strict=True))


def test_a_graph_that_decodes_past_a_string_leaves_the_next_turn_right():
    model, stops = tiny.model(), StopStrings(["a", "bc"], tiny.tokenizer())

    def play(generator):
        async def two_turns(place):
            first = await generator.generate(Request(Segment((5, 6)), 20, (place,), stop_strings=stops))
            return await generator.generate(Request(Segment((7,), first), 20, (place,), 21, stops))

        with generator.serving(Network(model), 6):
            return run_all(map(two_turns, range(6)))

    ours = play(paged(stops=[], graphs=Graphs(lambda: traced), find_kernel=paged_attention.plain_kernel))
    assert [turn.path() for turn in ours] == [turn.path() for turn in play(paged(stops=[]))]
    for turn in ours:
        expected = plain.logprobs(model, list(turn.parent.path()), list(turn.ids))
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("chat", [False, True])
def test_a_string_ends_a_turn_and_the_template_closes_it(chat):
    trainer = turn_trainer(model=tiny.model(), generation_kwargs={"stop_strings": ["a", "b", "d"]}, as_chat=chat)
    words, ends = trainer.processing_class, set()
    for row in trainer.sample().completions:
        start = row.written.index(False) if False in row.written else None
        if start is not None:
            turn, reply = words.decode(row.ids[:start]), words.decode(row.ids[start : row.written.index(True, start)])
            assert not set(words.decode(row.ids[: start - 1])) & set("abd")
            closing = "" if turn.endswith("<eos>") else "<eos>"
            assert reply == (f"{closing}<user>fed<eos><assistant>" if chat else "fed")
            ends.add(closing)
    assert ends == {"", "<eos>"}


def test_a_string_in_byte_tokens_is_found_wherever_the_window_starts():
    core = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    stops = StopStrings(["答案"], transformers.PreTrainedTokenizerFast(tokenizer_object=core))
    for filler in ("", "a", "ab"):
        ids = [*f"你好世界你好{filler}答".encode(), *[999] * 20, *"案好".encode()]  # with ids that it lacks
        assert Request(Segment((1,)), 99, (0,), stop_strings=stops).stop_in(ids) == len(ids) - 3


@pytest.fixture
def vllm(monkeypatch):
    """Stands in for the library. Its engine always writes "cabde", and notes its settings."""
    asked = []

    def generate(prompts, settings, use_tqdm):
        asked.extend(settings)
        ids = [6, 4, 5, 7, 8]
        output = types.SimpleNamespace(token_ids=ids, logprobs=[{x: types.SimpleNamespace(logprob=-x)} for x in ids])
        return [types.SimpleNamespace(outputs=[output], prompt_token_ids=[4], num_cached_tokens=0) for _ in prompts]

    engine = types.SimpleNamespace(generate=generate, collective_rpc=lambda *_, **__: None, reset_prefix_cache=list)
    library = types.SimpleNamespace(LLM=lambda *_, **__: engine, SamplingParams=dict)
    monkeypatch.setitem(sys.modules, "vllm", library)
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.setattr(transformers.LlamaModel, "do_not_compile", False, raising=False)
    return asked


def test_what_vllm_returns_is_cut(vllm):
    row = tiny.trainer(use_vllm=True, generation_kwargs={"stop_strings": "ab"}).sample().completions[0]
    assert (row.text, row.logprobs, row.finished) == ("cab", [-6, -4, -5], True)


def test_a_running_vllm_engine_takes_new_options(vllm):
    network = Network(tiny.model())
    generator = VLLMGenerator(network, Sampling(Filters(top_k=2), [0], 1.0), {})
    generator.sample_with(Sampling(Filters(top_p=0.5), [3], 0.7))
    run_all([generator.generate(Request(Segment((4,)), 5, (0,)))])
    assert [vllm[0][name] for name in ("top_k", "top_p", "stop_token_ids", "temperature")] == [0, 0.5, [3], 0.7]
    assert generator.logprob_temperature == 1
    with pytest.raises(UsageError, match="started with no filter"):
        VLLMGenerator(network, Sampling(Filters(), [0], 1.0), {}).sample_with(Sampling(Filters(top_k=2), [0], 1.0))


def test_ids_that_the_tokenizer_lacks_are_told_once_and_have_no_text(said):
    trainer = tiny.trainer(model=tiny.model(vocab_size=16))
    assert "vocabulary" not in said.text
    rows = trainer.sample().completions + trainer.sample().completions
    assert said.text.count("vocabulary ends at 11") == 1
    assert all(row.text == "".join("abcdefg "[x - 4] for x in row.ids if 4 <= x < 12) for row in rows)
    slow = transformers.ByT5Tokenizer()
    assert decoded(slow, [100, len(slow) + 5, 101]) == "ab"


def test_spare_rows_that_are_never_sampled_are_not_mentioned(said):
    model = tiny.model("phi", vocab_size=16)
    model.lm_head.bias.data[12:] = -100
    tiny.trainer(model=model).sample()
    assert "vocabulary" not in said.text
