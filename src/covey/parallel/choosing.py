"""Which engine a run asked for: by its config, or by what `accelerate launch` puts in the environment.

The launcher's settings are read here because, on a CPU, accelerate itself drops a request to shard without a word.
"""

import json
import os
from pathlib import Path
from typing import Any

from covey.console import log
from covey.errors import UsageError
from covey.parallel.ddp import DDP
from covey.parallel.engine import Engine
from covey.parallel.fsdp import FSDP2
from covey.parallel.world import World
from covey.parallel.zero import ZeRO


def launcher_flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")


def _zero_options(asked: Any) -> dict[str, Any]:
    if asked in ("zero2", "zero3"):
        return {"stage": int(asked[-1])}
    try:
        config = asked if isinstance(asked, dict) else json.loads(Path(asked).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"deepspeed must be zero2, zero3 or a DeepSpeed JSON file, but: {error}") from error
    options = {key: value for key, value in config.get("zero_optimization", {}).items() if value != "auto"}
    if options.get("stage") not in (2, 3):
        raise UsageError("The DeepSpeed config must set zero_optimization.stage to 2 or 3.")
    if others := sorted(set(config) - {"zero_optimization"}):
        log.info(
            f"Of the DeepSpeed config only zero_optimization is used. Covey's options replace {', '.join(others)}."
        )
    return options


def _launched_zero() -> Any:
    if not launcher_flag("ACCELERATE_USE_DEEPSPEED"):
        return None
    if file := os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
        return file
    options: dict[str, Any] = {"stage": int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", 2))}
    for part in ("optimizer", "param"):
        if (device := os.environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE", "none")) != "none":
            options[f"offload_{part}"] = {"device": device}
    return {"zero_optimization": options}


def world_of(use_cpu: bool, backend: str | None, timeout: float) -> World:
    return World(use_cpu or launcher_flag("ACCELERATE_USE_CPU"), backend, timeout)


def choose_engine(world: World, fsdp: Any, deepspeed: Any, max_norm: float) -> Engine:
    deepspeed = deepspeed or _launched_zero()
    fsdp = fsdp or launcher_flag("ACCELERATE_USE_FSDP")
    if not (fsdp or deepspeed):
        return DDP(world, max_norm)
    if world.size == 1:
        raise UsageError(
            "Sharding was asked for, but there is one process. Start several, with torchrun or accelerate."
        )
    if fsdp and deepspeed:
        raise UsageError("Both FSDP and DeepSpeed were asked for, between the config and the launcher. Keep one.")
    if deepspeed:
        return ZeRO(world, max_norm, _zero_options(deepspeed))
    words = set(fsdp.split() if isinstance(fsdp, str) else fsdp if isinstance(fsdp, list) else ())
    if launcher_flag("FSDP_OFFLOAD_PARAMS"):
        words.add("offload")
    if others := words - {"full_shard", "auto_wrap"}:
        raise UsageError(
            f"FSDP's {', '.join(sorted(others))} is not supported. Use full_shard, or ZeRO for offloading."
        )
    return FSDP2(world, max_norm)
