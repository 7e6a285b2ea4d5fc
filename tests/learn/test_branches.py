"""An agent that rewrites and branches its history is trained on every call, each in the context that it had."""

import copy
import dataclasses
import pickle

import pytest
import torch

from covey.generate.protocol import Request
from covey.trace import Segment, Trace
from tests import plain, tiny
from tests.run.test_resume import StopAt


def branching_trainer(folder, traces, family="llama", **options):
    async def agent(episode):
        async def call(context, number):
            return await episode.generator.generate(Request(context, 5, episode.key, offset=5 * number))

        first = await call(episode.last, 0)
        reply = Segment((7, 8), parent=first)
        second = await call(reply, 1)
        again = await call(reply, 2)  # a second try in the same context
        summary = Segment((9, 9, first.ids[0]))  # a history written anew
        last = await call(summary, 3)
        traces[episode.key] = Trace((first, reply, second, again, summary, last), text="", finished=True)
        return traces[episode.key]

    trainer = tiny.sgd_trainer("grpo", folder, model=tiny.model(family), **options)
    trainer._run.sampler = dataclasses.replace(trainer._run.sampler, agent=agent)
    return trainer


@pytest.mark.parametrize(("family", "budget"), [("llama", None), ("gemma2", 40), ("bloom", None)])
def test_the_update_is_the_plain_one_over_all_calls(family, budget, tmp_path):
    found = {}
    trainer = branching_trainer(tmp_path, found, family, max_steps=1, max_tokens_per_microbatch=budget)
    start, expected = copy.deepcopy(trainer.model), copy.deepcopy(trainer.model)
    trainer.train()
    traces = [found[key] for key in sorted(found)]
    advantages = plain.grpo_advantages(tiny.count_a([trace.ids for trace in traces]), 4)
    losses = [
        -advantage * plain.logprobs(expected, list(segment.parent.path()), list(segment.ids))
        for trace, advantage in zip(traces, advantages, strict=True)
        for segment in trace.segments
        if segment.by_policy
    ]
    assert len(losses) == 4 * 12
    plain.sgd_step(torch.cat(losses).mean(), expected)
    plain.assert_same_update(start, trainer.model, expected)
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-4


def test_a_checkpoint_inside_a_rollout_holds_its_branches(tmp_path):
    options = {"max_steps": 2, "num_iterations": 2}
    whole = branching_trainer(tmp_path / "whole", {}, **options)
    whole.train()
    branching_trainer(tmp_path / "parts", {}, callbacks=[StopAt(1)], **options).train()
    resumed = branching_trainer(tmp_path / "parts", sampled := {}, **options)
    resumed.train(resume_from_checkpoint=True)
    assert not sampled
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), atol=0, rtol=0)


def test_a_loop_by_hand_keeps_the_branches(tmp_path):
    usual, by_hand = (branching_trainer(tmp_path / name, {}, max_steps=1) for name in ("usual", "by hand"))
    usual.train()
    by_hand.update(pickle.loads(pickle.dumps(by_hand.sample())))
    plain.assert_same_update(tiny.model(), by_hand.model, usual.model)
