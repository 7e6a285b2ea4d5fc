"""The parts of a wrapped model: the language model, and the towers and projectors that text never reaches."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from covey.console import log
from covey.models.backbone import Backbone, dropout_mode, layers_of, unwrapped
from covey.models.network import Network
from covey.models.overrides import overridden

_LARGE = 10**7  # weights


def is_wrapped(config: Any) -> bool:
    return any(isinstance(value, PreTrainedConfig) for value in vars(config).values())


def text_only_name(model: Any, name: str) -> str | None:
    """What a module or weight of the wrapped model is called in its text-only class. None if that lacks it."""
    decoder = model.get_decoder()
    head = model.get_output_embeddings()
    is_that_class = head in decoder.children()
    own_names = {decoder: []} if is_that_class else {decoder: ["model"], head: ["lm_head"]}
    path = name.split(".")
    module = model
    for depth, step in enumerate(path, 1):
        module = getattr(module, step, None)
        if isinstance(module, nn.Module) and module in own_names:
            return ".".join(own_names[module] + path[depth:])
    return None


def unused_weights(module: nn.Module) -> set[str]:
    """The names of those that no pass reaches, in a model or in anything that holds models. Call it before sharding."""
    found = {weight for model in _outermost_models(module) for weight in _unused_in(model)}
    found -= set(map(module.get_parameter, picture_weights(module)))
    return {name for name, weight in module.named_parameters() if weight in found}


def picture_weights(module: nn.Module) -> set[str]:
    """The names of those that only pictures reach. None in a run with no pictures."""
    return {
        f"{place}.model.{name}".lstrip(".")
        for place, part in module.named_modules()
        if isinstance(part, Backbone) and part.sight
        for name in part.sight.found.weights
    }


def trains_a_large_tower(network: Network) -> bool:
    """It has many patches for each token, so a micro-batch's limit on tokens does not bound its activations."""
    sights = [backbone.sight for backbone in network.backbones if backbone.sight]
    encoders = [sight.encoder for sight in sights if sight.encoder is not None and not sight.keeps_outputs]
    sizes = (sum(getattr(weight, "ds_numel", weight.numel()) for weight in each.parameters()) for each in encoders)
    return any(size > _LARGE for size in sizes)


def tower_names(model: nn.Module) -> list[str]:
    """The outermost modules in which no weight is used."""
    unused = _unused_in(model)
    names: list[str] = []
    for name, module in model.named_modules() if unused else ():
        weights = set(module.parameters())
        if weights and weights <= unused and not name.startswith(tuple(f"{outer}." for outer in names)):
            names.append(name)
    return names


def drop_weights(module: nn.Module, names: Collection[str]) -> None:
    for name in names:
        owner, _, key = name.rpartition(".")
        module.get_submodule(owner).register_parameter(key, None)


def _outermost_models(module: nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in _outermost_models(child)]


def _unused_in(model: Any) -> set[nn.Parameter]:
    """Those beside the language model that a pass over text does not read. If that pass fails, none."""
    model = unwrapped(model)
    if not isinstance(model, PreTrainedModel) or not is_wrapped(model.config):
        return set()
    decoder = model.get_decoder()
    inner = [part for part in decoder.modules() if isinstance(part, PreTrainedModel)]
    towers_inside = [part for part in inner if type(part.config) is not type(decoder.config)]
    head = model.get_output_embeddings() or decoder  # a classifier has none
    beside = set(model.parameters()) - {*decoder.parameters(), *head.parameters()}
    beside |= {weight for tower in towers_inside for weight in tower.parameters()}

    if not beside:
        return beside

    # The decoder's layers are left out of the pass: they take long, and some have kernels for a GPU alone.
    layers = {layer for layer in layers_of(decoder) if beside.isdisjoint(layer.parameters())}
    stacks = [part for part in decoder.modules() if isinstance(part, nn.ModuleList) and layers & set(part)]
    no_layers = overridden("_modules", [(stack, {}) for stack in stacks])
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.get_input_embeddings().weight.device)
    try:
        with torch.no_grad(), dropout_mode(model, False), no_layers, Reads() as reads:
            model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    except Exception as error:
        _warn_once(f"A trial of {type(model).__name__} on text fails ({error!s:.120}), so its towers train too.")
        return set()
    return beside - reads.weights


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


class Reads(TorchFunctionMode):
    """Notes each weight from which a tensor is computed."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: set[nn.Parameter] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor | tuple | list) and not isinstance(result, torch.Size):
            for given in (*args, *(kwargs or {}).values()):
                parts = given if isinstance(given, list | tuple) else [given]
                self.weights.update(part for part in parts if isinstance(part, nn.Parameter))
        return result
