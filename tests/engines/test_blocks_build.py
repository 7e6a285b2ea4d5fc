"""The kernels of gpu/blocks.py build for real cards, as they are launched at the sizes of real models."""

import re
import sys

import pytest
import torch

from tests.engines.test_kernels import run_alone

pytestmark = [pytest.mark.slow, pytest.mark.triton]

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


@pytest.mark.parametrize("card", ["80", "90"])
def test_they_build_with_wide_loads_and_no_spills(card):
    run_alone(__name__, card)


def order_of_sum(built):
    """How a row is dealt to threads for its sum, which decides the last bit."""
    code = built.asm["ttgir"]
    (name,) = set(re.findall(r"\}\) : \(tensor<\w+, (#\w+)>\) -> tensor", code))
    return re.search(rf"^{name} = (.*)$", code, re.MULTILINE)[1]


def launch_all(built):
    from covey.gpu import blocks as kernels
    from covey.models.blocks import Blocks
    from covey.models.casts import cast_once
    from covey.models.formulas import SILU, Norm

    blocks, norm = Blocks(kernels, torch.device("cpu")), Norm(0.0, 1e-6)
    for stream, half, size in ((FP32, BF16, 1536), (BF16, BF16, 4096), (FP32, FP16, 128), (FP32, BF16, 8192)):
        x, weight = torch.ones(2, size, dtype=stream, requires_grad=True), torch.ones(size, dtype=stream)
        with torch.autocast("cpu", half):
            blocks.added_and_normed(x, x.to(half), weight, norm, stream)
            out = blocks.rms_norm(x, weight.requires_grad_(), norm, stream)
        assert order_of_sum(built[-2]) == order_of_sum(built[-1]), (order_of_sum(built[-2]), order_of_sum(built[-1]))
        sum(cast_once(out, half) for _ in range(3)).sum().backward()
    blocks.gated(*torch.ones(2, 2 * 8960, dtype=BF16, requires_grad=True).chunk(2, 1), SILU).sum().backward()
    for size, turned in ((128, 128), (256, 64)):
        heads = torch.ones(1, 3, 14, size, dtype=BF16, requires_grad=True).transpose(1, 2)
        pair = blocks.rotated(*heads.split([12, 2], 1), *torch.ones(2, 1, 3, turned), BF16)
        torch.cat(pair, 1).sum().backward()


def build(card):
    from tests.engines.kernels import building, resources

    with building(card) as built:
        launch_all(built)
    assert len(built) == 18
    for kernel in built:
        registers, spilled = resources(kernel)
        print(kernel.name, kernel.metadata.num_warps, kernel.metadata.shared, registers, spilled)
        assert not spilled and kernel.metadata.shared <= 48 << 10
        assert all(".v" in load for load in re.findall(r"ld\.global\S*", kernel.asm["ptx"])), kernel.name


if __name__ == "__main__":
    build(int(sys.argv[1]))
