"""The update takes the linear layers' outputs from sampling, and is the same for it."""

import contextlib
import copy
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from torch import nn

from covey.cpu import blocks
from covey.cpu.linear import few_rows_linear
from covey.models import kept
from covey.models.forest import Forest, Reading
from tests import families, plain, tiny

pytestmark = pytest.mark.skipif(not blocks.are_built(), reason="no compiler")

PROMPTS = ["ab", "cabbage " * 3, "cabbage " * 3 + "beef"]


@pytest.fixture
def offered(monkeypatch):
    """For each kept output that a layer was offered: its tokens, and whether it was taken."""
    seen, check = [], kept._is_output

    def spy(out, *rest):
        seen.append((len(out), check(out, *rest)))
        return seen[-1][1]

    monkeypatch.setattr(kept, "_is_output", spy)
    return seen


def long_trainer(**options):
    """Its rows decode for long enough to have a tape, and end at different times."""
    return tiny.sgd_trainer(**{"max_completion_length": 24} | options)


def assert_updates_exactly(trainer, rollouts):
    start = copy.deepcopy(trainer.model)
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    trainer.update(rollouts)
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, advantages))


def tokens_of(rollouts):
    return plain.distinct_prefixes([prompt + completion[:-1] for prompt, completion, _ in plain.pairs(rollouts)])


def lora(**options):
    return LoraConfig(init_lora_weights=False, r=2, **options)


@pytest.mark.parametrize(
    ("kind", "adapter", "layers"),
    [
        ("llama", None, 14),
        ("gpt2", None, 8),
        ("qwen2", lora(target_modules="all-linear", use_rslora=True), 14),
        ("gpt2", lora(fan_in_fan_out=True), 8),
        ("mixtral", None, 8),
    ],
)
def test_every_linear_layer_takes_every_token(kind, adapter, layers, offered):
    trainer = long_trainer(model=tiny.model(kind), peft_config=adapter)
    rollouts = trainer.sample(PROMPTS)
    assert_updates_exactly(trainer, rollouts)
    assert offered == [(tokens_of(rollouts), True)] * layers


def test_a_hybrid_takes_all_but_its_mixers(offered):
    trainer = long_trainer(model=families.model("qwen3_5"))
    assert_updates_exactly(trainer, trainer.sample(PROMPTS))
    assert offered and all(is_taken for _, is_taken in offered)


def test_the_forward_products_are_spared():
    flops = []
    for is_kept in (True, False):
        trainer = long_trainer()
        rollouts = trainer.sample(PROMPTS)
        if not is_kept:
            trainer._run.engine.network.kept.clear()
        with torch.profiler.profile(with_flops=True) as profile, torch.backends.mkldnn.flags(enabled=False):
            trainer.update(rollouts)
        flops.append(sum(event.flops for event in profile.events() if event.name == "aten::mm"))
    weights = [part.weight.numel() for part in trainer.model.model.layers.modules() if isinstance(part, nn.Linear)]
    one_pass = 2 * sum(weights) * tokens_of(rollouts)
    assert flops[1] - flops[0] == pytest.approx(one_pass, rel=0.01)


def ppo_trainer(family="llama", **options):
    return long_trainer(kind="ppo", model=tiny.model(family), value_model=tiny.classifier(family), **options)


def all_weights(trainer):
    return tiny.weights(trainer._run.engine.network)


@pytest.mark.parametrize(("family", "layers"), [("llama", 14), ("gpt2", 8), ("gpt_neox", 8)])
@pytest.mark.parametrize("options", [{}, {"max_tokens_per_microbatch": 90}], ids=["one pass", "several"])
def test_the_critics_first_epoch_takes_its_products_from_the_old_values(family, layers, options, offered, monkeypatch):
    def offers_and_weights():
        offered.clear()
        (trainer := ppo_trainer(family, max_steps=1, **options)).train()
        assert all(is_taken for _, is_taken in offered)
        return len(offered), all_weights(trainer)

    offers, weights = offers_and_weights()
    monkeypatch.setattr(kept.KeptOutputs, "noting", lambda *_: contextlib.nullcontext())
    of_policy, computed = offers_and_weights()
    passes, rest = divmod(offers - of_policy, layers)
    assert not rest and (passes > 1 if options else passes == 1)
    torch.testing.assert_close(weights, computed, atol=0, rtol=0)
    monkeypatch.setattr("covey.run.sampling.tokens_to_keep", lambda *_: 0)
    torch.testing.assert_close(weights, offers_and_weights()[1], atol=1e-5, rtol=0)


