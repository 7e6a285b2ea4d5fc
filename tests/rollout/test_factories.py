"""`environment_factory`. tests/peers holds it to TRL's."""

import asyncio
import itertools
import signal
import threading

import datasets
import pytest

from covey import UsageError
from tests.rollout.scripted import Spy, call, logged, trained, trainer, user

ADD = call("add", amount=2)


class Counter:
    def reset(self, start=0):
        self.total = start

    def add(self, amount: int) -> int:
        """Adds.

        Args:
            amount: How much.
        """
        self.total += amount
        return self.total

    def get_reward(self):
        return self.total

    def _private(self):
        pass

    @property
    def unready(self):
        raise AssertionError("a property was read")


class Quiet:
    def reset(self, **row):
        assert "environment" not in row

    async def wait(self) -> list:
        """Waits."""
        return [{"type": "text", "text": "waited"}]

    async def get_reward(self):
        await asyncio.sleep(0)
        return -4


def look() -> list:
    """Looks."""
    return [1, 2]


def counting(*turns, **options):
    rows = [{"prompt": [user("ab")], "start": start} for start in (10, 20)]
    settings = {"environment_factory": Counter, "train_dataset": rows, "max_tool_calling_iterations": 1}
    return trained(*turns or [ADD], **settings | options)


@pytest.mark.parametrize("kind", ["grpo", "rloo", "ppo"])
def test_instances_are_made_once_each_on_its_thread(kind):
    made, seen = [], []

    class Costly(Counter):
        def __init__(self):
            made.append(self)
            self.threads = {threading.current_thread()}

        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            self.threads.add(threading.current_thread())

    def reward(environments, start):
        seen[:] = environments
        return [each.total - first for each, first in zip(environments, start, strict=True)]

    built = counting(kind=kind, environment_factory=lambda: Costly(), reward_funcs=reward, max_steps=2)
    assert logged(built, "rewards/Costly/mean") == [17, 17] and logged(built, "reward") == [19, 19]
    assert built.environments == seen and set(seen) == set(made)
    built.args.max_steps, built.temperature = 3, 0.9
    built.train()
    assert len(made) == len(set().union(*(each.threads for each in made))) == 8
    assert all(len(each.threads) == 1 for each in made)


def test_sampling_ahead_never_lends_an_instance_twice():
    def gained(environments, start):
        return [each.total - first for each, first in zip(environments, start, strict=True)]

    rows = [{"prompt": [user("ab")], "start": 10 * n} for n in range(8)]
    built = counting(train_dataset=rows, reward_funcs=gained, max_steps=4, max_staleness=2)
    assert logged(built, "rewards/gained/mean") == [2] * 4 and logged(built, "rewards/Counter/mean") == [7, 27, 47, 67]


def test_a_turns_calls_reach_the_instance_in_order_beside_the_other_tools():
    turn = ADD + call("look") + call("add", amount="x") + call("add", amount=5) + call("reset")
    built = counting(turn, tools=[look], reward_funcs=(spy := Spy()))
    assert [result.split(":")[0] for result in spy.results[:5]] == ["12", "[1, 2]", "Error", "17", "Error"]
    assert logged(built, "tools/failure_frequency") == [0.4] and logged(built, "reward") == [22]
    assert set(spy.raw_prompts) == {"[look][add]<user>ab<eos><assistant>"}


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_a_column_picks_the_factory_and_rows_need_no_prompt(kind):
    rows = kind([{"environment": "count", "prompt": [user("ab")]}, {"environment": "quiet"}])
    factories = {"count": Counter, "quiet": Quiet, "again": Counter}
    built = counting(call("wait"), environment_factory=factories, train_dataset=rows, reward_funcs=(spy := Spy()))
    assert spy.raw_prompts[::4] == ["[add]<user>ab<eos><assistant>", "[wait]<user><eos><assistant>"]
    assert "there is no tool wait" in spy.results[0] and spy.results[4] == [{"type": "text", "text": "waited"}]
    assert "<user>waited<eos>" in spy.raw_completions[4]
    assert [logged(built, name) for name in ("rewards/Counter/mean", "rewards/Quiet/mean")] == [[0], [-4]]
    assert built.environment_factories == factories


