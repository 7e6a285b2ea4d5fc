"""What completions.jsonl holds of the episodes of real runs: turns, branches and endings. And idle time."""

import asyncio
import itertools
import json
import time

import pytest

from covey.rewards import per_completion
from covey.trace import Ending
from tests import tiny
from tests.endpoint.playing import CALLS, TOOLS, agent_trainer, ask, calling, saying, scripted, user

ROWS = [{"prompt": [user("ab")]}]
ENDLESS = {"<assistant>": "a", "a": "a"}


def first_logged(trainer):
    trainer.train()
    path = trainer._run.logbook.folder.path / "completions.jsonl"
    return json.loads(path.read_text().splitlines()[0])["completions"][0]


def playing(**options):
    settings = {"train_dataset": ROWS, "per_device_train_batch_size": 4, "max_steps": 1, "max_completion_length": 99}
    return tiny.sgd_trainer(**saying("o", "k") | settings | options)


def game(turns, reply="go", seconds=0):
    class Game:
        played = 0

        def reset(self, **row):
            pass

        def step(self, text):
            time.sleep(seconds)
            self.played += 1
            return reply, self.played, self.played == turns

    return Game


def add(amount: int) -> int:
    """Adds.

    Args:
        amount: How much.
    """
    return amount + 40


@pytest.mark.parametrize(
    ("options", "turns", "ending"),
    [
        (lambda: {"environment": game(2)}, 3, Ending.DONE),
        (lambda: {"environment": game(9), "max_tool_calling_iterations": 1}, 3, Ending.MOST_TURNS),
        (lambda: {"environment": game(9, reply="a" * 99)}, 1, Ending.NO_ROOM),
        (lambda: {"environment": game(9), **scripted(ENDLESS)}, 1, Ending.LENGTH),
        (lambda: {"environment": game(2), "max_turn_length": 2, **scripted(ENDLESS)}, 3, Ending.DONE),
        (lambda: {"tools": [add], **calling("o")}, 1, Ending.NO_CALL),
        (lambda: {"tools": [add], "max_turn_length": 1, **calling("o")}, 1, Ending.TURN_LENGTH),
        (lambda: {"agent": lambda endpoint, prompt: len(ask(endpoint, prompt).choices)}, 1, Ending.RETURNED),
        (
            lambda: {
                "agent": lambda endpoint, prompt: [ask(endpoint, prompt) for _ in "abc"],
                "max_tool_calling_iterations": 1,
            },
            2,
            Ending.REFUSED,
        ),
    ],
)
def test_an_episode_says_where_and_why_it_ended(options, turns, ending):
    logged = first_logged(playing(**options()))
    assert (len(logged["turns"]), logged["ending"]) == (turns, ending.value)


def test_a_tool_call_and_its_reply_stand_apart_from_the_turn():
    logged = first_logged(playing(tools=[add], max_tool_calling_iterations=1, **calling("o", CALLS[0])))
    turn = {"role": "assistant", "text": "o", "reward": None, "calls": ['add({"amount": 2})']}
    assert logged["turns"] == [turn, {"role": "tool", "text": "42", "reward": None, "name": "add"}, turn]
    assert logged["ending"] == Ending.MOST_TURNS.value


def test_an_agents_history_is_a_tree_with_each_message_once():
    def solve(endpoint, prompt):
        ok = ask(endpoint, prompt).choices[0].message.to_dict()
        ask(endpoint, [*prompt, ok, user("more")])
        ask(endpoint, [*prompt, ok, user("else")], n=2)
        ask(endpoint, [*prompt, ok | {"content": "in short"}, user("so")])
        ask(endpoint, [user("aside")])
        ask(endpoint, [*prompt, ok, user("more"), ok, user("last")])

    turns = first_logged(agent_trainer(solve, **saying("o", "k"), reward_funcs=tiny.count_a))["turns"]
    assert [(turn["text"], turn.get("follows", "above")) for turn in turns] == [
        *[("ok", "above"), ("more", "above"), ("ok", "above")],
        *[("else", 1), ("ok", "above")],
        ("ok", 4),
        *[("in short", 0), ("so", "above"), ("ok", "above")],
        *[("aside", None), ("ok", "above")],
        *[("last", 3), ("ok", "above")],
    ]
    assert [turn["text"] for turn in turns if turn.get("by_agent")] == ["in short"]


def test_a_turn_that_was_never_answered_has_no_reward_and_a_failed_agent_keeps_its_own_prompt():
    assert first_logged(playing(environment=game(9), **scripted(ENDLESS)))["turns"][0]["reward"] is None
    calls = itertools.count()

    def solve(endpoint, prompt):
        ask(endpoint, [{"role": "system", "content": "be"}, *prompt])
        return 1 / next(calls)

    (trainer := playing(agent=solve)).train()
    (failed,) = [each for each in trainer._run.shown_groups[0]["completions"] if "failure" in each]
    assert [(turn["text"], "follows" in turn) for turn in failed["turns"]] == [
        ("be", False),
        ("ab", False),
        ("ok", False),
    ]


def test_an_agent_that_sends_a_tool_call_back_has_not_branched():
    def solve(endpoint, prompt):
        called = ask(endpoint, prompt, tools=TOOLS).choices[0].message
        reply = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "42"}
        ask(endpoint, [*prompt, called.to_dict(), reply], tools=TOOLS)
        return 1

    turns = first_logged(agent_trainer(solve, **calling(CALLS[0])))["turns"]
    assert [(turn["role"], "follows" in turn) for turn in turns] == [
        (role, False) for role in ("assistant", "tool", "assistant")
    ]


def test_the_turns_of_a_rollout_func_are_told_from_its_mask():
    def rollout(prompts, trainer):
        row = {"prompt_ids": [4], "completion_ids": [4, 5, 6, 7], "env_mask": [1, 1, 0, 1], "logprobs": None}
        return {name: [value] * len(prompts) for name, value in row.items()}

    turns = first_logged(tiny.trainer(rollout_func=rollout, max_steps=1))["turns"]
    assert [(turn["role"], turn["text"]) for turn in turns] == [("assistant", "ab"), ("reply", "c"), ("assistant", "d")]


async def slow_judge(completion):
    await asyncio.sleep(0.5)
    return 1


@pytest.mark.parametrize("slow", [{"environment": game(1, seconds=0.5)}, {"reward_funcs": per_completion(slow_judge)}])
def test_waiting_is_logged_as_idle(slow):
    trainer = playing(**slow)
    trainer.train()
    line = trainer.state.log_history[0]
    assert 0.1 < line["time/idle"] <= line["time/sample"] + line["time/score"]


def test_a_reward_that_computes_is_not_idle():
    def busy(completions):
        until = time.process_time() + 0.3
        while time.process_time() < until:
            pass
        return [1] * len(completions)

    trainer = playing(reward_funcs=busy)
    trainer.train()
    line = trainer.state.log_history[0]
    assert line["time/idle"] <= line["time/sample"] + line["time/score"] - 0.3