def test_a_larger_critic_keeps_no_more_bytes_than_the_policy(monkeypatch):
    def reusing(store, *given):
        of_critic = sum(out.nbytes for outputs in store._critics_outputs.values() for out in outputs)
        shares.append(of_critic / sum(outputs.nbytes for outputs in store._outputs.values()))
        return own(store, *given)

    shares, own = [], kept.KeptOutputs.reusing
    monkeypatch.setattr(kept.KeptOutputs, "reusing", reusing)
    critic = tiny.classifier(num_hidden_layers=4)
    long_trainer(kind="ppo", value_model=critic, max_steps=1, num_ppo_epochs=1, max_tokens_per_microbatch=90).train()
    assert len(shares) == 1 and 0 < shares[0] <= 1


def test_a_critic_that_was_changed_since_is_computed_again(offered, monkeypatch):
    def trained():
        def edit():
            scaled(trainer._run.engine.network.critic.model.model.layers[0].mlp.up_proj)

        trainer = ppo_trainer(max_steps=1)
        step = trainer._run.learner.step
        object.__setattr__(trainer._run.learner, "step", lambda minibatch: edit() or step(minibatch))
        trainer.train()
        return all_weights(trainer)

    weights = trained()
    assert not all(is_taken for _, is_taken in offered)
    monkeypatch.setattr("covey.run.sampling.tokens_to_keep", lambda *_: 0)
    torch.testing.assert_close(weights, trained(), atol=1e-5, rtol=0)


def scaled(module):
    module.weight.data *= 1.01


@pytest.mark.parametrize(
    ("adapter", "edit"),
    [
        (None, lambda model: scaled(model.model.layers[0].mlp.up_proj)),
        (None, lambda model: scaled(model.model.layers[1].input_layernorm)),
        (None, lambda model: model.model.embed_tokens.weight.data[5].neg_()),
        (None, lambda model: model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out / 2)),
        (None, lambda model: model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: out.mul_(2))),
        (lora(), lambda model: scaled(model.base_model.model.model.layers[0].self_attn.v_proj.lora_B.default)),
    ],
)
def test_a_change_to_the_model_after_sampling_is_honoured(adapter, edit, offered):
    trainer = long_trainer(peft_config=adapter)
    rollouts = trainer.sample(PROMPTS)
    edit(trainer.model)
    assert_updates_exactly(trainer, rollouts)
    assert not all(is_taken for _, is_taken in offered)


def test_a_change_to_any_one_output_of_a_wide_layer_is_noticed():
    x, matrix = torch.ones(1, 4), torch.ones(3000, 4)
    out = x @ matrix.T
    assert kept._is_output(out, x, matrix, None) and not kept._is_output(1e20 * out, x, matrix, None)
    assert not any(kept._is_output(out + change, x, matrix, None) for change in torch.eye(3000).div(10))


def test_a_layer_that_runs_twice_in_a_pass_is_computed():
    model = tiny.model()
    model.model.layers[1].mlp = model.model.layers[0].mlp
    trainer = long_trainer(model=model, max_tokens_per_microbatch=70)
    assert_updates_exactly(trainer, trainer.sample(PROMPTS))


def test_the_first_micro_batches_take_them_if_there_is_no_room_for_all(offered):
    trainer = long_trainer(max_tokens_per_microbatch=50)
    rollouts = trainer.sample(PROMPTS)
    assert 100 < tokens_of(rollouts) < 200
    assert_updates_exactly(trainer, rollouts)
    assert all(is_taken for _, is_taken in offered) and 0 < sum(tokens for tokens, _ in offered) / 14 <= 100


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens_per_microbatch": 20},
        {"max_tokens_per_microbatch": 42},  # it tries, and gives up
        {"gradient_checkpointing": True},
        {"bf16": True},
        {"disable_dropout": False, "model": "gpt2"},
    ],
)
def test_nothing_is_kept_for_a_large_rollout_or_an_update_that_could_not_use_it(options):
    trainer = long_trainer(**options | {"model": tiny.model(options.get("model", "llama"))})
    trainer.sample(PROMPTS)
    assert not trainer._run.engine.network.kept._outputs


