"""Two real processes give the distillation update of one, under each real engine. They run this file."""

import sys

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from covey.parallel.shards import local
from tests import plain, tiny
from tests.engines import worker
from tests.engines.test_engines import ENGINES, accelerate, assert_succeeds, start
from tests.run.test_resume import logs
from tests.trainers.test_distillation import MIXED, ROUTED, two_teachers

pytestmark = pytest.mark.slow
CASES = {
    "several, with idle passes": lambda: {"teacher_model": two_teachers(), "max_tokens_per_microbatch": 14},
    "named": lambda: {"teacher_model": worker.named(tiny.teacher("phi")), "beta": 0.5},
    "a reward and LoRA": lambda: (
        MIXED | {"peft_config": LoraConfig(init_lora_weights=False), "teacher_model": two_teachers()}
    ),
    "bf16": lambda: {"teacher_model": worker.named(tiny.teacher()), "bf16": True, "top_k": 1},
}


def run_case(case, folder):
    options = {"prompts_per_step": 5, "shuffle_dataset": False, "max_steps": 1 if case == "bf16" else 2} | CASES[case]()
    trainer = tiny.distiller(folder, train_dataset=ROUTED, eval_dataset=ROUTED[:1], **options)
    for teacher in trainer.teacher_models.values():
        weight = teacher.model.layers[0].self_attn.q_proj.weight
        assert local(weight).numel() == weight.numel() // (2 if trainer._run.engine.shards_weights else 1)
        assert case != "bf16" or weight.dtype == torch.bfloat16
    before = worker.whole_weights(trainer)
    trainer.train()
    trainer.evaluate()
    return before, worker.whole_weights(trainer)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_processes_give_the_update_of_one(engine, tmp_path):
    assert_succeeds(start(accelerate(engine), tmp_path, module=__name__))
    for case in CASES:
        tolerance = 0.1 if case == "bf16" else 1e-4
        before, after = run_case(case, tmp_path / "alone" / case)
        plain.assert_same_update(before, load_file(tmp_path / case / "trained.safetensors"), after, tolerance)
        for line, expected in zip(logs(tmp_path / case)[0], logs(tmp_path / "alone" / case)[0], strict=True):
            for name in ("divergence", "loss", "eval_divergence", "teacher/b/jsd", "teacher/b/token_frac"):
                assert (line.get(name) or 0) == pytest.approx(expected.get(name) or 0, rel=tolerance), (case, name)


if __name__ == "__main__":
    worker.save_each(CASES, run_case, sys.argv[1])
