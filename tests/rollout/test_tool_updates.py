"""A tool call that the model really sampled reaches the update: its result as context, and never as a target."""

import copy

import pytest

from tests import plain, tiny
from tests.rollout import plain_losses

CALL = '<tool_call>{"name": "spell", "arguments": {"times": 2}}</tool_call>'
TEMPLATE = (
    "{% for m in messages %}{{ '<assistant>' if m.role == 'assistant' else '<user>' }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
GROUP = 4


def spell(times: int) -> str:
    """Spells a word.

    Args:
        times: How often.
    """
    return "fed" * times


def tool_trainer(kind, **options):
    """A whole call is one token. The model is fond of it, and of ending its turn."""
    words = tiny.tokenizer()
    words.add_tokens([CALL])
    words.chat_template = TEMPLATE
    model = tiny.model("phi", vocab_size=len(words))
    model.lm_head.bias.data[[tiny.EOS, words.convert_tokens_to_ids(CALL)]] = 3.0
    reference = tiny.nudged(model)
    given = {"model": model, "ref_model": reference, "processing_class": words, "tools": [spell]}
    settings = {"as_chat": True, "max_completion_length": 40, "temperature": 1.0, "beta": 0.1}
    return tiny.sgd_trainer(kind, **given, **settings, **options), copy.deepcopy(reference)


def sample_calls(trainer):
    """Rollouts in which some rows called the tool, whose `written` is checked against the tokens themselves."""
    words, rollouts = trainer.processing_class, trainer.sample()
    call = words.convert_tokens_to_ids(CALL)
    rounds = []
    for row in rollouts.completions:
        written, replies = [], 0
        while len(written) < len(row.ids):
            rest = row.ids[len(written) :]
            turn = rest[: rest.index(tiny.EOS) + 1] if tiny.EOS in rest else rest
            written += [True] * len(turn)
            if len(written) < len(row.ids):
                assert call in turn
                reply = words.encode("<user>fedfed<eos>" * turn.count(call) + "<assistant>")
                assert row.ids[len(written) : len(written) + len(reply)] == reply
                written += [False] * len(reply)
                replies += 1
        assert row.written == written
        rounds.append(replies)
    assert min(rounds) == 0 and max(rounds) >= 2
    return rollouts


def own_logprobs(model, rollouts):
    """Per row, those of the policy's tokens, each given all that came before it."""
    return [plain.logprobs(model, prompt, completion)[own] for prompt, completion, own in plain.pairs(rollouts)]


@pytest.mark.parametrize("budget", [None, 50])
def test_grpo(budget):
    trainer, reference = tool_trainer("grpo", max_tokens_per_microbatch=budget)
    start, rollouts = copy.deepcopy(trainer.model), sample_calls(trainer)
    advantages = plain.grpo_advantages(trainer.score(rollouts), GROUP)
    metrics = trainer.update(rollouts)

    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, advantages, reference, beta=0.1))
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-4
    results = [[m["content"] for m in row.as_messages() if m["role"] == "tool"] for row in rollouts.completions]
    assert {result for row in results for result in row} == {"fedfed"}
    assert metrics["tools/failure_frequency"] == 0


def test_rloo():
    trainer, reference = tool_trainer("rloo")
    start, rollouts = copy.deepcopy(trainer.model), sample_calls(trainer)
    scores = trainer.score(rollouts)
    trainer.update(rollouts)

    expected = copy.deepcopy(start)
    loss = plain_losses.rloo(own_logprobs(expected, rollouts), own_logprobs(reference, rollouts), scores, beta=0.1)
    plain.sgd_step(loss, expected)
    plain.assert_same_update(start, trainer.model, expected)


def test_ppo():
    critic = tiny.classifier(vocab_size=13)
    trainer, reference = tool_trainer("ppo", value_model=critic, **plain_losses.PPO)
    start, first_critic = copy.deepcopy(trainer.model), copy.deepcopy(critic)
    rollouts = sample_calls(trainer)
    scores = trainer.score(rollouts)
    trainer.update(rollouts)

    expected, expected_critic = copy.deepcopy(start), copy.deepcopy(first_critic)
    now, before = own_logprobs(expected, rollouts), own_logprobs(reference, rollouts)
    values = [plain_losses.values_of(expected_critic, prompt, ids)[own] for prompt, ids, own in plain.pairs(rollouts)]
    plain.sgd_step(plain_losses.ppo(now, before, values, scores, beta=0.1), expected, expected_critic)
    plain.assert_same_update(start, trainer.model, expected)
    plain.assert_same_update(first_critic, critic, expected_critic)
