import copy
import itertools
import statistics
import threading

import pytest
import torch

from covey import UsageError
from covey.concurrency import run_all
from covey.rollout.agents import Episode, Rules
from covey.trace import Prompt, Segment
from tests import plain, tiny


class FourTurns:
    def reset(self, **row):
        self.heard = []

    def step(self, text):
        self.heard.append(text)
        return "fe" + "d" * len(self.heard), text.count("a") + len(text) / 10, len(self.heard) == 4


def talker(**options):
    """A model that ends its turns soon."""
    model = tiny.model("phi", **options)
    model.lm_head.bias.data[tiny.EOS] = 1.5
    return model


def turn_trainer(**options):
    return tiny.sgd_trainer(
        **{"model": talker(), "environment": FourTurns, "reward_funcs": None, "max_completion_length": 45} | options
    )


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("rows", [3, 12])
def test_a_multi_turn_update_equals_the_plain_one_and_computes_each_token_once(chat, rows):
    model = talker()
    trainer = turn_trainer(
        model=model,
        ref_model=(ref := tiny.nudged(model)),
        beta=0.1,
        as_chat=chat,
        local_rollout_forward_batch_size=rows,
    )
    start, rollouts = copy.deepcopy(model), trainer.sample()
    prompts = [group.prompt.ids for group in rollouts.groups]
    sequences = [prompt.ids + row.ids[:-1] for prompt, row in zip(rollouts.prompts, rollouts.completions, strict=True)]
    each_row_once = sum(map(len, prompts)) + sum(len(row.ids) - 1 for row in rollouts.completions)
    assert plain.distinct_prefixes(sequences) <= trainer._run.sampler.generator.tokens_computed <= each_row_once
    row = next(row for row in rollouts.completions if row.finished)
    replies = trainer.processing_class.decode([i for i, own in zip(row.ids, row.written, strict=True) if not own])
    assert replies == "".join(f"<user>{x}<eos><assistant>" if chat else x for x in ("fed", "fedd", "feddd"))
    assert [m["role"] for m in row.messages] == (["assistant", "user"] * 3 + ["assistant"] if chat else [])
    metrics = trainer.update(rollouts)
    plain.assert_same_update(
        start, model, plain.grpo(start, rollouts, plain.grpo_advantages(trainer.score(rollouts), 4), ref, beta=0.1)
    )
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-4


def test_the_plain_sampler_plays_the_same_turns():
    options = {"model": tiny.model("mistral"), "max_completion_length": 60}
    fast, slow = (turn_trainer(**options, generation_kwargs=x).sample() for x in (None, {"min_length": 0}))
    assert [(row.ids, row.written, row.finished) for row in fast.completions] == [
        (r.ids, r.written, r.finished) for r in slow.completions
    ]
    assert max(row.counts["turns/mean"] for row in fast.completions) == 4


def test_other_rows_keep_decoding_while_one_waits():
    made, others_done = [], threading.Semaphore(0)

    class Slow(FourTurns):
        def reset(self):
            self.heard, self.waits = [], not made
            made.append(self)

        def step(self, text):
            if self.waits and not self.heard:
                assert others_done.acquire(timeout=20)
            answer = super().step(text)
            if answer[2] and not self.waits:
                others_done.release()
            return answer

    rollouts = turn_trainer(environment=Slow, max_completion_length=80).sample(["a"])
    assert [row.counts["turns/mean"] for row in rollouts.completions] == [4] * 4


def test_limits_on_replies_and_length():
    rows = turn_trainer(max_tool_calling_iterations=1).sample().completions
    assert max(row.counts["turns/mean"] for row in rows) == 2
    rows = turn_trainer(max_completion_length=8).sample().completions
    assert all(len(row.ids) <= 8 and row.written[-1] and not row.finished for row in rows)


def test_resets_text_joins_the_prompt():
    class Opening(FourTurns):
        def reset(self, prompt):
            super().reset()
            return " gag"

    assert turn_trainer(environment=Opening).sample(["ab"]).prompts[0].ids == tiny.tokenizer().encode("ab gag")


