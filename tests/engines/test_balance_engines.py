"""Two real processes give the balance loss's update of one, under each real engine. They run this file."""

import subprocess
import sys
from pathlib import Path

import pytest
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from tests import plain, tiny
from tests.engines import worker
from tests.engines.test_engines import ENVIRONMENT, ROOT, finish, free_port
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


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2", "zero3"])
def test_two_processes_give_the_update_of_one(engine, tmp_path):
    launcher = f"accelerate.commands.launch --config_file launchers/{engine}.yaml --main_process_port {free_port()}"
    command = [sys.executable, "-m", *launcher.split(), "-m", "tests.engines.test_balance_engines", str(tmp_path)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    said = finish(process := subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, **output))
    assert process.returncode == 0, said[-6000:]
    for case in CASES:
        before, after = run_case(case, tmp_path / "alone" / case)
        plain.assert_same_update(before, load_file(tmp_path / case / "trained.safetensors"), after)
        for line, expected in zip(logs(tmp_path / case)[0], logs(tmp_path / "alone" / case)[0], strict=True):
            for name in ("aux_loss", "loss", "eval_loss"):
                assert line.get(name, 0) == pytest.approx(expected.get(name, 0), rel=1e-4), (case, name)


if __name__ == "__main__":
    for case in CASES:
        _, weights = run_case(case, Path(sys.argv[1], case))
        if worker.RANK == 0:
            save_file(weights, Path(sys.argv[1], case, "trained.safetensors"))
