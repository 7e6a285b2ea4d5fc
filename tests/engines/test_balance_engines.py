"""Two real processes give the balance loss's update of one, under each real engine. They run this file."""

import sys

import pytest
from peft import LoraConfig
from safetensors.torch import load_file

from tests import plain, tiny
from tests.engines import worker
from tests.engines.test_engines import ENGINES, accelerate, assert_succeeds, start
from tests.learn import experts
from tests.run.test_resume import logs

pytestmark = pytest.mark.slow
CASES = {
    "grpo whole": dict,
    "grpo idle": lambda: {"max_tokens_per_microbatch": 1},
    "grpo tied": lambda: worker.SPLIT | {"reward_funcs": worker.one_group_counts, "gradient_checkpointing": True},
    "rloo lora": lambda: {"peft_config": LoraConfig(init_lora_weights=False, target_modules=["q_proj", "v_proj"])},
    "ppo masked": lambda: worker.SPLIT | {"num_ppo_epochs": 2, "mask_truncated_completions": True},
}


def run_case(case, folder):
    options = {"prompts_per_step": 3, "shuffle_dataset": False, "router_aux_loss_coef": 2.0} | CASES[case]()
    trainer = tiny.sgd_trainer(case.split()[0], folder, model=experts.model(), eval_dataset=tiny.rows(["a"]), **options)
    before = worker.whole_weights(trainer)
    trainer.train()
    trainer.evaluate()
    return before, worker.whole_weights(trainer)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_processes_give_the_update_of_one(engine, tmp_path):
    assert_succeeds(start(accelerate(engine), tmp_path, module=__name__))
    for case in CASES:
        before, after = run_case(case, tmp_path / "alone" / case)
        plain.assert_same_update(before, load_file(tmp_path / case / "trained.safetensors"), after)
        for line, expected in zip(logs(tmp_path / case)[0], logs(tmp_path / "alone" / case)[0], strict=True):
            for name in ("aux_loss", "loss", "eval_loss"):
                assert line.get(name, 0) == pytest.approx(expected.get(name, 0), rel=1e-4), (case, name)


if __name__ == "__main__":
    worker.save_each(CASES, run_case, sys.argv[1])
