import numpy as np
import pytest

from covey.data.encoding import PromptEncoder
from covey.errors import UsageError
from tests.data.tiny import TEMPLATE, WORDS, tokenizer

TOKENIZER = tokenizer()
TWENTY = " ".join(WORDS[:19])  # with BOS


def chat(**turns):
    return [{"role": role.rstrip("_"), "content": content} for role, content in turns.items()]


def encode(row, using=TOKENIZER, context=None, **options):
    row = row if isinstance(row, dict) else {"prompt": row}
    return PromptEncoder(using, context=context, **options).encode(row, "row 5")


def seen(row, **options):
    return " ".join(TOKENIZER.convert_ids_to_tokens(encode(row, **options).ids))


@pytest.mark.parametrize("template", [TEMPLATE, "<s> " + TEMPLATE])
@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A </s>"])
def test_exactly_one_bos_and_no_eos(adds, template):
    using = tokenizer(adds, template)
    applied = using.apply_chat_template(chat(user="a"), tokenize=False, add_generation_prompt=True)
    assert seen("a b", using=using) == "<s> a b"
    assert seen(chat(user="a"), using=using) == seen(applied, using=using) == "<s> <user> a <end> <assistant>"


def test_no_bos_for_a_tokenizer_that_adds_none():
    assert seen("a b", using=tokenizer("$A")) == "a b"
    assert seen("a b c", using=tokenizer("$A"), max_prompt_length=2) == "b c"


def test_a_last_assistant_message_is_continued():
    assert seen(chat(user="a", assistant="b")) == "<s> <user> a <end> <assistant> b"


def test_tools_and_template_options_reach_the_template():
    options = {"tools": [{"type": "function"}], "chat_template_kwargs": {"thinking": True}}
    assert seen(chat(user="a"), **options) == "<s> tools <user> a <end> <assistant> think"


def test_plain_prompts_are_wrapped_and_a_system_prompt_is_added_once():
    assert encode("a", as_chat=True).content == chat(user="a")
    original = chat(user="a")
    for prompt in ("a", original):
        assert encode(prompt, system_prompt="s").content == chat(system="s", user="a")
    assert original == chat(user="a")
    assert encode(chat(system="t", user="a"), system_prompt="s").content == chat(system="t", user="a")


def test_text_parts_are_joined_and_null_keys_dropped():
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "b", "image": None}]
    assert encode([{"role": "user", "content": parts, "tool_calls": None}]).content == chat(user="a b")


def test_input_ids_stand_in_for_the_prompt_without_their_padding():
    prompt = encode({"input_ids": np.array([2, 7, 8]), "attention_mask": [0, 1, 1], "answer": "x"})
    assert (prompt.ids, prompt.content, prompt.columns) == ([7, 8], "a b", {"answer": "x"})


def test_a_prompt_that_fills_the_context_is_an_error_or_a_chosen_skip():
    assert len(encode(TWENTY, context=21).ids) == 20
    for options in ({"context": 16}, {"context": 20}, {"context": 20, "max_prompt_length": 30}):
        with pytest.raises(UsageError, match="row 5 has a prompt of 20 tokens"):
            encode(TWENTY, **options)
        assert encode(TWENTY, overlong_prompts="skip", **options) is None
    assert encode(TWENTY, overlong_prompts="skip", max_prompt_length=19) is None
    assert len(encode(TWENTY, overlong_prompts="skip", max_prompt_length=20).ids) == 20


@pytest.mark.parametrize(
    ("row", "limit", "expected"),
    [
        (TWENTY, 3, "<s> r s"),
        ({"input_ids": [1, 7, 8, 9]}, 3, "<s> b c"),
        (chat(user=TWENTY), 6, "<s> <user> r s <end> <assistant>"),
        (f"<user> {TWENTY} <end> <assistant>", 6, "<s> <user> r s <end> <assistant>"),
        (chat(system="x y", user=TWENTY), 9, "<s> <system> x y <end> <user> s <end> <assistant>"),
        (chat(system=TWENTY, user="x y"), 9, "<s> <system> s <end> <user> x y <end> <assistant>"),
        (chat(user="a b c", assistant="d e"), 7, "<s> <user> c <end> <assistant> d e"),
        (
            chat(user="a b", assistant="c d", user_="e f"),
            11,
            "<s> <user> <end> <assistant> d <end> <user> e f <end> <assistant>",
        ),
    ],
)
def test_a_cut_takes_text_from_the_left_and_keeps_bos_and_the_template(row, limit, expected):
    assert seen(row, max_prompt_length=limit, context=16) == expected


def test_rewards_see_the_whole_text_of_a_cut_prompt():
    assert encode(chat(user=TWENTY), max_prompt_length=6).content == chat(user=TWENTY)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("", {}, "empty prompt"),
        (" ", {}, "empty prompt"),
        (None, {}, "empty prompt"),
        ([], {}, "empty prompt"),
        (chat(user=""), {}, "empty prompt"),
        ({"input_ids": []}, {}, "empty prompt"),
        (7, {}, "Give a string"),
        ("a\ud83d", {}, "half a character"),
        (["a"], {}, "message 1 has no role"),
        ([{"role": "user", "text": "a"}], {}, "message 1 has the content None"),
        (chat(user=[{"type": "image"}]), {}, "text only"),
        ({"prompt": "a", "images": [{"bytes": b"x"}]}, {}, "text only"),
        ({"input_ids": [7, 999]}, {}, "this tokenizer's ids"),
        ({"input_ids": [7]}, {"system_prompt": "s"}, "cannot wrap"),
        (chat(user="a"), {"using": tokenizer(template=None)}, "no chat template"),
        (chat(user="a"), {"using": tokenizer(template="{{ raise_exception('alternate') }}")}, "alternate"),
        (chat(user="a b"), {"max_prompt_length": 4}, "Raise max_prompt_length"),
        ("a b", {"max_prompt_length": 1}, "Raise max_prompt_length"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_an_error_that_names_the_row(row, options, message):
    with pytest.raises(UsageError, match=f"row 5.*{message}"):
        encode(row, **options)