def test_with_no_dataset_reset_writes_the_prompts(tmp_path):
    numbers = itertools.count()

    class Tasks:
        def reset(self):
            return f"task {next(numbers)}"

    options = {"environment_factory": Tasks, "train_dataset": None, "reward_funcs": (spy := Spy())}
    trained(folder=tmp_path, save_strategy="steps", save_steps=1, **options)
    trainer(folder=tmp_path, max_steps=2, **options).train(resume_from_checkpoint=True)
    assert sorted(spy.prompts, key=str) == sorted(([user(f"task {n}")] for n in range(16)), key=str)
    with pytest.raises(UsageError, match="max_steps"):
        trained(max_steps=-1, **options)


def test_a_prompt_that_nobody_wrote_is_warned_of(said):
    counting(train_dataset=[{"question": "ab"}])
    assert said.text.count("the model is asked nothing") == 1


@pytest.mark.parametrize("method", ["reset", "add", "get_reward"])
@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_an_instance_that_failed_or_was_late_is_not_used_again(method, fault):
    numbers, freed, spoilt = itertools.count(), threading.Event(), []

    class Flaky(Counter):
        def __setattr__(self, name, value):
            if method == ("add" if vars(self).get("total", 0) == value - 2 else "reset"):
                self._fail_once()
            super().__setattr__(name, value)

        def get_reward(self):
            if method == "get_reward":
                self._fail_once()
            return 1

        def _fail_once(self):
            if next(numbers) == 0:
                spoilt.append(self)
                freed.wait(60 if fault == "hangs" else 0)
                raise ConnectionError

    built = counting(environment_factory=Flaky, tool_timeout=0.3, max_steps=2)
    freed.set()
    is_only_told = (method, fault) == ("add", "raises")
    assert [bool(x) for x in logged(built, "episodes/failed")] == [not is_only_told, False]
    assert (spoilt[0] in built.environments) == is_only_told and len(set(built.environments)) == 8


@pytest.mark.parametrize("method", ["__init__", "add"])
def test_a_class_that_needs_the_calling_thread_moves_there_and_nothing_counts_twice(method):
    def alarm():
        try:
            signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
        except ValueError:
            return 0
        return 100

    class Timed(Counter):
        def __init__(self):
            self.bonus = alarm() if method == "__init__" else 0

        def add(self, amount: int) -> int:
            """Adds.

            Args:
                amount: How much.
            """
            self.total += amount
            self.total += alarm() if method == "add" else self.bonus
            return self.total

    assert logged(counting(environment_factory=Timed, max_steps=2), "reward") == [117, 117]


def test_it_serves_evaluation_a_baseline_and_a_later_assignment():
    built = trainer(ADD, environment_factory=Counter, max_tool_calling_iterations=2)
    assert built.environments is None
    metrics = built.evaluate([{"start": 1, "prompt": [user("a")]}], compare_to=built.model)
    assert metrics["eval_reward"] == metrics["eval_baseline_reward"] == 5
    built.environment_factory = Quiet
    assert built.score(built.sample()) == [-4] * 8


class Undescribed(Counter):
    def helper(self):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment_factory": Counter()}, "must be a class"),
        ({"environment_factory": {}}, "must be a class"),
        ({"environment_factory": object}, r"has no reset\(\)"),
        ({"environment_factory": lambda: 1 / 0}, "cannot make an environment: .*ZeroDivisionError"),
        ({"environment_factory": Undescribed}, "helper cannot be described"),
        ({"environment_factory": type("Idle", (), {"reset": lambda self: None})}, "no reward"),
        ({"environment_factory": {"count": Counter}}, r"row 1 .* None in its 'environment' column"),
        ({"environment_factory": Counter, "tools": [Counter().add]}, "same name, add"),
        ({"environment_factory": Counter, "environment": Counter}, "not several"),
        ({"environment_factory": Counter, "prompt_column": "question"}, "no 'question' column"),
    ],
)
def test_a_misuse_is_refused_when_the_trainer_is_built(options, message):
    with pytest.raises(UsageError, match=message):
        trainer(**options)
