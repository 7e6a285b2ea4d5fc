"""A judge made by `per_completion`, in a real run."""

import copy
import json
import signal

import pytest
import torch

from covey import UsageError
from covey.errors import RewardError
from covey.rewards import per_completion
from tests import plain, tiny
from tests.learn import episodes
from tests.learn.test_failures import advantages_of
from tests.run.test_resume import StopAt


def is_lost(ids):
    return sum(ids) % 3 == 0


def judge(completion_ids):
    if is_lost(completion_ids):
        raise ConnectionError(f"no answer to {completion_ids}")
    return len(completion_ids) / 4


def judged(kind="grpo", folder=None, **options):
    return tiny.sgd_trainer(kind, folder, reward_funcs=[tiny.count_a, per_completion(judge)], **options)


def test_the_step_is_the_plain_loops_over_what_was_judged(tmp_path, said):
    rollouts = judged().sample()
    kept = [[row for row in group.completions if not is_lost(row.ids)] for group in rollouts.groups]
    for group in rollouts.groups:
        for row in group.completions:
            row.prompt = group.prompt
    rewards = [[tiny.count_a([row.ids])[0] + judge(row.ids) for row in siblings] for siblings in kept]
    lost = 12 - sum(map(len, kept))

    trainer = judged("grpo", tmp_path, max_steps=1, loss_type="grpo")
    start = copy.deepcopy(trainer.model)
    trainer.train()
    expected = plain.grpo(start, episodes.as_rollouts(kept), advantages_of(rewards), loss_type="grpo")
    plain.assert_same_update(start, trainer.model, expected)
    assert lost > 1 and trainer.state.log_history[0]["episodes/failed"] == lost / 12
    assert said.text.count("ConnectionError") == 1 and "gave None" not in said.text
    logged = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_text().splitlines()]
    assert sum("no answer to" in row.get("failure", "") for group in logged for row in group["completions"]) == lost


def test_a_run_resumes_inside_a_rollout_with_failures(tmp_path):
    options = {"max_steps": 3, "num_iterations": 2, "loss_type": "dr_grpo", "beta": 0.1}
    whole = judged("grpo", tmp_path / "whole", **options)
    whole.train()
    judged("grpo", tmp_path / "parts", callbacks=[StopAt(1)], **options).train()
    resumed = judged("grpo", tmp_path / "parts", **options)
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["grpo", "rloo", "ppo"])
def test_failures_go_with_dynamic_sampling_and_evaluation(kind):
    trainer = judged(kind, dynamic_sampling=True, eval_dataset=tiny.rows(), pass_threshold=0.0)
    trainer.train()
    assert all(line["episodes/failed"] and not line["skipped_steps"] for line in trainer.state.log_history)
    metrics = trainer.evaluate()
    assert metrics["eval_episodes/failed"] > 0 and metrics["eval_pass@1"] == 1


@pytest.mark.parametrize(("error", "message"), [(ConnectionError, "All 12.*down"), (UsageError, "^The reward.*down")])
def test_a_misuse_or_a_judge_that_never_answers_ends_the_run(error, message):
    def broken(completion):
        raise error("down")

    with pytest.raises(RewardError, match=message):
        tiny.trainer(reward_funcs=per_completion(broken)).train()


def test_an_async_judge_may_use_a_signal():
    async def alarmed(completion):
        signal.signal(signal.SIGUSR2, signal.getsignal(signal.SIGUSR2))
        return 1.0

    trainer = tiny.trainer(reward_funcs=per_completion(alarmed))
    assert trainer.score(trainer.sample()) == [1] * 12
