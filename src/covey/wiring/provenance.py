"""What a run is made from, in the short texts that its record holds."""

import inspect
import json
from typing import Any

from covey.arguments import Arguments
from covey.digests import code_digest, digest, spelt
from covey.learn.teachers import Teachers
from covey.models.backbone import unwrapped
from covey.models.network import Network
from covey.parallel.shards import full
from covey.rollout.reward_model import RewardModel
from covey.run import files
from covey.wiring.prompts import Datasets

_HOOKS = ("environment", "agent", "rollout_func", "advantage_estimator", "objective")
# Of a model's config, these say nothing of what it computes.
_INCIDENTAL = ("_name_or_path", "transformers_version", "architectures", "use_cache", "dtype", "pad_token_id")


class Provenance:
    """Describes each function when it first meets it, since a function's state moves as a run goes."""

    def __init__(self, teachers: Teachers | None = None) -> None:
        self._teachers = teachers.by_name if teachers else {}
        self._met: dict[int, tuple[Any, str]] = {}

    def of(self, given: Arguments, datasets: Datasets, rewards: dict[str, Any]) -> dict[str, str]:
        tokenizer = datasets.encoder.tokenizer
        found = {
            "chat template": digest(spelt(tokenizer.chat_template)),
            "tokenizer": self._once(tokenizer, _tokenizer),
            "tokenizer's EOS": str(tokenizer.eos_token),
        }
        if datasets.processor is not None:
            found["processor"] = _processor(datasets.processor)
        held_out = {f"{infix}eval_dataset": stream for infix, stream in datasets.held_out.items()}
        for name, stream in ({"train_dataset": datasets.train} | held_out).items():
            if stream is not None:
                found[f"{name}, rows"] = str(stream.size or "a stream")
                found |= {f"{name}, column {column}": text for column, text in stream.column_digests.items()}
        for name, source in rewards.items():
            found[f"reward {name}"] = self._once(source, _reward_model if isinstance(source, RewardModel) else _code)
        if len(rewards) > 1:
            found["order of the rewards"] = ", ".join(rewards)
        found |= {f"teacher {name}".strip(): teacher.digest for name, teacher in self._teachers.items()}
        for place, tool in enumerate(given.tools or (), 1):
            found[f"tool {place}"] = self._once(tool, _tool)
        for name, factory in given.factories.items():
            found["environment_factory" if name is None else f"environment_factory {name}"] = self._once(factory, _code)
        found |= {name: self._once(hook, _code) for name in _HOOKS if (hook := getattr(given, name)) is not None}
        if given.trainer_class is not None:
            found["trainer"] = self._once(given.trainer_class, _code)
        if given.optimizer is not None:
            found["optimizer"] = self._once(given.optimizer, _optimizer)
        if given.scheduler is not None:
            found["scheduler"] = self._once(given.scheduler, _scheduler)
        if given.peft_config is not None:
            found["peft_config"] = self._once(given.peft_config, _adapter)
        return found

    def _once(self, thing: Any, describe: Any) -> str:
        if id(thing) not in self._met:
            self._met[id(thing)] = thing, describe(thing)
        return self._met[id(thing)][1]


def model_settings(network: Network) -> dict[str, Any]:
    settings = unwrapped(network.policy.model).config.to_dict()
    settings = {name: value for name, value in settings.items() if name not in _INCIDENTAL}
    settings["precision"] = str(network.autocast or next(network.parameters()).dtype)
    return json.loads(files.to_json(settings))


def _name(thing: Any) -> str:
    thing = getattr(thing, "func", thing) if not hasattr(thing, "__name__") else thing
    return str(getattr(thing, "__name__", type(thing).__name__))


def _code(thing: Any) -> str:
    return f"{_name(thing)} {code_digest(thing)}"


def _tool(tool: Any) -> str:
    """The model reads its signature and its docstring."""
    shown = digest(f"{inspect.getdoc(tool)} {spelt(list(inspect.signature(tool).parameters))}")
    return f"{_name(tool)} {shown} {code_digest(tool)}"


def _tokenizer(tokenizer: Any) -> str:
    return f"{len(tokenizer)} tokens {digest(ascii(sorted(tokenizer.get_vocab().items())))}"


def _processor(processor: Any) -> str:
    """Not by its classes' names, which tell only whether torchvision is installed."""
    settings = {name: value for name, value in processor.to_dict().items() if not isinstance(value, dict)}
    settings |= processor.image_processor.to_dict()
    kept = {name: value for name, value in settings.items() if not name.endswith(("_class", "_type"))}
    return digest(spelt({name: value for name, value in kept.items() if value is not None}))


def _reward_model(source: RewardModel) -> str:
    *_, head = source.model.parameters()
    return f"a model whose last weights come to {float(full(head).detach().float().abs().sum()):.5g}"


def _optimizer(optimizer: Any) -> str:
    groups = [{name: x for name, x in group.items() if "param" not in name} for group in optimizer.param_groups]
    return f"{_name(optimizer)}, learning rate {groups[0].get('initial_lr', groups[0]['lr'])} {digest(spelt(groups))}"


def _scheduler(scheduler: Any) -> str:
    rules = [code_digest(rule) for rule in getattr(scheduler, "lr_lambdas", ())]
    return f"{_name(scheduler)} {digest(spelt([scheduler.state_dict(), rules]))}"


def _adapter(config: Any) -> str:
    names = ("r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
    settings = ", ".join(f"{name}={value}" for name in names if (value := getattr(config, name, None)))
    targets = digest(spelt([getattr(config, name, None) for name in ("target_modules", "target_parameters")]))
    return f"{_name(config)}({settings}) {targets}"
