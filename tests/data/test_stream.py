import itertools
import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.data import stream as stream_module
from covey.data.encoding import PromptEncoder
from covey.data.rows import open_rows
from covey.data.stream import PromptStream
from covey.errors import UsageError
from tests.data.tiny import Stream, tokenizer

TOKENIZER = tokenizer()
KINDS = pytest.mark.parametrize("kind", [list, Stream])


def numbered(size):
    """Prompts of 2, 3, 4, 2, 3, 4... tokens."""
    return [{"prompt": "a " * (n % 3 + 1), "n": n} for n in range(size)]


def make(dataset, shuffle=False, seed=0, context=None, **options):
    encoder = PromptEncoder(TOKENIZER, context=context, **options)
    return PromptStream(open_rows(dataset), encoder, shuffle=shuffle, seed=seed)


def numbers(prompts):
    return [prompt.columns["n"] for prompt in prompts]


@KINDS
def test_steps_run_on_into_the_next_epoch_and_drop_nothing(kind):
    stream = make(kind(numbered(7)))
    assert [numbers(stream.take(3)) for _ in range(3)] == [[0, 1, 2], [3, 4, 5], [6, 0, 1]]
    assert stream.epoch == pytest.approx(9 / 7 if kind is list else 1)
    assert numbers(make(kind(numbered(2))).take(5)) == [0, 1, 0, 1, 0]


@KINDS
def test_each_epoch_is_a_new_permutation_decided_by_the_seed_alone(kind, monkeypatch):
    monkeypatch.setattr(stream_module, "SHUFFLE_BUFFER", 8)
    before = random.getstate(), np.random.get_state()[1].tolist()
    first, again, other = (numbers(make(kind(numbered(20)), True, seed).take(40)) for seed in (1, 1, 2))
    assert sorted(first[:20]) == sorted(first[20:]) == list(range(20))
    assert first == again != other
    assert list(range(20)) != first[:20] != first[20:]
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


@KINDS
@given(size=st.integers(1, 13), drawn=st.integers(0, 25), shuffle=st.booleans())
def test_a_saved_state_resumes_and_rewinds_exactly(kind, size, drawn, shuffle):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream_module, "SHUFFLE_BUFFER", 4)
        stream, resumed = (make(kind(numbered(size)), shuffle, context=4, overlong_prompts="skip") for _ in range(2))
        stream.take(drawn)
        state = json.loads(json.dumps(stream.state_dict()))
        expected = stream.take(15), stream.state_dict(), stream.epoch
        for other in (resumed, stream):
            other.load_state_dict(state)
            assert (other.take(15), other.state_dict(), other.epoch) == expected


@KINDS
def test_each_gives_the_usable_rows_in_order_and_does_not_move(kind):
    stream, twin = (make(kind(numbered(6)), True, context=4, overlong_prompts="skip") for _ in range(2))
    first = stream.take(1)
    assert numbers(stream.each()) == [0, 1, 3, 4]
    assert first + stream.take(6) == twin.take(7)


@KINDS
def test_cut_and_skipped_rows_are_counted_once_and_reported(kind, said):
    cutting = make(kind(numbered(7)), max_prompt_length=3)
    skipping = make(kind(numbered(7)), max_prompt_length=2, overlong_prompts="skip")
    assert max(len(prompt.ids) for prompt in cutting.take(20)) == 3
    assert numbers(skipping.take(7)) == [0, 3, 6, 0, 3, 6, 0]
    assert (cutting.cut, cutting.skipped, skipping.cut, skipping.skipped) == (2, 0, 0, 4)
    assert "cut 2 of 7 prompts" in said.text
    assert "skipped 4 of 7 prompts" in said.text


def test_size_and_lengths_cover_the_usable_rows():
    stream = make(numbered(600), context=4, overlong_prompts="skip")
    assert (stream.size, stream.lengths.tolist()) == (400, [2, 3] * 200)
    assert make(Stream(numbered(3))).lengths is None


def test_an_overlong_row_is_found_before_training_or_as_it_is_drawn():
    with pytest.raises(UsageError, match=r"row 3 \(index 2\)"):
        make(numbered(3), context=4)
    stream = make(Stream(numbered(3)), context=4)
    stream.take(2)
    for _ in range(2):
        with pytest.raises(UsageError, match=r"row 3 \(index 2\)"):
            stream.take(1)


class Endless:
    def __iter__(self):
        return itertools.repeat({"prompt": "a b"})


@pytest.mark.parametrize("dataset", [numbered(3), Stream(numbered(3)), Endless()])
def test_skipping_every_row_is_an_error_not_a_hang(dataset, monkeypatch):
    monkeypatch.setattr(stream_module, "_GIVE_UP_AFTER", 100)
    with pytest.raises(UsageError, match="too long and were skipped"):
        make(dataset, context=2, overlong_prompts="skip").take(1)


def test_a_stream_that_does_not_restart_is_an_error():
    with pytest.raises(UsageError, match="must restart"):
        make(Stream(iter(numbered(5)))).take(9)


def test_streamed_prompts_of_one_draw_share_their_columns():
    prompts = make(Stream([{"prompt": "a"}, {"prompt": "b", "answer": "c"}])).take(2)
    assert [prompt.columns for prompt in prompts] == [{"answer": None}, {"answer": "c"}]


def test_the_fingerprint_follows_the_prompts_and_their_order():
    datasets = [["a b", "c"], ["c", "a b"], ["a", "b c"], ["a b", "d"], Stream(["a"]), Stream(["b"])]
    assert len({make(dataset).fingerprint for dataset in datasets}) == 6
    assert (
        make(["a b", "c"]).fingerprint
        == make(["a b", "c"], chat_template_kwargs={"date": "tomorrow"}).fingerprint
        != make(["a b", "c"], as_chat=True).fingerprint
    )


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stream_is_read_ahead_only_to_be_shuffled_and_that_is_said(shuffle, said):
    level = "a"

    class Curriculum:
        def __iter__(self):
            return ({"prompt": level} for _ in itertools.count())

    prompts = PromptStream(open_rows(Curriculum()), PromptEncoder(tokenizer(), context=None), shuffle=shuffle, seed=0)
    prompts.take(1)
    level = "b"
    assert prompts.take(1)[0].content == ("a" if shuffle else "b")
    assert ("shuffle_dataset=False" in said.text) == shuffle
