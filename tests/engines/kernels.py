"""Builds Triton's kernels for cards that are not here, from the very arguments that their launchers give them.

Triton reads TRITON_INTERPRET when it is imported, so this runs in a process of its own.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from covey.functional._tile import LogitTransform
from covey.functional._triton import TritonTile, divergence
from covey.generate.pages import PAGE, LayerPages
from covey.generate.parts import Table
from covey.gpu import decode_attention, draws, experts
from covey.models.attention import Layer

LEAST_SHARED_MEMORY = 99 << 10  # for a program, on any card from sm_80 on


@contextmanager
def building(card):
    """In this block a launch only compiles. It yields the list of what was compiled."""
    built, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", card, 32),
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, *args, **options):
        built.append(run(kernel, *args, **options | {"warmup": True}))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield built


def resources(kernel):
    """Its registers, and the bytes that it spills from them."""
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "cubin")).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def attend(dtype, group, size, value_size, **kind):
    query, key, value = torch.zeros(8, 2 * group, size), torch.zeros(8, 2, size), torch.zeros(8, 2, value_size)
    store = LayerPages(torch.zeros(2, 2, size, PAGE, dtype=dtype), torch.zeros(2, 2, PAGE, value_size, dtype=dtype))
    table = Table.of(np.ones((8, 1), dtype=np.int64), torch.device("cpu"), in_parts=True)
    new = (x.to(dtype) for x in (query, key, value))
    decode_attention.attend(Layer(None, 0.1, **kind), *new, store, table, torch.zeros(8, dtype=torch.long))


def launch_usual():
    """Qwen2.5-1.5B's sizes, and Qwen3-30B's experts."""
    attend(torch.bfloat16, 6, 128, 128)
    for rows in (64, 2048):
        x, weights = torch.zeros(rows, 2048).bfloat16(), torch.zeros(8, 1536, 2048).bfloat16()
        experts.grouped_product(x, weights.mT, torch.zeros(8, dtype=torch.int32))
    raw = torch.zeros(2, 151_936, dtype=torch.bfloat16)
    draws.draw(raw, raw, torch.zeros(2), 1.0)
    TritonTile().forward(raw, torch.zeros(2, dtype=torch.long), LogitTransform(), True)
    TritonTile().backward(raw, torch.zeros(2, dtype=torch.long), LogitTransform(), torch.zeros(2), None)
    for beta in (0.5, 1.0):
        divergence(raw, LogitTransform(), raw.clone(), LogitTransform(), beta, torch.zeros(2), raw)


def launch_unusual():
    attend(torch.bfloat16, 2, 256, 256, window=4096, softcap=50.0)
    attend(torch.float16, 8, 64, 64, window=128, chunked=True, sinks=torch.zeros(16))
    attend(torch.bfloat16, 1, 192, 128)
    attend(torch.bfloat16, 8, 512, 512)
    attend(torch.float32, 2, 8, 8)
    attend(torch.float32, 4, 128, 128)
    attend(torch.float32, 2, 256, 256)
    experts.grouped_product(torch.zeros(99, 48), torch.zeros(4, 48, 24), torch.zeros(4, dtype=torch.int32))
    raw = torch.zeros(1, 50_257)
    draws.draw(raw, raw.clone(), torch.zeros(1), 0.5)
    TritonTile().backward(raw, torch.zeros(1, dtype=torch.long), LogitTransform(softcap=30.0), *torch.zeros(2, 1))
    divergence(raw, LogitTransform(softcap=30.0), raw.half(), LogitTransform(softcap=9.0), 0.0, torch.zeros(1), None)


def build(card):
    with building(card) as usual:
        launch_usual()
    with building(card) as unusual:
        launch_unusual()
    for kernel in usual + unusual:
        print(card, kernel.name, kernel.metadata.shared, *resources(kernel))
        assert kernel.metadata.shared <= LEAST_SHARED_MEMORY
    assert not any(resources(kernel)[1] for kernel in usual)
    for kernel in usual:
        if kernel.name in ("parts_kernel", "grouped_kernel"):  # tensor cores, and loads that run ahead in whole vectors
            assert "mma" in kernel.asm["ptx"] and "cp.async.cg" in kernel.asm["ptx"]
            assert not re.search(r"ld\.global\S*\.[bu]16", kernel.asm["ptx"])
    return usual


if __name__ == "__main__":
    for card in (80, 90):
        build(card)
