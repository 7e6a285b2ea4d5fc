"""A resume says what differs from the run that it goes on with, and refuses what it could not take up exactly."""

import functools
import json
import shutil

import datasets
import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState

from covey import UsageError
from covey.report.folder import read_run
from covey.report.labels import bands
from tests import tiny
from tests.run.test_resume import StopAt, assert_identical


def run(folder, resume=None, kind="grpo", **options):
    usual = {"save_strategy": "steps", "max_steps": 2 if resume else 1}
    trainer = tiny.sgd_trainer(kind, folder, **usual | options)
    trainer.train(resume)
    return trainer


def with_answers(letters):
    return [{"prompt": prompt, "answer": {"is": letter}} for prompt, letter in zip(tiny.PROMPTS, letters, strict=True)]


def counting(token, completion_ids):
    return [ids.count(token) for ids in completion_ids]


def templated(start):
    words = tiny.tokenizer()
    words.chat_template = start + tiny.TEMPLATE
    return words


def with_optimizer(kind, rate):
    model = tiny.model()
    return {"model": model, "optimizers": (kind(model.parameters(), lr=rate), None), "learning_rate": 1e-6}


def canned(token):
    return lambda prompts, trainer: {"prompt_ids": [[4]] * 12, "completion_ids": [[token]] * 12, "logprobs": None}


# What is named: the options of a run, for either of two values.
SAID = {
    "column answer": lambda other: {"train_dataset": with_answers("gfedcba" if other else "abcdefg")},
    "eval_dataset": lambda other: {"eval_dataset": tiny.rows(["a", "b" if other else "c"])},
    "chat template": lambda other: {"processing_class": templated("a" * other), "as_chat": True},
    "tokenizer was": lambda other: {"processing_class": tiny.tokenizer("gfedcba " if other else "abcdefg ")},
    "reward counting": lambda other: {"reward_funcs": functools.partial(counting, 4 + other)},
    "reward reward_model": lambda other: {"reward_funcs": tiny.classifier(seed=1 + other)},
    "objective": lambda other: {"objective": (lambda logprobs: logprobs) if other else (lambda logprobs: -logprobs)},
    "rollout_func": lambda other: {"rollout_func": canned(4 + other)},
    "the model's rms_norm_eps": lambda other: {"model": tiny.model(rms_norm_eps=0.1 + other)},
    "the model's precision": lambda other: {"bf16": other},
    "temperature was 1.0 and is 2.0": lambda other: {"temperature": 1.0 + other},
    "SGD, learning rate 0.2": lambda other: with_optimizer(torch.optim.SGD, 0.2 if other else 0.1),
}


@pytest.mark.parametrize("named", SAID)
def test_a_difference_is_named_and_only_a_difference(named, tmp_path, said):
    run(tmp_path / "a", **SAID[named](False))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    run(tmp_path / "a", True, **SAID[named](False))
    assert "differs" not in said.text
    run(tmp_path / "b", True, **SAID[named](True))
    (warning,) = [message for message in said.messages if "differs" in message]
    assert named in warning
    assert [change["step"] for change in json.loads((tmp_path / "b/run.json").read_text())["changes"]] == [1]
    assert len(bands([read_run(tmp_path / "a"), read_run(tmp_path / "b")])) == 2


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ({}, {"optim": "adamw_torch"}, "optim was"),
        ({}, {"shuffle_dataset": False}, "shuffle_dataset"),
        ({}, {"beta": 0.1}, "beta has gone to or from 0"),
        ({"num_iterations": 2}, {"num_iterations": 2, "temperature": 0.5}, "inside a rollout, temperature"),
        ({}, with_optimizer(torch.optim.Adam, 0.05), "optimizer was SGD and is Adam"),
        ({"save_only_model": True}, {}, "save_only_model"),
    ],
)
def test_what_could_not_be_exact_is_refused(first, second, named, tmp_path):
    run(tmp_path, **first)
    with pytest.raises(UsageError, match=named):
        run(tmp_path, True, **second)


def stream(prompts):
    return datasets.Dataset.from_list(tiny.rows(prompts)).to_iterable_dataset()


def test_a_stream_that_has_changed_after_its_first_row_is_refused(tmp_path):
    run(tmp_path, train_dataset=stream("abcdef"), shuffle_dataset=False)
    with pytest.raises(UsageError, match="other prompts than it gave"):
        run(tmp_path, True, train_dataset=stream("abgdef"), shuffle_dataset=False)


