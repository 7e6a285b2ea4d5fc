"""What must be the same for a run to be the continuation of another, and what may change on purpose."""

import math
from pathlib import Path
from typing import Any

from covey.config.plan import BATCH_OPTIONS
from covey.console import log
from covey.errors import UsageError
from covey.run import schema
from covey.run.run import Run

# The saved state has a meaning only under these: the random streams, the prompts' order, the optimizer's moments, the
# rollout's shape, and whether there is a moving reference or KL coefficient. Any other option may change.
_STRUCTURAL = (
    *("seed", "data_seed", "shuffle_dataset", "overlong_prompts", "optim"),
    *("num_generations", "num_iterations", "num_mini_batches", "sync_ref_model", "adap_kl_ctrl"),
)
_OF_THE_ORDER = ("data_seed", "shuffle_dataset", "overlong_prompts")
_MEASURED_UNDER = ("temperature",)  # a rollout in hand holds log-probs that depend on these
_ROUTER_LOSS = "router_aux_loss_coef"


def identity_of(run: Run) -> dict[str, Any]:
    engine = run.engine
    config = run.output.to_dict()
    return {
        "algorithm": run.algorithm.name,
        "options": run.record.options,
        "length": run.record.length,
        "edits": run.record.edits,
        "waiting": run.record.waiting,
        "batch_options": {name: config.get(name) for name in BATCH_OPTIONS},
        "plan": schema.stored(schema.PLAN, run.plan),
        "rewards": list(run.scorer.sources),
        "given": run.record.made_from,
        "model": run.record.model,
        "changes": run.record.changes,
        "optimizer": type(engine.optimizer).__name__,
        "prompts": run.prompts and run.prompts.fingerprint,
        "trained": {name: list(getattr(weight, "ds_shape", weight.shape)) for name, weight in engine.trained.items()},
        "adapters": _adapters(engine.network.policy.model),
        "has_reference": run.reference is not None,
        "frozen": run.frozen_fingerprint,
        "layout": engine.layout,
        "processes": engine.world.size,
    }


def _adapters(model: Any) -> dict[str, Any]:
    names = ("r", "lora_alpha", "use_rslora")
    return {
        name: getattr(config, name, None) for config in getattr(model, "peft_config", {}).values() for name in names
    }


def _shared(then: dict[str, Any], now: dict[str, Any], part: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """An entry that one release has and the other lacks is not compared."""
    names = [name for name in then.get(part, ()) if name in now[part]]
    return {name: then[part][name] for name in names}, {name: now[part][name] for name in names}


def check_continues(
    then: dict[str, Any], now: dict[str, Any], path: Path, in_a_rollout: bool, data_starts_afresh: bool
) -> None:
    """Refuses a run that could not take up the saved state exactly."""

    def differences(part: str, names: Any = None) -> list[str]:
        before, after = _shared(then, now, part)
        chosen = (name for name in before if names is None or name in names)
        return [f"{k} was {before[k]!r} and is {after[k]!r}" for k in chosen if before[k] != after[k]]

    structural = set(_STRUCTURAL) - set(_OF_THE_ORDER if data_starts_afresh else ())
    changed = differences("options", structural) + differences("adapters")
    if in_a_rollout:
        changed += [f"inside a rollout, {each}" for each in differences("options", _MEASURED_UNDER)]
    if then["plan"] != now["plan"]:
        changed += differences("batch_options")
    changed += [
        f"the {k} was {then[k]} and is {now[k]}" for k in ("algorithm", "optimizer") if then.get(k, now[k]) != now[k]
    ]
    if then["prompts"] != now["prompts"] and not data_starts_afresh:
        changed.append("train_dataset gives other prompts (ignore_data_skip=True goes on from their start)")
        if "processor" in now["given"] and "processor" not in then.get("given", ()):
            changed.append("it was trained on text, and goes on so with hide_image_column=True (--hide_image_column)")
    has_reference = [side.get("has_reference", bool(side["options"]["beta"])) for side in (then, now)]
    if then["trained"] != now["trained"]:
        changed.append("other weights are trained (the model, peft_config or value_model)")
    elif has_reference[0] != has_reference[1]:
        changed.append("beta has gone to or from 0, which takes away or adds the reference")
    elif not math.isclose(then["frozen"], now["frozen"], rel_tol=1e-6):
        changed.append("the reference or the frozen base differs (model must be the run's first, not the checkpoint)")
    own_partitions = any(side["layout"].startswith("ZeRO") for side in (then, now))
    if own_partitions and (then["layout"], then["processes"]) != (now["layout"], now["processes"]):
        changed.append(f"ZeRO resumes only as it was saved, {then['layout']} on {then['processes']} processes")
    if changed:
        raise UsageError(
            f"This run is not a continuation of {path}: {'; '.join(changed)}. Restore that, or start anew."
        )


def tell_of_changes(run: Run, then: dict[str, Any], now: dict[str, Any], step: int) -> None:
    """Warns of all else that differs, and adds it to the run's record."""
    record = run.record
    record.changes = list(then.get("changes", ()))
    changed = record.note_changes(step, *_shared(then, now, "options"))
    changed += [f"the model's {each}" for each in record.note_changes(step, *_shared(then, now, "model"))]
    if "given" in then:
        changed += record.note_changes(step, then["given"], now["given"])
    else:
        changed += record.note_changes(step, {"rewards": then["rewards"]}, {"rewards": now["rewards"]})
    if _ROUTER_LOSS not in then["options"]:  # the first release had no such loss
        changed += record.note_changes(step, {_ROUTER_LOSS: 0}, {_ROUTER_LOSS: run.learner.balance.coefficient})
    for each in changed:
        log.warning(f"From step {step} on, the run differs: {each}.")


def edits_to_repeat(then: dict[str, Any], now: dict[str, Any], part: str) -> dict[str, Any]:
    """The options that were edited as the run went, but for those to which the script now gives another value."""
    before, after = (side["options"] | side.get("length", {}) for side in (then, now))
    return {name: value for name, value in then.get(part, {}).items() if before.get(name) == after.get(name)}
