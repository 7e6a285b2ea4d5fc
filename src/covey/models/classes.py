"""Which class a checkpoint is loaded as."""

import copy
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING, AutoModelForCausalLM

from covey.errors import UsageError
from covey.models.towers import is_wrapped

_IN_REMOTE_CODE = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForMultimodalLM")


def refuse_encoder_decoder(config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        name = config.name_or_path or "The model"
        raise UsageError(f"{name} is an encoder-decoder ({config.model_type}). Covey trains decoder-only models.")


def own_class(config: Any, trust_remote_code: bool) -> Any:
    """That in `architectures`. Where that names none that generates, the one that holds the most of the checkpoint."""
    remote = getattr(config, "auto_map", None) or {}
    if trust_remote_code and (auto := next((name for name in _IN_REMOTE_CODE if name in remote), None)):
        return getattr(transformers, auto)
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not is_wrapped(config):
        return AutoModelForCausalLM
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if getattr(named, "config_class", None) is type(config) and named.can_generate():  # type: ignore[union-attr]
            return named
        if name == getattr(text_only_class(config), "__name__", None):
            return AutoModelForCausalLM
    is_multimodal = type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING
    return transformers.AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM


def text_only_class(config: Any) -> Any:
    """The class as which `AutoModelForCausalLM` takes the language model out of a wrapped checkpoint, if it does."""
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_inner = is_wrapped(config) and getattr(causal, "config_class", type(config)) is not type(config)
    return causal if is_inner else None


def has_classifier(config: Any) -> bool:
    is_remote = "AutoModelForSequenceClassification" in (getattr(config, "auto_map", None) or ())
    return is_remote or type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def skeleton(kind: Any, config: Any, trust_remote_code: bool = False) -> Any:
    """A model of that class with no weights, for its modules' names."""
    config = copy.deepcopy(config)
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        if hasattr(kind, "from_config"):
            return kind.from_config(config, trust_remote_code=trust_remote_code)
        return kind(config)
