"""Each key of generation_kwargs is honoured, refused, or said to do nothing."""

import pytest
import transformers

from covey import GRPOConfig, UsageError
from covey.generate import options
from tests import tiny


def applied(given, **others):
    args = GRPOConfig(generation_kwargs=given, **others)
    options.apply_generation_kwargs(args)
    return args


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"watermarking_config": {"bias": 2.0}}, "watermarking_config"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"token_healing": True}, "token_healing"),
        ({"validate": True}, "validate"),
        ({"max_length": 20}, "set max_completion_length"),
        ({"stop": ["a"]}, "set stop_strings"),
        ({"stop_strings": ["a", ""]}, "none empty"),
        ({"stop_strings": [4]}, "list of texts"),
    ],
)
def test_what_no_generator_would_honour_is_refused(given, message):
    with pytest.raises(UsageError, match=message):
        options.only_in_generate(applied(given))


def test_values_that_mean_off_need_no_other_generator(said):
    off = {"num_beams": 1, "num_return_sequences": 1, "typical_p": 1.0, "length_penalty": 1.0, "do_sample": True}
    args = applied(transformers.GenerationConfig().to_dict() | off | {"max_new_tokens": 7})
    assert (options.only_in_generate(args), args.temperature, args.top_p, args.max_completion_length) == ({}, 1, 1, 7)
    assert not said.text


def test_a_key_with_no_effect_is_named(said):
    assert options.only_in_generate(applied({"length_penalty": 2.0, "min_new_tokens": 2})) == {"min_new_tokens": 2}
    assert "length_penalty has no effect" in said.text


def test_a_key_that_contradicts_an_option_wins_and_says_so(said):
    assert applied({"temperature": 0.5}).temperature == applied({"temperature": 0.5}, temperature=0.5).temperature
    assert not said.text
    args = applied({"temperature": 0.5, "do_sample": False}, temperature=0.7, top_k=5)
    assert (args.temperature, args.top_k) == (0.5, 1)
    assert "temperature is 0.5, not 0.7" in said.text and "top_k is 1, not 5" in said.text


def test_a_stop_token_and_eos_token_id_both_count():
    assert options.stop_ids(applied({"eos_token_id": (7, 6)}, stop_token="c"), None, tiny.tokenizer()) == [6, 7]
    with pytest.raises(UsageError, match="eos_token_id"):
        options.stop_ids(applied({"eos_token_id": "c"}), None, tiny.tokenizer())
