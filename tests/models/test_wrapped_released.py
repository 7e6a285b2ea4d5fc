"""The first release's runs on wrapped checkpoints resume to the weights that they reached there.

What is stored is never written again. To add a case, define it here, check out commit 38dbc8e elsewhere, and run

    PYTHONPATH=<that checkout>/src python -m tests.models.test_wrapped_released
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from peft import LoraConfig
from safetensors.torch import load_file

from tests import plain, tiny
from tests.models import wrapped
from tests.run.released import ROOT, SYNCED, StopAt, no_draw_on_an_edge

STORED = Path(__file__).with_name("format-1")
STOP, END = 2, 4
COMMON = {
    "max_steps": END,
    "prompts_per_step": 2,
    "learning_rate": 0.02,
    "adam_epsilon": 0.01,
    "save_strategy": "steps",
}
LORA = {"r": 2, "target_modules": "all-linear"}
RUNS = {
    "text-alone": lambda: SYNCED | {"model": "qwen3_5"},
    "text-alone-lora": lambda: {"model": "qwen3_5", "beta": 0.5, "peft_config": LoraConfig(**LORA)},
    "whole": lambda: SYNCED | {"model": "gemma3"},
    "whole-lora": lambda: {"model": "gemma3", "beta": 0.5, "peft_config": LoraConfig(**LORA)},
}
SHARDED = {
    "whole-zero2": lambda: {"model": "gemma3", "deepspeed": "zero2"},
    "whole-zero3": lambda: {"model": "gemma3", "deepspeed": "zero3"},
}


def train(name, until, resume):
    options = COMMON | (RUNS | SHARDED)[name]()
    tiny.trainer("grpo", f"{name}/run", callbacks=[StopAt(until)], **options).train(resume)


def train_on_its_processes(name, until, resume):
    if name in RUNS:
        return train(name, until, resume)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}"
    command = [
        sys.executable,
        *launcher.split(),
        "-m",
        "tests.models.test_wrapped_released",
        name,
        str(until),
        str(resume),
    ]
    paths = [str(ROOT / path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([*paths, str(ROOT)])
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for ninja
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]


def weights_file(name, step):
    (path,) = Path(name, "run", f"checkpoint-{step}").glob("*model.safetensors")
    return path


def text_weights(path):
    """Under names that are the same with and without the wrapper."""
    weights = load_file(path).items()
    return {name.replace("language_model.", ""): weight for name, weight in weights if "visual" not in name}


@pytest.mark.parametrize("name", [*RUNS, *(pytest.param(name, marks=pytest.mark.slow) for name in SHARDED)])
def test_a_released_run_on_a_wrapped_checkpoint_resumes(name, tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    train_on_its_processes(name, END - 1, resume=True)
    train_on_its_processes(name, END, resume=True)  # from a checkpoint that the resumed run wrote
    files = (weights_file(name, STOP), weights_file(name, END), Path(name, "final-weights.safetensors"))
    start, ours, theirs = map(text_weights, files)
    assert ours.keys() == theirs.keys()
    plain.assert_same_update(start, ours, theirs, tolerance=2e-4)


def write_what_is_missing():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for family in ("qwen3_5", "gemma3"):
            if not (STORED / family).exists():
                tiny.saved(STORED / family, wrapped.model(family))
            shutil.copytree(STORED / family, family)
        for name in (name for name in RUNS | SHARDED if not (STORED / name).exists()):
            train_on_its_processes(name, STOP, resume=False)
            not_needed = shutil.ignore_patterns(".lock", "report.html")
            shutil.copytree(Path(name, "run"), STORED / name / "run", ignore=not_needed)
            for final in (STORED / name / "run").glob("*"):
                if final.is_file() and final.name not in ("run.json", "metrics.jsonl", "completions.jsonl"):
                    final.unlink()
            train_on_its_processes(name, END, resume=True)
            shutil.copyfile(weights_file(name, END), STORED / name / "final-weights.safetensors")


if __name__ == "__main__":
    with contextlib.nullcontext() if "PYTEST_CURRENT_TEST" in os.environ else no_draw_on_an_edge():
        if len(sys.argv) == 1:
            write_what_is_missing()
        else:  # one of a launch's processes
            train(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True")