def test_a_run_goes_on_with_other_prompts_when_told_to(tmp_path):
    run(tmp_path)
    run(tmp_path, True, train_dataset=tiny.rows("gfec"), shuffle_dataset=False, ignore_data_skip=True)
    groups = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_text().splitlines()]
    assert [group["prompt"] for group in groups if group["step"] == 2] == list("gfe")


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_a_new_learning_rate_and_kl_weight_are_those_of_the_next_step(kind, tmp_path):
    start = tiny.weights(run(tmp_path / "first", kind=kind, beta=0.1).model)

    def step(name, **options):
        trainer = run(tmp_path / name, tmp_path / "first/checkpoint-1", kind, **{"beta": 0.1} | options)
        return torch.cat([(now - start[name]).flatten() for name, now in tiny.weights(trainer.model).items()])

    same = step("same")
    torch.testing.assert_close(step("lower", learning_rate=0.005), same / 10, atol=1e-6, rtol=0)
    more, most = (step(f"beta{beta}", beta=beta) - same for beta in (1.1, 2.1))  # the step is linear in beta
    torch.testing.assert_close(most, 2 * more, atol=1e-6, rtol=1e-6)  # some are near 2, and are in fp32
    assert more.abs().max() > 1e-4


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("event", ["on_step_begin", "on_step_end"])
def test_options_that_a_callback_edited_are_edited_in_the_resumed_run(event, passes, tmp_path, said):
    def cool(args, state, **_):
        args.temperature *= 0.8
        args.learning_rate /= 2
        args.max_steps += state.global_step == 1

    def part(name, resume=None, failing=None):
        fail = tiny.on("on_pre_optimizer_step", lambda state, **_: 1 / (state.global_step != failing))
        return run(tmp_path / name, resume, max_steps=5, num_iterations=passes, callbacks=[tiny.on(event, cool), fail])

    with pytest.raises(ZeroDivisionError):
        part("parts", failing=3)
    assert_identical(whole := part("whole"), part("parts", True))
    assert "differs" not in said.text and whole.state.global_step == 6


class Counting(TrainerCallback, ExportableState):
    def __init__(self, stride=1):
        self.stride, self.count = stride, 0

    def on_step_end(self, *_, **__):
        self.count += self.stride

    def state(self):
        return {"args": {"stride": self.stride}, "attributes": {"count": self.count}}


def test_callbacks_get_their_state_back(tmp_path, said):
    run(tmp_path, callbacks=[Counting(1), Counting(10)])
    run(tmp_path, True, callbacks=(both := [Counting(1), Counting(100)]))
    assert [each.count for each in both] == [2, 110] and "had the args {'stride': 10}" in said.text
    both = [Counting(7), Counting(7)]
    run(tmp_path, True, callbacks=both, max_steps=3, restore_callback_states_from_checkpoint=True)
    assert [each.count for each in both] == [3, 210]


def test_a_state_that_is_not_json_costs_a_warning_and_not_the_checkpoint(tmp_path, said):
    run(tmp_path, callbacks=[Counting(1j)])
    assert "The state of Counting is not saved" in said.text and (tmp_path / "checkpoint-1").exists()


@pytest.mark.parametrize("best", [{"metric_for_best_model": "reward"}, {"load_best_model_at_end": True}])
@pytest.mark.parametrize(("slope", "steps"), [(1, 6), (-1, 4)])
def test_early_stopping_lets_a_rising_reward_go_on_and_keeps_count_over_a_resume(best, slope, steps, tmp_path):
    options = {"eval_dataset": tiny.rows("a"), "eval_strategy": "steps", "max_steps": 6} | best
    options["reward_funcs"] = lambda prompts, trainer_state: [slope * trainer_state.global_step] * len(prompts)
    run(tmp_path, callbacks=[EarlyStoppingCallback(3), StopAt(2)], **options)
    assert run(tmp_path, True, callbacks=[EarlyStoppingCallback(3)], **options).state.global_step == steps


def test_seeds_that_also_shuffle_the_rows_are_one_experiment(tmp_path):
    for seed in (1, -1):
        run(tmp_path / str(seed), seed=seed + 1, train_dataset=with_answers("abcdefg")[::seed])
    assert len(bands([read_run(folder) for folder in tmp_path.iterdir()])) == 1