def test_they_serve_one_step_and_no_evaluation(offered):
    trainer = long_trainer(num_iterations=2, eval_dataset=tiny.rows())
    store = trainer._run.engine.network.kept
    rollouts = trainer.sample(PROMPTS)
    held = [weakref.ref(outputs) for outputs in store._outputs.values()]
    trainer.evaluate()
    gc.disable()
    try:
        trainer.update(rollouts)
    finally:
        gc.enable()
    assert offered == [(tokens_of(rollouts), True)] * 14
    assert len(held) == 14 and not any(outputs() is not None for outputs in held)
    trainer.evaluate()
    assert not store._outputs


def by_the_trainer(prompts, trainer):
    rollouts = trainer.sample(prompts[::4])
    prompt_ids, completion_ids, _ = zip(*plain.pairs(rollouts), strict=True)
    return {"prompt_ids": list(prompt_ids), "completion_ids": list(completion_ids), "logprobs": None}


@pytest.mark.parametrize("options", [{}, {"dynamic_sampling": True}, {"rollout_func": by_the_trainer}, {"kind": "ppo"}])
def test_an_update_that_failed_is_made_again_to_the_bit(options):
    failures, scored = [], []

    def fail(**_):
        if failures:
            raise failures.pop()

    def reward(**given):
        scored.append(None)
        return tiny.count_a(**given)

    def new_trainer():
        make = ppo_trainer if "kind" in options else functools.partial(long_trainer, **options)
        return make(reward_funcs=reward, callbacks=[tiny.on("on_pre_optimizer_step", fail)])

    whole, broken = new_trainer(), new_trainer()
    whole.train()
    calls = len(scored)
    failures.append(KeyError())
    with pytest.raises(KeyError):
        broken.train()
    broken.train()
    torch.testing.assert_close(all_weights(broken), all_weights(whole), atol=0, rtol=0)
    assert len(scored) == 2 * calls


def test_a_failed_update_on_another_trainers_rollouts_is_taken_up():
    failures = [KeyError()]

    def fail(**_):
        if failures:
            raise failures.pop()

    trainer = long_trainer(callbacks=[tiny.on("on_pre_optimizer_step", fail)], max_steps=1)
    start, rollouts = copy.deepcopy(trainer.model), long_trainer().sample(PROMPTS)
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    with pytest.raises(KeyError):
        trainer.update(rollouts)
    trainer.train()
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, advantages))


def test_a_reward_that_fails_leaves_none_behind():
    trainer = long_trainer(reward_funcs=lambda completions: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):
        trainer.train()
    assert not trainer._run.engine.network.kept._outputs


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=20),
    st.integers(1, 80),
    st.sampled_from([3, 8]),  # the kernel for few rows takes only the second
)
def test_the_tokens_that_sort_first_are_kept_with_their_own_outputs(sequences, room, width):
    def as_number(ids):
        return float(int("".join(str(token + 1) for token in ids), 4))

    store, layer = kept.KeptOutputs(), nn.Linear(1, 1)
    with store.filling(room):
        forward = few_rows_linear(torch.eye(width), None, functools.partial(store.copies_for, layer, width))
        for length in range(1, 10):  # as in decoding
            live = [ids[:length] for ids in sequences if len(ids) >= length]
            if not live:
                break
            store.before_pass(len(live), live, np.arange(len(live))[:, None])
            forward(torch.tensor([as_number(ids) for ids in live]).view(1, -1, 1).expand(1, -1, width))
    prefixes = sorted({tuple(ids[:length]) for ids in sequences for length in range(1, len(ids) + 1)})
    expected = prefixes[:room] if sum(map(len, sequences)) < 2 * room else []
    found = {prefix: float(store._outputs[layer][row].unique()) for prefix, row in store._row_of.items()}
    assert found == {prefix: as_number(prefix) for prefix in expected}

    served = list(store._rows_by_pass([[Reading(tuple(ids), []) for ids in sequences]]))
    assert [len(rows) for rows in served] == [len(Forest(list(map(tuple, sequences))))] * (expected == prefixes)
