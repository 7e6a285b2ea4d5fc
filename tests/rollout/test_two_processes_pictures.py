"""Replies with pictures, played on one process and trained on or stored by another."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import plain, tiny
from tests.engines.test_engines import ENVIRONMENT, ROOT, finish, free_port, torchrun
from tests.rollout import seeing


def work(folder):
    def build(name, **options):
        settings = {"environment": seeing.Slides, "per_device_train_batch_size": 4} | options
        return seeing.trainer("qwen3_vl", "grpo", folder / name, **settings)

    trainer = build("by hand")
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    assert {group._player for group in rollouts.groups} == {0, 1}
    rewards = trainer.score(rollouts)
    trainer.update(rollouts)
    expected, _ = seeing.after_grpo(start, trainer.processing_class, seeing.rows_of(rollouts), rewards)
    plain.assert_same_update(start, trainer.model, expected, tolerance=1e-3)

    whole = build("whole", num_iterations=2, max_steps=2, save_strategy="steps", save_steps=1)
    whole.train()
    resumed = build("resumed", num_iterations=2, max_steps=2)
    resumed.train(folder / "whole" / "checkpoint-1")
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), rtol=0, atol=0)


@pytest.mark.slow
def test_the_update_is_the_models_own_and_a_resume_is_exact(tmp_path):
    command = [sys.executable, "-m", *torchrun(free_port()).split(), "-m", "tests.rollout.test_two_processes_pictures"]
    process = subprocess.Popen(
        [*command, tmp_path], cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    said = finish(process)
    assert process.returncode == 0, said[-6000:]
    assert (tmp_path / "resumed" / "thumbnails.jsonl").read_text()


if __name__ == "__main__":
    work(Path(sys.argv[1]))
