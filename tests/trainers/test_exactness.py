"""The update is that of the plain loop."""

import copy
import statistics

import pytest
import torch
from peft import LoraConfig

from covey.config.algorithms import LOSS_TYPES
from covey.models.backbone import Capability
from tests import plain, plain_algorithms, tiny

GAP = "sampling/sampling_logp_difference/max"


def one_rollout(trainer):
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    rewards = trainer.score(rollouts)
    assert len({len(row.ids) for row in rollouts.completions}) > 1
    return start, rollouts, rewards, trainer.update(rollouts)


@pytest.mark.parametrize(("budget", "checkpointing"), [(None, False), (25, True), (1, False)])
@pytest.mark.parametrize("family", [*tiny.FAST, *tiny.PLAIN])
def test_every_family_and_split(family, budget, checkpointing):
    model = tiny.model(family)
    ref = tiny.nudged(model)
    options = {"max_tokens_per_microbatch": budget, "gradient_checkpointing": checkpointing}
    trainer = tiny.sgd_trainer(model=model, ref_model=ref, beta=0.1, temperature=1.3, **options)
    lacks = {"bloom": {Capability.SHARED_PREFIXES, Capability.PAGED_DECODING}, "mamba": {Capability.SHARED_PREFIXES}}
    assert set(trainer._run.engine.network.policy.lacks) == lacks.get(family, set())
    start, rollouts, rewards, metrics = one_rollout(trainer)
    expected = plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4), ref, temperature=1.3, beta=0.1)
    plain.assert_same_update(start, model, expected)
    assert metrics[GAP] < 1e-4


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_several_updates_per_rollout(loss_type, level):
    options = {"loss_type": loss_type, "importance_sampling_level": level, "epsilon": 0.05, "delta": 1.1, "beta": 0.1}
    sizes = {
        "per_device_train_batch_size": 6,
        "steps_per_generation": 2,
        "num_iterations": 2,
        "max_tokens_per_microbatch": 30,
    }
    trainer = tiny.sgd_trainer(**options, **sizes)
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    rewards = trainer.score(rollouts)
    minibatches, metrics = tiny.watched_update(trainer, rollouts)
    updates = [minibatch.rows for minibatch in minibatches]
    assert sorted(updates[0] + updates[1]) == sorted(updates[2] + updates[3]) == list(range(12))
    same = {"loss_type": loss_type, "level": level, "low": 0.05, "delta": 1.1, "beta": 0.1}
    plain.assert_same_update(
        start, trainer.model, plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4), None, updates, 2, **same)
    )
    assert trainer.state.global_step == 4
    assert metrics["clip_ratio/region_mean"] > 0 or loss_type in ("cispo", "sapo", "vespo")


@pytest.mark.parametrize(
    ("family", "adapter", "tiled"),
    [
        ("llama", {"target_modules": "all-linear"}, True),
        ("gpt2", {"fan_in_fan_out": True}, True),
        ("qwen2", {"use_dora": True}, True),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, False),
        ("llama", {"modules_to_save": ["lm_head"]}, False),
    ],
)
def test_adapters(family, adapter, tiled):
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.5, **adapter)
    trainer = tiny.sgd_trainer(model=tiny.model(family), peft_config=config, beta=0.1, gradient_checkpointing=True)
    trainer.model.eval()
    assert set(trainer._run.engine.network.policy.lacks) == (set() if tiled else {Capability.TILED_HEAD})
    start, rollouts, rewards, metrics = one_rollout(trainer)
    plain.assert_same_update(
        start, trainer.model, plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4), beta=0.1)
    )
    assert metrics["kl"] < 1e-9  # the reference is the starting adapter, not the base


def test_rows_with_no_advantage_cost_nothing_and_still_count():
    def sparse(completion_ids, **_):
        return [1.0] * 8 + tiny.count_a(completion_ids[8:])

    trainer = tiny.sgd_trainer(reward_funcs=sparse)
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    fed = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: fed.append(ids[0].numel()))
    trainer.update(rollouts)
    last = rollouts.groups[2]
    assert fed == [plain.distinct_prefixes(last.prompt.ids + row.ids[:-1] for row in last.completions)]
    plain.assert_same_update(
        start, trainer.model, plain.grpo(start, rollouts, plain.grpo_advantages(trainer.score(rollouts), 4))
    )


def test_the_optimizer_steps_when_every_row_is_skipped():
    trainer = tiny.trainer(weight_decay=0.5, learning_rate=0.1)
    before = trainer.model.lm_head.weight.detach().clone()
    assert trainer.update(trainer.sample(), [1.0] * 12)["grad_norm"] == 0
    torch.testing.assert_close(trainer.model.lm_head.weight, before * 0.95)


