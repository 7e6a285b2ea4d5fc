"""Whatever an agent does with its history, the update is the plain loop's over its calls, one by one."""

import asyncio
import copy

import pytest
import torch

from tests import plain, plain_distillation, tiny
from tests.endpoint.playing import IDS, Record, agent_trainer, ask, async_client, traces_of, user
from tests.rollout import plain_losses


def wandering(records):
    """Goes on, edits an answer, asks for several, goes on from the first of them, drops the start, and starts again."""

    def solve(endpoint, prompt, number):
        records.append(record := Record(number))

        def say(*messages, **options):
            return record.keep(ask(endpoint, list(messages), max_tokens=4, **IDS, **options))

        first = say(*prompt)
        second = say(*prompt, first, user("bad"))
        edited = [*prompt, first | {"content": "g" + first["content"]}, user("fed")]
        third = say(*edited, n=2)
        say(*edited, third, user("egg"))
        say(user("bad"), second, user("cafe"), stop="a")
        say(*prompt)
        return record.reward

    return solve


def trained(solve, kind, **options):
    model = options.pop("model", None) or tiny.model()
    start, reference = copy.deepcopy(model), tiny.nudged(model)
    settings = {"model": model, "ref_model": copy.deepcopy(reference), "beta": 0.1, "temperature": 1.0}
    trainer = agent_trainer(solve, kind, **settings | options)
    trainer.train()
    return trainer, start, reference


def logprobs(model, record):
    return torch.cat([plain.logprobs(model, context, ids) for context, ids in record.calls])


def in_groups(records):
    assert sorted(record.group for record in records) == [0] * 4 + [1] * 4
    return sorted(records, key=lambda record: record.group)


def assert_is_grpos_update(trainer, start, reference, records):
    records, expected = in_groups(records), copy.deepcopy(start)
    losses = []
    for record, advantage in zip(records, plain.grpo_advantages([each.reward for each in records], 4), strict=True):
        now = logprobs(expected, record)
        assert record.logprobs == pytest.approx(now.tolist(), abs=1e-4)
        losses.append(plain.row_loss(now, now.detach(), logprobs(reference, record).detach(), advantage, beta=0.1))
    plain.sgd_step(torch.cat(losses).mean(), expected)
    plain.assert_same_update(start, trainer.model, expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("llama", {"max_tokens_per_microbatch": 40}), ("bloom", {}), ("mamba", {})],
    ids=["forest", "small micro-batches", "padded rows", "recurrent"],
)
def test_grpo(family, options):
    records = []
    outcome = trained(wandering(records), "grpo", model=tiny.model(family), **options)
    assert_is_grpos_update(*outcome, records)


def test_a_loop_by_hand_keeps_the_branches():
    records, model = [], tiny.model()
    start, reference = copy.deepcopy(model), tiny.nudged(model)
    trainer = agent_trainer(wandering(records), model=model, ref_model=copy.deepcopy(reference), beta=0.1)
    trainer.update(trainer.sample())
    assert_is_grpos_update(trainer, start, reference, records)


def test_calls_side_by_side_each_draw_their_own_tokens():
    records = []

    async def solve(endpoint, prompt, number):
        records.append(record := Record(number))
        async with async_client(endpoint) as api:
            chats = [prompt, prompt, prompt, [user("fed")]]
            calls = [api.chat.completions.create(model="policy", messages=chat, max_tokens=6, **IDS) for chat in chats]
            for response in await asyncio.gather(*calls):
                record.keep(response)
        return record.reward

    assert_is_grpos_update(*trained(solve, "grpo"), records)
    assert len({tuple(ids) for record in records for _, ids in record.calls}) > 24


def test_rloo():
    records = []
    trainer, start, reference = trained(wandering(records), "rloo")

    records, expected = in_groups(records), copy.deepcopy(start)
    now, before = ([logprobs(model, record) for record in records] for model in (expected, reference))
    plain.sgd_step(plain_losses.rloo(now, before, [record.reward for record in records], beta=0.1), expected)
    plain.assert_same_update(start, trainer.model, expected)


def test_ppo():
    records, critic = [], tiny.classifier()
    first_critic = copy.deepcopy(critic)
    trainer, start, reference = trained(wandering(records), "ppo", value_model=critic, **plain_losses.PPO)

    expected, expected_critic = copy.deepcopy(start), copy.deepcopy(first_critic)
    now, before = ([logprobs(model, record) for record in records] for model in (expected, reference))
    values = [torch.cat([plain_losses.values_of(expected_critic, *call) for call in each.calls]) for each in records]
    loss = plain_losses.ppo(now, before, values, [record.reward for record in records], beta=0.1)
    plain.sgd_step(loss, expected, expected_critic)
    plain.assert_same_update(start, trainer.model, expected)
    plain.assert_same_update(first_critic, critic, expected_critic)


def test_the_same_seed_gives_the_same_episodes():
    runs = [[], []]
    for records in runs:
        traces_of(agent_trainer(wandering(records)), 4)
    first, second = (sorted(record.calls for record in records) for records in runs)
    assert first == second and len(set(map(str, first))) == 4


def test_a_trace_has_every_answer_and_only_what_is_new_of_each_context():
    records = []
    (trace,) = traces_of(agent_trainer(wandering(records)), 1)
    calls = records[0].calls
    sampled = [(list(each.parent.path()), list(each.ids)) for each in trace.segments if each.by_policy]
    assert sampled == calls
    new = ["bad", "fed", "egg", "cafe"]
    replies = [tiny.tokenizer().decode(each.ids) for each in trace.segments if not each.by_policy]
    assert [reply.rpartition("<user>")[2] for reply in replies] == [f"{text}<eos><assistant>" for text in new]
    assert all(reply.count("<user>") == 1 for reply in replies)
    assert [trace.by_policy[turn.end - 1 : turn.end] for turn in trace.turns if turn.end] == [[True]] * len(calls)


def test_distillation():
    records, start, teacher = [], tiny.model(), tiny.teacher()
    trainer = agent_trainer(wandering(records), "distillation", model=copy.deepcopy(start), teacher_model=teacher)
    trainer.train()
    expected = copy.deepcopy(start)
    terms = [
        plain_distillation.divergence(*(plain.distribution(each, *call) for each in (expected, teacher)), beta=1)
        for record in records
        for call in record.calls
    ]
    plain.sgd_step(torch.cat(terms).mean(), expected)
    plain.assert_same_update(start, trainer.model, expected)
