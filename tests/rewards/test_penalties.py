import pickle

import pytest

from covey.errors import UsageError
from covey.rewards import (
    get_repetition_penalty_reward,
    get_soft_overlong_punishment,
    repetition_penalty,
    soft_length_penalty,
)


def test_the_length_penalty_falls_in_a_line_over_the_ramp():
    ids = [[0] * length for length in (1, 6, 7, 9, 10, 15)]
    assert soft_length_penalty(10, ramp=4)(completion_ids=ids) == [0, 0, -0.25, -0.75, -1, -1]
    assert soft_length_penalty(10)(completion_ids=ids) == [0, 0, 0, -0.5, -1, -1]


def test_repetition_is_the_share_of_repeated_ngrams():
    ids = [[1, 2, 1, 2, 1], [1, 2, 3], [7] * 6, [1]]
    assert repetition_penalty(ngram=2)(completion_ids=ids) == pytest.approx([-0.5, 0, -0.8, 0])


@pytest.mark.parametrize("build", [lambda: soft_length_penalty(4, 5), lambda: repetition_penalty(0)])
def test_impossible_options_are_refused(build):
    with pytest.raises(UsageError):
        build()


@pytest.mark.parametrize(("ramp", "scores"), [(4, [0, 0, -0.25, -1, -1]), (0, [0, 0, 0, 0, -1])])
def test_trls_overlong_punishment(ramp, scores):
    reward = pickle.loads(pickle.dumps(get_soft_overlong_punishment(8, ramp)))
    assert reward([[0] * length for length in (1, 4, 5, 8, 9)]) == scores
    assert reward.__name__ == "soft_overlong_punishment_reward"


def test_trls_repetition_penalty():
    reward = pickle.loads(pickle.dumps(get_repetition_penalty_reward(ngram_size=2, max_penalty=-0.5)))
    assert reward([[1], [1, 2, 3], [1, 2, 1, 2, 1]]) == [0, 0, -0.25]
    assert reward.__name__ == "repetition_penalty_reward"
    with pytest.raises(UsageError, match="would reward repeats"):
        get_repetition_penalty_reward(max_penalty=1)
