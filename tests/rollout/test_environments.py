"""An `environment`, from its making to its close."""

import asyncio
import itertools
import sqlite3
import threading

import pytest

from covey import UsageError
from covey.rollout import threads
from tests.rollout.scripted import Spy, logged, trained, trainer, user

KINDS = ["grpo", "rloo", "ppo"]


class Game:
    """Two turns, worth 1 and 2."""

    def reset(self):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        return "go on", self.turns, self.turns == 2


def traces(built):
    run = built._run
    groups = run.sampler.sample(run.next_prompts(2), 4, (0,))
    return [trace for group in groups for trace in group.traces]


@pytest.mark.parametrize("kind", KINDS)
def test_each_has_a_thread_of_its_own_and_is_closed_after_the_rewards_saw_it(kind):
    meeting, lives = threading.Barrier(8, timeout=20), []

    class Noting:
        def __init__(self):
            lives.append(self)
            self.events, self.threads = [], set()
            self.note("made")

        def note(self, event):
            self.events.append(event)
            self.threads.add(threading.current_thread())

        def reset(self):
            meeting.wait()
            self.note("reset")

        def step(self, text):
            self.note(text)
            return "", 1.0, True

        def close(self):
            self.note("closed")

    def look(environments, completions):
        for environment, (turn,) in zip(environments, completions, strict=True):
            environment.events.append(f"seen with {turn['content']}")
        return [0.0] * len(completions)

    built = trained(*"abc", kind=kind, environment=Noting, reward_funcs=look, max_steps=2)
    assert logged(built, "rewards/environment/mean") == [1, 1] and len(lives) == 16
    assert all(x.events == ["made", "reset", x.events[2], f"seen with {x.events[2]}", "closed"] for x in lives)
    own = {thread for each in lives for thread in each.threads}
    assert len(own) == 16 and all(len(each.threads) == 1 for each in lives)
    for thread in own:
        thread.join(10)
    assert not any(thread.is_alive() for thread in own)


def test_its_methods_may_be_async_and_share_a_loop():
    loops = []

    class Remote:
        async def reset(self):
            loops.append(asyncio.get_running_loop())
            return [{"type": "text", "text": f" {len(loops)}"}]

        async def step(self, text):
            loops.append(asyncio.get_running_loop())
            return "", 3.0, True

        async def close(self):
            await asyncio.sleep(0.01)
            loops.append(asyncio.get_running_loop())

    built = trained(environment=Remote, reward_funcs=(spy := Spy()))
    assert logged(built, "reward") == [3] and len(loops) == 24 and len(set(loops)) == 1
    assert len(set(spy.raw_prompts)) == 8
    assert spy.raw_prompts == [f"<user>{chat[0]['content']}<eos><assistant>" for chat in spy.prompts]


def test_a_turn_keeps_its_reward_and_its_end():
    (trace, *_) = traces(trainer(environment=Game))
    reply = len("go on") + 3
    assert [(turn.reward, turn.end) for turn in trace.turns] == [(1, 2), (None, None), (2, 2 + reply + 2)]


def raises(*_):
    raise ConnectionError("down")


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [
        ("__init__", raises, "Flaky() raised ConnectionError: down"),
        ("reset", raises, f"Flaky.reset raised ConnectionError: down ({__file__}, line"),
        ("reset", lambda: ("seen", {}), "Flaky.reset returned ('seen', {})"),
        ("reset", lambda: "x" * 2000, "no room for a completion"),
        ("step", raises, "Flaky.step raised ConnectionError: down"),
        ("step", lambda: "only a reply", "must return (reply, reward, done)"),
        ("step", lambda: ("", "much", True), "the reward 'much'"),
        ("step", lambda: ("", float("inf"), True), "the reward inf"),
        ("step", lambda: ([1], 0, False), "Flaky.step replied [1]"),
    ],
)
def test_a_fault_costs_one_episode_which_is_closed_if_it_was_made(method, fault, cause, said):
    numbers, closed = itertools.count(), []

    def once(self, *given):
        return fault() if next(numbers) == 0 else getattr(Game, method)(self, *given)

    flaky = type("Flaky", (Game,), {method: once, "close": lambda self: closed.append(self)})
    built = trained(environment=flaky)
    assert logged(built, "reward") == [3] and logged(built, "episodes/failed")[0] > 0
    assert cause in said.text and len(closed) == (7 if method == "__init__" else 8)


