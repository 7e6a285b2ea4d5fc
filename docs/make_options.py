"""Prints options.md from the configs. `make options` runs it, and a test checks that the page is current."""

import dataclasses

from covey.cli.evaluate import EvalInputs
from covey.cli.inputs import Inputs
from covey.cli.train import TrainInputs
from covey.config.algorithms import DistillationConfig, GroupConfig, GRPOConfig, PPOConfig, RLOOConfig
from covey.config.common import SECTIONS
from covey.config.scripts import ModelConfig, ScriptArguments
from covey.config.spellings import ALIASES, NO_JOB, NOT_FOLLOWED, ONLY_OFF


def table(title: str, owner: type) -> str:
    rows = [f"## {title}\n", "| Option | Default | Meaning |", "|---|---|---|"]
    for field in dataclasses.fields(owner):
        if field.name in owner.__annotations__:
            older = [old for old in ALIASES if ALIASES[old] == field.name and old not in owner._misleading]
            names = ", ".join(f"`{name}`" for name in (field.name, *older))
            choices = [f"`{x}`" for x in field.within if isinstance(x, str)] if isinstance(field.within, tuple) else []
            meaning = field.metadata["help"] + (f" One of {', '.join(choices)}." if choices else "")
            rows.append(f"| {names} | `{field.default}` | {meaning} |")
    return "\n".join(rows)


def page() -> str:
    parts = ["# Options", "Made from the configs by `make options`. Further names in a row are older spellings."]
    parts += [table(str(owner.__doc__), owner) for owner in (*SECTIONS, GroupConfig)]
    parts += [
        table(owner.__name__, owner)
        for owner in (GRPOConfig, RLOOConfig, PPOConfig, DistillationConfig, ModelConfig, ScriptArguments)
    ]
    parts += [
        table(*pair)
        for pair in (("All commands", Inputs), ("Training commands", TrainInputs), ("covey eval", EvalInputs))
    ]
    idle = ", ".join(f"`{name}`" for name in sorted(NO_JOB - set(NOT_FOLLOWED)))
    why_idle = "In TRL these choose how the work is done, or are for scripts and trackers, which can read them here too"
    parts += ["## Accepted, with no job", f"{why_idle}: {idle}."]
    warned = (f"- `{name}`, unless `{done!r}`: {why}." for name, (done, why) in NOT_FOLLOWED.items())
    parts += ["## Accepted, with a warning", "\n".join(warned)]
    refused = (f"- `{name}`: {why}." for name, (_, why) in ONLY_OFF.items())
    return "\n\n".join([*parts, "## Refused, unless switched off", "\n".join(refused)])


if __name__ == "__main__":
    print(page())
