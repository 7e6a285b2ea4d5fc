"""How an agent's episode goes, and how it ends."""

import asyncio
import importlib.util
import itertools
import json
import math
import queue
import threading
import time
from pathlib import Path

import numpy as np
import openai
import pytest
import torch

from covey import UsageError
from covey.generate.paged import PagedGenerator
from covey.rollout.endpoint import server
from covey.rollout.endpoint.session import Session
from covey.trace import FailedScore
from tests import plain, tiny
from tests.endpoint.playing import (
    IDS,
    Record,
    agent_trainer,
    ask,
    async_client,
    client,
    play,
    refusal,
    saying,
    scripted,
    trace_of,
    traces_of,
    user,
)

ENDLESS = {"<assistant>": "a", "a": "a"}


def answering(then):
    def solve(endpoint, prompt):
        ask(endpoint, prompt)
        return then()

    return solve


def answering_async(then):
    async def solve(endpoint, prompt):
        ask(endpoint, prompt)  # which blocks the users' loop
        return then()

    return solve


def raising(error):
    def then():
        raise error

    return then


# What the agent is given, and what it gives


def test_reward_functions_get_the_conversation(tmp_path):
    seen = []

    def solve(endpoint, prompt, number):
        chat = [{"role": "system", "content": "be"}, user(prompt)]
        answer = ask(endpoint, chat).choices[0].message.to_dict()
        ask(endpoint, [*chat, answer, user("more")])
        ask(endpoint, [chat[0], answer | {"content": "in short"}, user("last")])
        return number

    def judge(prompts, completions):
        seen.extend(zip(prompts, completions, strict=True))
        return [10.0] * len(prompts)

    rows = [{"prompt": "ab", "number": 1, "unused": 0}]
    trainer = agent_trainer(solve, **saying("o", "k"), reward_funcs=judge, train_dataset=rows, folder=tmp_path)
    trainer.train()
    ok = {"role": "assistant", "content": "ok"}
    assert seen == [([{"role": "system", "content": "be"}, user("ab")], [ok, user("more"), ok, user("last"), ok])] * 8
    line = trainer.state.log_history[0]
    assert [line[name] for name in ("reward", "rewards/agent/mean", "turns/mean")] == [11, 1, 3]
    logged = json.loads(Path(tmp_path, "completions.jsonl").read_text().splitlines()[0])["completions"][0]["turns"]
    assert [turn["text"] for turn in logged] == ["ok", "more", "ok", "be", "in short", "last", "ok"]


def test_a_reward_model_that_reads_ids_gets_the_last_call():
    records, critic = [], tiny.classifier(pad_token_id=1)

    def solve(endpoint, prompt):
        records.append(record := Record(0))
        for chat in (prompt, [user("fed")]):
            record.keep(ask(endpoint, chat, max_tokens=3, **IDS))

    trainer = agent_trainer(solve, "ppo", reward_model=critic)
    scores = trainer.score(trainer.sample())
    last_calls = [record.calls[-1] for record in records]
    expected = [critic(torch.tensor([context + ids])).logits.item() for context, ids in last_calls]
    assert sorted(scores) == pytest.approx(sorted(expected), abs=1e-5)


def test_what_counts_as_a_reward():
    rewards = [(True, 1), (np.float32(2), 2), (np.bool_(1), 1), (torch.tensor(3), 3), (None, None), (math.nan, None)]
    others = ["1", [1.0], {"reward": 1}, math.inf, 10**400, torch.ones(2), FailedScore("no judge")]
    values = iter([*(value for value, _ in rewards), *others])
    trainer = agent_trainer(answering(values.__next__), **saying("o", "k"))
    for _, reward in rewards:
        (trace,) = traces_of(trainer, 1)
        assert trace.failure is None and trace.rewards == {"agent": reward}
    causes = [traces_of(trainer, 1)[0].failure for _ in others]
    assert all("Give a finite number or None" in cause for cause in causes[:-1]) and causes[-1] == "no judge"


