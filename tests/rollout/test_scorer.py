import asyncio
import functools
import math
import signal

import pytest
import torch

from covey import RewardError, UsageError
from covey.rewards import per_completion
from tests import tiny
from tests.test_concurrency import in_a_notebook


def experience(trainer):
    (first, *_), _ = tiny.watched_update(trainer, trainer.sample())
    return first.experience


def fixed(*scores):
    return lambda completions: list(scores)


def test_what_a_function_is_given():
    seen = {}

    def reward(raw_completions, log_metric, log_extra, **given):
        seen.update(given, raw=raw_completions)
        log_metric("mine", 3)
        log_extra("note", ["x"] * 12)
        return [0] * 12

    chat = [{"role": "user", "content": "ab"}]
    trainer = tiny.trainer(
        reward_funcs=reward, train_dataset=[{"prompt": chat, "answer": i} for i in range(3)], shuffle_dataset=False
    )
    rollouts = trainer.sample()
    assert trainer.update(rollouts)["mine"] == 3
    assert seen["prompts"] == [chat] * 12 and seen["answer"] == [0] * 4 + [1] * 4 + [2] * 4
    assert seen["completions"] == [[{"role": "assistant", "content": row.text}] for row in rollouts.completions]
    assert seen["completion_ids"] == [row.ids for row in rollouts.completions]
    assert [raw.endswith("<eos>") for raw in seen["raw"]] == [row.finished for row in rollouts.completions]
    assert seen["trainer_state"] is trainer.state and rollouts.completions[0].extra == {"note": "x"}


def test_every_kind_of_callable_works_under_its_own_name():
    class Judge:
        def __call__(self, completions, **_):
            return torch.full((len(completions),), 2.0)

    async def remote(completions, **_):
        return [3] * len(completions)

    def alarmed(completions, value, **_):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only the main thread may
        return [value] * len(completions)

    trainer = tiny.trainer(
        reward_funcs=[functools.partial(alarmed, value=1), Judge(), remote, fixed(*[4] * 12), fixed(*[True] * 12)]
    )
    rollouts = trainer.sample()
    assert trainer.score(rollouts) == [11] * 12
    assert rollouts.completions[0].rewards == {"alarmed": 1, "Judge": 2, "remote": 3, "lambda": 4, "lambda_2": 1}


@pytest.mark.parametrize("called", [lambda action: action(), in_a_notebook])
def test_async_functions_run_side_by_side(called):
    meeting = asyncio.Barrier(1 + 12)

    async def whole(completions, **_):
        await asyncio.wait_for(meeting.wait(), 5)
        return [1] * 12

    async def single(**_):
        await meeting.wait()
        return 2

    trainer = tiny.trainer(reward_funcs=[whole, per_completion(single, 12, 5)])
    for _ in range(2):
        assert called(lambda: trainer.score(trainer.sample())) == [3] * 12


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([1] * 11, "11 scores for 12"),
        (1.0, "a float"),
        ([math.inf] * 12, "inf"),
        (["1"] * 12, "'1'"),
        ([[1] * 30] * 12, "30 values"),
    ],
)
def test_a_wrong_result_names_the_function(returned, message):
    def judge(**_):
        return returned

    trainer = tiny.trainer(reward_funcs=judge)
    with pytest.raises(RewardError, match=f"judge.*{message}"):
        trainer.score(trainer.sample())


def test_a_function_that_raises_or_lacks_a_column_is_named():
    trainer = tiny.trainer(reward_funcs=lambda **_: 1 / 0)
    with pytest.raises(RewardError, match=r"lambda raised ZeroDivisionError.*test_scorer.py, line"):
        trainer.score(trainer.sample())
    trainer = tiny.trainer(reward_funcs=lambda completions, solution: [])
    with pytest.raises(UsageError, match="needs solution"):
        trainer.score(trainer.sample())


def test_missing_rewards(said):
    trainer = tiny.trainer(reward_funcs=fixed(1, 0, None, 1, 0, math.nan), num_generations=3, prompts_per_step=2)
    assert experience(trainer).advantages[:, 0].tolist() == pytest.approx([0.707, -0.707, 0] * 2, abs=1e-3)
    for kind in ("grpo", "rloo", "ppo"):
        said.clear()
        trainer = tiny.trainer(kind, reward_funcs=fixed(*[None] * 12))
        assert trainer.update(trainer.sample())["grad_norm"] == 0
        assert "was None" in said.text


@pytest.mark.parametrize("budget", [1, 1000])
def test_weights_and_entropy_for_any_split(budget):
    model = tiny.model(vocab_size=4)
    torch.nn.init.zeros_(model.lm_head.weight)
    given = {"reward_funcs": [fixed(*[1] * 12)] * 2, "train_dataset": [{"input_ids": [1, 2]}], "model": model}
    trainer = tiny.trainer(reward_weights=[2, 0.5], max_tokens_per_microbatch=budget, **given)
    rollouts = trainer.sample()
    metrics = trainer.update(rollouts, trainer.score(rollouts))
    assert (metrics["reward"], metrics["entropy"]) == pytest.approx((2.5, 1.3863), abs=1e-4)