def test_an_update_on_siblings_with_prompts_of_their_own_equals_the_plain_one():
    openings = itertools.cycle(["", " gag", " bee"])

    class Opening(FourTurns):
        def reset(self):
            super().reset()
            return next(openings)

    trainer = turn_trainer(environment=Opening)
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample(["ab", "c", "d"])
    assert len({tuple(prompt.ids) for prompt in rollouts.prompts}) > 3
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    trainer.update(rollouts)
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, advantages))


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
@pytest.mark.slow
def test_a_tiny_model_learns_to_repeat_what_the_game_says(kind, tmp_path):
    class Echo:
        """The secret is in no prompt, so only a policy that reads the replies can win."""

        def reset(self, secret):
            self.secret, self.turns = secret, 0

        def step(self, text):
            self.turns += 1
            return self.secret, float(self.turns == 2 and text[:1] == self.secret), self.turns == 2

    rows = [{"prompt": "g", "secret": secret} for secret in "ab"]
    options = {
        "per_device_train_batch_size": 64,
        "num_generations": 16,
        "max_completion_length": 10,
        "temperature": 1.0,
    }
    given = {"model": talker(), "environment": Echo, "reward_funcs": None, "train_dataset": rows}
    trainer = tiny.trainer(kind, tmp_path, max_steps=60, learning_rate=2e-3, beta=0.0, **options, **given)
    trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history]
    assert rewards[0] < 0.2 and statistics.mean(rewards[-3:]) > 0.8


TOOL_TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}"
    "{{ '<assistant>' if m.role == 'assistant' else '<user>' }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
    """
    if b < 0:
        threading.Event().wait(30)
    return a / b


def tool_trainer(words=None, **options):
    words = words or tiny.text_tokenizer()
    words.chat_template = TOOL_TEMPLATE
    return tiny.trainer(
        **{"model": tiny.model(vocab_size=len(words)), "processing_class": words, "tools": [divide], "as_chat": True}
        | options
    )


def answer_to(trainer, turn, prompt=(2,)):
    """(the reply, if any, and the trace) when the policy writes that turn, and after it just stops."""
    words = trainer.processing_class
    script = [words.encode(turn, add_special_tokens=False), [words.eos_token_id]]

    class Scripted:
        async def generate(self, request):
            return Segment(tuple(script.pop(0)), request.context, by_policy=True)

    sampler = trainer._run.sampler
    prompt = Prompt(list(prompt), [{"role": "user", "content": "?"}])
    (trace,) = run_all([sampler.agent(Episode(prompt, (0,), Scripted(), Rules(words, sampler.stop_ids, 1000)))])
    return words.decode(trace.segments[1].ids) if len(trace.segments) > 1 else None, trace


@pytest.mark.parametrize(
    ("call", "result", "failures"),
    [
        ('"divide", "arguments": {"a": 6, "b": 4}', "1.5", 0),
        ('"divide", "arguments": {"a": 6, "b": 0}', "Error: ZeroDivisionError: division by zero", 1),
        ('"divide", "arguments": {"a": 6, "b": -1}', "Error: no answer in 1 s", 1),
        ('"rm", "arguments": {}', "Error: LookupError: there is no tool rm; the tools are divide", 1),
    ],
)
def test_a_tools_result_or_failure_is_the_reply(call, result, failures):
    reply, row = answer_to(tool_trainer(tool_timeout=1), f'so <tool_call>{{"name": {call}}}</tool_call><eos>')
    assert reply == f"\n<user>{result}<eos>\n<assistant>"
    assert (row.counts["tools/call_frequency"], row.counts["tools/failures"]) == (1, failures)


@pytest.mark.parametrize(
    "turn", ["just text", "<tool_call>{oops</tool_call>", "<tool_call>[1]</tool_call>", "<tool_call>"]
)
def test_a_turn_without_a_readable_call_ends_the_completion(turn):
    reply, row = answer_to(tool_trainer(), turn + "<eos>")
    assert reply is None and [turn.message["role"] for turn in row.turns] == ["assistant"]


def test_tools_are_shown_to_the_model_and_logged():
    trainer = tool_trainer()
    rollouts = trainer.sample(["ab"])
    assert trainer.processing_class.decode(rollouts.prompts[0].ids).startswith("divide;<user>ab")
    assert trainer.update(rollouts)["tools/call_frequency"] == 0
    with pytest.raises(UsageError, match="response_template"):
        tiny.trainer(tools=[divide], as_chat=True)


def test_ppo_takes_no_step_on_a_reply():
    def rollout(prompts, trainer):
        return {
            "prompt_ids": [[4]],
            "completion_ids": [[5, 6, 7, 0]],
            "logprobs": None,
            "env_mask": [[1, 0, 0, 1]],
            "bonus": [1.0],
        }

    options = {"num_generations": 1, "prompts_per_step": 1, "lam": 0.5, "beta": 0}
    trainer = tiny.trainer("ppo", rollout_func=rollout, reward_funcs=lambda bonus: bonus, **options)
    (first, *_), _ = tiny.watched_update(trainer, trainer.sample())
    assert torch.equal(first.experience.returns, torch.tensor([[0.5, 0, 0, 1]]))
