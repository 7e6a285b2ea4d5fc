"""What must be the same for a run to be the continuation of another."""

import math
from pathlib import Path
from typing import Any

from covey.config.fields import fixed_options
from covey.config.plan import BATCH_OPTIONS
from covey.console import log
from covey.errors import UsageError
from covey.run import schema
from covey.run.run import Run


def identity_of(run: Run) -> dict[str, Any]:
    engine = run.engine
    config = run.output.to_dict()
    return {
        "algorithm": run.algorithm.name,
        "options": fixed_options(run.output),
        "batch_options": {name: config.get(name) for name in BATCH_OPTIONS},
        "plan": schema.stored(schema.PLAN, run.plan),
        "rewards": list(run.scorer.sources),
        "prompts": run.prompts and run.prompts.fingerprint,
        "trained": {name: list(getattr(weight, "ds_shape", weight.shape)) for name, weight in engine.trained.items()},
        "adapters": _adapters(engine.network.policy.model),
        "frozen": run.frozen_fingerprint,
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
