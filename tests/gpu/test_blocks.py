"""The small operations in Triton, and linear layers under autocast."""

from contextlib import contextmanager

import pytest
import torch

from covey.models import formulas
from tests.block_checks import BlockChecks, assert_same_function, plain_norm
from tests.linear_checks import LinearChecks

pytestmark = pytest.mark.gpu


class TestLinears(LinearChecks):
    device = torch.device("cuda", 0)


class TestInTriton(BlockChecks):
    device = torch.device("cuda", 0)

    @contextmanager
    def launching(self, names, unwatched):
        from covey.gpu.blocks import _Tile

        def launch(tile, kernel, *arguments, own=_Tile.launch):
            names.append(kernel.fn.__name__.removesuffix("_kernel"))
            with unwatched():  # Triton's interpreter moves tensors about
                own(tile, kernel, *arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_Tile, "launch", launch)
            yield

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on the spare rows
    def test_a_program_of_the_backward_pass_may_take_several_tiles(self, blocks, monkeypatch):
        monkeypatch.setattr(blocks.kernels, "_RUNS", 2)
        assert_same_function(
            lambda x, weight: [blocks.rms_norm(x, weight, formulas.Norm(0.0, 0.0), torch.float32)],
            lambda x, weight: [plain_norm(x, weight, eps=0.0)],
            self.random(9, 600),
            self.random(600),
        )
