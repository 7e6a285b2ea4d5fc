"""Users' tools and methods: their time limits, and the threads that they run on."""

import asyncio
import contextlib
import functools
import gc
import itertools
import random
import signal
import sqlite3
import threading
import time

import pytest

from covey.concurrency import in_thread, run_all
from covey.rollout import calls, threads
from covey.rollout.callees import Callee
from covey.rollout.calls import Call, CallError, Limit
from covey.rollout.threads import Worker
from tests.rollout import scripted


def within(seconds):
    return Limit(seconds, set())


def called(function, seconds=10, times=1):
    callee, limit = Callee(function), within(seconds)
    return run_all(callee.call({}, limit) for _ in range(times))


@pytest.fixture
def never():
    """An event that is set only once the test is over."""
    yield (event := threading.Event())
    event.set()


@pytest.fixture(autouse=True)
def no_alarm_handler():
    before = signal.signal(signal.SIGALRM, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGALRM, before)


def test_plain_calls_run_side_by_side():
    assert sorted(called(threading.Barrier(8, timeout=10).wait, times=8)) == list(range(8))


def test_coroutines_share_one_loop_whatever_returned_them():
    async def loop():
        return asyncio.get_running_loop()

    assert len({*called(loop, times=3), *called(lambda: loop(), times=3)}) == 1


@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(3), StopIteration(), asyncio.CancelledError()])
@pytest.mark.parametrize("is_async", [False, True])
def test_any_error_names_the_users_line(error, is_async):
    def fails():
        raise error

    async def fails_later():
        fails()

    with pytest.raises(CallError, match=rf"raised .*{type(error).__name__}") as raised:
        called(fails_later if is_async else fails)
    if not (is_async and isinstance(error, StopIteration)):  # which Python replaces
        assert f"({__file__}, line {fails.__code__.co_firstlineno + 1})" in str(raised.value)


def test_a_late_coroutine_is_cancelled():
    cancelled = threading.Event()

    async def stuck():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with pytest.raises(CallError, match=r"stuck gave no answer in 0\.05 s"):
        called(stuck, 0.05)
    assert cancelled.wait(10)


def test_the_limit_holds_with_no_loop_running(never):
    assert Call("stuck", never.wait, within(0.05), Worker.take()).start().exception(10).is_late


@pytest.mark.parametrize(("takes", "is_late"), [(0.0, False), (0.25, True)])
def test_a_call_is_judged_by_its_own_clock_however_late_the_loop_looks(takes, is_late):
    async def calling():
        try:
            return await Call("nap", lambda: time.sleep(takes), within(0.2), Worker.take()).result()
        except CallError as error:
            return error.is_late

    async def updating():
        time.sleep(0.4)

    assert bool(run_all([calling(), updating()])[0]) == is_late


@pytest.mark.parametrize("is_async", [False, True])
def test_waiting_for_its_turn_does_not_make_a_call_late(is_async):
    async def blocks():
        time.sleep(0.06)

    worker = Worker.take()
    work = blocks if is_async else functools.partial(time.sleep, 0.06)
    futures = [Call("nap", work, within(0.4), worker).start() for _ in range(10)]
    assert [future.exception(10) for future in futures] == [None] * 10


def test_a_call_behind_a_stuck_one_ends_and_never_runs(never):
    worker, ran = Worker.take(), []
    Call("stuck", never.wait, within(0.05), worker).start()
    behind = Call("next", lambda: ran.append(1), within(0.05), worker).start()
    assert "an earlier call still blocks" in str(behind.exception(10))
    never.set()
    assert Call("last", lambda: ran, within(10), worker).start().result(10) == []


def test_a_call_with_no_limit_is_warned_of_and_waited_for(monkeypatch, said):
    monkeypatch.setattr(calls, "SLOW", 0.01)

    def slow():
        while not said.messages:
            time.sleep(0.01)
        return "done"

    monkeypatch.setattr(calls, "PATIENCE", 20)
    assert called(slow, seconds=None, times=3) == ["done"] * 3
    assert len(said.messages) == 1 and "tool_timeout" in said.text


def alarmed():
    signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.default_int_handler))
    return 7


def as_it_is(work):
    return work()


def caught(work):
    try:
        return work()
    except Exception:
        return "sorry"


def caught_whatever_it_is(work):
    try:
        return work()
    except BaseException:
        return "sorry"


@pytest.mark.parametrize("guard", [as_it_is, caught, caught_whatever_it_is])
@pytest.mark.parametrize("need", ["alarm", "connection"])
def test_a_function_that_needs_the_calling_thread_moves_there_for_good(guard, need, said):
    connection, tries = sqlite3.connect(":memory:"), []

    def tool():
        tries.append(threading.current_thread())
        return guard(alarmed if need == "alarm" else lambda: connection.execute("select 7").fetchone()[0])

    callee = Callee(tool)
    assert [run_all([callee.call({}, within(10))]) for _ in range(3)] == [[7]] * 3
    assert [thread is threading.current_thread() for thread in tries] == [False, True, True, True]
    assert len(said.messages) == 1 and "calling thread" in said.text
    connection.close()