@pytest.mark.parametrize("method", ["reset", "step", "close"])
def test_no_method_holds_up_the_run(method, said):
    numbers, freed, closed = itertools.count(), threading.Event(), []

    class Closing(Game):
        def close(self):
            closed.append(self)

    def once(self, *given):
        return freed.wait(60) if next(numbers) == 0 else getattr(Closing, method)(self, *given)

    built = trained(environment=type("Stuck", (Closing,), {method: once}), tool_timeout=0.5)
    freed.set()
    assert f"Stuck.{method} gave no answer in 0.5 s" in said.text and logged(built, "reward") == [3]
    assert len(closed) == (7 if method == "close" else 8)


def test_a_run_that_stops_closes_every_environment_on_its_own_thread():
    numbers, closed = itertools.count(), []

    class Closing(Game):
        def reset(self):
            self.thread = threading.current_thread()

        def step(self, text):
            if next(numbers) == 7:
                return [{"type": "image", "image": b""}], 0, False
            threading.Event().wait(0.2)
            return "", 0, True

        def close(self):
            closed.append(self.thread is threading.current_thread())

    with pytest.raises(UsageError, match="text only"):
        trained(environment=Closing)
    assert closed == [True] * 8


def test_only_a_limit_that_was_set_applies():
    limits = [trainer(environment=Game, **x)._run.sampler.agent.limit.seconds for x in ({}, {"tool_timeout": 60.0})]
    assert limits == [None, 60]


def test_making_one_may_take_longer_than_the_limit():
    class Sandbox(Game):
        def __init__(self):
            threading.Event().wait(0.6)

    assert not any(logged(trained(environment=Sandbox, tool_timeout=0.4), "episodes/failed"))


@pytest.mark.parametrize("method", ["__init__", "reset", "step", "close"])
def test_one_that_needs_the_calling_thread_plays_there_from_the_start(method, said):
    shared = sqlite3.connect(":memory:")
    shared.execute("create table uses (n)")

    class Closing(Game):
        def close(self):
            pass

    def using(self, *given):
        result = getattr(Closing, method)(self, *given)  # so a second call on the same instance would show
        try:
            shared.execute("insert into uses values (1)")
        except sqlite3.Error:
            return None
        return result

    built = trained(environment=type("Shared", (Closing,), {method: using}), reward_funcs=(spy := Spy()), max_steps=2)
    assert logged(built, "reward") == [3, 3] and not any(logged(built, "episodes/failed"))
    assert spy.raw_completions == ["a<eos><user>go on<eos><assistant>a<eos>"] * 16
    assert shared.execute("select count(*) from uses").fetchone() == (32 if method == "step" else 16,)
    assert said.text.count("So it runs on the calling thread") == 1
    shared.close()


def test_with_more_episodes_than_threads_each_still_keeps_one(monkeypatch):
    monkeypatch.setattr(threads, "MOST_THREADS", len(threads.Worker._all) + 4)
    used = set()

    class Database:
        def reset(self):
            self.connection = sqlite3.connect(":memory:")
            used.add(threading.current_thread())

        def step(self, text):
            return "", self.connection.execute("select 7").fetchone()[0], True

        def close(self):
            self.connection.close()

    most = threads.MOST_THREADS
    assert logged(trained(environment=Database, per_device_train_batch_size=256), "reward") == [7]
    assert 1 < len(used) <= most and threading.current_thread() not in used


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("ending", [{"max_turn_length": 3}, {"generation_kwargs": {"stop_strings": ["bbb"]}}], ids=str)
def test_a_turn_that_is_ended_for_the_policy_is_answered(ending, chat):
    rows = [{"prompt": [user("b")] if chat else "b"}]
    game = type("Echo", (Game,), {"step": lambda self, text: ("b", *Game.step(self, text)[1:])})
    follows = {"<assistant>": "b", "b": "b"}
    built = trained(follows=follows, environment=game, train_dataset=rows, reward_funcs=(spy := Spy()), **ending)
    assert set(spy.raw_completions) == {"bbb<eos><user>b<eos><assistant>bbb" if chat else "b" * 7}
    assert logged(built, "reward") == [3] and logged(built, "completions/clipped_ratio") == [0]


def test_half_a_character_in_a_reply_is_replaced():
    game = type("Odd", (Game,), {"step": lambda self, text: ("\ud800", *Game.step(self, text)[1:])})
    trained(environment=game, reward_funcs=(spy := Spy()))
    assert set(spy.raw_completions) == {"a<eos><user>?<eos><assistant>a<eos>"}


def test_misuses_are_refused():
    with pytest.raises(UsageError, match="max_turn_length needs"):
        trainer(reward_funcs=Spy(), max_turn_length=4)
    with pytest.raises(UsageError, match=r"has no step\(\)"):
        trained(environment=type("Idle", (), {"reset": lambda self: None}))
