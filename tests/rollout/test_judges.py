"""When reward functions are called, with what, and what their failures cost."""

import asyncio
import contextlib
import copy
import pickle
import signal
import sqlite3
import threading

import pytest

from covey import RewardError
from covey.learn.measurer import Measurer
from covey.rewards import per_completion
from tests import plain, tiny

ROWS = {"train_dataset": tiny.rows(["ab", "cabbage", "d"]), "shuffle_dataset": False, "max_steps": 1}


class Game:
    is_open = False

    def reset(self, prompt):
        self.prompt, self.is_open = prompt, True

    def step(self, text):
        return "", float(len(text)), True

    def close(self):
        self.is_open = False


def last(trainer, name):
    return trainer.state.log_history[-1][name]


@pytest.mark.parametrize(
    ("options", "plain_sizes", "async_sizes"),
    [
        ({}, [12], [12]),
        ({"environment": Game}, [12], [4, 4, 4]),
        ({"score_by_group": True}, [4, 4, 4], [4, 4, 4]),
        ({"environment": Game, "score_by_group": False}, [12], [12]),
    ],
)
def test_which_functions_get_each_group_alone(options, plain_sizes, async_sizes):
    sizes = {"plain": [], "async": []}

    def rule(completions):
        assert threading.current_thread() is threading.main_thread()
        sizes["plain"].append(len(completions))
        return asyncio.run(asyncio.sleep(0, [1.0] * len(completions)))

    async def judge(completions):
        sizes["async"].append(len(completions))
        return [1.0] * len(completions)

    tiny.trainer(reward_funcs=[judge, rule], **ROWS | options).train()
    assert sizes == {"plain": plain_sizes, "async": async_sizes}


@pytest.mark.parametrize("wrap", [False, True])
def test_a_group_is_judged_while_another_still_plays(wrap):
    judged = threading.Event()

    class Patient(Game):
        def step(self, text):
            return "", float(self.prompt == "ab" or judged.wait(20)), True

    async def judge(completions):
        judged.set()
        return [0.0] * len(completions)

    reward = per_completion(lambda completion: judged.set() or 0.0) if wrap else judge
    trainer = tiny.trainer(reward_funcs=reward, environment=Patient, **ROWS | {"max_completion_length": 100})
    trainer.train()
    assert last(trainer, "reward") == 1


def test_the_reference_runs_while_a_judge_works(monkeypatch):
    measured, measure = threading.Event(), Measurer.measure
    monkeypatch.setattr(Measurer, "measure", lambda *args: (measure(*args), measured.set())[0])

    async def judge(completions):
        return [float(await asyncio.to_thread(measured.wait, 20))] * len(completions)

    trainer = tiny.trainer(reward_funcs=judge, beta=0.1, **ROWS)
    trainer.train()
    assert last(trainer, "reward") == 1


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_judge_that_raises_on_one_prompt_costs_that_group(by_hand, said):
    async def judge(prompts, completion_ids):
        if "cabbage" in prompts:
            raise ConnectionError(f"request {id(prompts)} was refused")
        return tiny.count_a(completion_ids)

    start = tiny.model()
    rollouts = tiny.trainer(**ROWS).sample()
    del rollouts.groups[1]
    advantages = plain.grpo_advantages(tiny.count_a([row.ids for row in rollouts.completions]), 4)
    trainer = tiny.sgd_trainer(model=copy.deepcopy(start), reward_funcs=judge, **ROWS)
    trainer.update(trainer.sample()) if by_hand else trainer.train()
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, advantages))
    assert last(trainer, "episodes/failed") == pytest.approx(1 / 3)
    trainer.evaluate(ROWS["train_dataset"])
    assert said.text.count("left out") == 1 and "was refused" in said.text