def test_what_follows_a_caught_error_is_not_done_twice():
    done = []
    assert called(lambda: done.append(caught(alarmed))) == [None] and done == [7]


def test_outside_a_call_the_errors_are_pythons_own():
    called(int)
    connection = sqlite3.connect(":memory:")
    assert isinstance(in_thread(alarmed).exception(10), ValueError)
    error = in_thread(connection.cursor).exception(10)
    assert type(error) is sqlite3.ProgrammingError and "same thread" in error.args[0]
    connection.close()


def test_other_errors_that_are_caught_move_nothing():
    def tool():
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            return caught(lambda: connection.execute("select ?")), threading.current_thread() is threading.main_thread()

    assert called(tool) == [("sorry", False)]


def test_an_alarm_whose_handler_the_script_set_rings_inside_the_tool():
    def ring(*_):
        raise TimeoutError

    def tool():
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        return caught(lambda: time.sleep(5))

    signal.signal(signal.SIGALRM, ring)
    assert called(tool) == ["sorry"]


def test_the_limit_holds_on_the_calling_thread():
    def stuck():
        alarmed()
        caught(lambda: time.sleep(60))
        raise AssertionError("it slept on")

    before = signal.getsignal(signal.SIGURG)
    with pytest.raises(CallError, match="no answer") as raised:
        called(stuck, 0.2)
    assert raised.value.is_late and raised.value.__cause__ is None and signal.getsignal(signal.SIGURG) == before


def test_a_connection_that_suits_no_thread_is_warned_of(said):
    connection = Call("open", lambda: sqlite3.connect(":memory:"), within(10), owner := Worker.take()).start().result()
    assert called(lambda: caught(connection.cursor)) == ["sorry"] and "check_same_thread=False" in said.text
    Call("close", connection.close, within(10), owner).start().result()


@pytest.mark.parametrize("limit", ["ours", "the system's"])
def test_past_the_limit_threads_are_shared(limit, monkeypatch):
    called(int)  # so that the watch has its thread
    gc.collect()
    held = [Worker.take() for _ in range(3)]
    count = len(Worker._all)
    if limit == "ours":
        monkeypatch.setattr(threads, "MOST_THREADS", count)
    else:
        monkeypatch.setattr(threading.Thread, "start", lambda _: exec("raise RuntimeError('no new thread')"))
    assert len(held) <= len(set(called(threading.get_ident, times=2000))) <= count


def test_a_thread_ends_with_its_last_holder():
    (thread,) = called(threading.current_thread)
    thread.join(10)
    assert not thread.is_alive()


def test_an_async_tool_that_blocks_for_good_costs_only_its_own_call(never):
    numbers = itertools.count()

    async def fetch() -> str:
        """Fetches."""
        if next(numbers) == 0:
            never.wait()
        return "page"

    async def judge(completions):
        return [1.0] * len(completions)

    options = {"tool_timeout": 1, "max_steps": 2, "max_tool_calling_iterations": 1, "reward_funcs": judge}
    trainer = scripted.trained(scripted.call("fetch"), tools=[fetch], **options)
    assert scripted.logged(trainer, "tools/failure_frequency") == [1 / 8, 0]
    assert scripted.logged(trainer, "reward") == [1, 1]


def test_rewards_get_a_tool_episodes_answer_without_the_space_round_it():
    def fetch() -> str:
        """Fetches."""

    spy = scripted.Spy()
    scripted.trained(follows={"<assistant>": " ", " ": "4", "4": "\n"}, tools=[fetch], reward_funcs=spy)
    assert {turns[-1]["content"] for turns in spy.completions} == {"4"}


@pytest.mark.parametrize("keyword", ["environment", "environment_factory"])
def test_resets_that_seed_the_global_generator_give_siblings_one_task(keyword, said):
    class Task:
        def reset(self, seed):
            random.seed(seed)
            time.sleep(0.01)
            return f" {random.random()}"

        def get_reward(self):
            return 0.0

    class Game(Task):
        def step(self, text):
            return "", 0.0, True

    spy, rows = scripted.Spy(), [{"prompt": [scripted.user("a")], "seed": seed} for seed in (1, 2)]
    kind = Game if keyword == "environment" else Task
    scripted.trained(train_dataset=rows, reward_funcs=spy, **{keyword: kind})
    tasks = [f"a {random.Random(seed).random()}" for seed in (1, 2)]
    assert [prompt[0]["content"] for prompt in spy.prompts] == [tasks[0]] * 4 + [tasks[1]] * 4
    assert "different texts" not in said.text


def test_siblings_with_different_tasks_are_warned_of(said):
    class Game:
        def reset(self):
            return str(random.random())

        def step(self, text):
            return "", 0.0, True

    scripted.trained(environment=Game, max_steps=2)
    assert said.text.count("different texts") == 1
