"""A step with failed episodes is the plain loop's over the others alone."""

import copy
import math
import statistics
from dataclasses import replace

import pytest
import torch

from covey.config.algorithms import LOSS_TYPES
from covey.learn.learner import Learner, Minibatch
from covey.rollout.rewards import RewardRule, Rewards
from covey.run import schema
from covey.run.evaluation import losses_of, pass_at
from covey.run.metrics import describe
from covey.run.stored_pictures import PictureReader, PictureWriter
from covey.trace import Scores
from tests import plain, tiny
from tests.learn import episodes
from tests.learn.episodes import crashed, group, played, unjudged
from tests.learn.test_balance import balanced, plus_balance_step, whole_rows

FATES = ("c...", ".j.c", "jc.j", "cjjc")  # down to one survivor, and to none
GROUPS = episodes.drawn(*FATES)
KEPT = episodes.survivors(GROUPS)
ROLLOUTS = episodes.as_rollouts(KEPT)
SURVIVORS = [row for row, fate in enumerate("".join(FATES)) if fate == "."]


def rewards_of(kept, unfinished=lambda reward: reward):
    def reward(trace):
        return trace.environment_reward if trace.finished else unfinished(trace.environment_reward)

    return [[reward(row.trace) for row in siblings] for siblings in kept]


def advantages_of(rewards, spread=None):
    """A lone survivor has none."""
    found = []
    for siblings in rewards:
        found += [
            (reward - statistics.mean(siblings)) / ((spread or statistics.stdev(siblings)) + 1e-4)
            if siblings[1:]
            else 0
            for reward in siblings
        ]
    return found


def with_reference(kind="grpo", **options):
    start = tiny.model()
    ref = tiny.nudged(start)
    return start, ref, tiny.sgd_trainer(kind, model=copy.deepcopy(start), ref_model=ref, **{"beta": 0.1} | options)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_every_loss_type_with_its_kl(loss_type):
    start, ref, trainer = with_reference(loss_type=loss_type)
    episodes.step(trainer, GROUPS)
    expected = plain.grpo(start, ROLLOUTS, advantages_of(rewards_of(KEPT)), ref, loss_type=loss_type, beta=0.1)
    plain.assert_same_update(start, trainer.model, expected)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_the_survivors_are_dealt_evenly_to_a_rollouts_steps(loss_type, monkeypatch):
    updates, step = [], Learner.step
    monkeypatch.setattr(
        Learner, "step", lambda self, minibatch: updates.append(minibatch.rows) or step(self, minibatch)
    )
    start, ref, trainer = with_reference(loss_type=loss_type, per_device_train_batch_size=6, steps_per_generation=3)
    episodes.step(trainer, GROUPS)
    assert list(map(len, updates)) == [2, 2, 2]
    updates = [list(map(SURVIVORS.index, rows)) for rows in updates]
    expected = plain.grpo(
        start, ROLLOUTS, advantages_of(rewards_of(KEPT)), ref, updates, 3, loss_type=loss_type, beta=0.1
    )
    plain.assert_same_update(start, trainer.model, expected)


@pytest.mark.parametrize(
    ("options", "unfinished"),
    [({"non_eos_penalty": True}, lambda _: -1.0), ({"missing_eos_penalty": 3.0}, lambda reward: reward - 3)],
)
def test_a_penalty_gives_a_failure_no_score_and_the_batchs_spread_is_the_survivors(options, unfinished):
    trainer = tiny.sgd_trainer(scale_rewards="batch", **options)
    start, rewards = copy.deepcopy(trainer.model), rewards_of(KEPT, unfinished)
    assert rewards != rewards_of(KEPT)
    episodes.step(trainer, GROUPS)
    spread = statistics.stdev(reward for siblings in rewards for reward in siblings)
    plain.assert_same_update(start, trainer.model, plain.grpo(start, ROLLOUTS, advantages_of(rewards, spread)))


def test_the_balance_loss_leaves_out_even_their_prompts():
    trainer = balanced(max_tokens_per_microbatch=25)
    start = copy.deepcopy(trainer.model)
    at_rest = losses_of(trainer._run, GROUPS).metrics
    metrics = episodes.step(trainer, GROUPS)
    without = plain.grpo(start, ROLLOUTS, advantages_of(rewards_of(KEPT)))
    expected, loss = plus_balance_step(start, without, whole_rows(ROLLOUTS))
    plain.assert_same_update(start, trainer.model, expected)
    assert metrics["aux_loss"] == pytest.approx(loss, rel=1e-5)
    assert at_rest == pytest.approx({name: metrics[name] for name in ("loss", "aux_loss")}, rel=1e-5)


