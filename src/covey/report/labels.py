"""Sorts runs into bands, and names each band by what sets it apart."""

import json
from collections import Counter
from typing import Any

from covey.report.folder import Run

MAX_LABEL = 48
# Settings that do not change what is learnt, or how fast.
INCIDENTAL = ("seed", "data_seed", "output_dir", "run_name", "resume_from_checkpoint", "report_to", "disable_tqdm")
INCIDENTAL_PREFIXES = (
    "logging_",
    "log_",
    "save_",
    "hub_",
    "push_to_hub",
    "max_cache_tokens",
    "restore_",
    "ignore_data_skip",
)


def is_incidental(name: str) -> bool:
    return name in INCIDENTAL or name.startswith(INCIDENTAL_PREFIXES)


def settings(run: Run) -> dict[str, str]:
    config = {k: v for k, v in run.config.items() if not is_incidental(k)}
    config.setdefault("router_aux_loss_coef", 0.0)  # as in releases that lacked it
    made_from = config | run.given | {"algorithm": run.algorithm, "model": run.model}
    if run.changes:
        made_from["changes"] = run.changes
    return {name: _show(value) for name, value in made_from.items()}


def _show(value: Any) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, sort_keys=True, ensure_ascii=False)
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def differing(runs: list[Run]) -> list[str]:
    each = [settings(run) for run in runs]
    return [name for name in dict.fromkeys(n for s in each for n in s) if len({s.get(name) for s in each}) > 1]


def bands(runs: list[Run]) -> dict[str, list[Run]]:
    """Runs that differ only in incidental settings, under a label that no other band has."""
    grouped: dict[frozenset[tuple[str, str]], list[Run]] = {}
    for run in runs:
        grouped.setdefault(frozenset(settings(run).items()), []).append(run)
    groups = list(grouped.values())
    described = [_describe(group[0], [other[0] for other in groups]) for group in groups]
    names = [_run_name(group) for group in groups]
    labels = [name if name and names.count(name) == 1 else text for name, text in zip(names, described, strict=True)]
    counts = Counter(labels)
    labelled = {}
    for number, (label, group) in enumerate(zip(labels, groups, strict=True), 1):
        if not label or (len(label) > MAX_LABEL and label not in names) or counts[label] > 1:
            label = group[0].folder.resolve().name
        labelled[f"{label} ({number})" if label in labelled else label] = group
    return labelled


def _run_name(group: list[Run]) -> str:
    """The name that the user gave all these runs. One that only repeats output_dir was not chosen."""
    names = {str(run.config.get("run_name") or "") for run in group}
    return names.pop() if len(names) == 1 and names != {group[0].config.get("output_dir")} else ""


def _describe(run: Run, everyone: list[Run]) -> str:
    parts = []
    if len(everyone) == 1 or any(other.algorithm != run.algorithm for other in everyone):
        parts.append(run.algorithm.upper())
    if len(models := {other.model for other in everyone}) > 1:
        short = {model: model.rstrip("/").rpartition("/")[2] for model in models}
        parts.append(short[run.model] if len(set(short.values())) == len(models) else run.model)
    # Algorithms have different defaults, so only what varies within one is a choice that the user made.
    own = settings(run)
    kin = [other for other in everyone if other.algorithm == run.algorithm]
    hidden = ("model", "model_name_or_path", "order of the rewards")
    for name in differing(kin):
        if name.startswith("reward ") and name in own:
            versions = list(dict.fromkeys(filter(None, (settings(other).get(name) for other in kin))))
            parts.append(f"{name}, version {versions.index(own[name]) + 1}" if len(versions) > 1 else name)
        elif not (name in hidden or name.startswith("reward ")):
            parts.append(f"{name}={own.get(name)}")
    return ", ".join(parts)
