"""The model inside what users wrap one in, and what tells a reward model from a reward function."""

from typing import Any

import transformers
from torch import nn

from covey.calling import parameters_of
from covey.models.backbone import unwrapped

_ONLY_FUNCTIONS_TAKE = {"prompts", "completions", "completion_ids"}


def is_pipeline(source: Any) -> bool:
    """By name, as importing transformers' pipelines takes seconds."""
    return any(kind.__name__ == "Pipeline" for kind in type(source).__mro__) and hasattr(source, "model")


def bare(source: Any) -> Any:
    """Without torch.compile, DataParallel, DDP or a pipeline, none of which changes what the model computes."""
    if isinstance(source, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return bare(source.module)
    if isinstance(source, nn.Module) and "_orig_mod" in dict(source.named_children()):
        return bare(source._orig_mod)
    return bare(source.model) if is_pipeline(source) else source


def core_of(model: nn.Module) -> Any:
    """The outermost part that has a transformers config, or None."""
    parts = unwrapped(model).modules()
    return next(
        (part for part in parts if isinstance(getattr(part, "config", None), transformers.PreTrainedConfig)), None
    )


def reads_tokens(source: Any) -> bool:
    """Whether it is a model. A module whose `forward` takes the completions is a reward function."""
    model = bare(source)
    if not isinstance(model, nn.Module) or core_of(model) is None:
        return False
    names = set(parameters_of(model))
    if names & _ONLY_FUNCTIONS_TAKE:
        return False
    return "input_ids" in names or isinstance(unwrapped(model), transformers.PreTrainedModel)
