"""Times one GRPO loss, forward and backward, on a head of Qwen2-0.5B's size, and prints one JSON line.

    python benchmarks/loss.py covey|liger|plain [--frozen] [--rows 80]

Completions of 32 to 256 tokens; fp32 on a CPU, bf16 on CUDA. extra_mb is the peak memory above the inputs (on a CPU,
Linux only), gradients included. The first call, on eight rows, is a warm-up.
"""

import argparse
import json
import re
import time
from pathlib import Path

import torch
from torch import Tensor

LENGTH, HIDDEN, VOCABULARY, BETA = 256, 896, 151_936, 0.04
CUDA = torch.cuda.is_available()


def plain(hidden: Tensor, weight: Tensor, tokens: Tensor, mask: Tensor, advantages: Tensor, ref: Tensor) -> Tensor:
    logprobs = (hidden @ weight.T).float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    gap = ref - logprobs
    loss = -(logprobs - logprobs.detach()).exp() * advantages[:, None] + BETA * (gap.exp() - gap - 1)
    return (loss * mask).sum() / mask.sum()


def liger(*inputs: Tensor) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    loss = LigerFusedLinearGRPOLoss(beta=BETA, loss_type="dapo", use_bias_correction_kl=False)
    return loss(*inputs[:-1], ref_per_token_logps=inputs[-1])[0]


def covey(*inputs: Tensor) -> Tensor:
    from covey.functional import chunked_grpo_loss

    return chunked_grpo_loss(*inputs[:-1], ref_logprobs=inputs[-1], beta=BETA, use_bias_correction_kl=False)[0]


def memory_mb(peak: bool) -> int:
    """The present use, which also resets the peak; or the peak."""
    if CUDA:
        torch.cuda.synchronize()
        if not peak:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated() >> 20
    if not peak:
        Path("/proc/self/clear_refs").write_text("5")
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


def measure(library: str, frozen: bool, rows: int) -> dict[str, float]:
    torch.manual_seed(0)
    with torch.device("cuda" if CUDA else "cpu"):
        dtype = torch.bfloat16 if CUDA else torch.float32
        hidden = torch.randn(rows, LENGTH, HIDDEN, dtype=dtype, requires_grad=True)
        weight = torch.randn(VOCABULARY, HIDDEN, dtype=dtype).mul_(0.02).requires_grad_(not frozen)
        tokens = torch.randint(VOCABULARY, (rows, LENGTH))
        mask = (torch.arange(LENGTH) < 32 * (1 + torch.arange(rows)[:, None] % 8)).float()
        advantages, ref = torch.randn(rows), torch.randn(rows, LENGTH) * 0.1 - 12
    before, start = memory_mb(peak=False), time.perf_counter()
    loss = globals()[library](hidden, weight, tokens, mask, advantages, ref)
    loss.backward()
    extra = memory_mb(peak=True) - before
    return {"seconds": round(time.perf_counter() - start, 4), "extra_mb": extra, "loss": loss.item()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", choices=["covey", "liger", "plain"])
    parser.add_argument("--frozen", action="store_true", help="the head takes no gradient, as under LoRA")
    parser.add_argument("--rows", type=int, default=8)
    cli = parser.parse_args()
    measure(cli.library, cli.frozen, 8)
    print(json.dumps(vars(cli) | measure(cli.library, cli.frozen, cli.rows)))
