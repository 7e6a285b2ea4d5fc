"""What user code is handed is its own, under whatever name."""

import copy
import functools
import hashlib
import threading

import datasets
import pytest
import torch

from covey import UsageError
from covey.rewards import per_completion
from tests import tiny
from tests.data.tiny import Stream
from tests.rollout.test_turns import FourTurns, answer_to, tool_trainer, turn_trainer


def chat_rows():
    return [{"prompt": [{"role": "user", "content": text}], "task": {"tests": ["x"]}} for text in ("ab", "d")]


def recording(seen):
    def reward(**given):
        seen.update(given)
        return [0.0] * len(given["completions"])

    return reward


def scored(trainer):
    return trainer.score(trainer.sample())


@pytest.mark.parametrize("kind", [list, Stream, datasets.Dataset.from_list])
def test_a_reward_that_edits_changes_nothing_for_siblings_functions_or_epochs(kind, tmp_path):
    rows, seen = chat_rows(), []

    def vandal(prompts, completions, task):
        for prompt, completion, one in zip(prompts, completions, task, strict=True):
            seen.append((len(prompt), len(completion), list(one["tests"])))
            prompt += completion
            completion.clear()
            one["tests"].append("y")
        return [0.0] * len(task)

    tiny.trainer("grpo", tmp_path, reward_funcs=[vandal, vandal], train_dataset=kind(rows)).train()
    assert seen == [(1, 1, ["x"])] * 48 and rows == chat_rows()


def test_a_loop_by_hand_may_edit_what_it_sampled():
    rows = [row | {"seen": {1}} for row in chat_rows()]
    trainer = tiny.trainer(train_dataset=rows)
    for rollouts in (trainer.sample(), trainer.sample(rows * 2)):
        for group in rollouts.groups:
            assert group.prompt.columns == {"task": {"tests": ["x"]}, "seen": {1}}
            group.prompt.columns["task"]["tests"].clear()
            group.prompt.columns["seen"].clear()
    assert rows == [row | {"seen": {1}} for row in chat_rows()]


def test_a_stream_may_fill_one_row_again_and_again():
    class Reusing:
        def __iter__(self):
            row = {"letters": []}
            for text in ("a", "b", "c"):
                row["prompt"] = text
                row["letters"][:] = text
                yield row

    prompts = tiny.trainer(train_dataset=Reusing()).sample().prompts
    assert {(prompt.content, *prompt.columns["letters"]) for prompt in prompts} == {("a", "a"), ("b", "b"), ("c", "c")}


def test_an_environment_owns_its_row_and_may_reuse_its_reply():
    class Popping(FourTurns):
        def reset(self, prompt, task):
            assert (len(prompt), task["tests"].pop()) == (1, "x")
            prompt.clear()
            self.reply = [{"role": "user", "content": ""}]

        def step(self, text):
            self.reply[0]["content"] += "d"
            return self.reply, 0.0, len(self.reply[0]["content"]) == 3

    rows = turn_trainer(environment=Popping, train_dataset=chat_rows()).sample().completions
    replies = {tuple(turn["content"] for turn in row.messages[1::2]) for row in rows if row.finished}
    assert replies == {("d", "dd")}


def test_a_tool_owns_its_arguments_whatever_their_names():
    def total(function: list[int], args: int, offered: int) -> int:
        """Adds.

        Args:
            function: Some.
            args: More.
            offered: Yet more.
        """
        return function.pop() + args + offered

    call = '{"name": "total", "arguments": {"function": [1], "args": 2, "offered": 4}}'
    reply, row = answer_to(tool_trainer(tools=[total]), f"<tool_call>{call}</tool_call><eos>")
    assert "<user>7<eos>" in reply
    assert row.turns[0].message["tool_calls"][0]["function"]["arguments"]["function"] == [1]


def test_what_a_rollout_func_returned_is_kept_as_it_was():
    buffer = {"calls": 0}

    def rollout(prompts, trainer):
        buffer["calls"] += 1
        return {"prompt_ids": [[4]] * 12, "completion_ids": [[5]] * 12, "logprobs": None, "info": buffer}

    trainer = tiny.trainer(rollout_func=rollout)
    first, _ = trainer.sample(), trainer.sample()
    first.completions[0].columns["info"].clear()
    assert [row.columns["info"] for row in first.completions[1:]] == [{"calls": 1}] * 11


def test_what_was_logged_is_kept_as_it_was():
    def reward(completions, log_extra):
        tally = []
        log_extra("tally", [tally] * 12)
        log_extra("score", torch.ones(12, requires_grad=True) * 2)
        tally.append(threading.Lock())
        return [0.0] * 12

    trainer = tiny.trainer(reward_funcs=reward)
    trainer.score(rollouts := trainer.sample())
    assert [row.extra for row in rollouts.completions] == [{"tally": [], "score": 2.0}] * 12


ORDINARY = ["function", "self", "args", "kwargs", "offered", "name", "two words", "class", "", "raw_prompts"]


