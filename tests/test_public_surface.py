"""What has been released stays. To add to it on purpose: `python -m tests.test_public_surface`."""

import dataclasses
import inspect
import json
import tempfile
from pathlib import Path

import covey
from covey.cli import _COMMANDS, check, demo, evaluate, train
from covey.compat.names import PATHS
from covey.config.spellings import ALIASES, NO_JOB
from tests import tiny
from tests.rollout.test_tool_updates import tool_trainer
from tests.run.released import TURNS

WITH_A_JOB_NOW = [
    name
    for name in """full_determinism hub_strategy ignore_data_skip log_level log_unique_prompts logging_dir
    restore_callback_states_from_checkpoint save_only_model wandb_log_unique_prompts vllm_group_port
    vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout""".split()  # noqa: SIM905
    if ALIASES.get(name, name) in covey.GRPOConfig.__dataclass_fields__
]
PINNED = Path(__file__).with_name("public-surface.json")


def arguments(name, function):
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        where = place if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.name.lower()
        yield f"{name}({where}: {p.name}{'' if p.default is p.empty else f'={p.default!r}'})"


def default_of(field):
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return ... if default is dataclasses.MISSING else default


def names_and_arguments():
    yield from (f"command {name}" for name in _COMMANDS)
    yield from (f"spelling {old} = {new}" for old, new in ALIASES.items())
    yield from (f"accepted {name}" for name in (*NO_JOB, *WITH_A_JOB_NOW))
    yield from (f"covey.{path}.{name}" for path, names in PATHS.items() for name in names.split())
    for owner in (train.TrainInputs, evaluate.EvalInputs, demo.DemoModel, check.CheckOptions):
        yield from (f"flag --{field.name}" for field in dataclasses.fields(owner))
    for module in (covey, covey.functional, covey.rewards):
        for short in module.__all__:
            yield (name := f"{module.__name__}.{short}")
            thing = getattr(module, short)
            if dataclasses.is_dataclass(thing):
                yield from (f"{name}.{field.name}={default_of(field)!r}" for field in dataclasses.fields(thing))
            elif inspect.isfunction(thing):
                yield from arguments(name, thing)
            elif short == "ArgumentParser":
                for method, function in vars(thing).items():
                    if not method.startswith("_"):
                        yield from arguments(f"{name}.{method}", function)
            elif short == "DistillationTrainer":
                yield from arguments(f"{name}.__init__", thing.__init__)
            elif short in ("GRPOTrainer", "Environment"):  # the other trainers share their methods with this one
                for method, function in inspect.getmembers(thing, inspect.isfunction):
                    if not method.startswith("_") or (method, short) == ("__init__", "GRPOTrainer"):
                        yield from arguments(f"{name}.{method}", function)
    with tempfile.TemporaryDirectory() as folder, (trainer := tiny.trainer("grpo", folder)).open_run() as run:
        for owner, thing in (("trainer", trainer), ("open run", run)):
            yield from (f"{owner}.{name}" for name in dir(thing) if not name.startswith("_"))


def kind_of(value):
    """Such as "list of int". Covey's own classes are all "record", as their names and places are not promised."""
    if isinstance(value, list):
        return f"list of {' or '.join(sorted({kind_of(item) for item in value}))}" if value else "list"
    return "record" if type(value).__module__.startswith("covey") else type(value).__name__


def attributes(name, record):
    for attribute in dir(record):
        if attribute.startswith("_") or attribute in ("add_turn", "add_reply"):  # those two are for samplers
            continue
        value = getattr(record, attribute)
        if callable(value):
            yield f"returned {name}.{attribute}(): {kind_of(value())}"
        else:
            yield f"returned {name}.{attribute}: {kind_of(value)}"


def what_sample_returns():
    for case, options in {"text": {}, "episode": TURNS | {"as_chat": True, "reward_funcs": tiny.count_a}}.items():
        trainer = tiny.trainer(**options)
        rollouts = trainer.sample([{"prompt": "ab", "answer": "c"}])
        trainer.score(rollouts)
        yield from attributes(f"{case} rollouts", rollouts)
        yield from attributes(f"{case} group", rollouts.groups[0])
        yield from attributes(f"{case} prompt", rollouts.prompts[0])
        yield from attributes(f"{case} completion", max(rollouts.completions, key=lambda row: len(row.ids)))


def outside_sampler(prompts, trainer):
    rows = range(len(prompts))
    return {
        "prompt_ids": [trainer.processing_class.encode(prompt) for prompt in prompts],
        "completion_ids": [[4 + row % 4, tiny.EOS] for row in rows],
        "logprobs": [[-2.0, -2.0] for _ in rows],
    }


def logged(trainer):
    trainer.train()
    return {name for line in trainer.state.log_history for name in line}


def metrics_of(kind, folder):
    """By the feature that brings them. Those of every run are listed once."""

    def make(**options):
        return tiny.trainer(kind, tempfile.mkdtemp(dir=folder), max_steps=1, **{"beta": 0.1} | options)

    trainer = make()
    always = logged(trainer)
    evaluation = trainer.evaluate(tiny.rows(["ab", "d"])).keys()
    comparison = trainer.evaluate(tiny.rows(["ab", "d"]), compare_to=tiny.model(seed=1)).keys()
    with_tools, _ = tool_trainer(kind, folder=tempfile.mkdtemp(dir=folder), max_steps=1)
    corrected = make(rollout_func=outside_sampler, vllm_importance_sampling_correction=True)
    by_hand = make()
    return {
        "logged": always,
        "logged only with a reference": always - logged(make(beta=0.0)),
        "logged with dynamic sampling": logged(make(dynamic_sampling=True)) - always,
        "logged with tools": logged(with_tools) - always,
        "logged with an environment": logged(make(**TURNS)) - always,
        "logged with the sampler correction": logged(corrected) - always,
        "from train()": make().train().metrics,
        "from update()": by_hand.update(by_hand.sample()),
        "from evaluate()": evaluation,
        "from evaluate(compare_to)": comparison - evaluation,
    }


def metric_names():
    routed = [row | {"teacher_id": "a"} for row in tiny.rows()]
    distiller = tiny.distiller(teacher_model={"a": tiny.teacher()}, train_dataset=routed, max_steps=1)
    yield from (f"metric of distillation, logged: {name}" for name in logged(distiller))
    yield from (f"metric of distillation, from evaluate(): {name}" for name in distiller.evaluate(routed[:2]))
    for kind in ("grpo", "rloo", "ppo"):
        with tempfile.TemporaryDirectory() as folder:
            for source, names in metrics_of(kind, folder).items():
                yield from (f"metric of {kind}, {source}: {name}" for name in names)


def whole_surface():
    return {*names_and_arguments(), *what_sample_returns(), *metric_names()}


def test_the_public_surface_is_as_pinned():
    pinned, present = set(json.loads(PINNED.read_text())), whole_surface()
    assert pinned - present == set(), "these were released, and must stay"
    assert present - pinned == set(), "these would be promised for good; pin them if that is meant"


if __name__ == "__main__":
    earlier = json.loads(PINNED.read_text()) if PINNED.exists() else []
    PINNED.write_text(json.dumps(sorted({*earlier, *whole_surface()}), indent=0) + "\n")
