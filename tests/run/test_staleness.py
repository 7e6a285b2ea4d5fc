"""Sampling ahead: which weights sample what, the update that follows, and stopping on the way."""

import asyncio
import copy
import itertools
import json
import random
import threading
import time

import datasets
import pytest
import torch

from covey import RewardError, UsageError
from tests import plain, tiny
from tests.run.test_resume import StopAt, assert_identical, noisy, often_tied


class Witness:
    """A reward that keeps each rollout, with the weights after each step."""

    __name__ = "witness"

    def __init__(self):
        self.rollouts, self.began, self.models = [], [], []
        self.callback = tiny.on("on_step_begin", lambda model, **_: self.models.append(copy.deepcopy(model)))

    def __call__(self, prompts, completion_ids, trainer_state):
        words = tiny.tokenizer()
        self.rollouts.append([(words.encode(text), ids) for text, ids in zip(prompts, completion_ids, strict=True)])
        self.began.append(trainer_state.global_step)
        return tiny.count_a(completion_ids)


def logged(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]


async def unsteady(completion_ids, trainer_state, log_metric, log_extra):
    await asyncio.sleep(random.SystemRandom().uniform(0, 0.08))
    log_metric("first", completion_ids[0][0])
    log_extra("length", list(map(len, completion_ids)))
    return [
        score * (1 + trainer_state.global_step + (trainer_state.epoch or 0)) for score in tiny.count_a(completion_ids)
    ]


@pytest.mark.parametrize("options", [{}, {"loss_type": "cispo"}, {"beta": 0.1}])
def test_each_step_is_the_plain_one_with_the_samplers_logprobs_as_the_old(options):
    witness = Witness()
    trainer = tiny.sgd_trainer(
        reward_funcs=witness, callbacks=[witness.callback], max_staleness=2, max_steps=5, **options
    )
    trainer.train()
    assert witness.began == [0, 0, 0, 1, 2]
    assert logged(trainer, "staleness/max") == [0, 1, 2, 2, 2]
    assert logged(trainer, "ratio/abs_log_mean")[-1] > 0.01
    models = [*witness.models, trainer.model]
    for step, rows in enumerate(witness.rollouts):
        expected = copy.deepcopy(models[step])
        advantages = plain.grpo_advantages(tiny.count_a([ids for _, ids in rows]), 4)
        losses = []
        for row, advantage in zip(rows, advantages, strict=True):
            old, ref = (plain.logprobs(models[at], *row).detach() for at in (witness.began[step], 0))
            losses.append(plain.row_loss(plain.logprobs(expected, *row), old, ref, advantage, **options))
        plain.sgd_step(plain.average(losses, "dapo", 9), expected)
        plain.assert_same_update(models[step], models[step + 1], expected, tolerance=3e-4)


def test_rloo_weights_a_whole_completion():
    witness = Witness()
    trainer = tiny.sgd_trainer("rloo", reward_funcs=witness, callbacks=[witness.callback], max_staleness=1, beta=0.0)
    trainer.train()
    sampler, expected = witness.models[0], copy.deepcopy(witness.models[1])
    rewards = torch.tensor(tiny.count_a([ids for _, ids in witness.rollouts[1]])).view(3, 4)
    advantages = (rewards - (rewards.sum(1, keepdim=True) - rewards) / 3).flatten()
    ratios = torch.stack(
        [(plain.logprobs(expected, *row) - plain.logprobs(sampler, *row).detach()).sum() for row in witness.rollouts[1]]
    ).exp()
    plain.sgd_step(-torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean(), expected)
    plain.assert_same_update(witness.models[1], trainer.model, expected)


@pytest.mark.parametrize(
    ("kind", "options", "began"),
    [
        ("grpo", {"max_staleness": 1, "num_iterations": 2}, [0, 1, 3]),
        ("grpo", {"max_staleness": 3, "steps_per_generation": 2}, [0, 0, 1]),
        ("grpo", {"max_staleness": 50}, [0] * 6),
        ("ppo", {"max_staleness": 1}, [0, 0, 1, 2, 3, 4]),
    ],
)
def test_a_rollout_begins_that_many_steps_before_its_first_and_none_is_wasted(kind, options, began):
    witness = Witness()
    tiny.trainer(kind, reward_funcs=witness, max_steps=6, **options).train()
    assert witness.began == began


