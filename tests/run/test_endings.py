"""Whatever ends a run, it is saved first, and goes on from there as if it had never stopped."""

import collections
import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time

import pytest
import torch
from peft import LoraConfig

from tests import tiny
from tests.run.test_resume import logs

FORK = multiprocessing.get_context("fork")
EVALUATED = {"eval_dataset": tiny.rows(["ab", "d"]), "eval_strategy": "steps", "eval_steps": 2}
# Its steps have several updates, dropout draws from torch's generator, and the KL coefficient moves.
PPO = {"num_ppo_epochs": 2, "adap_kl_ctrl": True, "horizon": 50, "disable_dropout": False, "max_steps": 3} | EVALUATED
PLACES = (
    "reward estimator objective evaluation on_step_begin on_pre_optimizer_step on_optimizer_step on_step_end on_log"
)


class Odd(BaseException):
    pass


def run_with(folder, place=None, act=None, resume=None):
    """`act` is called once, at that place, in the second step; and in its second update where it has several."""
    calls = collections.Counter()

    def at(here):
        step = 2 if here in ("evaluation", "on_step_end", "on_log") else 1
        if here == place and trainer.state.global_step == step:
            calls[here] += 1
            if calls[here] == (2 if here in ("objective", "on_pre_optimizer_step", "on_optimizer_step") else 1):
                act()

    def reward(completion_ids):
        at("reward" if len(completion_ids) == 12 else "evaluation")
        return tiny.count_a(completion_ids)

    def estimator(rewards):
        at("estimator")
        return rewards - rewards.mean()

    def objective(ratio, advantages):
        at("objective")
        return -ratio * advantages

    hooks = {"reward_funcs": reward, "advantage_estimator": estimator, "objective": objective}
    callbacks = [tiny.on(event, lambda event=event, **_: at(event)) for event in PLACES.split() if "on_" in event]
    trainer = tiny.trainer("ppo", folder, peft_config=LoraConfig(lora_dropout=0.3), callbacks=callbacks, **hooks, **PPO)
    trainer.train(resume)
    return tiny.weights(trainer._run.engine.network), logs(folder)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run_with(tmp_path_factory.mktemp("unbroken"))


def assert_goes_on_as(unbroken, folder):
    weights, logged = run_with(folder, resume=True)
    torch.testing.assert_close(weights, unbroken[0], atol=0, rtol=0)
    assert logged == unbroken[1]


@pytest.mark.parametrize("place", PLACES.split())
def test_an_exception_of_any_class_at_any_place(place, unbroken, tmp_path):
    def fail():
        raise Odd

    with pytest.raises(Odd):
        run_with(tmp_path, place, fail)
    assert list(tmp_path.glob("checkpoint-*"))
    assert_goes_on_as(unbroken, tmp_path)


@pytest.mark.parametrize(
    ("place", "number"),
    [
        ("reward", signal.SIGHUP),
        ("objective", signal.SIGUSR1),
        ("evaluation", signal.SIGTERM),
        ("on_log", signal.SIGTERM),
    ],
)
def test_a_signal_at_any_place(place, number, unbroken, tmp_path):
    def swallow():
        with contextlib.suppress(BaseException):  # as a bare `except` does
            signal.raise_signal(number)

    before = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(SystemExit) as ending:
        run_with(tmp_path, place, swallow)
    assert ending.value.code == 128 + number and signal.signal(number, before) == signal.SIG_DFL
    assert not any("eval_reward" in line for line in logs(tmp_path)[0]), "it waited for the evaluation"
    assert_goes_on_as(unbroken, tmp_path)


@pytest.mark.parametrize("strategy", ["no", "steps"])
@pytest.mark.parametrize("event", ["on_optimizer_step", "on_train_end"])
def test_a_signal_at_the_very_end_saves_and_still_ends_the_process(event, strategy, tmp_path):
    stop = tiny.on(event, lambda **_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        tiny.trainer("grpo", tmp_path, max_steps=1, save_strategy=strategy, callbacks=[stop]).train()
    assert (tmp_path / "checkpoint-1").exists() and (tmp_path / "model.safetensors").exists() == (strategy == "steps")


def test_a_scripts_own_handler_runs_after_the_checkpoint(tmp_path):
    found = []
    before = signal.signal(signal.SIGTERM, lambda *_: found.append((tmp_path / "checkpoint-1").exists()))
    stop = tiny.on("on_step_end", lambda **_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        tiny.trainer("grpo", tmp_path, callbacks=[stop]).train()
    signal.signal(signal.SIGTERM, before)
    assert found == [True]


def test_the_checkpoint_goes_to_output_dir_wherever_a_reward_has_gone(tmp_path, monkeypatch):
    def sandboxed(completion_ids, trainer_state):
        if trainer_state.global_step == 1:
            os.chdir(tmp_path / "sandbox")
            raise Odd
        return tiny.count_a(completion_ids)

    (tmp_path / "sandbox").mkdir()
    monkeypatch.chdir(tmp_path)
    options = {"save_strategy": "steps", "save_steps": 1, "save_only_model": True}  # which must not hold for this one
    with pytest.raises(Odd):
        tiny.trainer("grpo", "run", reward_funcs=sandboxed, **options).train()
    assert not list((tmp_path / "sandbox").iterdir())
    assert tiny.trainer("grpo", tmp_path / "run").train(True).global_step == 2


def test_an_error_in_a_loop_by_hand_saves_too(tmp_path):
    trainer = tiny.trainer("grpo", tmp_path)
    with pytest.raises(KeyError), trainer.open_run():
        trainer.update(trainer.sample())
        raise KeyError
    assert (tmp_path / "checkpoint-1").exists()


def test_forked_children_behave_as_outside_a_run(tmp_path):
    def sandboxed(completion_ids, trainer_state):
        for _ in range(5):
            child = FORK.Process(target=time.sleep, args=(30,))
            child.start()
            child.terminate()  # at once, before the child has run a line
            child.join(10)
            ends.append(child.exitcode)
            child.kill()
        if trainer_state.global_step == 1:
            if not (child := os.fork()):
                sys.exit(0)  # which unwinds through Covey
            os.waitpid(child, 0)
        return tiny.count_a(completion_ids)

    ends, parent = [], os.getpid()
    try:
        tiny.trainer("grpo", tmp_path, reward_funcs=sandboxed).train()
    finally:
        if os.getpid() != parent:
            os._exit(0)
    assert ends == [-signal.SIGTERM] * 10 and not list(tmp_path.glob("checkpoint-*"))


def test_no_logged_value_can_break_a_checkpoint(tmp_path):
    class Mute:
        def __repr__(self):
            raise RuntimeError

    circle = []
    circle += [circle, circle]
    odd = {"pairs": {(1, 2): 3}, "circle": circle, "mute": Mute(), "huge": 10**5000, "half": "\ud800", "set": {1}}

    def noting(completion_ids, log_extra):
        for name, value in odd.items():
            log_extra(name, [value] * len(completion_ids))
        return tiny.count_a(completion_ids)

    for steps in (1, 2):
        trainer = tiny.trainer("grpo", tmp_path, reward_funcs=noting, max_steps=steps, save_strategy="steps")
        trainer.add_callback(tiny.on("on_log", lambda state, **_: state.log_history[-1].update(odd)))
        assert trainer.train(steps == 2).global_step == steps
    extra = json.loads((tmp_path / "completions.jsonl").read_text().splitlines()[0])["completions"][0]["extra"]
    assert (extra["pairs"], extra["mute"], extra["half"]) == ({"(1, 2)": 3}, "<Mute>", "\ud800")
