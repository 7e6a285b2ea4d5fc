"""The small operations in C, and linear layers under autocast."""

from contextlib import contextmanager

import pytest
import torch

from covey.cpu import blocks, build
from tests.block_checks import BlockChecks
from tests.linear_checks import LinearChecks


class TestLinears(LinearChecks):
    device = torch.device("cpu")


@pytest.mark.skipif(not blocks.are_built(), reason="no compiler")
class TestInC(BlockChecks):
    device = torch.device("cpu")

    @contextmanager
    def launching(self, names, _):
        token = build.listener.set(lambda kernel, _: names.append(kernel.function.__name__))
        try:
            yield
        finally:
            build.listener.reset(token)