@pytest.mark.parametrize("agent", [answering, answering_async])
def test_an_agent_that_raises_has_failed(agent):
    errors = [KeyError("gone"), SystemExit(3), asyncio.CancelledError(), TimeoutError("late"), StopIteration()]
    for error in errors[: 4 if agent is answering_async else 5]:
        cause = trace_of(agent(raising(error))).failure
        assert type(error).__name__ in cause and "test_episodes.py" in cause


def test_an_episode_with_no_call_has_failed():
    assert "no call" in trace_of(lambda endpoint: 1.0).failure


def test_misuse_is_refused_early(monkeypatch):
    with pytest.raises(UsageError, match="parameter named `endpoint`"):
        agent_trainer(lambda prompt: 1.0)
    with pytest.raises(UsageError, match="needs answer, but is given endpoint, prompt, number"):
        agent_trainer(lambda endpoint, answer: 1.0).train()
    words = tiny.tokenizer()
    words.chat_template = None
    with pytest.raises(UsageError, match="no chat template"):
        agent_trainer(lambda endpoint: 1.0, processing_class=words, train_dataset=tiny.rows())
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "aiohttp" else find(name, *rest)
    )
    with pytest.raises(UsageError, match="needs aiohttp: install Covey's `agents` extra"):
        agent_trainer(lambda endpoint: 1.0)


@pytest.mark.parametrize(("spared", "warnings"), [("", 1), ("127.0.0.1", 0)])
def test_a_proxy_is_warned_of(monkeypatch, said, spared, warnings):
    for name, value in {"http_proxy": "http://proxy.invalid", "no_proxy": spared}.items():
        monkeypatch.setenv(name, value)
    agent_trainer(lambda endpoint: 1.0)  # which is never called
    assert said.text.count("NO_PROXY") == warnings


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_error_in_sampling_ends_the_run_and_frees_the_client(error):
    told = queue.SimpleQueue()

    async def fail():
        raise error

    with pytest.raises(error):
        trace_of(lambda endpoint, prompt: told.put(refusal(endpoint, prompt).code), before_requests=fail)
    assert told.get(timeout=60) == "invalid_api_key"


# Limits


def test_max_completion_length_bounds_the_tokens_of_all_calls():
    def solve(endpoint, prompt):
        choices = [ask(endpoint, prompt).choices[0] for _ in range(3)]
        return [(choice.message.content, choice.finish_reason) for choice in choices], refusal(endpoint, prompt)

    (turns, error), trace = play(solve, **scripted(ENDLESS), max_completion_length=10, max_turn_length=4)
    assert turns == [("aaaa", "length"), ("aaaa", "length"), ("aa", "length")]
    assert (error.status_code, error.code) == (400, "episode_limit_exceeded")
    assert (trace.policy_length, trace.finished, trace.rewards) == (10, False, {"agent": 1})


@pytest.mark.parametrize(
    ("options", "finished"),
    [({"max_turn_length": 4}, True), ({"max_completion_length": 4}, False), ({"max_completion_length": 600}, False)],
    ids=["the turn's limit", "the episode's", "the model's context"],
)
def test_only_a_limit_on_the_episode_leaves_it_unfinished(options, finished):
    assert (
        play(lambda endpoint, _: ask(endpoint, [user("b" * 500)]), **scripted(ENDLESS), **options)[1].finished
        is finished
    )


@pytest.mark.parametrize(("asked", "finished"), [((4, 6), True), ((4, 7), False)])
def test_an_agents_own_limits_may_add_up_to_the_episodes(asked, finished):
    def solve(endpoint, prompt):
        for most in asked:
            ask(endpoint, prompt, max_tokens=most)

    _, trace = play(solve, **scripted(ENDLESS), max_completion_length=10)
    assert (trace.policy_length, trace.finished) == (10, finished)


def test_an_agent_that_falls_over_a_limit_is_unfinished_and_has_not_failed(said):
    def solve(endpoint, prompt):
        while True:
            ask(endpoint, prompt)

    trace = trace_of(solve, max_tool_calling_iterations=2)
    assert (trace.failure, trace.finished, trace.rewards, trace.policy_length) == (None, False, {"agent": 0.0}, 9)
    assert "the 3 calls that max_tool_calling_iterations allows" in said.text


