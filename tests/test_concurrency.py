import asyncio
import signal
import threading
import time

import pytest
import torch

from covey.concurrency import in_thread, result_of, run_all
from tests import tiny


def in_a_notebook(action):
    async def cell():
        return action()

    return asyncio.run(cell())


@pytest.mark.parametrize("called", [lambda action: action(), in_a_notebook])
def test_an_error_cancels_the_rest_and_the_one_loop_goes_on(called):
    loops, ends = [], []

    async def waits():
        loops.append(asyncio.get_running_loop())
        try:
            await asyncio.sleep(30)
        finally:
            ends.append("cancelled")

    async def fails():
        raise ConnectionError

    for _ in range(2):
        with pytest.raises(ConnectionError):
            called(lambda: run_all([waits(), fails()]))
    assert ends == ["cancelled"] * 2 and loops[0] is loops[1]


def test_a_busy_loop_does_not_make_a_quick_thread_time_out():
    async def asks():
        return await result_of(in_thread(lambda: time.sleep(0.01) or "answer"), timeout=0.05)

    async def decodes():
        time.sleep(0.5)

    assert run_all([asks(), decodes()])[0] == "answer"
    with pytest.raises(TimeoutError):
        run_all([result_of(in_thread(threading.Event().wait), timeout=0.01)])


def test_an_async_reward_may_sample_from_another_trainer():
    judge = tiny.trainer(model=tiny.model(seed=1))
    expected = [len(row.ids) for row in tiny.trainer(model=tiny.model(seed=1)).sample().completions]

    async def reward(**_):
        return [len(row.ids) for row in judge.sample().completions]

    trainer = tiny.trainer(reward_funcs=reward)
    assert trainer.score(trainer.sample()) == expected


@pytest.mark.parametrize("called", [lambda action: action(), in_a_notebook])
def test_sigterm_in_a_decode_step_drops_the_rollout_and_the_trainer_can_go_on(called, tmp_path):
    whole = tiny.trainer("grpo", tmp_path / "whole", max_steps=3)
    whole.train()
    trainer, passes = tiny.trainer("grpo", tmp_path / "cut", max_steps=3), []

    def interrupt(*_):
        if trainer.state.global_step == 1 and not passes:
            passes.append(True)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            time.sleep(0.2)

    trainer.model.get_input_embeddings().register_forward_hook(interrupt)
    with pytest.raises(SystemExit):
        called(trainer.train)
    assert (tmp_path / "cut/checkpoint-1").is_dir()
    called(trainer.train)
    torch.testing.assert_close(tiny.weights(trainer.model), tiny.weights(whole.model), atol=0, rtol=0)


def test_an_interrupt_while_a_notebooks_thread_starts_leaves_the_loop_usable(monkeypatch):
    def interrupted(work):
        monkeypatch.undo()
        in_thread(work)
        time.sleep(0.05)
        raise KeyboardInterrupt

    def cell():
        monkeypatch.setattr("covey.concurrency.in_thread", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run_all([asyncio.sleep(30)])
        return run_all([asyncio.sleep(0, "awake")])

    assert in_a_notebook(cell) == ["awake"]
