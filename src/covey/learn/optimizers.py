"""The optimizer that a config names, or that the user made."""

from typing import Any

import torch
from torch import nn

from covey.config.common import Optimizer
from covey.console import log
from covey.errors import UsageError
from covey.models.network import Network
from covey.parallel.choosing import launcher_flag
from covey.parallel.shards import local

_PLAIN = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "rmsprop": torch.optim.RMSprop}
_NOT_SETTINGS = ("params", "param_names")


def make_optimizer(parameters: list[nn.Parameter], options: Optimizer) -> torch.optim.Optimizer:
    """With the settings that transformers gives the optimizer of that name."""
    _check_sharding(parameters, options)
    matrices = [weight for weight in parameters if weight.dim() > 1]
    vectors = [weight for weight in parameters if weight.dim() <= 1]
    decays = ((matrices, options.weight_decay), (vectors, 0.0))
    groups = [{"params": weights, "weight_decay": decay} for weights, decay in decays if weights]
    name = options.optim
    rate = options.learning_rate
    if name in _PLAIN:
        return _PLAIN[name](groups, lr=rate)
    if name == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=rate, scale_parameter=False, relative_step=False)
    if name.startswith("adamw_torch"):
        betas = (options.adam_beta1, options.adam_beta2)
        fused = name.endswith("fused") or None
        return torch.optim.AdamW(groups, lr=rate, betas=betas, eps=options.adam_epsilon, fused=fused)
    return _from_bitsandbytes(groups, options)


def _from_bitsandbytes(groups: list[Any], options: Optimizer) -> torch.optim.Optimizer:
    name = options.optim
    try:
        from bitsandbytes import optim
    except ImportError as error:
        raise UsageError(f"optim={name} needs bitsandbytes: install Covey's `qlora` extra.") from error
    settings: dict[str, Any] = {"lr": options.learning_rate, "optim_bits": 8 if name.endswith("8bit") else 32}
    if name.startswith("rmsprop"):
        return optim.RMSprop(groups, **settings)
    settings["is_paged"] = name.startswith("paged")
    betas = (options.adam_beta1, options.adam_beta2)
    if "lion" in name:
        return optim.Lion(groups, betas=betas, **settings)
    if "ademamix" in name:
        return optim.AdEMAMix(groups, betas=(*betas, 0.9999), alpha=5.0, eps=options.adam_epsilon, **settings)
    return optim.AdamW(groups, betas=betas, eps=options.adam_epsilon, **settings)


def _check_sharding(parameters: list[nn.Parameter], options: Optimizer) -> None:
    name = options.optim
    is_fsdp = type(local(parameters[0])) is not type(parameters[0].detach())
    is_zero = getattr(options, "deepspeed", None) or launcher_flag("ACCELERATE_USE_DEEPSPEED")
    is_in_torch = name in _PLAIN or name.startswith("adamw_torch")
    if name == "adafactor" and (is_fsdp or is_zero):
        cause = "it needs each matrix whole"
    elif name == "adagrad" and is_zero:
        cause = "DeepSpeed replaces it with one that no schedule or checkpoint reaches"
    elif not is_in_torch and is_fsdp:
        cause = "bitsandbytes does not take sharded tensors"
    else:
        return
    engine = "FSDP2" if is_fsdp else "ZeRO"
    raise UsageError(f"optim={name} cannot go with {engine}, as {cause}. Use DDP, or optim=adamw_torch_fused.")


def adopt_optimizer(
    parameters: list[nn.Parameter], optimizer: torch.optim.Optimizer, network: Network
) -> torch.optim.Optimizer:
    """The user's own, with a further group for each part that must train and of which it holds nothing.

    Where it holds some of a part's weights, it is taken to hold those that are meant to train.
    """
    theirs = {weight for group in optimizer.param_groups for weight in group["params"]}
    holds_policy = not theirs.isdisjoint(network.policy.parameters())
    names = {weight: name for name, weight in network.named_parameters()}
    first_group = {key: value for key, value in optimizer.param_groups[0].items() if key not in _NOT_SETTINGS}

    def add(weights: list[nn.Parameter], settings: dict[str, Any]) -> None:
        if weights and theirs.isdisjoint(weights):
            is_named = "param_names" in optimizer.param_groups[0]
            optimizer.add_param_group(settings | {"params": [(names[w], w) if is_named else w for w in weights]})
            theirs.update(weights)

    if holds_policy:  # it may have been made before the adapter was
        add(_adapter_weights(network.policy.model), first_group)
    if theirs.isdisjoint(parameters):
        raise UsageError(
            "The optimizer holds none of the weights that train. Load the model yourself, make the optimizer from its "
            "parameters, and pass both."
        )
    if theirs.isdisjoint(_trained(network.policy)):
        log.warning("The optimizer holds none of the policy's weights, so only the critic is trained.")
    if network.critic is not None:
        add([weight for weight in _trained(network.critic) if names[weight].startswith("critic.")], first_group)
    if network.value_head is not None:
        add(_trained(network.value_head), settings={})
    return optimizer


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def _adapter_weights(model: nn.Module) -> list[nn.Parameter]:
    adapters = set(getattr(model, "peft_config", ()))
    return [
        weight for name, weight in model.named_parameters() if weight.requires_grad and adapters & {*name.split(".")}
    ]