def test_normalize_then_sum():
    options = {"multi_objective_aggregation": "normalize_then_sum", "num_generations": 2, "prompts_per_step": 2}
    trainer = tiny.trainer(reward_funcs=[fixed(100, 0, 100, 0), fixed(0, 1, 1, 0)], **options)
    # in units of 0.707 the sums are 0, 0, 2 and -2, whose spread is 1.633
    assert experience(trainer).advantages[:, 0].tolist() == pytest.approx([0, 0, 1.2247, -1.2247], abs=1e-3)


@pytest.mark.parametrize(
    ("options", "unfinished"),
    [({"non_eos_penalty": True, "penalty_reward_value": -3}, -3), ({"missing_eos_penalty": 0.5}, 1.5)],
)
def test_penalties_for_not_finishing(options, unfinished):
    trainer = tiny.trainer(reward_funcs=fixed(*[2] * 12), **options)
    rollouts = trainer.sample()
    assert trainer.score(rollouts) == [2 if row.finished else unfinished for row in rollouts.completions]
    assert len(set(trainer.score(rollouts))) == 2


def two_rows(prompts, trainer):
    return {"prompt_ids": [[4]] * 2, "completion_ids": [[5, 6, 7], [5, 0]], "logprobs": None}


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        # reward to go is [3, 2, 2] and [5, 1, 1]; the second row's last entry lies past its end
        ("grpo", {"scale_rewards": "none"}, [[-1, 0.5, 0.5], [1, -0.5, 0]]),
        ("rloo", {"beta": 0}, [[-2, 1, 1], [2, -1, 0]]),
    ],
)
def test_group_methods_compare_reward_to_go(kind, options, expected):
    rewards = [fixed([1, 0, 2], [4, 0]), fixed(0, 1)]
    trainer = tiny.trainer(
        kind, reward_funcs=rewards, rollout_func=two_rows, num_generations=2, prompts_per_step=1, **options
    )
    assert experience(trainer).advantages.tolist() == expected


def test_ppo_gives_each_token_its_own_reward():
    rewards = [fixed([1, 0, 2], [4, 0]), fixed(0, 1)]
    trainer = tiny.trainer(
        "ppo", reward_funcs=rewards, rollout_func=two_rows, num_generations=2, prompts_per_step=1, beta=0, lam=0.5
    )
    assert experience(trainer).returns.tolist() == [[1.5, 1, 2], [4.5, 1, 0]]


@pytest.mark.parametrize("pad", [None, 0])
@pytest.mark.parametrize("chat", [False, True])
def test_a_reward_model_scores_the_text_with_its_own_tokenizer(tmp_path, chat, pad):
    words, judge = (
        tiny.tokenizer(" gfedcbaxyz", bos=True),
        tiny.classifier(vocab_size=15, pad_token_id=pad, attention_dropout=0.5),
    )
    words.chat_template = "{% for m in messages %}x{{ m.content }}<eos>{% endfor %}"
    trainer = tiny.trainer(reward_funcs=tiny.saved(tmp_path / "judge", judge, words), as_chat=chat)
    rollouts = trainer.sample()
    for prompt, row, score in zip(rollouts.prompts, rollouts.completions, trainer.score(rollouts), strict=True):
        text = f"x{prompt.content[0]['content']}<eos>x{row.text}<eos>" if chat else f"<bos>{prompt.content}{row.text}"
        alone = judge(torch.tensor([words.encode(text, add_special_tokens=False)])).logits.item()
        assert row.rewards == {"judge": score} and score == pytest.approx(alone, abs=1e-5)


def test_a_reward_model_keeps_the_end_of_a_text_that_is_too_long(said):
    judge = tiny.classifier("gpt2", max_position_embeddings=6).train()
    trainer = tiny.trainer(reward_funcs=None, reward_model=judge, reward_processing_classes=tiny.tokenizer(bos=True))
    rollouts = trainer.sample(["beef cafe"])
    ids = tiny.tokenizer().encode("beef cafe" + rollouts.completions[0].text)
    assert trainer.score(rollouts)[0] == pytest.approx(
        judge.eval()(torch.tensor([[1, *ids[-5:]]])).logits.item(), abs=1e-5
    )
    assert "without their start" in said.text


def test_ppo_scores_the_sampled_ids_and_does_not_train_its_reward_model():
    judge = tiny.classifier()
    before = tiny.weights(judge)
    trainer = tiny.trainer("ppo", reward_funcs=None, reward_model=judge, value_model=judge)
    rollouts = trainer.sample()
    expected = [
        judge(torch.tensor([p.ids + c.ids])).logits.item()
        for p, c in zip(rollouts.prompts, rollouts.completions, strict=True)
    ]
    assert trainer.score(rollouts) == pytest.approx(expected, abs=1e-5)
    trainer.update(rollouts)
    torch.testing.assert_close(tiny.weights(judge), before, atol=0, rtol=0)


def test_an_untrained_head_warns_and_two_labels_are_refused(tmp_path, said):
    tiny.trainer(reward_model=tiny.saved(tmp_path))
    assert "NO TRAINED HEAD" in said.text
    with pytest.raises(UsageError, match="LABEL_0, LABEL_1"):
        tiny.trainer(reward_model=tiny.classifier(num_labels=2))
