"""Where a turn's reward lands, and when running out of tokens pays."""

import copy
from dataclasses import replace

import pytest
import torch

from covey.learn.batch import Batch
from covey.rollout.rewards import RewardRule, Rewards
from covey.run.evaluation import losses_of
from covey.trace import Scores, Segment, Trace, Turn
from tests import plain, tiny
from tests.learn import episodes
from tests.learn.episodes import crashed, group, played

SHARE = "episodes/cut_off_preferred"


def per_token(trace, scores, mask_truncated=False, weights=None, **rule):
    groups = [group((trace, Scores(scores)))]
    return (
        Rewards(groups, RewardRule(weights or {}, **rule)).per_token(Batch.of(groups, mask_truncated).mask)[0].tolist()
    )


@pytest.mark.parametrize(
    ("scores", "options", "expected"),
    [
        ({"environment": 111}, {}, [0, 1, 0, 0, 10, 0, 0, 100]),
        ({"environment": 111, "judge": 5}, {"weights": {"environment": 2}}, [0, 2, 0, 0, 20, 0, 0, 205]),
        ({"environment": 111, "tokens": [1.0] * 8}, {}, [1, 3, 0, 1, 12, 0, 1, 101]),
        ({"environment": 111}, {"unfinished_penalty": 7}, [0, 1, 0, 0, 10, 0, 0, 93]),
        ({"environment": 111}, {"unfinished_score": -1}, [0, 0, 0, 0, 0, 0, 0, -1]),
        ({"environment": 111}, {"mask_truncated": True}, [0] * 8),
        ({"environment": 3}, {}, [0, 0, 0, 0, 0, 0, 0, 3]),
        ({"given": 3}, {}, [0, 0, 0, 0, 0, 0, 0, 3]),
    ],
)
def test_each_turns_reward_is_on_its_last_token_unless_their_sum_was_replaced(scores, options, expected):
    assert per_token(played(1, 10, 100, finished=False)[0], scores, **options) == expected


def test_a_reward_with_no_end_is_on_the_last_token():
    trace, scores = played(1, 10, 100)
    turns = (replace(trace.turns[0], end=None), *trace.turns[1:])
    assert per_token(replace(trace, turns=turns), scores.rewards) == [0, 0, 0, 0, 10, 0, 0, 101]


def test_turns_on_several_branches():
    root, summary = Segment(episodes.PROMPT), Segment((9, 9))
    segments = (Segment((6, 7), root, True), Segment((8,), root, True), summary, Segment((6, 6), summary, True))
    turns = tuple(Turn({"role": "assistant"}, reward, end) for reward, end in [(1, 2), (10, 3), (100, 7)])
    assert per_token(Trace(segments, "", True, turns), {"environment": 111}) == [0, 1, 10, 0, 0, 0, 100]


def test_ppo_credits_a_token_with_its_own_and_later_turns():
    trainer = tiny.sgd_trainer("ppo", beta=0.0, lam=1.0, vf_coef=0.0, num_iterations=1, temperature=1.0)
    start, rows = copy.deepcopy(trainer.model), [played(1, 10, ids=[[6, 7], [8]]), played(4, 0, ids=[[9], [5, 6]])]
    episodes.step(trainer, [group(*rows)])
    returns = torch.tensor([11.0, 11, 10, 4, 0, 0])  # the critic starts at 0
    expected = copy.deepcopy(start)
    logprobs = [plain.logprobs(expected, list(episodes.PROMPT), trace.ids)[trace.by_policy] for trace, _ in rows]
    plain.sgd_step(-((returns - returns.mean()) / returns.std() * torch.cat(logprobs)).mean(), expected)
    plain.assert_same_update(start, trainer.model, expected)


@pytest.mark.parametrize(
    ("kind", "options", "size"),
    [
        ("grpo", {"scale_rewards": "none"}, 3.5),
        ("grpo", {"multi_objective_aggregation": "normalize_then_sum"}, 0.5**0.5),
        ("rloo", {"beta": 0.0}, 7),
    ],
)
def test_grpo_and_rloo_give_every_token_the_advantage_of_the_total(kind, options, size):
    run, groups = tiny.trainer(kind, **options)._run, [group(played(1, 10), played(4, 0))]
    batch, measured, _ = run.measurer.measure(groups, needs_old=True)
    experience, _ = run.algorithm.estimate(batch, measured, Rewards(groups, run.reward_rule))
    assert experience.advantages[batch.mask].tolist() == pytest.approx([size] * 4 + [-size] * 4, rel=1e-3)


CUT, LOST, WON = played(0, finished=False), played(-1), played(1)
APART = [group(CUT, WON), group(LOST, WON)]


def judged(episode, score):
    return episode[0], Scores({**episode[1].rewards, "judge": score})


@pytest.mark.parametrize(
    ("kind", "options", "groups", "share"),
    [
        ("grpo", {}, [group(CUT, LOST, WON, crashed(CUT))], 1 / 3),
        ("rloo", {}, [group(CUT, LOST)], 1 / 2),
        ("grpo", {"missing_eos_penalty": 0.5}, [group(CUT, LOST)], 1 / 2),
        ("grpo", {"missing_eos_penalty": 2.0}, [group(CUT, LOST)], 0),
        ("grpo", {"non_eos_penalty": True}, [group(CUT, LOST)], 0),
        ("grpo", {"mask_truncated_completions": True}, [group(CUT, LOST)], 0),
        ("rloo", {"reward_clip_range": (0, 1)}, [group(CUT, LOST)], 0),
        ("grpo", {}, [group(CUT, played(-5, finished=False), WON, episodes.unjudged(LOST))], 0),
        ("grpo", {}, APART, 0),
        ("ppo", {}, APART, 1 / 4),
        ("grpo", {}, [group(judged(CUT, 0), judged(LOST, 0.5), judged(played(50), 0.5))], 1 / 3),
        (
            "grpo",
            {"multi_objective_aggregation": "normalize_then_sum"},
            [group(judged(CUT, 0), judged(LOST, 0.5), judged(played(50), 0.5))],
            0,
        ),
    ],
)
def test_a_warning_comes_once_exactly_when_a_cut_off_is_preferred(kind, options, groups, share, said):
    trainer = tiny.trainer(kind, **options)
    for _ in range(2):
        assert episodes.step(trainer, groups)[SHARE] == pytest.approx(share)
    assert said.text.count("Raise max_completion_length (now 9)") == bool(share)


def test_evaluation_and_single_turns_get_no_such_warning(said):
    trainer = tiny.trainer(reward_funcs=lambda completion_ids: list(map(len, completion_ids)))
    losses_of(trainer._run, [group(CUT, LOST)])
    metrics = trainer.update(trainer.sample())
    assert 0 < metrics["completions/clipped_ratio"] < 1 and SHARE not in metrics and "cut off" not in said.text
    assert not any("turns" in row for each in trainer._run.shown_groups for row in each["completions"])
