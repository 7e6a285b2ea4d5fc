import collections
import copy
import os
import subprocess
import sys

import pytest
import torch

from tests import plain, tiny

pytestmark = pytest.mark.slow


@pytest.mark.triton
def test_the_triton_kernels_build_for_sm_80_and_sm_90_and_fit_them():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.engines.kernels"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]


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
