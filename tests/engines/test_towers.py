"""Two real processes with different numbers of pictures, or none, against one process."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from tests import plain, tiny, vision, vision_families
from tests.engines.test_engines import ENVIRONMENT, ROOT, finish, free_port
from tests.engines.worker import SYNC, whole_weights

pytestmark = pytest.mark.slow


def asked(words, *seeds):
    return vision.ask(words, images=[vision.picture(seed, 16 + 8 * (seed % 3)) for seed in seeds])


# By step: one process has a picture; they have one and two; neither has any.
ROWS = [asked("a", 0), asked("b"), asked("c"), asked("d", 1), asked("e", 2, 3), asked("f", 4), *map(asked, "ghi")]
SPLIT = {"max_tokens_per_microbatch": 30}
FROM_SHARDS = {"ds3_gather_for_generation": False}


def lora(modules):
    return LoraConfig(r=2, target_modules=modules, init_lora_weights=False)


def of_family(kind):
    return dict(zip(("model", "processing_class"), vision_families.built(kind), strict=True))


CASES = {
    "grpo": lambda: of_family("llava_next") | SYNC | {"max_grad_norm": 0.5},
    "grpo split": lambda: of_family("qwen3_vl") | SPLIT | {"gradient_checkpointing": True},
    "grpo frozen": lambda: of_family("idefics3") | {"peft_config": lora(r".*text_model.*\.q_proj"), "beta": 0.1},
    "grpo projector": lambda: of_family("llava") | {"peft_config": lora(r".*projector.linear_1")},
    "grpo own forward": lambda: of_family("mllama"),
    "rloo adapted": lambda: (
        of_family("qwen3_5") | FROM_SHARDS | {"peft_config": lora("all-linear"), "learning_rate": 1e-4}
    ),
    "ppo": lambda: of_family("gemma3") | {"num_ppo_epochs": 1, "learning_rate": 0.005},
}


def run_case(case, folder):
    options = {"train_dataset": ROWS, "shuffle_dataset": False, "prompts_per_step": 3, "max_steps": 3}
    options |= tiny.SGD | {"max_completion_length": 5} | CASES[case]()
    trainer = vision.trainer(kind=case.split()[0], folder=folder, **options)
    start = whole_weights(trainer)
    trainer.train()
    return start, whole_weights(trainer)


@functools.cache
def alone(case):
    with tempfile.TemporaryDirectory() as folder:
        return run_case(case, folder)


@pytest.fixture(scope="module", params=["ddp", "fsdp2", "zero2", "zero3"])
def launch(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    launcher = f"accelerate.commands.launch --config_file launchers/{request.param}.yaml"
    command = [sys.executable, "-m", *launcher.split(), "--main_process_port", str(free_port()), "-m", __name__, folder]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    said = finish(process := subprocess.Popen(command, cwd=ROOT, env=ENVIRONMENT, **pipes), timeout=400)
    assert process.returncode == 0, said[-6000:]
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_the_update_of_one(launch, case):
    before, after = alone(case)
    ours = load_file(launch / f"{case}.safetensors")
    plain.assert_same_update(before, ours, after)
    if case not in ("grpo frozen", "grpo projector"):
        plain.assert_same_update({name: x for name, x in before.items() if "vis" in name}, ours, after, 1e-3)


if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        _, end = run_case(name, Path(sys.argv[1], name))
        if os.environ["RANK"] == "0":
            save_file(end, Path(sys.argv[1], f"{name}.safetensors"))
