"""The kernels of gpu/blocks.py build for real cards, as they are launched at the sizes of real models."""

import os
import re
import subprocess
import sys
import tempfile

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.triton]

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
_POINTERS = {FP32: "*fp32", BF16: "*bf16", FP16: "*fp16"}


@pytest.mark.parametrize("capability", ["80", "90"])
def test_they_build_with_wide_loads_and_no_spills(capability):
    """Triton reads TRITON_INTERPRET when it is imported, so this takes a process of its own."""
    command = [sys.executable, "-m", "tests.engines.test_blocks_build", capability]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def compiled(kernel, arguments, warps, capability):
    """Specialised as a launch would be: on None, on 1, and on multiples of 16."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature, constants, attributes = {}, {}, {}
    for place, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        is_special = type(value) is int and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (is_special and value == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[parameter.name] = _POINTERS[value.dtype] if is_tensor else {int: "i32", float: "fp32"}[type(value)]
        if is_tensor or (is_special and value % 16 == 0):
            attributes[place,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, attributes)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": warps})


def assert_lean(built):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    print(built.name, built.metadata.num_warps, built.metadata.shared, re.search(r"REG:\d+ STACK:\d+", usage)[0])
    assert "STACK:0 " in usage, usage
    assert built.metadata.shared <= 48 << 10
    assert all(".v" in load for load in re.findall(r"ld\.global\S*", built.asm["ptx"])), built.name


def order_of_sum(built):
    """How a row is dealt to threads for its sum, which decides the last bit."""
    code = built.asm["ttgir"]
    (name,) = set(re.findall(r"\}\) : \(tensor<\w+, (#\w+)>\) -> tensor", code))
    return re.search(rf"^{name} = (.*)$", code, re.MULTILINE)[1]


def build(capability):
    from covey.gpu import blocks as kernels
    from covey.models.blocks import Blocks
    from covey.models.casts import cast_once
    from covey.models.formulas import SILU, Norm

    built = []

    def launch(tile, kernel, _, *arguments):
        built.append(compiled(kernel, (*arguments, *tile), tile.warps, capability))
        assert_lean(built[-1])

    kernels._Tile.launch = launch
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
    assert len(built) == 18


if __name__ == "__main__":
    build(int(sys.argv[1]))
