"""Covey: fast, exact online RL for language models.

The names here, in `covey.rewards` and in `covey.functional` are the public interface, with the paths of TRL's that
`compat/names.py` lists. Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from covey.compat import imports as _imports
from covey.compat import names as _names

if TYPE_CHECKING:
    from covey.compat.chats import (
        apply_chat_template,
        extract_prompt,
        is_conversational,
        is_conversational_from_value,
        maybe_apply_chat_template,
        maybe_convert_to_chatml,
        maybe_extract_prompt,
        prepare_multimodal_messages,
    )
    from covey.compat.mixture import DatasetMixtureConfig, get_dataset
    from covey.compat.model_setup import clone_chat_template, create_reference_model, get_kbit_device_map
    from covey.compat.parser import ArgumentParser
    from covey.compat.parser import ArgumentParser as TrlParser
    from covey.compat.verbosity import init_zero_verbose
    from covey.config.algorithms import DistillationConfig, GRPOConfig, PPOConfig, RLOOConfig
    from covey.config.scripts import ModelConfig, ScriptArguments, get_peft_config, get_quantization_config
    from covey.errors import RewardError, TrainingError, UsageError
    from covey.rollout.endpoint import Endpoint
    from covey.rollout.environments import Environment
    from covey.trainer import DistillationTrainer, GRPOTrainer, PPOTrainer, RLOOTrainer

__version__ = "0.1.0"
__all__ = [
    "ArgumentParser",
    "DatasetMixtureConfig",
    "DistillationConfig",
    "DistillationTrainer",
    "Endpoint",
    "Environment",
    "GRPOConfig",
    "GRPOTrainer",
    "ModelConfig",
    "PPOConfig",
    "PPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardError",
    "ScriptArguments",
    "TrainingError",
    "TrlParser",
    "UsageError",
    "apply_chat_template",
    "clone_chat_template",
    "create_reference_model",
    "extract_prompt",
    "get_dataset",
    "get_kbit_device_map",
    "get_peft_config",
    "get_quantization_config",
    "init_zero_verbose",
    "is_conversational",
    "is_conversational_from_value",
    "maybe_apply_chat_template",
    "maybe_convert_to_chatml",
    "maybe_extract_prompt",
    "prepare_multimodal_messages",
]

# Lightest first: a name loads no more than it needs, so that configs and --help do without torch.
_HOMES = (
    *("errors", "config.algorithms", "config.scripts", "compat.parser", "compat.chats", "compat.mixture"),
    *("compat.verbosity", "rollout.endpoint", "rollout.environments", "compat.model_setup", "trainer"),
)

_imports.install()


def __getattr__(name: str) -> Any:
    if name in ("rewards", "functional") or name in _names.PATHS:
        return importlib.import_module(f"covey.{name}")
    for home in _HOMES if name in __all__ else ():
        module = importlib.import_module(f"covey.{home}")
        if found := vars(module).get("ArgumentParser" if name == "TrlParser" else name):
            return found
    raise AttributeError(f"module 'covey' has no attribute {name!r}. {_names.LACKING.get(name, '')}".strip())


def __dir__() -> list[str]:
    return [*__all__, "functional", "rewards"]
