"""Wiring: the policy, the critic, the reference and the reward models, loaded and placed."""

import copy
import os
from typing import Any

import torch
from torch import nn

from covey.config.common import TrainerConfig
from covey.distributed.replicated import Replicated
from covey.errors import UsageError
from covey.models.loading import Loader, adapted, is_name, name_of
from covey.models.network import Backbone, Network, unwrapped
from covey.models.probe import choose_paths
from covey.scoring.model import RewardModel


def compute_type(args: TrainerConfig, device: torch.device) -> torch.dtype | None:
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if args.fp16 or (args.bf16 is None and launched == "fp16"):
        return torch.float16
    by_default = launched == "bf16" or (device.type == "cuda" and torch.cuda.is_bf16_supported(False))
    return torch.bfloat16 if args.bf16 or (args.bf16 is None and by_default) else None


def policy_network(model: Any, peft_config: Any, loader: Loader, args: TrainerConfig, device: torch.device) -> Network:
    return Network(adapted(loader.causal(model), peft_config), args.temperature, compute_type(args, device))


def add_critic(network: Network, value_model: Any, loader: Loader, tokenizer: Any, in_use: list[Any]) -> None:
    """in_use: the reward models, which must not be trained as the critic."""
    if value_model is None:
        config = network.policy.config
        head = nn.Linear(getattr(config, "word_embed_proj_dim", config.hidden_size), 1, device=network.policy.device)
        for p in head.parameters():
            nn.init.zeros_(p)
        network.value_head = head
        return
    critic = loader.classifier(value_model, "value model")
    if any(critic is other for other in in_use):
        critic = copy.deepcopy(critic).requires_grad_(True)
    if getattr(getattr(unwrapped(critic), "score", None), "out_features", 1) != 1 or not hasattr(
        unwrapped(critic), "score"
    ):
        raise UsageError("value_model must be a causal sequence classifier with one label, as a reward model is.")
    smaller = unwrapped(critic).config.get_text_config().vocab_size < len(tokenizer)
    if smaller or (
        is_name(value_model) and loader.tokenizer(value_model, "value_model").get_vocab() != tokenizer.get_vocab()
    ):
        raise UsageError("value_model must have the policy's vocabulary, as it values each token. Leave it out.")
    network.critic = Backbone(critic)


def reference_network(network: Network, ref_model: Any, loader: Loader, longest: int | None) -> Network:
    if ref_model is None:
        return network.frozen_copy()
    model = loader.causal(ref_model)
    if {id(p) for p in model.parameters()} & {id(p) for p in network.parameters() if p.requires_grad}:
        raise UsageError("ref_model shares weights with the model, so it would move with it. Leave it out.")
    reference = Network(model, network.temperature, network.autocast).requires_grad_(False)
    if reference.policy.config.vocab_size != network.policy.config.vocab_size:
        raise UsageError("ref_model must have the policy's vocabulary.")
    choose_paths(reference, longest)
    return reference


def reward_model(
    source: Any,
    own_tokenizer: Any,
    policy_tokenizer: Any,
    loader: Loader,
    engine: Replicated,
    rows: int,
    may_read_ids: bool,
) -> RewardModel:
    model = loader.classifier(source, "reward model")
    if (
        own_tokenizer is None
        and not name_of(model)
        and model.config.get_text_config().vocab_size >= len(policy_tokenizer)
    ):
        own_tokenizer = policy_tokenizer  # built in memory, beside the policy
    tokenizer = own_tokenizer or loader.tokenizer(model, "reward_processing_classes")
    same = (
        tokenizer.chat_template == policy_tokenizer.chat_template
        and tokenizer.get_vocab() == policy_tokenizer.get_vocab()
    )
    scorer = RewardModel(model, tokenizer, engine, rows, may_read_ids and same)
    engine.place_frozen(model)
    return scorer
