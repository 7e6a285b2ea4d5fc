"""Pictures through the CUDA branches, against the plain loop. conftest.py adds to each check."""

import copy

import pytest
import torch
from peft import LoraConfig

pytest.importorskip("PIL")

from tests import plain, plain_attention, plain_sight, tiny, vision, vision_families

pytestmark = pytest.mark.gpu

ROWS = [vision.ask("a?", image=vision.picture(0, 24, 16)), vision.ask("b?", image=vision.picture(1, 16, 16))]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("way", ["attend_fused", "attend_by_tiles"])
def test_a_picture_attends_both_ways(way, dtype, tolerance):
    forest = plain_attention.forest_with_pictures()
    inputs = [x.to("cuda", dtype) for x in plain_attention.random_inputs(len(forest), past=2)]
    assert plain_attention.errors(forest, inputs, way, start=7, window=3, both_ways=True).max() < tolerance


@pytest.mark.parametrize(("family", "is_frozen", "bf16"), [("gemma3", False, False), ("qwen3_vl", True, True)])
def test_grpo(family, is_frozen, bf16):
    model, processor = vision_families.built(family)
    adapter = LoraConfig(target_modules=r".*language_model.*\.q_proj", init_lora_weights=False) if is_frozen else None
    options = {"use_cpu": False, "bf16": bf16, "per_device_train_batch_size": 8, "max_completion_length": 4}
    given = {"model": model, "processing_class": processor, "train_dataset": ROWS, "peft_config": adapter}
    trainer = vision.trainer(**given, **options, **tiny.SGD)
    policy = trainer._run.engine.network.policy
    assert not policy.lacks
    start = plain_sight.Seeing(copy.deepcopy(trainer.model), processor, map(plain_sight.chat_of, ROWS))
    rollouts = trainer.sample(ROWS)
    rewards = trainer.score(rollouts)
    trainer.update(rollouts)
    assert bool(policy.sight.records.size) == is_frozen
    expected = plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4))
    plain_sight.assert_same_update(start.inner, trainer.model, expected.inner, 0.15 if bf16 else 1e-3)
