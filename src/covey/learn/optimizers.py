"""The optimizer that a config names, or that the user made."""

import torch
from torch import nn

from covey.config.common import Optimizer
from covey.errors import UsageError
from covey.models.network import Network


def make_optimizer(parameters: list[nn.Parameter], options: Optimizer) -> torch.optim.Optimizer:
    matrices = [weight for weight in parameters if weight.dim() > 1]
    vectors = [weight for weight in parameters if weight.dim() <= 1]
    decays = ((matrices, options.weight_decay), (vectors, 0.0))
    groups = [{"params": weights, "weight_decay": decay} for weights, decay in decays if weights]
    name = options.optim
    rate = options.learning_rate
    if name == "sgd":
        return torch.optim.SGD(groups, lr=rate)
    betas = (options.adam_beta1, options.adam_beta2)
    if name.startswith("adamw_torch"):
        fused = name.endswith("fused") or None
        return torch.optim.AdamW(groups, lr=rate, betas=betas, eps=options.adam_epsilon, fused=fused)
    try:
        from bitsandbytes import optim
    except ImportError as error:
        raise UsageError(f"optim={name} needs bitsandbytes: install Covey's `qlora` extra.") from error
    paged = "Paged" if name.startswith("paged") else ""
    bits = 32 if name.endswith("32bit") else 8
    return getattr(optim, f"{paged}AdamW{bits}bit")(groups, lr=rate, betas=betas, eps=options.adam_epsilon)


def adopt_optimizer(
    parameters: list[nn.Parameter], optimizer: torch.optim.Optimizer, network: Network
) -> torch.optim.Optimizer:
    """The user's own, with the value head, which they could not have given it."""
    theirs = {weight for group in optimizer.param_groups for weight in group["params"]}
    if not theirs & set(parameters):
        raise UsageError("The optimizer holds none of the weights that train. Make it after adding the adapter.")
    if network.value_head is not None:
        optimizer.add_param_group({"params": list(network.value_head.parameters())})
    return optimizer
