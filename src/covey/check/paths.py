"""Which fast paths a process has used, and why any is off."""

import importlib.util

from covey import trials
from covey.cpu import blocks
from covey.models.backbone import Capability
from covey.models.network import Network


def paths_of(network: Network) -> dict[str, str | None]:
    """By name: why it is off, or None. A kernel is listed once the model has needed it."""
    policy = network.policy
    paths = {capability.value.capitalize(): policy.lacks.get(capability) for capability in Capability}
    if policy.device.type == "cpu":
        paths["Kernels in C"] = None if blocks.are_built() else "they need a C compiler with OpenMP"
    elif policy.device.type == "cuda":
        paths["Kernels in Triton"] = None if importlib.util.find_spec("triton") else "it is not installed"
    tried = {name: why and f"it failed its check: {why}" for name, why in trials.outcomes.items()}
    return paths | tried | trials.unused