CASES = {
    "grpo": lambda: {"reward_funcs": [unsteady, noisy]},
    "grpo inside a rollout": lambda: {"reward_funcs": unsteady, "num_iterations": 2, "beta": 0.1},
    "grpo streamed": lambda: {"train_dataset": datasets.Dataset.from_list(tiny.rows()).to_iterable_dataset()},
    "grpo dynamic": lambda: {"dynamic_sampling": True, "reward_funcs": often_tied},
    "grpo evaluated": lambda: {"eval_dataset": tiny.rows(), "eval_strategy": "epoch", "reward_funcs": unsteady},
    "rloo": lambda: {"reward_model": tiny.classifier()},
    "ppo": lambda: {"reward_funcs": unsteady, "adap_kl_ctrl": True, "horizon": 50},
}


@pytest.mark.parametrize("case", CASES)
def test_six_steps_equal_three_and_three(case, tmp_path):
    def run(name, resume=None, **more):
        options = CASES[case]() | more
        trainer = tiny.trainer(case.split()[0], tmp_path / name, max_steps=6, max_staleness=2, **options)
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    whole = run("whole")
    run("parts", callbacks=[StopAt(3)])
    assert json.loads((tmp_path / "parts/checkpoint-3/covey_state.json").read_text())["ahead"]
    assert_identical(whole, run("parts", True))


def test_a_checkpoint_does_not_wait_for_a_judge_and_a_resume_asks_it_again(tmp_path):
    async def judge(completion_ids, trainer_state):
        while hangs and trainer_state.global_step == 1:
            await asyncio.sleep(0.01)
        return [score ** (1 + (trainer_state.epoch or 0)) for score in tiny.count_a(completion_ids)]

    def run(name, resume=None, **more):
        trainer = tiny.trainer("grpo", tmp_path / name, reward_funcs=judge, max_steps=4, max_staleness=1, **more)
        trainer.train(resume)
        return trainer

    hangs = True
    run("parts", callbacks=[StopAt(2)])
    hangs = False
    assert_identical(run("whole"), run("parts", True))


@pytest.mark.parametrize("is_new_trainer", [False, True])
def test_a_judge_that_was_down_is_asked_again_after_the_stop(is_new_trainer, tmp_path):
    async def judge(completion_ids, trainer_state):
        if is_down and trainer_state.global_step == 1:
            raise ConnectionError("down")
        return tiny.count_a(completion_ids)

    def build(name):
        return tiny.trainer("grpo", tmp_path / name, reward_funcs=judge, max_steps=5, max_staleness=1)

    is_down = True
    with pytest.raises(RewardError, match="down"):
        (parts := build("parts")).train()
    assert parts.state.global_step == 2
    is_down = False
    parts = build("parts") if is_new_trainer else parts
    parts.train(is_new_trainer)
    (whole := build("whole")).train()
    assert_identical(whole, parts)


def prompts_learnt(trainer):
    lines = (trainer._run.logbook.folder.path / "completions.jsonl").read_text().splitlines()
    return [json.loads(line)["prompt"] for line in lines]


@pytest.mark.parametrize("edit", [{"max_staleness": 0}, {"num_generations": 3, "per_device_train_batch_size": 9}])
def test_an_edit_that_the_rollouts_ahead_do_not_fit_loses_no_prompt(edit):
    def change(args, state, **_):
        vars(args).update(edit if state.global_step == 2 else {})

    edited = tiny.trainer(max_staleness=2, max_steps=5, callbacks=[tiny.on("on_step_end", change)])
    edited.train()
    (usual := tiny.trainer(max_steps=5)).train()
    assert prompts_learnt(edited) == prompts_learnt(usual)
    assert logged(edited, "epoch") == logged(usual, "epoch")
    assert logged(edited, "staleness/max") == ([0, 1] if "max_staleness" in edit else [0, 1, 0, 1, 2])


def test_a_judge_works_during_the_update():
    updating, answered = threading.Event(), threading.Event()
    numbers, overlapped = itertools.count(), []

    async def judge(completion_ids):
        if next(numbers) == 1:
            while not updating.is_set():
                await asyncio.sleep(0.01)
            answered.set()
        return tiny.count_a(completion_ids)

    def wait(**_):
        updating.set()
        overlapped.append(answered.wait(20))

    tiny.trainer(reward_funcs=judge, max_staleness=1, callbacks=[tiny.on("on_pre_optimizer_step", wait)]).train()
    assert overlapped == [True, True]


