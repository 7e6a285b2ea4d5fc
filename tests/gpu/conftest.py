import pytest
import torch

from tests.gpu.guard import guarded


@pytest.fixture(autouse=True)
def no_silent_fault(request):
    assert torch.cuda.is_available(), "These tests need a CUDA device. Without one, run `make test-pretend`."
    with guarded() as faults:
        yield
    assert not faults or request.node.get_closest_marker("provokes_faults"), "\n".join(faults)
