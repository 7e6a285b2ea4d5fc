import os
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from covey import UsageError
from covey.rewards import _grader, accuracy_reward, get_cosine_scaled_reward, math_answer, reasoning_accuracy_reward


def said_by_the_policy(*texts):
    return [[{"content": text}] for text in texts]


def test_only_a_marked_up_answer_counts_and_what_was_read_is_logged():
    logged = {}
    completions = said_by_the_policy(r"So \boxed{0.25}", r"\boxed{3}", "It must be 12", r"\boxed{7}")
    solutions = [r"\frac{1}{4}", "4", "12", "no idea"]
    assert accuracy_reward(completions, solutions, log_extra=logged.__setitem__) == [1, 0, 0, None]
    assert logged["solution"] == solutions
    assert logged["gold_parsed"][1:] == ["[4, '4']", "[12, '12']", "[unparseable]"]
    assert logged["answer_parsed"][1:] == ["[3, '3']", "[unparseable]", "[skipped]"]


def test_plain_completions_and_numeric_solutions_are_graded():
    assert accuracy_reward([r"\boxed{12}", r"\boxed{0.00001}", r"\boxed{1}"], [12, 1e-5, None]) == [1, 1, None]


def test_an_answer_inside_the_reasoning_does_not_count():
    texts = r"\boxed{1}</think>\boxed{2}", r"\boxed{2}</think>no idea", r"<think>\boxed{2}", r"a END \boxed{2}"
    assert reasoning_accuracy_reward(said_by_the_policy(*texts), ["2"] * 4) == [1, 0, 0, 0]
    assert reasoning_accuracy_reward(said_by_the_policy(*texts), ["2"] * 4, ["END"]) == [0, 0, 0, 1]
    with pytest.raises(UsageError, match="is a list"):
        reasoning_accuracy_reward(["a"], ["2"], "END")


def test_the_cosine_favours_short_right_answers_and_long_wrong_ones():
    reward = pickle.loads(pickle.dumps(get_cosine_scaled_reward(max_len=6)))
    ids = [[0] * length for length in (0, 2, 6, 12)]
    assert reward.__name__ == "cosine_scaled_reward"
    assert reward([r"\boxed{2}"] * 4, ["2"] * 4, ids) == pytest.approx([1, 0.875, 0.5, 0.5])
    assert reward([r"\boxed{3}"] * 4, ["2"] * 4, ids) == pytest.approx([-1, -0.875, -0.5, -0.5])
    assert reward([r"\boxed{3}"], ["no idea"], ids[:1]) == [None]


def test_any_thread_may_grade():
    def both(number):
        completion = rf"\boxed{{{number}}}"
        return accuracy_reward([completion], ["2"]) + math_answer()([completion], answer=["2"])

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(both, (1, 2, 3))) == [[0, 0], [1, 1], [0, 0]]


def test_an_answer_that_takes_for_ever_scores_0_and_the_next_is_graded(monkeypatch, said):
    with monkeypatch.context() as patch:
        patch.setattr(_grader, "SECONDS", 0.5)
        assert accuracy_reward([r"\boxed{9^{9^{9^{9^9}}}}"], ["2"]) == [0]
    assert "no verdict" in said.text
    assert accuracy_reward([r"\boxed{2}"], ["2"]) == [1]


def test_a_signal_that_ends_a_run_changes_no_score():
    accuracy_reward(["a"], ["2"])
    process = _grader._grader_of(os.getpid()).process
    process.send_signal(signal.SIGTERM)
    assert accuracy_reward([r"\boxed{2}"], ["2"]) == [1] and process.poll() is None
    assert os.getpgid(process.pid) != os.getpgid(0)


def test_without_math_verify_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UsageError, match=r"accuracy_reward needs.*covey\[math\]"):
        accuracy_reward(["a"], ["2"])
