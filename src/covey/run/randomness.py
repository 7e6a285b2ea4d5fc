"""The random streams of a run."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

SAMPLING, SPLITTING, EVALUATING, IN_ROLLOUT_FUNC = range(4)  # independent streams of the one seed


def random_state(device: torch.device) -> dict[str, Any]:
    """The global generators, which dropout and users' functions draw from. Sampling does not."""
    numpy: Any = np.random.get_state(legacy=True)
    state = {"python": random.getstate(), "numpy": [numpy[0], numpy[1].tolist(), *numpy[2:]]}
    state["cpu"] = torch.get_rng_state().numpy().tobytes().hex()
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state().numpy().tobytes().hex()
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(state["numpy"]))
    for kind in {"cpu", device.type} & set(state):
        module = torch if kind == "cpu" else torch.get_device_module(device)
        module.set_rng_state(torch.frombuffer(bytearray.fromhex(state[kind]), dtype=torch.uint8))


@contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    before = random_state(device)
    try:
        yield
    finally:
        set_random_state(before, device)
