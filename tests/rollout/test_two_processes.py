"""Users' values on their way between two real processes."""

import json
import sys
import threading
from pathlib import Path

import pytest

from covey import UsageError
from tests import tiny
from tests.rollout.two_processes import on_two_processes


def judge(completions, log_extra, log_metric):
    log_extra("lock", [threading.Lock()] * len(completions))
    log_extra("length", [[len(text)] for text in completions])
    return [None if row % 4 == 0 else 1.0 for row in range(len(completions))]


def error_of(action):
    with pytest.raises(UsageError) as caught:
        action()
    return str(caught.value)


def work(folder):
    trainer = tiny.trainer(reward_funcs=[tiny.count_a, judge], prompts_per_step=2)
    found = {"gaps": trainer.update(rollouts := trainer.sample())["rewards/judge/frac_missing"]}
    found["extra"] = all(
        row.extra["length"] == [len(row.text)] and "lock" in row.extra["lock"] for row in rollouts.completions
    )

    def rollout(prompts, trainer):
        ids = [[4]] * len(prompts)
        return {"prompt_ids": ids, "completion_ids": ids, "logprobs": None, "handle": lambda: None}

    trainer = tiny.trainer(rollout_func=rollout)
    found["unsendable"] = error_of(trainer.sample)
    found["sharded"] = [
        error_of(lambda x=x: tiny.trainer(optim=x, fsdp="full_shard")) for x in ("adafactor", "lion_8bit")
    ]
    Path(folder, f"{trainer._run.world.rank}.json").write_text(json.dumps(found))


@pytest.mark.slow
def test_notes_gaps_and_refusals_reach_both(tmp_path):
    said = on_two_processes(__name__, tmp_path)
    assert said.count("The reward judge gave None") == 1
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert (found["gaps"], found["extra"]) == (0.25, True)
        assert "handle, which cannot be pickled" in found["unsendable"]
        assert all("cannot go with FSDP2" in message for message in found["sharded"])


if __name__ == "__main__":
    work(sys.argv[1])
