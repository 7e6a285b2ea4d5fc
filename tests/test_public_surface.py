"""What has been released stays. To add to it on purpose: `python -m tests.test_public_surface`."""

import dataclasses
import inspect
import json
from pathlib import Path

import covey
from covey.cli import _COMMANDS, demo, evaluate, train
from covey.config.spellings import ALIASES, NO_JOB

PINNED = Path(__file__).with_name("public-surface.json")


def arguments(name, function):
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        where = place if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.name.lower()
        yield f"{name}({where}: {p.name}{'' if p.default is p.empty else f'={p.default!r}'})"


def surface():
    yield from (f"command {name}" for name in _COMMANDS)
    yield from (f"spelling {old} = {new}" for old, new in ALIASES.items())
    yield from (f"accepted {name}" for name in NO_JOB)
    for owner in (train.TrainInputs, evaluate.EvalInputs, demo.DemoModel):
        yield from (f"flag --{field.name}" for field in dataclasses.fields(owner))
    for module in (covey, covey.functional, covey.rewards):
        for short in module.__all__:
            yield (name := f"{module.__name__}.{short}")
            thing = getattr(module, short)
            if dataclasses.is_dataclass(thing):
                yield from (f"{name}.{field.name}={field.default!r}" for field in dataclasses.fields(thing))
            elif inspect.isfunction(thing):
                yield from arguments(name, thing)
            elif short in ("GRPOTrainer", "Environment"):  # the other trainers share their methods with this one
                for method, function in inspect.getmembers(thing, inspect.isfunction):
                    if not method.startswith("_") or (method, short) == ("__init__", "GRPOTrainer"):
                        yield from arguments(f"{name}.{method}", function)


def test_the_public_surface_is_as_pinned():
    pinned, present = set(json.loads(PINNED.read_text())), set(surface())
    assert pinned - present == set(), "these were released, and must stay"
    assert present - pinned == set(), "these would be promised for good; pin them if that is meant"


if __name__ == "__main__":
    earlier = json.loads(PINNED.read_text()) if PINNED.exists() else []
    PINNED.write_text(json.dumps(sorted({*earlier, *surface()}), indent=0) + "\n")
