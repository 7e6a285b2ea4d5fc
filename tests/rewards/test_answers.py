import sys

import pytest

from covey.errors import UsageError
from covey.rewards import exact_match, math_answer


def test_exact_match_compares_text_and_skips_rows_without_a_reference():
    completions = [" 007\n", "7", "7", "Paris", "b", "caf\u00e9", "x", "x"]
    answers = ["007", "007", 7, "paris", ["a", "b"], "cafe\u0301", None, float("nan")]
    assert exact_match()(completions=completions, answer=answers) == [1, 0, 1, 0, 1, 1, None, None]
    assert exact_match("City", ignore_case=True)(completions=["Paris"], city=["PARIS"]) == [1]


def test_exact_match_takes_the_last_match_of_a_pattern():
    reward = exact_match(pattern=r"Answer: (\w)")
    assert reward(completions=["Answer: A. No, Answer: B", "Answer: B, Answer: A", "B"], answer=["B"] * 3) == [1, 0, 0]


def test_the_last_assistant_message_is_the_answer():
    turns = [("assistant", "1"), ("tool", "2"), ("assistant", "3"), ("tool", "4")]
    completion = [{"role": role, "content": content} for role, content in turns]
    assert exact_match()(completions=[completion] * 4, solution=["1", "2", "3", "4"]) == [0, 0, 1, 0]


def test_a_missing_column_lists_the_others():
    with pytest.raises(UsageError, match=r"columns are \['target'\].*column='NAME'"):
        exact_match()(completions=["a"], prompts=["b"], target=["a"])


@pytest.mark.parametrize(
    ("completion", "reference", "score"),
    [
        ("48 + 24 = 72\n#### 72", "She sold 48/2 = <<48/2=24>>24.\n#### 72", 1),
        ("The answer is $72$?\n#### 24", "24 and 48\n#### 72", 0),
        ("#### 72\n\nQuestion: what is 5 + 6?", "#### 72", 1),
        ("#### 72 clips", "#### 72", 1),
        ("#### 1. Add them\nThe answer is 72.", "#### 72", 1),
        ("So she has 72 clips.", "72", 1),
        ("She pays $2,125.", "#### 2125", 1),
        ("2125", "#### 2,125", 1),
        ("#### $2,125", "#### 2,125", 1),
        ("#### 1,450,000", "#### 1450000", 1),
        ("#### 3", "#### -3", 0),
        ("72.", 72, 1),
        ("It is 72", "72", 1),
        ("**72**", "72", 1),
        ("A: 72", "72", 1),
        ("70 2", "72", 0),
        ("#### 72\n#### Summary", "72", 1),
        ("0.00001", 1e-05, 1),
        (r"It is \boxed{0.5}, after 3 steps", r"\frac{1}{2}", 1),
        (r"\boxed{\sqrt{8}}", r"Thus $\boxed{2\sqrt{2}}$.", 1),
        (r"\boxed{2}", r"2\sqrt{2}", 0),
        (r"\boxed{1+x^2}", "x^2 + 1", 1),
        (r"<think>\boxed{5}</think><answer>\frac{1}{2}</answer>", "0.5", 1),
        (r"<think>\boxed{5}</think>No idea", "5", 0),
        ("3", ["2", "3"], 1),
        ("", "72", 0),
        ("72", None, None),
        ("72", "nobody knows", None),
    ],
)
def test_math_answer(completion, reference, score):
    assert math_answer()(completions=[completion], answer=[reference]) == [score]


def test_math_answer_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UsageError, match=r"covey\[math\]"):
        math_answer()
