"""Replies with pictures, played on one process and trained on or stored by another."""

import copy
import sys
from pathlib import Path

import pytest
import torch

from tests import plain, tiny
from tests.rollout import seeing
from tests.rollout.two_processes import on_two_processes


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
    on_two_processes(__name__, tmp_path)
    assert (tmp_path / "resumed" / "thumbnails.jsonl").read_text()


if __name__ == "__main__":
    work(Path(sys.argv[1]))
