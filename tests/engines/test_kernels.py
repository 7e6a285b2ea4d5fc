import collections
import copy
import os
import subprocess
import sys

import pytest
import torch

from tests import plain, tiny

pytestmark = pytest.mark.slow


def run_alone(module, *arguments):
    """Triton reads TRITON_INTERPRET when it is imported, so each job takes a process of its own."""
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-6000:]


@pytest.mark.triton
def test_the_triton_kernels_build_for_sm_80_and_sm_90_and_fit_them():
    run_alone("tests.engines.kernels")


def test_torch_compile_compiles_and_gives_the_same_update():
    trainer = tiny.sgd_trainer(torch_compile=True, max_tokens_per_microbatch=40)
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.update(rollouts)

    # A failure to compile is suppressed, so the proof is in what ran: each of 2 layers has an MLP and two norms.
    calls = collections.Counter(event.name for event in profile.events())
    microbatches = calls["aten::embedding"]
    assert microbatches > 1
    assert calls["CompiledFunctionBackward"] == 6 * microbatches
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, advantages))
