"""The routers' balance loss the slow way: each sequence alone through the model, and then transformers' formula."""

import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func


def balance_loss(model, sequences, starts=None):
    """starts: for each sequence, its first position that counts."""
    per_sequence = [
        [
            logits[start:]
            for logits in model(
                input_ids=torch.tensor([ids], device=model.device), use_cache=False, output_router_logits=True
            ).router_logits
        ]
        for ids, start in zip(sequences, starts or [0] * len(sequences), strict=True)
    ]
    per_router = tuple(map(torch.cat, zip(*per_sequence, strict=True)))
    top_k = model.config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(per_router, per_router[0].shape[-1], top_k).cpu()
