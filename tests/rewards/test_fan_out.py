import asyncio
import subprocess
import sys
import threading
from functools import partial

import pytest

from covey.errors import UsageError
from covey.rewards import per_completion


def run(reward, completions, **batch):
    return asyncio.run(reward(completions=completions, **batch))


def test_the_scorer_gets_one_row_and_only_what_it_names():
    def judge(prompt, completion, raw_completion, answer, trainer_state, weight):
        return prompt, completion, raw_completion, answer, trainer_state, weight

    reward = per_completion(partial(judge, weight=2))
    batch = {"prompts": "pq", "raw_completions": "AB", "answer": [1, None], "completion": "zz", "trainer_state": 9}
    assert run(reward, ["a", "b"], **batch) == [("p", "a", "A", 1, 9, 2), ("q", "b", "B", None, 9, 2)]
    assert reward.__name__ == "judge"


def test_sync_calls_overlap():
    barrier = threading.Barrier(4, timeout=10)
    scores = run(per_completion(lambda completion: (barrier.wait(), completion)[1], limit=4), list(range(8)))
    assert scores == list(range(8))


def test_async_calls_overlap_up_to_the_limit():
    running = []

    async def judge(**row):
        running.append(row["completion"])
        at_once = len(running)
        await asyncio.sleep(0.01)
        running.remove(row["completion"])
        return at_once

    assert max(run(per_completion(judge, limit=3), list("abcdefgh"))) == 3


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_timeout_scores_none_frees_its_slot_and_is_logged(asynchronous):
    release, metrics = threading.Event(), {}

    def judge(completion):
        if asynchronous:
            return asyncio.sleep(60 * (completion == "slow"), 1.0)
        release.wait(60 * (completion == "slow"))
        return 1.0

    scores = run(per_completion(judge, 1, 0.3), ["slow", "a", "b", "c"], log_metric=metrics.__setitem__)
    release.set()
    assert (scores, metrics) == ([None, 1, 1, 1], {"rewards/judge/timeouts": 0.25})


@pytest.mark.parametrize(("raised", "seen"), [(TimeoutError, TimeoutError), (StopIteration, RuntimeError)])
def test_the_scorers_own_error_is_not_swallowed(raised, seen):
    def judge(completion):
        raise raised

    with pytest.raises(seen):
        run(per_completion(judge, timeout=10), ["a", "b"])


def test_a_parameter_that_is_not_offered_is_named():
    with pytest.raises(UsageError, match=r"'text'.*\['answer', 'completion'\]"):
        run(per_completion(lambda text: 1), ["a"], answer=["b"])


def test_a_stuck_scorer_does_not_hold_up_the_exit_and_the_package_is_light():
    code = (
        "import asyncio, sys, time; from covey.rewards import per_completion;"
        "print(asyncio.run(per_completion(lambda: time.sleep(600), timeout=0.05)(completions=['a'])),"
        "{'torch', 'transformers', 'math_verify'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=30) == "[None] set()\n"
