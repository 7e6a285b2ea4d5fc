import math

import pytest
import torch
from torch.testing import assert_close

from covey.functional import gae, group_advantages, kl_estimate, leave_one_out, whiten

T, NAN = torch.tensor, math.nan


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        ("group", [[0.7070, -0.7070], [-0.7071, 0.7071]]),
        ("batch", [[0.1901, -0.1901], [-0.7604, 0.7604]]),
        ("none", [[0.5, -0.5], [-2.0, 2.0]]),
    ],
)
def test_each_scale(scale, expected):
    assert_close(group_advantages(T([[1.0, 0], [2, 6]]), scale), T(expected), atol=1e-4, rtol=0)


def test_a_missing_reward_is_left_out():
    rewards = T([[1, 0, NAN], [NAN, NAN, NAN], [NAN, 3, NAN]])
    assert_close(group_advantages(rewards), T([[0.707, -0.707, 0], [0, 0, 0], [0, 0, 0]]), atol=1e-4, rtol=0)
    assert leave_one_out(rewards).tolist() == [[1, -1, 0], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("rewards", [[0.35] * 8, [1000.1] * 7, [1.0] * 3])
@pytest.mark.parametrize("function", [group_advantages, leave_one_out, whiten])
def test_ties_give_exactly_zero(function, rewards):
    assert function(T([rewards])).tolist() == [[0] * len(rewards)]


def test_leave_one_out():
    assert_close(leave_one_out(T([[1.0, 2, 6]])), T([[-3, -1.5, 4.5]]))
    with pytest.raises(ValueError, match="two completions"):
        leave_one_out(T([[1.0]]))


@pytest.mark.parametrize("padding", [0, 1, 4])
def test_gae_ignores_padding(padding):
    rewards, values = T([[0.0, 1] + [7] * padding]), T([[0.0, 0] + [99] * padding])
    advantages, _ = gae(rewards, values, T([[1, 1] + [0] * padding]), 1, 0.95)
    assert_close(advantages, T([[0.95, 1] + [0] * padding]))


def test_gae_steps_over_tokens_that_the_policy_did_not_write():
    advantages, _ = gae(T([[0.0, 0, 0, 1]]), T([[0.0, 99, 99, 0]]), T([[1, 0, 0, 1]]), 1, 0.5)
    assert advantages.tolist() == [[0.5, 0, 0, 1]]


def test_gae_with_values_and_a_discount():
    # deltas: 1 + 0.9 x 2 - 0.5 = 2.3, and 3 - 2 = 1
    advantages, returns = gae(T([[1.0, 3]]), T([[0.5, 2]]), T([[1, 1]]), 0.9, 0.5)
    assert_close(advantages, T([[2.75, 1]]))
    assert_close(returns, T([[3.25, 3]]))


def test_whiten():
    x, mask = T([1.0, 3, 5, 100]), T([1, 1, 1, 0])
    assert_close(whiten(x, mask), T([-1.0, 0, 1, 0]))
    assert_close(whiten(x, mask, keep_mean=True), T([2.0, 3, 4, 0]))
    assert whiten(T([3.0])).tolist() == [0]
    assert whiten(x, 0 * mask).tolist() == [0] * 4


@pytest.mark.parametrize("estimator", ["k1", "k3"])
def test_kl_estimates_average_to_the_kl(estimator):
    policy = T([0.8, 0.2])
    assert (policy * kl_estimate(policy.log(), T([0.5, 0.5]).log(), estimator)).sum() == pytest.approx(
        0.19274, abs=1e-5
    )
