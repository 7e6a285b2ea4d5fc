"""What a checkpoint's state holds, under what names, in each version. docs/checkpoints.md has it in prose.

The names here are the format. They are spelt out, so that no change to a class can change a stored run.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from covey.config.plan import Plan
from covey.learn.batch import Batch, Experience, Measurements
from covey.rollout.scoring import Verdict
from covey.run.draw import Draw
from covey.run.stored_pictures import PictureReader, PictureWriter
from covey.trace import Branch, Group, Prompt, Segment, Trace

# Each of these is {the name in a checkpoint: the attribute that it comes from}.
COUNTERS = {
    "draws": "draws",
    "num_tokens": "tokens",
    "episode": "episodes",
    "skipped_steps": "skipped_steps",
    "skips_in_a_row": "skips_in_a_row",
}
IN_HAND = {"steps": "steps_left", "fresh": "on_policy", "records": "shown_groups"}
PLAN = {
    "prompts": "prompts",
    "group": "group_size",
    "parts": "minibatches",
    "passes": "epochs",
    "step_is_rollout": "step_is_rollout",
}
TRAINER_STATE = {
    name: name
    for name in (
        *("global_step", "epoch", "max_steps", "log_history", "num_input_tokens_seen"),
        *("best_metric", "best_global_step", "best_model_checkpoint"),
    )
}
_DRAW = {name: name for name in ("position", "epoch", "number", "step", "epoch_then")}
_VERDICT = {name: name for name in ("scores", "extra", "metrics")}
_MEASUREMENTS = {name: name for name in ("entropy", "sampled", "old", "ref", "values", "correction")}
_ROLLOUT = "rollout/"


def stored(names: Mapping[str, str], source: Any) -> dict[str, Any]:
    return {name: getattr(source, attribute) for name, attribute in names.items()}


def attributes(names: Mapping[str, str], saved: Mapping[str, Any]) -> dict[str, Any]:
    return {attribute: saved[name] for name, attribute in names.items()}


def read_plan(saved: Mapping[str, Any]) -> Plan:
    return Plan(**attributes(PLAN, saved))


def stored_experience(experience: Experience, pictures: PictureWriter) -> dict[str, Any]:
    def branch(found: Branch) -> dict[str, Any]:
        return pictures.stored("ids", found.ids) | {"start": found.start}

    batch = experience.batch
    entries = stored(_MEASUREMENTS, experience.measured) | {
        "branches": [list(map(branch, row)) for row in batch.rows],
        "group_size": batch.group_size,
        "mask": batch.mask,
        "failed": sorted(batch.failed),
        "advantages": experience.advantages,
        "returns": experience.returns,
    }
    if batch.teachers:
        entries["teachers"] = list(batch.teachers)
    return {_ROLLOUT + name: value for name, value in entries.items()}


def read_experience(tensors: Mapping[str, Any], version: int, pictures: PictureReader) -> Experience | None:
    """None if no rollout was in hand."""
    saved = {name.removeprefix(_ROLLOUT): tensors[name] for name in tensors if name.startswith(_ROLLOUT)}
    if not saved:
        return None
    if version == 1:
        saved = _rollout_from_version_1(saved)
    rows = [tuple(Branch(tuple(pictures.ids("ids", each)), each["start"]) for each in row) for row in saved["branches"]]
    failed = frozenset(saved.get("failed", ()))
    batch = Batch(rows, saved["group_size"], saved["mask"], failed=failed, teachers=saved.get("teachers", ()))
    return Experience(batch, Measurements(**attributes(_MEASUREMENTS, saved)), saved["advantages"], saved["returns"])


def stored_draw(
    draw: Draw, groups: list[Group] | None, verdicts: Mapping[tuple[str, int], Verdict], pictures: PictureWriter
) -> dict[str, Any]:
    """A rollout that is ahead. Its rows are not stored, as they may hold anything: a resume reads them again."""

    def completion(trace: Trace) -> dict[str, Any]:
        return {name: getattr(trace, name) for name in ("ids", "logprobs", "entropy", "text", "finished")}

    def group(found: Group) -> dict[str, Any]:
        return pictures.stored("prompt_ids", found.prompt.ids) | {"completions": list(map(completion, found.traces))}

    return stored(_DRAW, draw) | {
        "prompts": len(draw.prompts),
        "groups": None if groups is None else list(map(group, groups)),
        "verdicts": [{"reward": name, "group": place} | stored(_VERDICT, x) for (name, place), x in verdicts.items()],
    }


def read_draw(saved: Mapping[str, Any], prompts: list[Prompt], pictures: PictureReader) -> Draw:
    def group(prompt: Prompt, found: Mapping[str, Any]) -> Group:
        root = Segment(tuple(pictures.ids("prompt_ids", found)))
        traces = []
        for row in found["completions"]:
            entropy = row["entropy"] and tuple(row["entropy"])
            turn = Segment(tuple(row["ids"]), root, by_policy=True, logprobs=tuple(row["logprobs"]), entropy=entropy)
            traces.append(Trace((turn,), row["text"], row["finished"]))
        return Group(replace(prompt, ids=list(root.ids)), tuple(traces))

    groups = saved["groups"] and list(map(group, prompts, saved["groups"]))
    verdicts = {(x["reward"], x["group"]): Verdict(**attributes(_VERDICT, x)) for x in saved["verdicts"]}
    return Draw(prompts, **attributes(_DRAW, saved), groups=groups, verdicts=verdicts)


def _rollout_from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """It had `prompts`, one for each group, and flat `completions`. In all else the two versions are the same."""
    group_size = len(saved["completions"]) // len(saved["prompts"])
    prompts = [prompt for prompt in saved["prompts"] for _ in range(group_size)]
    branches = [
        [{"ids": prompt + completion, "start": len(prompt)}]
        for prompt, completion in zip(prompts, saved["completions"], strict=True)
    ]
    return saved | {"branches": branches, "group_size": group_size}
