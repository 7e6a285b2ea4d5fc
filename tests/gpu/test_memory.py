"""What frozen models and sampling hold on CUDA."""

import gc

import pytest
import torch
from peft import LoraConfig

from covey.footprint import sampling_copy
from tests import held, tiny

pytestmark = pytest.mark.gpu


def test_frozen_models_hold_their_matrices_in_bf16_and_the_kl_starts_at_zero(tmp_path):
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


@pytest.mark.parametrize(("dtype", "lora"), [("float32", False), ("bfloat16", False), ("bfloat16", True)])
def test_the_sampling_copy_has_the_bytes_of_the_formula(dtype, lora, tmp_path):
    model = held.named(tmp_path, tiny.model(hidden_size=64, intermediate_size=128, head_dim=16))
    adapter = {"peft_config": LoraConfig(target_modules=["q_proj", "down_proj"])} if lora else {}
    trainer = tiny.trainer(model=model, use_cpu=False, bf16=True, model_init_kwargs={"dtype": dtype}, **adapter)
    run = trainer._run
    linears = run.sampler.generator.linears
    linears.swapped_in(run.engine.network)  # its first use has a trial, which leaves cuBLAS a workspace
    gc.collect()
    before = torch.cuda.memory_allocated()
    with linears.swapped_in(run.engine.network):
        added = torch.cuda.memory_allocated() - before
    assert added == pytest.approx(sampling_copy(held.setup_of(trainer)), rel=0.01)
