"""What a rollout_func may return."""

import collections
import copy
import types

import numpy as np
import pytest
import torch

from covey import UsageError
from covey.run.sampling import sample_now
from tests import plain, tiny

PROMPTS = [[4, 5], [6], [7, 8, 9], [4, 10]]
ANSWERS = [[4, 4, 0], [5, 0], [4, 6, 7, 0], [9, 9, 0]]
OUTPUT = {"prompt_ids": PROMPTS, "completion_ids": ANSWERS, "logprobs": None}


def returning(output, *arguments, **options):
    options = {"prompts_per_step": 1, "max_steps": 1} | options
    return tiny.sgd_trainer(*arguments, rollout_func=lambda prompts, trainer: output, **options)


def test_each_completion_is_trained_after_its_own_prompt(tmp_path):
    trainer = returning(OUTPUT, "grpo", tmp_path)
    start = copy.deepcopy(trainer.model)
    trainer.train()
    rows = types.SimpleNamespace(
        prompts=[types.SimpleNamespace(ids=ids) for ids in PROMPTS],
        completions=[types.SimpleNamespace(ids=ids, written=[True] * len(ids)) for ids in ANSWERS],
    )
    plain.assert_same_update(
        start, trainer.model, plain.grpo(start, rows, plain.grpo_advantages(tiny.count_a(ANSWERS), 4))
    )


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_rewards_see_each_completions_own_prompt(kind):
    def reward(raw_prompts):
        assert raw_prompts == ["ab", "c", "def", "ag"]
        return [0.0] * 4

    judge = tiny.classifier()
    run = returning(OUTPUT, kind, reward_funcs=reward, reward_model=judge)._run
    (group,), _ = run.score(sample_now(run, run.next_prompts(1)))
    end = None if kind == "ppo" else -1  # as text, it has no stop token
    expected = [judge(torch.tensor([p + a[:end]])).logits.item() for p, a in zip(PROMPTS, ANSWERS, strict=True)]
    assert [scores.rewards["reward_model"] for scores in group.scores] == pytest.approx(expected, abs=1e-5)


def test_tensors_arrays_and_values_for_all_rows():
    output = collections.UserDict(
        prompt_ids=np.array([[4, 5]] * 4),
        completion_ids=[list(torch.tensor(ids)) for ids in ANSWERS],
        logprobs=[[(-1.0, -2.0)] * len(ids) for ids in ANSWERS],
        each=torch.arange(4),
        scalar=torch.tensor(2),
        size=(1, 2, 3),
        tags={"x"},
    )
    row = returning(output).sample().completions[1]
    assert (row.ids, row.logprobs) == ([5, 0], [-1, -1])
    assert row.columns == {"each": 1, "scalar": 2, "size": (1, 2, 3), "tags": {"x"}}


def test_padding_and_a_stop_string_count_as_an_end():
    (words := tiny.tokenizer()).pad_token = "<bos>"
    output = OUTPUT | {"completion_ids": [[4, 0, 1], [4, 5], [5, 4], [0]]}
    trainer = returning(output, processing_class=words, generation_kwargs={"stop_strings": "ab"})
    assert [row.finished for row in trainer.sample().completions] == [True, True, False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"completion_ids": [[4], [-100], [4], [4]]}, "row 1 has the completion_ids"),
        ({"prompt_ids": [[4], [4], [], [4]]}, "row 2 has the prompt_ids"),
        ({"bonus": [1, 2, 3]}, "3 entries of bonus"),
        ({"env_mask": [[1]] * 4}, "mask per token"),
    ],
)
def test_what_cannot_be_trained_on_is_named(change, message):
    with pytest.raises(UsageError, match=message):
        returning(OUTPUT | change).sample()


def test_a_loop_by_hand_keeps_each_completions_own_prompt():
    trainer = returning(OUTPUT)
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    assert [prompt.ids for prompt in rollouts.prompts] == PROMPTS
    trainer.update(rollouts)
    advantages = plain.grpo_advantages(tiny.count_a(ANSWERS), 4)
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, advantages))