def test_truncated_rows_are_masked_but_stay_in_the_baseline():
    trainer = tiny.sgd_trainer(mask_truncated_completions=True)
    start, rollouts, rewards, _ = one_rollout(trainer)
    assert {row.finished for row in rollouts.completions} == {True, False}
    for row in rollouts.completions:
        row.written = [row.finished] * len(row.ids)
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4)))


def test_all_rows_masked_is_a_zero_loss_and_a_warning(said):
    trainer = tiny.trainer(mask_truncated_completions=True, beta=0.1, generation_kwargs={"min_new_tokens": 9})
    assert trainer.update(trainer.sample())["loss"] == 0
    assert "was masked" in said.text


def test_rloo():
    model = tiny.model()
    ref = tiny.nudged(model)
    trainer = tiny.sgd_trainer(
        "rloo",
        model=model,
        ref_model=ref,
        beta=0.3,
        num_iterations=2,
        reward_clip_range=(0.2, 1.5),
        learning_rate=0.005,
    )
    start, rollouts, rewards, metrics = one_rollout(trainer)
    clipped = [min(max(reward, 0.2), 1.5) for reward in rewards]
    expected, kl = plain_algorithms.rloo(start, ref, rollouts, clipped, beta=0.3, epochs=2, rate=0.005)
    plain.assert_same_update(start, model, expected)
    assert metrics["objective/kl"] == pytest.approx(statistics.mean(kl), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "separate", "whiten", "estimator"),
    [("llama", False, False, "k1"), ("gpt2", True, True, "k3"), ("bloom", False, True, "k1")],
)
def test_ppo(family, separate, whiten, estimator):
    model, critic = tiny.model(family), tiny.classifier() if separate else None
    ref = tiny.nudged(model)
    options = {
        "whiten_rewards": whiten,
        "kl_estimator": estimator,
        "gamma": 0.9,
        "vf_coef": 0.5,
        "cliprange_value": 0.05,
    }
    trainer = tiny.sgd_trainer(
        "ppo", model=model, ref_model=ref, value_model=critic, num_ppo_epochs=2, max_tokens_per_microbatch=30, **options
    )
    critic = critic or trainer._run.engine.network.value_head
    if not separate:
        torch.nn.init.normal_(critic.weight, std=0.1)
    first_critic = copy.deepcopy(critic)
    start, rollouts, rewards, _ = one_rollout(trainer)
    policy, value = plain_algorithms.ppo(start, first_critic, ref, rollouts, rewards, num_ppo_epochs=2, **options)
    plain.assert_same_update(start, model, policy)
    plain.assert_same_update(first_critic, critic, value)
    assert trainer.state.global_step == 1


def test_the_adaptive_kl_follows_its_formula():
    model = tiny.model()
    trainer = tiny.trainer("ppo", model=model, ref_model=tiny.nudged(model), adap_kl_ctrl=True, target=50.0, horizon=24)
    first, second = (trainer.update(trainer.sample())["objective/kl_coef"] for _ in range(2))
    assert (first, second) == pytest.approx((0.05, 0.05 * (1 - 0.2 * 12 / 24)))


def test_the_reference_syncs_by_its_formula():
    trainer = tiny.sgd_trainer(beta=0.1, sync_ref_model=True, ref_model_sync_steps=2, ref_model_mixup_alpha=0.25)
    start, reference = tiny.weights(trainer.model), trainer._run.reference.network.policy.model
    trainer.update(trainer.sample())
    torch.testing.assert_close(tiny.weights(reference), start, atol=0, rtol=0)
    trainer.update(trainer.sample())
    torch.testing.assert_close(
        tiny.weights(reference), {k: 0.75 * start[k] + 0.25 * p for k, p in tiny.weights(trainer.model).items()}
    )


@pytest.mark.parametrize(("family", "options"), [("gpt2", {"resid_pdrop": 0.5}), ("llama", {"attention_dropout": 0.5})])
def test_dropout_is_off_unless_asked_for_and_the_model_is_left_as_it_was(family, options):
    for disabled in (True, False):
        model = tiny.model(family, **options).train()
        trainer = tiny.trainer(model=model, beta=0.1, disable_dropout=disabled, gradient_checkpointing=True)
        metrics = trainer.update(trainer.sample())
        assert (metrics["kl"] < 1e-9 and metrics[GAP] < 1e-4) == disabled
        assert model.training and model.config._attn_implementation == "eager"
        assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("kind", ["grpo", "rloo", "ppo"])
def test_reward_rises(kind, tmp_path):
    def share(completions, **_):
        return [text.count("a") / 9 for text in completions]

    trainer = tiny.trainer(
        kind, tmp_path, reward_funcs=share, max_steps=25, learning_rate=3e-3, per_device_train_batch_size=32, beta=0.001
    )
    trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history]
    assert rewards[0] < 0.2 and statistics.mean(rewards[-3:]) > 0.7
