"""Covey: fast, exact online RL for language models.

The names here, in `covey.rewards` and in `covey.functional` are the public interface. Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.config.algorithms import GRPOConfig, PPOConfig, RLOOConfig
    from covey.config.parser import ArgumentParser
    from covey.config.parser import ArgumentParser as TrlParser
    from covey.config.scripts import ModelConfig, ScriptArguments, get_peft_config, get_quantization_config
    from covey.errors import RewardError, TrainingError, UsageError
    from covey.rollout.environments import Environment
    from covey.trainer import GRPOTrainer, PPOTrainer, RLOOTrainer

__version__ = "0.1.0"
__all__ = [
    "ArgumentParser",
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
    "get_peft_config",
    "get_quantization_config",
]

# Lightest first: a name loads no more than it needs, so that configs and --help do without torch.
_HOMES = ("errors", "config.algorithms", "config.scripts", "config.parser", "rollout.environments", "trainer")


def __getattr__(name: str) -> Any:
    if name in ("rewards", "functional"):
        return importlib.import_module(f"covey.{name}")
    for home in _HOMES if name in __all__ else ():
        module = importlib.import_module(f"covey.{home}")
        if found := getattr(module, "ArgumentParser" if name == "TrlParser" else name, None):
            return found
    raise AttributeError(f"module 'covey' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "functional", "rewards"]
