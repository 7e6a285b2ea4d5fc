"""The reference and a reward model in bf16, on CUDA."""

import pytest
import torch

from tests import tiny

pytestmark = pytest.mark.gpu


def test_they_hold_their_matrices_in_bf16_and_the_kl_starts_at_zero(tmp_path):
    judge = tiny.saved(tmp_path, tiny.classifier())
    options = {"use_cpu": False, "bf16": True, "beta": 0.1, "max_completion_length": 3, "reward_funcs": judge}
    trainer = tiny.sgd_trainer(**options)
    for model in (trainer.ref_model, *trainer.reward_funcs):
        matrix = model.model.layers[0].mlp.up_proj.weight
        assert (matrix.dtype, matrix.device.type) == (torch.bfloat16, "cuda")

    rollouts = trainer.sample(["cab", "beef"])
    scores = torch.tensor(trainer.score(rollouts))
    exact = tiny.classifier()
    texts = [prompt + each.text for prompt, each in zip(["cab"] * 4 + ["beef"] * 4, rollouts.completions, strict=True)]
    expected = [exact(torch.tensor([trainer.processing_class(text)["input_ids"]])).logits.item() for text in texts]
    assert scores.tolist() == pytest.approx(expected, abs=0.05) and (scores != scores.bfloat16()).all()
    assert trainer.update(rollouts)["kl"] == 0
