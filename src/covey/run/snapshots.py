"""What a checkpoint holds of a run, and when a run may go on from it."""

import dataclasses
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from covey.config.common import TrainerConfig
from covey.config.fields import fixed_options
from covey.config.plan import BATCH_OPTIONS, Plan
from covey.console import log
from covey.errors import UsageError
from covey.learning.experience import Experience
from covey.loop import Loop, Progress
from covey.run.checkpoints import SavedTensors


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


def identity(loop: Loop, args: TrainerConfig, frozen: float) -> dict[str, Any]:
    """All that must be the same for a run to be the continuation of another."""
    engine = loop.learner.engine
    return {
        "algorithm": loop.algorithm.name,
        "options": fixed_options(args),
        "batch_options": {name: getattr(args, name, None) for name in BATCH_OPTIONS},
        "plan": dataclasses.asdict(loop.plan),
        "rewards": list(loop.scorer.sources),
        "prompts": loop.stream and loop.stream.fingerprint,
        "trained": {name: list(getattr(p, "ds_shape", p.shape)) for name, p in engine.trained.items()},
        "adapters": _adapters(engine.network.policy.model),
        "frozen": frozen,
        "layout": engine.layout,
        "processes": engine.world.size,
    }


def _adapters(model: Any) -> dict[str, Any]:
    names = ("r", "lora_alpha", "use_rslora")
    return {
        name: getattr(config, name, None) for config in getattr(model, "peft_config", {}).values() for name in names
    }


def check_continues(then: dict[str, Any], now: dict[str, Any], path: Path) -> None:
    def differences(part: str) -> list[str]:
        # An option that a later release added is not in the checkpoint, and is not compared.
        return [f"{k} was {v!r} and is {now[part][k]!r}" for k, v in then[part].items() if now[part].get(k, v) != v]

    changed = differences("options") + differences("adapters")
    if then["plan"] != now["plan"]:
        changed += differences("batch_options")
    changed += [f"the {k} was {then[k]!r} and is {now[k]!r}" for k in ("algorithm",) if then[k] != now[k]]
    if then["rewards"] != now["rewards"]:
        log.warning(f"The rewards were {', '.join(then['rewards'])}, and are now {', '.join(now['rewards'])}.")
    if then["prompts"] != now["prompts"]:
        changed.append("train_dataset gives other prompts")
    if then["trained"] != now["trained"]:
        changed.append("other weights are trained (the model, peft_config or value_model)")
    elif not math.isclose(then["frozen"], now["frozen"], rel_tol=1e-6):
        changed.append("the reference or the frozen base differs (model must be the run's first, not the checkpoint)")
    own_partitions = any(side["layout"].startswith("ZeRO") for side in (then, now))
    if own_partitions and (then["layout"], then["processes"]) != (now["layout"], now["processes"]):
        changed.append(f"ZeRO resumes only as it was saved, {then['layout']} on {then['processes']} processes")
    if changed:
        raise UsageError(
            f"This run is not a continuation of {path}: {'; '.join(changed)}. Restore that, or start anew."
        )


def capture(loop: Loop) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """(the JSON part, this process's tensors). Every process must call it."""
    engine, world, reference = loop.learner.engine, loop.learner.world, loop.preparer.reference
    tensors = engine.state() | (reference.state() if reference else {})
    if world.is_main and loop.batch is not None:
        tensors |= {f"rollout/{name}": value for name, value in loop.batch.as_dict().items()}
    state = {
        "progress": dataclasses.asdict(loop.progress),
        "stream": loop.stream and loop.stream.state_dict(),
        "beta": loop.algorithm.beta,
        "random": world.gather(random_state(world.device)),
    }
    return state, tensors if world.is_main or engine.layout != "whole" else None


def tensors_of(loop: Loop, path: Path) -> SavedTensors:
    engine = loop.learner.engine
    return SavedTensors(path, engine.world.rank if engine.layout.startswith("ZeRO") else None)


def restore(loop: Loop, state: dict[str, Any], path: Path) -> None:
    world, tensors, plan = loop.learner.world, tensors_of(loop, path), Plan(**state["identity"]["plan"])
    if plan != loop.plan:
        log.info(f"The number of processes has changed; the run keeps its {plan}.")
    loop.plan, loop.progress, loop.algorithm.beta = plan, Progress(**state["progress"]), state["beta"]
    loop.learner.engine.load_state(tensors)
    if loop.preparer.reference:
        loop.preparer.reference.load_state(tensors)
    if loop.stream:
        loop.stream.load_state_dict(state["stream"])
    first = SavedTensors(path, 0)
    saved = {name.removeprefix("rollout/"): first[name] for name in first if name.startswith("rollout/")}
    loop.batch = Experience(**saved) if saved else None
    set_random_state(state["random"][world.rank % len(state["random"])], world.device)
