"""What differs between generations of cards."""

import torch


def is_before_sm_80(device: torch.device) -> bool:
    """Such a card has no products in bf16, and Triton uses no tensor cores on it."""
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major < 8
