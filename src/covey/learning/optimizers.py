"""The optimizer that a config names."""

import torch
from torch import nn

from covey.errors import UsageError


def make_optimizer(
    parameters: list[nn.Parameter], name: str, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> torch.optim.Optimizer:
    matrices, vectors = [p for p in parameters if p.dim() > 1], [p for p in parameters if p.dim() <= 1]
    groups = [
        {"params": part, "weight_decay": decay} for part, decay in ((matrices, weight_decay), (vectors, 0.0)) if part
    ]
    if name == "sgd":
        return torch.optim.SGD(groups, lr=lr)
    if name.startswith("adamw_torch"):
        return torch.optim.AdamW(groups, lr=lr, betas=betas, eps=eps, fused=name.endswith("fused") or None)
    try:
        from bitsandbytes import optim
    except ImportError as error:
        raise UsageError(f"optim={name} needs bitsandbytes: install Covey's `qlora` extra.") from error
    kind = getattr(optim, f"{'Paged' * name.startswith('paged')}AdamW{'32' if name.endswith('32bit') else '8'}bit")
    return kind(groups, lr=lr, betas=betas, eps=eps)
