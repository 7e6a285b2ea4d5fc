"""Triton reads TRITON_INTERPRET when it is imported, so each of these runs in a process of its own."""

import sys

import torch


def interpret():
    from covey.functional._tile import check_tile
    from covey.functional._triton import TritonTile
    from covey.generate.paged_attention import check_kernel
    from covey.generate.triton_decode import attend
    from tests import tiny
    from tests.generate.test_generators import ids_of, paged, sample

    check_tile(TritonTile(), torch.device("cpu"))
    check_kernel(attend, torch.device("cpu"), torch.float32, group=2, size=24, value_size=12)
    for family, options in (("gemma2", {}), ("llama", {"head_dim": 12})):
        model, prompts = tiny.model(family, **options), [[4, 5] * 36, [6]]
        fused, _ = sample(model, prompts, 2, 6, generator=paged(find_kernel=lambda *_: attend))
        expected, _ = sample(model, prompts, 2, 6)
        assert ids_of(fused) == ids_of(expected)
        torch.testing.assert_close(
            [row.logprobs for row in fused], [row.logprobs for row in expected], atol=1e-4, rtol=0
        )


def build():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from covey.functional._triton import backward_kernel, forward_kernel
    from covey.generate.triton_decode import decode_kernel

    for kind in ("*bf16", "*fp32"):
        head = [kind, "*i64", "*fp32", "*fp32", "i32", "fp32", "fp32"]
        decode = [kind] * 4 + ["*i64"] * 2 + [kind] + ["i32"] * 4 + ["fp32"] * 2
        for kernel, types, constants in (
            (forward_kernel, head, {"BLOCK": 4096}),
            (backward_kernel, head, {"BLOCK": 4096}),
            (decode_kernel, decode, {"SIZE": 96, "VALUE_SIZE": 64, "WIDTH": 128, "PAGE": 16, "BLOCK": 64}),
        ):
            constants |= {name: kind == "*bf16" for name in ("CAPPED", "CHUNKED", "SINKS") if name in kernel.arg_names}
            signature = dict.fromkeys(kernel.arg_names, "constexpr") | dict(zip(kernel.arg_names, types, strict=False))
            assert triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32)).asm[
                "cubin"
            ]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
