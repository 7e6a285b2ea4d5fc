"""Training through the CUDA branches, at their defaults, against the plain loop. conftest.py adds to each check.

A rollout is eight rows of at most nine tokens, which is one small graph's worth: Triton's interpreter is slow.
"""

import copy
import json

import pytest
import torch
import transformers
from peft import LoraConfig

from tests import families, plain, plain_algorithms, plain_distillation, pretend, tiny
from tests.rollout.test_turns import turn_trainer

pytestmark = pytest.mark.gpu

ON_CUDA = {"use_cpu": False, "per_device_train_batch_size": 8}
PROMPTS = ["cabbage beef a bad egg", "ab"]  # longer than a page, and shorter
GAP = "sampling/sampling_logp_difference/mean"
PRECISION = {"bf16": {}, "fp32": {"bf16": False}}  # bf16 is the default
GAP_LIMIT = {"bf16": 0.03, "fp32": 1e-4}
TOLERANCE = {"bf16": 0.1, "fp32": 1e-3}
both_types = pytest.mark.parametrize("precision", PRECISION)


@pytest.fixture(autouse=True)
def graphs_are_replayed(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    yield
    assert replays


def one_step(trainer, precision, prompts=PROMPTS, gap=GAP_LIMIT):
    """The model before the step, the rollouts and their rewards."""
    assert not trainer._run.engine.network.policy.lacks
    assert all(weight.is_cuda for weight in trainer._run.engine.network.parameters())
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample(prompts)
    rewards = trainer.score(rollouts)
    assert trainer.update(rollouts)[GAP] < gap[precision]
    return start, rollouts, rewards


def assert_grpo_step(model, precision, prompts=PROMPTS, gap=GAP_LIMIT, tolerance=TOLERANCE, **options):
    trainer = tiny.sgd_trainer(model=model, **ON_CUDA, **PRECISION[precision], **options)
    trainer.model.eval()
    start, rollouts, rewards = one_step(trainer, precision, prompts, gap)
    advantages = plain.grpo_advantages(rewards, 4)
    expected = plain.grpo(start, rollouts, advantages, options.get("ref_model"), beta=options.get("beta", 0.0))
    plain.assert_same_update(start, trainer.model, expected, tolerance[precision])


@both_types
def test_distillation(precision, tmp_path):
    teacher = tiny.teacher("gemma2")
    options = {"teacher_model": tiny.saved(tmp_path, teacher), "reward_funcs": tiny.count_a, "reward_coef": 0.5}
    trainer = tiny.distiller(num_generations=4, beta=0.5, **options, **ON_CUDA, **PRECISION[precision])
    start, rollouts, rewards = one_step(trainer, precision)
    expected, _ = plain_distillation.step(start, teacher, rollouts, plain.grpo_advantages(rewards, 4), 0.5, beta=0.5)
    plain.assert_same_update(start, trainer.model, expected, TOLERANCE[precision])


@both_types
def test_grpo(precision):
    model = tiny.model("qwen2")
    assert_grpo_step(model, precision, ref_model=tiny.nudged(model), beta=0.1)


@both_types
def test_rloo(precision):
    model = tiny.model("qwen3")
    ref = tiny.nudged(model)
    trainer = tiny.sgd_trainer(
        "rloo", model=model, ref_model=copy.deepcopy(ref), beta=0.3, **ON_CUDA, **PRECISION[precision]
    )
    start, rollouts, rewards = one_step(trainer, precision)
    expected, _ = plain_algorithms.rloo(start, ref, rollouts, rewards, beta=0.3)
    plain.assert_same_update(start, model, expected, TOLERANCE[precision])


@pytest.mark.parametrize(("precision", "has_critic"), [("bf16", False), ("bf16", True), ("fp32", False)])
def test_ppo(precision, has_critic):
    model, critic = tiny.model(), tiny.classifier() if has_critic else None
    ref = tiny.nudged(model)
    options = {"num_ppo_epochs": 1 if precision == "bf16" else 2, "gamma": 0.9, "vf_coef": 0.5, "cliprange_value": 0.2}
    networks = {"model": model, "ref_model": copy.deepcopy(ref), "value_model": critic}
    trainer = tiny.sgd_trainer("ppo", **networks, **options, **ON_CUDA, **PRECISION[precision])
    if not has_critic:
        critic = trainer._run.engine.network.value_head
        torch.nn.init.normal_(critic.weight, std=0.1)
    first_critic = copy.deepcopy(critic)
    start, rollouts, rewards = one_step(trainer, precision)
    policy, value = plain_algorithms.ppo(start, first_critic, ref, rollouts, rewards, **options)
    plain.assert_same_update(start, model, policy, TOLERANCE[precision])
    plain.assert_same_update(first_critic, critic, value, TOLERANCE[precision])


@both_types
def test_lora(precision):
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    assert_grpo_step(tiny.model(), precision, peft_config=adapter, beta=0.1)


def swept(first, *others):
    """The pretend device has time for fp32 with the first kind only."""
    cases = [(kind, precision) for kind in (first, *others) for precision in PRECISION]
    if pretend.is_installed():
        cases = [(kind, precision) for kind, precision in cases if kind == first or precision == "bf16"]
    return pytest.mark.parametrize(("kind", "precision"), cases)


@swept("gemma2", "mistral", "gemma3_text", "granite", "phi3", "phi", "gpt2", "gpt_neox")
def test_other_families(kind, precision):
    assert_grpo_step(tiny.model(kind), precision, max_completion_length=5)


def assert_step_on_long_prompts(kind, precision):
    """These tiny models magnify rounding, in the plain loop too, and fused scans round fp32 to tf32."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    limits = {"gap": {"bf16": 0.05, "fp32": 1e-3}, "tolerance": {"bf16": 0.3, "fp32": 1e-2}}
    assert_grpo_step(families.model(kind), precision, ["cabbage " * 9, "ab"], **limits, max_completion_length=5)


@swept("qwen3_5", "falcon_h1", "lfm3", "gemma4")
def test_hybrids_and_shared_keys(kind, precision):
    assert_step_on_long_prompts(kind, precision)


@swept("mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "llama4")
def test_experts(kind, precision):
    assert_step_on_long_prompts(kind, precision)


def test_turns():
    trainer = turn_trainer(**ON_CUDA, bf16=False, max_completion_length=14)
    start, rollouts, rewards = one_step(trainer, "fp32")
    assert max(row.counts["turns/mean"] for row in rollouts.completions) > 1
    expected = plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4))
    plain.assert_same_update(start, trainer.model, expected, TOLERANCE["fp32"])


RESUMED = {
    "grpo": lambda: {"peft_config": LoraConfig(lora_dropout=0.3), "disable_dropout": False},  # the card's own dice
    "rloo": dict,
    "ppo": lambda: {"num_ppo_epochs": 1},
}


@pytest.mark.parametrize("kind", RESUMED)
def test_a_resumed_step_is_the_one_that_it_would_have_been(kind, tmp_path):
    def trained(name, checkpoint=None):
        options = {
            "model": tiny.model(num_hidden_layers=1),
            "max_completion_length": 5,
            "save_strategy": "steps",
            "save_steps": 1,
        }
        trainer = tiny.trainer(kind, tmp_path / name, **options, **RESUMED[kind](), **ON_CUDA)
        start = tiny.weights(trainer._run.engine.network)
        trainer.train(checkpoint)
        completions = (tmp_path / name / "completions.jsonl").read_text().splitlines()[-2:]
        return start, tiny.weights(trainer._run.engine.network), [json.loads(line) for line in completions]

    start, whole, whole_completions = trained("whole")
    _, resumed, resumed_completions = trained("resumed", str(tmp_path / "whole" / "checkpoint-1"))
    assert resumed_completions == whole_completions
    # A card sums some gradients in no fixed order.
    plain.assert_same_update(start, resumed, whole, 0 if pretend.is_installed() else 0.02)
