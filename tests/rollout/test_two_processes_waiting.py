"""Judges, environments and sampling ahead, on two real processes."""

import asyncio
import random
import sys
import threading
from pathlib import Path

import pytest
import torch

from tests import plain, tiny
from tests.rollout.two_processes import on_two_processes
from tests.run.test_resume import StopAt

SIZE = {"prompts_per_step": 3, "max_steps": 4}


async def judge(prompts, completion_ids):
    await asyncio.sleep(random.SystemRandom().uniform(0, 0.1))
    if "d" in prompts:
        raise ConnectionError("the judge is down")
    return tiny.count_a(completion_ids)


class Game:
    def reset(self):
        self.lock, self.turns = threading.Lock(), 0  # so that it cannot be sent

    def step(self, text):
        self.turns += 1
        if text == "a":
            raise ConnectionError("the game is down")
        return "g", float(len(text)), self.turns == 2


def turns_taken(environments):
    return [float(each.turns) for each in environments]


def weights_of(trainer):
    with trainer._run.engine.whole() as network:
        return tiny.weights(network.policy.model)


def runs(folder, **engine):
    def run(name, resume=None, **options):
        trainer = tiny.sgd_trainer("grpo", Path(folder, name), **SIZE | engine | options)
        trainer.train(resume)
        return trainer

    ahead = {"reward_funcs": judge, "max_staleness": 2}
    game = {"environment": Game, "reward_funcs": turns_taken, "max_completion_length": 60}
    run("parts", callbacks=[StopAt(2)], **ahead)
    found = {"ahead": run("whole", **ahead), "resumed": run("parts", True, **ahead), "game": run("game", **game)}
    by_hand = tiny.sgd_trainer(**SIZE | engine | game)
    for _ in range(SIZE["max_steps"]):
        by_hand.update(by_hand.sample())
    stale = run("stale game", max_staleness=1, **game).state.log_history
    assert [line["staleness/max"] for line in stale] == [0, 1, 1, 1]
    assert stale[0]["reward"] == pytest.approx(found["game"].state.log_history[0]["reward"])
    return {name: weights_of(trainer) for name, trainer in (found | {"by hand": by_hand}).items()}


def work(folder):
    for name, engine in {"ddp": {}, "fsdp": {"fsdp": "full_shard"}}.items():
        found = runs(Path(folder, name), **engine)
        if torch.distributed.get_rank() == 0:
            torch.save(found, Path(folder, f"{name}.pt"))


@pytest.mark.slow
def test_two_processes_take_the_steps_of_one(tmp_path):
    on_two_processes(__name__, tmp_path)
    alone = runs(tmp_path / "alone")
    for engine in ("ddp", "fsdp"):
        found = torch.load(tmp_path / f"{engine}.pt")
        torch.testing.assert_close(found["resumed"], found["ahead"], atol=0, rtol=0)
        for name, weights in found.items():
            plain.assert_same_update(tiny.model(), weights, alone[name], tolerance=1e-3)


if __name__ == "__main__":
    work(sys.argv[1])