def above_the_mean(rewards, token_rewards, mask, old_logprobs):
    baseline = (token_rewards.sum() + 0.1 * old_logprobs.sum()) / mask.any(2).sum()
    return rewards - rewards.nanmean(1, keepdim=True) + baseline


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("grpo", {"entropy_coef": 0.5, "top_entropy_quantile": 0.4, "num_iterations": 2}),
        ("grpo", {"multi_objective_aggregation": "normalize_then_sum", "missing_eos_penalty": 1.0}),
        ("grpo", {"loss_type": "grpo", "mask_truncated_completions": True}),
        ("rloo", {"normalize_advantages": True, "non_eos_penalty": True}),
        ("rloo", {"advantage_estimator": above_the_mean}),
        ("ppo", {"whiten_rewards": True, "adap_kl_ctrl": True, "horizon": 20, "non_eos_penalty": True}),
    ],
)
def test_the_step_and_every_metric_are_those_of_a_rollout_that_never_had_them(kind, options):
    groups = episodes.drawn("c..j.", "..jc.", "cjcjc", "j.c..")
    alone = [
        group(*((row.trace, Scores({"environment": row.trace.environment_reward})) for row in siblings))
        for siblings in episodes.survivors(groups)
        if siblings
    ]
    (start, _, ours), (_, _, theirs) = with_reference(kind, **options), with_reference(kind, **options)
    found, expected = episodes.step(ours, groups), episodes.step(theirs, alone)
    before, after, wanted = (tiny.weights(model) for model in (start, ours.model, theirs.model))
    plain.assert_same_update(before, after, wanted)
    if kind == "ppo":
        torch.testing.assert_close(*(each._run.engine.network.value_head.weight for each in (ours, theirs)))
        assert ours._run.algorithm.kl_coefficient == pytest.approx(theirs._run.algorithm.kl_coefficient)
    assert (found.pop("episodes/failed"), expected.pop("episodes/failed")) == (11 / 20, 0)
    found, expected = (
        {k: v for k, v in line.items() if "tokens/" not in k} for line in tiny.timeless([found, expected])
    )
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_rloo_gives_a_lone_survivor_no_advantage():
    trainer = tiny.trainer("rloo", beta=0.0)
    lone = group(played(5), crashed(played(1)), unjudged(played(1)))
    episodes.step(trainer, [group(played(1), crashed(played(9)), played(4)), lone])
    advantages = [[row["advantage"] for row in each["completions"]] for each in trainer._run.shown_groups]
    assert advantages == [[-3, None, 3], [0, None, None]]


def test_an_estimator_that_spreads_nan_costs_that_group_and_is_told_so(said):
    trainer = tiny.trainer(advantage_estimator=lambda rewards: rewards - rewards.mean(1, keepdim=True))
    metrics = episodes.step(trainer, [group(played(1), played(4)), group(played(5), unjudged(played(1)))])
    advantages = [[row["advantage"] for row in each["completions"]] for each in trainer._run.shown_groups]
    assert advantages == [[-1.5, 1.5], [0, None]] and math.isfinite(metrics["grad_norm"])
    assert said.text.count("nanmean") == 1


def test_a_step_with_no_survivor_moves_nothing():
    trainer = balanced("ppo", adap_kl_ctrl=True, num_mini_batches=2)
    before, run = tiny.weights(trainer.model), trainer._run
    groups = [replace(each, scores=(Scores({}, failure="down"),) * 2) for each in episodes.drawn("cc", "cj")]
    batch, measured, _ = run.measurer.measure(groups, needs_old=True)
    experience, _ = run.algorithm.estimate(batch, measured, Rewards(groups, run.reward_rule))
    assert run.learner.step(Minibatch(experience, [], per_epoch=2, on_policy=True))["grad_norm"] == 0
    torch.testing.assert_close(tiny.weights(trainer.model), before, atol=0, rtol=0)
    assert run.algorithm.kl_coefficient == 0.05
    assert describe(groups, Rewards(groups, run.reward_rule))["episodes/failed"] == 1


def test_a_failure_neither_makes_nor_breaks_a_tie():
    groups = [
        group(played(1), played(1), crashed(played(7))),
        group(played(1), played(2), unjudged(played(1))),
        group(played(1), crashed(played(2)), unjudged(played(3))),
    ]
    rewards = Rewards(groups, RewardRule({}, unfinished_score=-1.0))
    assert rewards.ties().tolist() == [True, False, True]  # so dynamic sampling replaces the last as well
    assert rewards.metrics()["frac_reward_zero_std"] == 0.5


def test_a_reward_of_none_is_no_failure():
    unscored = played(1)[0], Scores({"environment": None})
    trainer = tiny.trainer()
    metrics = episodes.step(trainer, [group(played(1, 1), played(4, 1), unscored)])
    assert metrics["episodes/failed"] == 0 and metrics["turns/mean"] == pytest.approx(5 / 3)


def test_a_checkpoint_knows_which_rows_failed():
    run = tiny.trainer()._run
    batch, measured, _ = run.measurer.measure(GROUPS, needs_old=False)
    experience, _ = run.algorithm.estimate(batch, measured, Rewards(GROUPS, run.reward_rule))
    stored = schema.stored_experience(experience, PictureWriter())
    assert schema.read_experience(stored, 2, PictureReader(stored)).batch.survivors == SURVIVORS
    del stored["rollout/failed"]
    assert not schema.read_experience(stored, 2, PictureReader(stored)).batch.failed


def test_pass_at_k_is_over_the_survivors():
    passes = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 0]]).bool().numpy()
    failed = torch.tensor([[0, 0, 1], [1, 0, 1], [1, 1, 1]]).bool().numpy()
    assert [pass_at(k, passes, failed) for k in (1, 2, 3)] == pytest.approx([0.75, 1, math.nan], nan_ok=True)
