"""What a bug report needs to know of a machine."""

import importlib.metadata
import os
import platform
from contextlib import suppress

import psutil
import torch

from covey import __version__

_PACKAGES = "torch transformers accelerate peft triton bitsandbytes deepspeed vllm flash-attn flash-linear-attention"


def description(device: torch.device) -> list[str]:
    versions = [f"covey {__version__}", f"Python {platform.python_version()}"]
    for name in _PACKAGES.split():
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    cpu = f"{os.cpu_count()} cores ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    lines = [", ".join(versions), f"{platform.platform()}, {cpu}, {psutil.virtual_memory().total / 1e9:.0f} GB"]
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        free = torch.cuda.mem_get_info(device)[0]
        memory = f"{free / 1e9:.0f} of {card.total_memory / 1e9:.0f} GB free"
        kind = f"sm_{card.major}{card.minor}, CUDA {torch.version.cuda}"
        lines.append(f"{card.name}, {kind}, {memory}, 1 of {torch.cuda.device_count()}")
    return lines