def test_another_error_after_a_limit_is_a_failure():
    def solve(endpoint, prompt):
        ask(endpoint, prompt)
        refusal(endpoint, prompt)
        raise ConnectionError("the sandbox is down")

    assert "the sandbox is down" in trace_of(solve, max_tool_calling_iterations=0).failure


def test_rows_need_no_prompt_if_the_agent_names_none():
    def solve(endpoint, number):
        ask(endpoint, [user("ab")])
        return number

    trainer = agent_trainer(solve, train_dataset=[{"number": 3}], max_steps=1)
    trainer.train()
    assert trainer.state.log_history[-1]["reward"] == 3


def test_an_async_agent_that_blocks_for_good_does_not_hang_the_run():
    numbers, never = itertools.count(), threading.Event()

    async def solve(endpoint, prompt):
        ask(endpoint, prompt)
        if next(numbers) == 3:
            never.wait()
        return 1.0

    trainer = agent_trainer(solve, tool_timeout=2, max_steps=2)
    try:
        trainer.train()
    finally:
        never.set()
    first, second = (line["episodes/failed"] for line in trainer.state.log_history)
    assert 0 < first < 1 and second == 0


def test_an_answer_that_comes_after_a_refusal_does_not_lift_the_limit():
    session = Session(lambda call: None, max_tokens=9, max_calls=1, most_bytes=0)
    allowed, refused = session.begin(None, b"a"), session.begin(None, b"b")
    session.settle(refused, refused.future.exception(0))
    session.settle(allowed, server.Answer([], None, []))
    assert session.is_out_of_room


def test_an_agent_may_recover_from_too_long_a_chat():
    def solve(endpoint, prompt):
        code = refusal(endpoint, [user("a" * 509)]).code
        ask(endpoint, prompt)
        return code

    code, trace = play(solve)
    assert code == "context_length_exceeded" and trace.finished
    assert "maximum context length is 512" in trace_of(lambda endpoint: ask(endpoint, [user("a" * 509)])).failure


# Waiting


def test_an_agent_that_never_returns_has_failed():
    over, began, cancelled = (threading.Event() for _ in range(3))

    def pester(endpoint):
        while refusal(endpoint, [user("a" * 509)]).status_code == 400:
            over.wait(0.02)

    async def dream(endpoint):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    try:
        for agent in (answering(over.wait), pester, dream):
            assert "tool_timeout" in trace_of(agent, tool_timeout=0.2).failure
        assert not began.is_set() or cancelled.wait(60)
        for agent in (answering_async(over.wait), dream):  # the second never begins, as the first holds the loop
            assert "tool_timeout" in trace_of(agent, tool_timeout=0.2).failure
    finally:
        over.set()


def test_with_no_limit_set_a_slow_agent_is_only_warned_of(monkeypatch, said):
    monkeypatch.setattr("covey.rollout.calls.SLOW", 0.01)
    assert trace_of(answering(lambda: time.sleep(0.02))).failure is None
    assert said.text.count("It has 3600 s, unless tool_timeout is set") == 1


def test_nothing_times_out_while_coveys_loop_stands_still(monkeypatch):
    monkeypatch.setattr(server, "HEARTBEAT", 0.05)

    async def stand_still():
        time.sleep(2.5)

    def solve(endpoint, prompt):
        return client(endpoint, timeout=2).chat.completions.create(model="policy", messages=prompt)

    response, trace = play(solve, tool_timeout=2, before_requests=stand_still)
    assert response.choices[0].message.content == "ok" and trace.failure is None