def test_a_column_of_any_name_reaches_a_function(said):
    seen = {}
    row = {"prompt": "ab", 7: "seven", "image": {"name": "debian", "layers": ["base"]}} | {x: x for x in ORDINARY}
    scored(tiny.trainer(reward_funcs=recording(seen), train_dataset=[row]))
    assert all(seen[str(name)] == [value] * 12 for name, value in row.items() if name != "prompt")
    assert not said.text


def test_a_column_is_not_mistaken_for_star_args():
    def reward(completions, *args):
        return [len(args)] * 12

    assert scored(tiny.trainer(reward_funcs=reward, train_dataset=[{"prompt": "a", "args": 1}])) == [0] * 12


def test_per_completion_passes_on_such_columns():
    reward = per_completion(lambda function, self, args: function + self + args)
    row = {"prompt": "a", "function": 1, "self": 2, "args": 4}
    assert scored(tiny.trainer(reward_funcs=reward, train_dataset=[row])) == [7] * 12


@pytest.mark.parametrize("name", ["prompts", "completions", "completion_ids", "trainer_state", "log_extra"])
def test_a_name_that_is_in_use_gets_an_underscore_and_one_warning(name, said):
    seen = {}
    trainer = tiny.trainer(reward_funcs=recording(seen), train_dataset=[{"prompt": "ab", name: 1, f"{name}_": 2}])
    scored(trainer)
    scored(trainer)
    assert (seen[f"{name}__"], seen[f"{name}_"]) == ([1] * 12, [2] * 12) and seen[name] != [1] * 12
    assert len(said.messages) == 1 and f"passed as {name}__" in said.text


def test_a_prompt_column_named_prompts_is_no_collision(said):
    seen = {}
    scored(tiny.trainer(reward_funcs=recording(seen), train_dataset=[{"prompts": "ab"}], prompt_column="prompts"))
    assert seen["prompts"] == ["ab"] * 12 and not said.text


class Judge:
    def __call__(self, **given):
        return given["self_"]

    def method(self, self_):
        return self_

    def free(self, /, **given):
        return given["self"]


class ModuleJudge(torch.nn.Module):
    def forward(self, self_, completions):
        return self_


@pytest.mark.parametrize(
    "reward", [Judge(), Judge().method, Judge().free, ModuleJudge(), functools.partial(Judge.__call__, Judge())]
)
def test_a_column_named_self_reaches_a_method(reward):
    assert scored(tiny.trainer(reward_funcs=reward, train_dataset=[{"prompt": "ab", "self": 3}])) == [3] * 12


def test_a_column_of_any_name_reaches_reset():
    seen = []

    class Noting(FourTurns):
        def reset(self, **row):
            seen.append(row)
            super().reset()

    turn_trainer(environment=Noting, train_dataset=[{"prompt": "a", "function": 1, "self": 2, 3: 3}]).sample()
    assert seen == [{"prompt": "a", "function": 1, "self_": 2, "3": 3}] * 12


def test_an_array_in_the_image_column_is_a_picture_and_no_ordinary_column():
    with pytest.raises(UsageError, match="text only"):
        tiny.trainer(train_dataset=[{"prompt": "a", "image": torch.zeros(2, 2)}])


def chat_with(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "user", "content": "So?"}]


CHATS = [chat_with(city="Oslo", near=[{"x": 1}]), chat_with(page=0, near=[{"y": 2}])]


def sampled_chats(dataset):
    """What the template and the user's code see, and the dataset's fingerprint."""
    words = tiny.text_tokenizer()
    words.chat_template = "{{ messages[0].tool_calls[0].function.arguments | dictsort }}"
    model = tiny.model(vocab_size=len(words))
    trainer = tiny.trainer(model=model, processing_class=words, train_dataset=dataset, shuffle_dataset=False)
    prompts = [group.prompt for group in trainer.sample().groups[:2]]
    return [(words.decode(prompt.ids), prompt.content) for prompt in prompts], trainer._run.prompts.fingerprint


@pytest.mark.parametrize("kind", ["dataset", "stream", "parquet"])
def test_nulls_that_arrow_added_are_seen_by_nobody(kind, tmp_path):
    dataset = datasets.Dataset.from_dict({"prompt": CHATS})
    dataset.to_parquet(tmp_path / "chats.parquet")
    given = {"dataset": dataset, "stream": dataset.to_iterable_dataset(), "parquet": tmp_path / "chats.parquet"}
    seen, fingerprint = sampled_chats(given[kind])
    assert seen == sampled_chats([{"prompt": chat} for chat in CHATS])[0]

    # A stored run knows its prompts by this digest, in which the nested nulls count.
    stored = [[{k: v for k, v in m.items() if v is not None} for m in chat] for chat in dataset["prompt"]]
    text = "".join(map(ascii, stored[: 1 if kind == "stream" else 2]))
    assert "None" in text and fingerprint == hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("as_json", [False, True])
def test_a_none_that_the_user_wrote_stays(as_json):
    rows = [{"prompt": chat_with(city=None)}, {"prompt": chat_with(page=0)}]
    features = datasets.Features({"prompt": datasets.List(datasets.Json())})
    given = datasets.Dataset.from_list(copy.deepcopy(rows), features=features) if as_json else rows
    assert sampled_chats(given)[0][0] == ("[('city', None)]", chat_with(city=None))
