import pytest

from covey.errors import UsageError
from covey.rewards import regex_format, tag_format, think_format_reward, valid_json

GOOD = "<think>a\nb</think>\n<answer>4</answer>"
BOTH = pytest.mark.parametrize("reward", [tag_format(), regex_format(r"<think>.*</think>\s*<answer>.*<\/answer>")])


def score(reward, text, raw=None, prompt="Q"):
    return reward(completions=[text], raw_completions=[raw or f"{text}<|end|>"], raw_prompts=[prompt])[0]


def test_tags_come_once_in_order_with_nothing_outside():
    bad = ["", GOOD + "!", "So " + GOOD, GOOD * 2, GOOD.replace("\n<", "x<"), "<answer>4</answer><think></think>"]
    assert tag_format()(completions=[f" {GOOD}\n", *bad]) == [1] + [0] * 6
    assert tag_format("sql")(completions=["<sql>x</sql>", GOOD]) == [1, 0]


@BOTH
def test_the_template_may_supply_the_opening_tag(reward):
    rest = GOOD.removeprefix("<think>")
    assert score(reward, rest, prompt="Q<assistant><think>\n") == 1
    assert score(reward, rest, prompt="Begin with <think>.") == 0


@BOTH
def test_tags_may_be_special_tokens(reward):
    assert score(reward, "a\nb\n4", GOOD + "<|end|>") == 1
    assert score(reward, "a\nb\n4", GOOD) == 1
    assert score(reward, "a\nb\n4", GOOD.removeprefix("<think>") + "</s>", prompt="<think>") == 1
    assert score(reward, "a\nb\n44", GOOD + "4<|end|>") == 0
    assert score(reward, "a\nb\n4<b>", GOOD + "<b>") == 0


@BOTH
def test_only_the_last_turn_counts(reward):
    def turns(first, last):
        return [{"role": r, "content": c} for r, c in [("assistant", first), ("tool", "t"), ("assistant", last)]]

    assert score(reward, turns("x", GOOD), f"x<tool>t<assistant>{GOOD}</s>") == 1
    assert score(reward, turns("x", "a\nb\n4"), f"<think>x</think><tool>t<assistant>{GOOD}</s>") == 1
    assert score(reward, turns(GOOD, "x"), f"{GOOD}<tool>t<assistant>x</s>") == 0


def test_a_regex_matches_the_whole_completion_unless_asked_to_search():
    assert regex_format(r"\d+")(completions=[" 12\n", "a 12"]) == [1, 0]
    assert regex_format(r"(?P<n>\d+)", search=True)(completions=["a 12", "a"]) == [1, 0]


def test_valid_json():
    completions = ['{"a": 1}', "[1]", '{"b": 1}', "1", '{"a": NaN}', "{'a': 1}", '{"a": 1} ok', "[" * 100_000]
    assert valid_json()(completions=completions) == [1, 1, 1, 0, 0, 0, 0, 0]
    assert valid_json(keys=["a"])(completions=completions) == [1, 0, 0, 0, 0, 0, 0, 0]


def test_bad_options_are_refused_when_the_reward_is_built():
    with pytest.raises(UsageError, match="regular expression"):
        regex_format("(")
    with pytest.raises(UsageError, match="bare names"):
        tag_format("<think>")


def test_trls_think_format_wants_one_closed_block_at_the_start_of_the_first_message():
    texts = "<think>a\nb</think>c", "<think></think>", " <think>a</think>", "<think>a", "<think></think><think>", None
    assert think_format_reward([[{"content": text}, {"content": "b"}] for text in texts]) == [1, 1, 0, 0, 0, 0]