def test_episodes_outlast_updates_when_sampling_runs_ahead():
    updated, waited = threading.Event(), []

    def solve(endpoint, prompt, number):
        ask(endpoint, prompt)
        if number == 1:  # the second rollout's
            waited.append(updated.wait(60))
        return float(ask(endpoint, prompt).choices[0].message.content == "ok")

    callback = tiny.on("on_step_end", lambda **_: updated.set())
    options = {"max_staleness": 1, "max_steps": 2, "per_device_train_batch_size": 4, "shuffle_dataset": False}
    trainer = agent_trainer(solve, **saying("o", "k"), callbacks=[callback], **options)
    trainer.train()
    assert waited == [True] * 4
    assert [(line["reward"], line["staleness/max"]) for line in trainer.state.log_history[:2]] == [(1, 0), (1, 1)]


def test_an_abandoned_call_is_withdrawn_and_does_not_count():
    arrived, withdrawn, numbers = threading.Event(), threading.Semaphore(0), itertools.count()

    async def hold_every_other():
        if next(numbers) % 2 == 0:
            arrived.set()
            try:
                await asyncio.Event().wait()
            finally:
                withdrawn.release()

    async def solve(endpoint, prompt):
        api = async_client(endpoint)

        async def begin():
            arrived.clear()
            call = asyncio.create_task(api.chat.completions.create(model="policy", messages=[user("gone")]))
            assert await asyncio.to_thread(arrived.wait, 60)
            return call

        (await begin()).cancel()
        assert await asyncio.to_thread(withdrawn.acquire, timeout=60)
        await api.chat.completions.create(model="policy", messages=prompt)
        left.append(asyncio.run_coroutine_threadsafe(finish(api, await begin()), asyncio.get_running_loop()))
        return 1.0

    async def finish(api, call):
        async with api:
            await call

    left = []
    trace = trace_of(solve, max_tool_calling_iterations=1, before_requests=hold_every_other)
    assert (trace.failure, trace.policy_length, trace.content) == (None, 3, [user("ab")])
    assert withdrawn.acquire(timeout=0) and isinstance(left[0].exception(60), openai.AuthenticationError)


def test_a_retry_counts_once():
    attempts = itertools.count()

    def lose_the_first(response):
        response.read()
        if next(attempts) == 0:
            response.status_code = 503
            response.headers["retry-after-ms"] = "1"

    def solve(endpoint, prompt):
        with openai.DefaultHttpxClient(trust_env=False, event_hooks={"response": [lose_the_first]}) as http:
            api = client(endpoint, http_client=http, max_retries=1)
            return api.chat.completions.create(model="policy", messages=prompt, **IDS).choices[0].token_ids

    ids, trace = play(solve, model=tiny.model(), processing_class=tiny.tokenizer())
    assert next(attempts) == 2 and trace.ids == ids


def test_the_retry_of_an_abandoned_call_is_not_given_its_twins_answer():
    session = Session(lambda call: None, max_tokens=9, max_calls=None, most_bytes=0)
    twin, abandoned = session.begin(None, b"same"), session.begin(None, b"same")
    session.settle(twin, answer := server.Answer([], (), []))
    session.settle(abandoned, None)
    assert session.answer_to_repeat(b"same") is None and session.answer_to_repeat(b"same") is answer


# The cache


@pytest.mark.parametrize("chats", [1, 2])
def test_history_is_computed_once_and_then_let_go(chats, monkeypatch):
    records, held = [], []

    def solve(endpoint, prompt):
        records.append(record := Record(0))
        histories = [[user(start * 20)] for start in "ab"[:chats]]
        for _ in range(5):
            for history in histories:
                history += [record.keep(ask(endpoint, history, **IDS)), user("c" * 20)]

    forget = PagedGenerator.forget

    def watched(self, key):
        forget(self, key)
        held.append(len(self.scheduler.resting))

    trainer = agent_trainer(solve, **saying("o", "k"))
    monkeypatch.setattr(PagedGenerator, "forget", watched)
    traces_of(trainer, 1)
    fed = [(context + ids)[:-1] for context, ids in records[0].calls]
    assert trainer._run.sampler.generator.tokens_computed == plain.distinct_prefixes(fed)
    assert max(held) == chats and held[-1] == 0
