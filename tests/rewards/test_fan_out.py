import asyncio
import math
import random
import subprocess
import sys
import threading
from collections import Counter
from functools import partial

import pytest

from covey.errors import UsageError
from covey.rewards import per_completion
from covey.trace import FailedScore

IN_A_TRAINER = {"trainer_state": object()}


def run(reward, completions, **batch):
    return asyncio.run(reward(completions=completions, **batch))


def test_the_scorer_gets_one_row_and_only_what_it_names():
    def judge(prompt, completion, raw_completion, answer, trainer_state, weight):
        return prompt, completion, raw_completion, answer, trainer_state, weight

    reward = per_completion(partial(judge, weight=2))
    batch = {"prompts": "pq", "raw_completions": "AB", "answer": [1, None], "completion": "zz", "trainer_state": 9}
    assert run(reward, ["a", "b"], **batch) == [("p", "a", "A", 1, 9, 2), ("q", "b", "B", None, 9, 2)]
    assert reward.__name__ == "judge"


def test_an_environment_is_offered_and_hides_no_column():
    assert run(per_completion(lambda environment: environment), ["a", "b"], environments=[1, 2]) == [1, 2]
    both = per_completion(lambda environment, environments: (environment, environments))
    assert run(both, ["a"], environment=["chess"], environments=[1]) == [("chess", 1)]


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
def test_with_no_trainer_and_no_score_the_scorers_own_error_is_raised(raised, seen):
    def judge(completion):
        raise raised

    with pytest.raises(seen):
        run(per_completion(judge, timeout=10), ["a", "b"])


def down_for(*failing, asynchronous=False):
    def judge(completion):
        if completion in failing:
            raise ConnectionError("the judge\nis down")
        return 1.0

    async def later(completion):
        return judge(completion)

    return later if asynchronous else judge


@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_error_costs_its_own_completion(asynchronous, said):
    reward = per_completion(down_for("b", asynchronous=asynchronous))
    first, failed, last = run(reward, list("abc"), **IN_A_TRAINER)
    assert first == last == 1 and math.isnan(failed)
    assert "ConnectionError: the judge is down" in failed.cause and __file__ in failed.cause
    assert isinstance(run(reward, ["b"], **IN_A_TRAINER)[0], FailedScore)
    assert said.text.count("scores NaN") == 1  # as the trainer has not called it itself


def test_with_no_trainer_a_failure_is_told_once(said):
    reward = per_completion(down_for("b"))
    for _ in range(2):
        assert run(reward, list("ab")) == pytest.approx([1, math.nan], nan_ok=True)
    assert said.text.count("the judge is down") == 1


def test_a_cancellation_inside_one_call_costs_only_that_call():
    async def judge(completion):
        waited = asyncio.create_task(asyncio.sleep(0, 1.0))
        if completion == "a":
            waited.cancel()
        return await waited

    failed, other = run(per_completion(judge), list("ab"), **IN_A_TRAINER)
    assert "cancelled" in failed.cause and other == 1


def test_a_misuse_stops_at_once_and_is_not_tried_again():
    calls = []

    async def judge(completion):
        calls.append(completion)
        if completion == "a":
            raise UsageError("no such column")
        await asyncio.Event().wait()

    with pytest.raises(UsageError, match="no such column"):
        run(per_completion(judge, retries=3, retry_delay=0), list("ab"), **IN_A_TRAINER)
    assert calls == ["a", "b"]


def test_retries_back_off_with_jitter_and_leave_the_seeded_generator_alone(monkeypatch):
    tries, delays, metrics, sleep = Counter(), [], {}, asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: delays.append(seconds) or sleep(0))

    async def judge(completion):
        tries[completion] += 1
        if tries[completion] <= completion:
            raise ConnectionError(f"try {tries[completion]}")
        return 1.0

    reward, state = per_completion(judge, retries=5, retry_delay=10), random.getstate()
    (failed,) = run(reward, [9], **IN_A_TRAINER)
    assert "try 6" in failed.cause
    shares = [delay / most for delay, most in zip(delays, [10, 20, 40, 60, 60], strict=True)]
    assert all(0.5 <= share <= 1 for share in shares) and len(set(shares)) == 5
    assert run(reward, [0, 2, 5, 1], log_metric=metrics.__setitem__) == [1] * 4
    assert metrics == {"rewards/judge/retries": 2} and random.getstate() == state


def test_a_call_that_waits_to_be_tried_again_holds_no_slot():
    calls = []

    async def judge(completion):
        calls.append(completion)
        return 1 / (len(calls) > 1)

    assert run(per_completion(judge, limit=1, retries=1, retry_delay=0.01), list("ab")) == [1, 1]
    assert calls == list("aba")


@pytest.mark.parametrize("fails", [False, True])
def test_a_timeout_is_tried_again_and_fails_its_episode_only_if_asked(fails):
    tries, metrics = Counter(), {}

    async def judge(completion):
        tries[completion] += 1
        return await asyncio.sleep(60 * (tries[completion] <= completion), 1.0)

    reward = per_completion(judge, timeout=0.1, retries=1, retry_delay=0, fail_on_timeout=fails)
    *answered, late = run(reward, [0, 1, 2], log_metric=metrics.__setitem__, **IN_A_TRAINER)
    assert answered == [1, 1] and metrics == pytest.approx(
        {"rewards/judge/timeouts": 3 / 5, "rewards/judge/retries": 2 / 3}
    )
    assert "no answer in 0.1 s" in late.cause if fails else late is None


def test_the_limit_holds_across_batches_and_waiting_for_a_slot_is_not_timed(monkeypatch):
    running, now = [], [0.0]

    async def judge(completion):
        running.append(completion)
        at_once = len(running)
        await asyncio.sleep(0)
        now[0] += 1  # so that the last call starts long after the timeout, counted from the first
        running.remove(completion)
        return at_once

    async def batches():
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: now[0])
        return await asyncio.gather(*(reward(completions=list(texts)) for texts in ("abcd", "efgh", "ijkl", "mnop")))

    reward = per_completion(judge, limit=3, timeout=8)
    for _ in range(2):  # each time on a new loop
        scores = [score for batch in asyncio.run(batches()) for score in batch]
        assert None not in scores and max(scores) == 3


@pytest.mark.parametrize(
    "options",
    [{"retries": -1}, {"retries": 1.5}, {"retry_delay": -1}, {"retry_delay": math.nan}, {"fail_on_timeout": True}],
)
def test_options_that_cannot_be_honoured_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        per_completion(down_for(), **options)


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
