"""The CUDA path against the plain loop. A step down to a slower way is a failure here."""

import copy

import pytest
import torch

from covey.functional._tile import TorchTile, tile_maths
from covey.models.forest_attention import varlen_kernel
from tests import families, plain, tiny
from tests.rollout.test_turns import turn_trainer
from tests.run.test_resume import StopAt

pytestmark = pytest.mark.gpu


def test_the_fused_kernels_pass_their_checks():
    device = torch.device("cuda", 0)
    assert not isinstance(tile_maths(device, torch.bfloat16), TorchTile)
    assert varlen_kernel(device, torch.bfloat16, 64) is not None


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("family", tiny.FAST)
def test_the_update_is_the_plain_one(family, bf16, said):
    trainer = tiny.sgd_trainer(model=tiny.model(family), use_cpu=False, bf16=bf16, beta=0.1)
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    metrics = trainer.update(rollouts)
    expected = plain.grpo(start, rollouts, plain.grpo_advantages(trainer.score(rollouts), 4), beta=0.1)
    plain.assert_same_update(start, trainer.model, expected, 0.1 if bf16 else 1e-3)
    assert metrics["sampling/sampling_logp_difference/mean"] < (0.03 if bf16 else 1e-4)
    assert "failed its check" not in said.text or family in ("mixtral", "qwen3_moe")  # routing may read on the host


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", ["olmo_hybrid", "falcon_h1", "lfm3", "gpt_oss", "deepseek_v3", "gemma4", "llama4"])
def test_so_is_that_of_every_kind_of_layer(kind, bf16):
    trainer = tiny.sgd_trainer(model=families.model(kind), use_cpu=False, bf16=bf16)
    assert not trainer._run.engine.network.policy.lacks
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample(["cabbage " * 25, "ab", "beef cafe " * 20])
    metrics = trainer.update(rollouts)
    expected = plain.grpo(start, rollouts, plain.grpo_advantages(trainer.score(rollouts), 4))
    plain.assert_same_update(start, trainer.model, expected, 0.3 if bf16 else 1e-2)  # fused scans round to tf32
    assert metrics["sampling/sampling_logp_difference/mean"] < (0.05 if bf16 else 1e-3)


def test_turns_under_graphs():
    trainer = turn_trainer(use_cpu=False, bf16=False)
    assert trainer.update(trainer.sample())["sampling/sampling_logp_difference/max"] < 1e-3


@pytest.mark.parametrize("kind", ["grpo", "rloo", "ppo"])
def test_training_resumes(kind, tmp_path):
    tiny.trainer(kind, tmp_path, use_cpu=False, max_steps=4, callbacks=[StopAt(2)]).train()
    trainer = tiny.trainer(kind, tmp_path, use_cpu=False, max_steps=4)
    trainer.train(True)
    assert [line["sampling/sampling_logp_difference/mean"] < 0.03 for line in trainer.state.log_history] == [True] * 4
