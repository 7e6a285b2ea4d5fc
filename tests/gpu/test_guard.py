"""What fails every other test here does show."""

import contextlib

import pytest
import torch

from covey import trials
from covey.console import log
from tests import pretend, tiny
from tests.gpu.guard import guarded

pytestmark = [pytest.mark.gpu, pytest.mark.provokes_faults]


def test_a_step_down_is_a_fault_whether_recorded_or_only_said():
    with guarded() as faults:
        trials.passes("A right kernel", lambda: None)
        trials.outcomes["A quiet kernel"] = "off by 1"
        log.warning("A loud kernel failed its check")
    assert faults == ["A loud kernel failed its check", "A quiet kernel is off: off by 1"]


@pytest.mark.skipif(not pretend.is_installed(), reason="a card keeps no record of them")
def test_mixed_devices_are_a_fault_even_if_caught():
    with guarded() as faults, contextlib.suppress(RuntimeError):
        torch.ones(2, device="cuda") + torch.ones(2)
    assert len(faults) == 1 and "same device" in faults[0]


@pytest.mark.parametrize("has_graphs", [True, False])
def test_a_host_read_in_a_decode_step_is_a_fault(has_graphs):
    def read(module, inputs):
        inputs[0].sum().item()

    model = tiny.model(num_hidden_layers=1)
    trainer = tiny.trainer(model=model, use_cpu=False, max_completion_length=4)
    if not has_graphs:
        trainer._run.sampler.generator.graphs = None
    model.get_input_embeddings().register_forward_pre_hook(read)
    with guarded() as faults, contextlib.suppress(RuntimeError):
        trainer.sample(["ab"])
    assert any("A decode step waited" in fault for fault in faults)