@pytest.mark.parametrize("kind", ["grpo", "rloo", "ppo"])
def test_an_episode_outlasts_an_update_and_each_turn_is_weighed_by_its_own_sampler(kind):
    updated, models, minibatches = threading.Event(), [], []

    class Game:
        def reset(self, prompt):
            self.waits, self.turns = prompt == "cd", 0

        def step(self, text):
            assert not self.waits or updated.wait(30)
            self.turns += 1
            return "g", float(len(text)), self.turns == 2

    callbacks = [
        tiny.on("on_step_begin", lambda model, **_: models.append(copy.deepcopy(model))),
        tiny.on("on_step_end", lambda **_: updated.set()),
        tiny.on("on_pre_optimizer_step", lambda **_: minibatches.append(trainer._run.experience)),
    ]
    options = {"train_dataset": tiny.rows(["ab", "cd"]), "shuffle_dataset": False, "per_device_train_batch_size": 4}
    options |= {"generation_kwargs": {"eos_token_id": [0, 4, 5, 6]}, "max_completion_length": 60, "temperature": 1.0}
    trainer = tiny.sgd_trainer(kind, environment=Game, max_staleness=1, callbacks=callbacks, **options)
    trainer.train()
    experience = minibatches[-1]
    for (branch,), mask, old in zip(experience.batch.rows, experience.batch.mask, experience.measured.old, strict=True):
        prompt, ids = list(branch.ids[: branch.start]), list(branch.ids[branch.start :])
        before, after = (plain.logprobs(model, prompt, ids).detach() for model in models)
        reply = mask.tolist().index(False)
        torch.testing.assert_close(old[:reply], before[:reply], atol=1e-4, rtol=0)
        torch.testing.assert_close(old[reply + 1 : len(ids)], after[reply + 1 :], atol=1e-4, rtol=0)
        assert not torch.allclose(before, after, atol=1e-3)


def test_episodes_ahead_are_closed_at_a_stop_and_played_again(tmp_path):
    opened, closed = [], []

    class Game:
        def reset(self):
            opened.append(self)

        def step(self, text):
            return "", float(len(text)), True

        def close(self):
            closed.append(self)

    def run(resume=None, **more):
        trainer = tiny.trainer("grpo", tmp_path / "run", environment=Game, max_steps=4, max_staleness=2, **more)
        trainer.train(resume)
        assert sorted(map(id, opened)) == sorted(map(id, closed))
        return trainer

    run(callbacks=[StopAt(2)])
    resumed = run(True)
    (usual := tiny.trainer(max_steps=4)).train()
    assert prompts_learnt(resumed) == prompts_learnt(usual)
    assert logged(resumed, "staleness/max") == [0, 1, 0, 1]


def test_what_cannot_sample_ahead_says_so():
    with pytest.raises(UsageError, match="rollout_func"):
        tiny.trainer(max_staleness=1, rollout_func=lambda prompts, trainer: {})
    trainer = tiny.trainer(max_staleness=1)
    with pytest.raises(UsageError, match="max_staleness"):
        trainer.update(trainer.sample())
    with pytest.raises(UsageError, match="max_staleness"), trainer.open_run():
        pass


def test_a_plain_function_that_waits_is_named(monkeypatch, said):
    def asks_a_server(completion_ids):
        time.sleep(0.05)
        return tiny.count_a(completion_ids)

    monkeypatch.setattr("covey.run.supply._LONG_BLOCK", 0.04)
    tiny.trainer(reward_funcs=asks_a_server).train()
    tiny.trainer(reward_funcs=asks_a_server, max_staleness=1).train()
    assert sum("asks_a_server waited" in line for line in said.messages) == 1


def test_a_resume_with_a_corrected_reward_scores_the_rollouts_ahead_again(tmp_path):
    def run(value, resume=None, **more):
        def score(completions):
            return [value] * len(completions)

        trainer = tiny.trainer("grpo", tmp_path, reward_funcs=score, max_steps=5, max_staleness=2, **more)
        trainer.train(resume)
        return trainer

    run(-1.0, callbacks=[StopAt(2)])
    assert logged(run(7.0, True), "reward") == [-1, -1, 7, 7, 7]


def test_a_slow_close_holds_up_no_step():
    has_ended, waits = threading.Event(), []

    class Game:
        def reset(self):
            pass

        def step(self, text):
            return "", 0.0, True

        def close(self):
            waits.append(has_ended.wait(20))

    end = tiny.on("on_step_end", lambda state, **_: has_ended.set() if state.global_step == 3 else None)
    tiny.trainer(environment=Game, max_staleness=1, max_steps=3, callbacks=[end]).train()
    assert waits == [True] * 36


def test_a_step_that_has_begun_is_taken_though_a_callback_shortens_the_run():
    def shorten(args, state, **_):
        args.max_steps = 1 if state.global_step else 5

    assert tiny.trainer(max_steps=5, callbacks=[tiny.on("on_step_begin", shorten)]).train().global_step == 2
