"""Rewards that give no score, or that end the program."""

import asyncio
import math

import pytest

from covey import RewardError
from covey.rewards import per_completion
from tests import tiny
from tests.test_concurrency import in_a_notebook

GAPS = "rewards/judge/frac_missing"


def lacking(rows, gap=None):
    def judge(completions):
        return [gap if row in rows else 10.0 for row in range(len(completions))]

    return judge


@pytest.mark.parametrize("gap", [None, math.nan])
@pytest.mark.parametrize("kind", ["grpo", "rloo", "ppo"])
def test_a_gap_in_a_group_is_told_once_and_counted(kind, gap, said):
    rows = {0, 4, 5, 6, 7}  # one sibling, and a whole group
    trainer = tiny.trainer(kind, reward_funcs=[tiny.count_a, lacking(rows, gap)])
    assert trainer.update(trainer.sample())[GAPS] == pytest.approx(1 / 12)
    assert trainer.update(trainer.sample())[GAPS] == pytest.approx(1 / 12)
    rows.clear()
    assert trainer.update(trainer.sample())[GAPS] == 0
    assert said.text.count("The reward judge") == 1


@pytest.mark.parametrize(
    "options",
    [
        {"reward_funcs": [tiny.count_a, lacking({0, 1, 2, 3})]},
        {"reward_funcs": lacking({0})},
        {"reward_funcs": [tiny.count_a, lacking({0})], "reward_weights": [1, 0]},
    ],
    ids=["a whole group", "the row is left out", "no weight"],
)
def test_a_gap_that_harms_nothing_is_not_told(options, said):
    trainer = tiny.trainer(**options)
    assert GAPS not in trainer.update(trainer.sample()) and "judge" not in said.text


def test_a_gap_is_told_where_scores_are_edited_by_hand(said):
    trainer = tiny.trainer(reward_funcs=[tiny.count_a, lacking(())])
    trainer.score(rollouts := trainer.sample())
    rollouts.completions[3].rewards["judge"] = None
    assert trainer.update(rollouts)[GAPS] == pytest.approx(1 / 12) and "The reward judge" in said.text


class Abort(BaseException):
    pass


@pytest.mark.parametrize("called", [lambda action: action(), in_a_notebook])
@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, Abort])
@pytest.mark.parametrize("form", ["plain", "async", "tasks", "threads"])
@pytest.mark.filterwarnings("error")
def test_whatever_a_reward_raises_goes_on_and_leaves_the_loop_usable(form, error, called):
    failing, loops, ended = [True], set(), []

    def fail(**_):
        if failing:
            raise error(3)
        return 1.0

    async def later():
        await asyncio.sleep(0)
        return fail()

    async def alone(completions):
        return [await later() for _ in completions]

    async def in_tasks(completions):
        return await asyncio.gather(*(later() for _ in completions))

    async def slow(completions):
        loops.add(asyncio.get_running_loop())
        try:
            await asyncio.sleep(30 if failing else 0)
        finally:
            ended.append(True)
        return [1.0] * 12

    forms = {"plain": lambda: [fail()] * 12, "async": alone, "tasks": in_tasks, "threads": per_completion(fail)}
    trainer = tiny.trainer(reward_funcs=[slow, forms[form]])
    rollouts = trainer.sample()

    def score_twice():
        with pytest.raises(error, match="3"):
            trainer.score(rollouts)
        assert len(ended) == (form != "plain")
        failing.clear()
        return trainer.score(rollouts)

    assert called(score_twice) == [2.0] * 12 and len(loops) == 1


def test_whatever_the_model_raises_in_sampling_goes_on():
    def abort(*_):
        raise Abort

    trainer = tiny.trainer()
    trainer.model.get_input_embeddings().register_forward_hook(abort)
    with pytest.raises(Abort):
        trainer.sample()


@pytest.mark.parametrize("method", ["evaluate", "generate_completions"])
def test_a_judge_that_is_down_in_an_evaluation_is_its_errors_cause(method):
    async def judge(completions):
        raise ConnectionError("down")

    with pytest.raises(RewardError, match="episodes failed") as caught:
        getattr(tiny.trainer(reward_funcs=judge, eval_dataset=tiny.rows()), method)()
    assert isinstance(caught.value.__cause__, ConnectionError)
