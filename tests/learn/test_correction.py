import copy

import pytest
import torch

from tests import plain, tiny

ON = {"vllm_importance_sampling_correction": True}


def test_it_weights_coveys_own_samples_once_they_are_stale():
    trainer = tiny.sgd_trainer(vllm_importance_sampling_mode="sequence_truncate", **ON)
    rollouts = trainer.sample()
    assert trainer.update(rollouts)["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-4)
    start = copy.deepcopy(trainer.model)
    with torch.no_grad():
        pairs = zip(rollouts.prompts, rollouts.completions, strict=True)
        ratios = [float((plain.logprobs(start, p.ids, c.ids).sum() - sum(c.logprobs)).exp()) for p, c in pairs]
    assert max(abs(ratio - 1) for ratio in ratios) > 0.1
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    trainer.update(rollouts)
    weighted = [advantage * min(ratio, 3) for advantage, ratio in zip(advantages, ratios, strict=True)]
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, weighted))


def test_a_token_with_no_logprob_has_the_weight_one_and_the_others_keep_theirs():
    model, rows = tiny.model(), [[4, 5], [6], [7, 7, 0], [8]]
    logprobs = [(plain.logprobs(model, [4], ids) - 0.5).tolist() for ids in rows]
    logprobs[1] = None
    logprobs[2][1] = None  # as for a tool's token
    masks = [[1, 1], [1], [1, 0, 1], [1]]
    output = {"prompt_ids": [[4]] * 4, "completion_ids": rows, "logprobs": logprobs, "env_mask": masks}
    trainer = tiny.sgd_trainer(model=model, rollout_func=lambda prompts, trainer: output, **ON)
    start, rollouts = copy.deepcopy(model), trainer.sample(["a"])
    assert trainer.update(rollouts)["sampling/sampling_logp_difference/mean"] == pytest.approx(0.5, abs=1e-4)
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    weighted = [advantage * (1 if row == 1 else 1.64872) for row, advantage in enumerate(advantages)]
    plain.assert_same_update(start, model, plain.grpo(start, rollouts, weighted))


def test_with_no_logprobs_it_says_once_that_it_cannot(said):
    output = {"prompt_ids": [[4]] * 4, "completion_ids": [[4], [5], [6], [7]], "logprobs": None}
    trainer = tiny.trainer(rollout_func=lambda prompts, trainer: output, **ON)
    for _ in range(2):
        trainer.update(trainer.sample(["a"]))
    assert said.text.count("correction cannot be applied") == 1