def test_a_judge_that_always_raises_ends_the_run_with_its_error():
    async def judge(completions):
        raise KeyError("answer")

    with pytest.raises(RewardError, match=r"All 12 episodes failed.*judge raised KeyError") as caught:
        tiny.trainer(reward_funcs=judge).train()
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("options", [{}, {"environment": Game}, {"max_staleness": 1}])
@pytest.mark.parametrize("needs", ["a signal", "a database", "a signal, and hides the error"])
def test_an_async_reward_that_is_bound_to_the_calling_thread_runs_there(needs, options):
    database = sqlite3.connect(":memory:")

    async def judge(completions):
        if needs == "a database":
            return [*database.execute("select 7").fetchone()] * len(completions)
        with contextlib.suppress(Exception if "hides" in needs else ()):
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
            return [7] * len(completions)
        return [0] * len(completions)

    trainer = tiny.trainer(reward_funcs=judge, **options)
    trainer.train()
    assert (last(trainer, "rewards/judge/mean"), last(trainer, "episodes/failed")) == (7, 0)


def test_rewards_are_not_shown_a_failed_episode():
    class Flaky(Game):
        def step(self, text):
            assert len(text) % 2
            return super().step(text)

    def length(completions, environments):
        assert all(each.is_open for each in environments) and all(len(text) % 2 for text in completions)
        return list(map(len, completions))

    trainer = tiny.trainer(reward_funcs=length, environment=Flaky, **ROWS | {"max_completion_length": 100})
    trainer.train()
    assert 0 < last(trainer, "episodes/failed") < 1
    assert last(trainer, "rewards/length/mean") == last(trainer, "rewards/environment/mean")


def test_by_hand_an_environment_stays_open_until_the_update_or_until_it_is_dropped():
    made = []

    def is_open(environments):
        return [float(each.is_open) for each in environments]

    trainer = tiny.trainer(
        reward_funcs=is_open, environment=lambda: made.append(Game()) or made[-1], reward_weights=[1000.0], **ROWS
    )
    first, second = trainer.sample(), trainer.sample()
    assert pickle.loads(pickle.dumps(first)) == first == copy.deepcopy(first)
    assert min(trainer.score(first)) >= 1000
    del second
    trainer.update(first)
    assert len(made) == 24 and not any(each.is_open for each in made)


@pytest.mark.parametrize("options", [{}, {"max_staleness": 1}, {"dynamic_sampling": True}])
def test_a_rollout_of_one_prompt_that_fails_is_replaced_until_three_have(options):
    async def judge(prompts, completion_ids):
        if prompts[0] in down:
            raise ConnectionError("down")
        seen.append(prompts[0])
        return tiny.count_a(completion_ids)

    def build():
        rows = {"train_dataset": tiny.rows(list("abcde")), "shuffle_dataset": False, "max_steps": 3}
        return tiny.trainer(reward_funcs=judge, per_device_train_batch_size=4, **rows | options)

    down, seen = "bc", []
    (trainer := build()).train()
    assert seen == list("ade")
    assert [line["episodes/failed"] for line in trainer.state.log_history] == pytest.approx([0, 2 / 3, 0])
    down = "bcd"
    with pytest.raises(RewardError, match="All 12 episodes failed"):
        build().train()


@pytest.mark.parametrize(("change", "failed"), [(lambda score: 2 * score - 1, 1 / 3), (float, 0)])
def test_a_failure_inside_a_wrapped_judge_is_not_silent(change, failed, said):
    inner = per_completion(lambda prompt: 1 / (prompt != "d"))

    async def scaled(**batch):
        return [change(score) for score in await inner(**batch)]

    trainer = tiny.trainer(reward_funcs=scaled, **ROWS)
    trainer.train()
    assert last(trainer, "episodes/failed") == pytest.approx(failed) and "ZeroDivisionError" in said.text


def test_a_judge_whose_own_task_is_cancelled_has_failed():
    async def judge(prompts):
        if "d" in prompts:
            raise asyncio.CancelledError
        return [1.0] * len(prompts)

    trainer = tiny.trainer(reward_funcs=judge, **ROWS)
    trainer.train()
    assert last(trainer, "episodes/failed") == pytest.approx(1 / 3)
