"""The models that stand beside the policy: its critic and its reference."""

import copy
from typing import Any

from torch import nn

from covey.errors import UsageError
from covey.models.backbone import Backbone, unwrapped
from covey.models.loading import Loader, is_name
from covey.models.network import Network
from covey.models.probe import probe_training
from covey.models.sight_probe import give_sight, keeping_the_trial, probe_sight
from covey.models.towers import unused_weights
from covey.models.wrappers import bare


def value_head_for(policy: Backbone) -> nn.Module:
    """It starts at 0."""
    width = getattr(policy.config, "word_embed_proj_dim", policy.config.hidden_size)
    head = nn.Linear(width, 1, device=policy.device)
    for weight in head.parameters():
        nn.init.zeros_(weight)
    return head


def load_critic(value_model: Any, loader: Loader, tokenizer: Any, reward_models: list[Any]) -> Backbone:
    critic = loader.classifier(value_model, "value model")
    if any(_share_weights(critic, bare(other)) for other in reward_models):  # which must not be trained
        critic = copy.deepcopy(critic).requires_grad_(True)
    head = getattr(unwrapped(critic), "score", None)
    if head is None or getattr(head, "out_features", 1) != 1:
        raise UsageError("value_model must be a causal sequence classifier with one label, as a reward model is.")
    is_too_small = unwrapped(critic).config.get_text_config().vocab_size < len(tokenizer)
    own_tokenizer = loader.tokenizer(value_model, "value_model") if is_name(value_model) else tokenizer
    if is_too_small or own_tokenizer.get_vocab() != tokenizer.get_vocab():
        raise UsageError("value_model must have the policy's vocabulary, as it values each token. Leave it out.")
    return Backbone(critic)


def _share_weights(critic: nn.Module, other: Any) -> bool:
    """Any that the critic would train."""
    trained = {weight for weight in critic.parameters() if weight.requires_grad}
    return critic is other or (isinstance(other, nn.Module) and not trained.isdisjoint(other.parameters()))


def _shared_weights(network: Network, will_shard: bool) -> dict[nn.Parameter, nn.Parameter]:
    """Those that never change; or all, if sharding is about to make the copy.

    A second handle lets the copy be frozen, cast or moved to a device without the policy.
    """
    unused = unused_weights(network.policy)
    return {
        weight: nn.Parameter(weight.data, requires_grad=False) if will_shard or weight.requires_grad else weight
        for name, weight in network.policy.named_parameters()
        if will_shard or name in unused or not weight.requires_grad
    }


def load_reference(
    network: Network, ref_model: Any, loader: Loader, longest: int | None, will_shard: bool = False
) -> Network:
    """By default, the policy as it is now. will_shard: before the policy's weights next change."""
    if ref_model is None:
        return network.frozen_copy(_shared_weights(network, will_shard))
    model = loader.causal(ref_model, like=network.policy.model)
    trained = {id(weight) for weight in network.parameters() if weight.requires_grad}
    if trained & {id(weight) for weight in model.parameters()}:
        raise UsageError("ref_model shares weights with the model, so it would move with it. Leave it out.")
    reference = Network(model, network.temperature, network.autocast).requires_grad_(False)
    if reference.policy.config.vocab_size != network.policy.config.vocab_size:
        raise UsageError("ref_model must have the policy's vocabulary.")
    probe_frozen(reference, network.policy, longest, "ref_model")
    return reference


def probe_frozen(frozen: Network, policy: Backbone, longest: int | None, role: str) -> None:
    """A model that reads the policy's rows, and so must see their pictures."""
    if policy.sight:
        give_sight(frozen.policy, policy.sight.viewer, role)
    with keeping_the_trial(frozen):
        probe_training(frozen, longest)
        probe_sight(frozen, role)
    if policy.sight and (sight := frozen.policy.sight):
        sight.keeps = False  # it sees each picture once
