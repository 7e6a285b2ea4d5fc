"""Dynamic sampling, a loop of one's own, and users' estimators and objectives."""

import copy

import pytest
import torch

from covey import UsageError
from covey.editable import handed_out
from covey.learn.correction import Correction
from tests import plain, tiny


def odd_rows_tie(completion_ids, number, **_):
    return [0.0 if n % 2 else 5 + r for n, r in zip(number, tiny.count_a(completion_ids), strict=True)]


NUMBERED = [{"prompt": prompt, "number": i} for i, prompt in enumerate(tiny.PROMPTS)]


def test_dynamic_sampling_fills_the_step_and_logs_all_that_it_sampled(tmp_path):
    scores, trained = [], []

    def reward(**given):
        scores.extend(result := odd_rows_tie(**given))
        return result

    trainer = tiny.sgd_trainer(
        "grpo",
        tmp_path,
        reward_funcs=reward,
        train_dataset=NUMBERED,
        dynamic_sampling=True,
        shuffle_dataset=False,
        max_steps=1,
    )
    start, plan_steps, sampler = copy.deepcopy(trainer.model), trainer._run.plan_steps, trainer._run.sampler
    trainer._run.plan_steps = lambda kept, *rest: (
        trained.append(handed_out(kept.groups, sampler)) or plan_steps(kept, *rest)
    )
    trainer.train()
    line = trainer.state.log_history[0]
    assert [group.prompt.columns["number"] for group in trained[0].groups] == [0, 2, 4]
    assert (line["dynamic_sampling/prompts"], line["frac_reward_zero_std"]) == (5, 0.4)
    assert line["reward"] == pytest.approx(sum(scores) / 20)
    advantages = plain.grpo_advantages([score for score in scores if score], 4)
    plain.assert_same_update(start, trainer.model, plain.grpo(start, trained[0], advantages))


def test_dynamic_sampling_stops_at_its_bound(tmp_path, said):
    trainer = tiny.trainer(
        "grpo",
        tmp_path,
        reward_funcs=lambda prompts: [1] * len(prompts),
        dynamic_sampling=True,
        dynamic_sampling_max_factor=2,
    )
    trainer.train()
    assert [(x["dynamic_sampling/prompts"], x["dynamic_sampling/filled"]) for x in trainer.state.log_history] == [
        (6, 0)
    ] * 2
    assert "found 0 of 3" in said.text


@pytest.mark.parametrize("kind", ["grpo", "rloo", "ppo"])
def test_a_loop_by_hand_is_the_same_loop(kind, tmp_path):
    trained, by_hand = (tiny.trainer(kind, tmp_path, max_steps=3) for _ in range(2))
    trained.train()
    for _ in range(3):
        rollouts = by_hand.sample()
        by_hand.update(rollouts, tiny.count_a([row.ids for row in rollouts.completions]))
    torch.testing.assert_close(tiny.weights(by_hand.model), tiny.weights(trained.model), atol=0, rtol=0)


def test_an_estimator_and_an_objective_of_ones_own():
    def above_the_worst(rewards):
        return rewards - rewards.amin(1, keepdim=True)

    def squared(logprobs, advantages):
        return advantages * logprobs**2 + logprobs

    trainer = tiny.sgd_trainer(advantage_estimator=above_the_worst, objective=squared, max_tokens_per_microbatch=20)
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    advantages, expected = (
        above_the_worst(torch.tensor(trainer.score(rollouts)).view(3, 4)).flatten(),
        copy.deepcopy(start),
    )
    trainer.update(rollouts)
    losses = [
        squared(plain.logprobs(expected, p, c), a)
        for (p, c, _), a in zip(plain.pairs(rollouts), advantages, strict=True)
    ]
    plain.sgd_step(torch.cat(losses).mean(), expected)
    plain.assert_same_update(start, trainer.model, expected)


@pytest.mark.parametrize(
    "hook", [{"advantage_estimator": lambda rewards: rewards.mean()}, {"objective": lambda logprobs: logprobs.sum()}]
)
def test_a_hook_that_returns_the_wrong_shape_is_named(hook):
    trainer = tiny.trainer(**hook)
    with pytest.raises(UsageError, match=next(iter(hook))):
        trainer.update(trainer.sample())


@pytest.mark.parametrize("each", [1, 4])
def test_rollout_func_gets_each_prompt_once_per_completion(each):
    def rollout(prompts, trainer):
        assert prompts == ["ab"] * 4 + ["c"] * 4 and trainer.num_generations == 4
        ids = [trainer.processing_class.encode(prompt) for prompt in prompts for _ in range(each)]
        return {
            "prompt_ids": ids,
            "completion_ids": [[4 + i % 4, 0] for i in range(len(ids))],
            "logprobs": [[0.0, 0.0]] * len(ids),
        }

    rollouts = tiny.trainer(rollout_func=rollout).sample(["ab", "c"])
    assert [group.prompt.ids for group in rollouts.groups] == [[4, 5], [6]]
    assert [(row.text, row.finished) for row in rollouts.completions] == [(text, True) for text in "abcdabcd"]


def test_the_sampler_correction_is_per_token_by_default():
    old, mask = torch.full((1, 1000), -1.0), torch.ones(1, 1000, dtype=torch.bool)
    assert Correction()(old, old + 0.002, mask)[0].unique().item() == pytest.approx(0.998, abs=1e-5)
    assert Correction("sequence_mask")(old, old + 0.002, mask)[0].unique().item() == pytest.approx(0.1353, abs=1e-3)
    assert [Correction(mode)(old, old - 2, mask)[0].unique().item() for mode in ("token_truncate", "token_mask")] == [
        3,
        0,
    ]


def test_the_correction_weights_the_update_and_its_share_is_logged():
    model, rows = tiny.model(), [[4, 5], [6], [7, 7, 0], [8]]

    def rollout(prompts, trainer):
        logprobs = [(plain.logprobs(model, [4], ids) - (0.5 if i else 2)).tolist() for i, ids in enumerate(rows)]
        return {"prompt_ids": [[4]] * 4, "completion_ids": rows, "logprobs": logprobs}

    trainer = tiny.sgd_trainer(model=model, rollout_func=rollout, vllm_importance_sampling_correction=True)
    start, rollouts = copy.deepcopy(model), trainer.sample(["a"])
    metrics = trainer.update(rollouts)
    advantages = [a * (1.64872 if i else 3) for i, a in enumerate(plain.grpo_advantages(trainer.score(rollouts), 4))]
    plain.assert_same_update(start, model, plain.grpo(start, rollouts, advantages))
    assert metrics["sampling/frac_modified_importance_sampling_ratio"] == pytest.approx(2 / 7)
