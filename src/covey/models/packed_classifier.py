"""A decoder with a score on its last token can read its rows as a forest: no padding, and a group's prompt once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey.models.forest import Reading
from covey.models.inputs import Inputs
from covey.models.last_mlp import outline_of
from covey.models.network import Capability, Network, unwrapped
from covey.models.overrides import is_hooked, overridden
from covey.models.probe import allow_for_rows, fault_in_trial, probe_hidden_states


class PackedClassifier:
    """Stands in for the `forward` of one of transformers' own classifiers, where a trial shows that it may.

    longest: the most tokens that a row can have.
    """

    def __init__(self, model: nn.Module, autocast: torch.dtype | None, longest: int) -> None:
        self.network = Network(model, autocast=autocast)
        self.backbone = self.network.policy
        self._outline = outline_of(model)
        self._has_passed = _is_known_kind(model) and self._is_as_it_was() and self._passes_trials(longest)

    @property
    def applies(self) -> bool:
        return self._has_passed and self._is_as_it_was()

    def _is_as_it_was(self) -> bool:
        """A user's hook must see the model's own call, and a part that was added has had no trial."""
        model = self.backbone.model
        return outline_of(model) == self._outline and not any(map(is_hooked, model.modules()))

    def logits(self, rows: Sequence[Sequence[int]], pad: int) -> Tensor:
        """[rows, labels]. The caller turns on any autocast."""
        places = [_scored_place(row, pad) for row in rows]
        readings = [Reading(tuple(row[: place + 1]), [place]) for row, place in zip(rows, places, strict=True)]
        with self.network.running():
            return self._head(self.backbone.hidden(self.backbone.inputs(readings)))

    @property
    def _head(self) -> Any:
        return unwrapped(self.backbone.model).score

    def _passes_trials(self, longest: int) -> bool:
        if fault_in_trial(self.backbone, self._pooling_fault):
            return False
        allow_for_rows(self.network, longest)
        probe_hidden_states(self.backbone)
        return self.backbone.has(Capability.SHARED_PREFIXES)

    def _pooling_fault(self) -> str | None:
        """The head is made to give each token's place. So the model's output says which it takes, and if unchanged."""
        backbone = self.backbone
        pad = 1
        rows = [[2, 3, 2, 3], [2, 3, pad], [pad, 2, pad, 3], [pad, pad]]
        arguments = Inputs.padded([Reading(tuple(row), [0]) for row in rows], backbone.device).arguments
        arguments["input_ids"].masked_fill_(arguments["attention_mask"] == 0, pad)
        hidden: list[Tensor] = []

        def places(x: Tensor) -> Tensor:
            hidden.append(x)
            return torch.arange(x.shape[1], device=x.device).expand(len(x), -1)[..., None].to(x.dtype)

        with (
            overridden("pad_token_id", [(backbone.config, pad)]),
            overridden("forward", [(self._head, places)]),
            backbone.trunk.register_forward_hook(lambda _, __, out: hidden.append(out[0])),
        ):
            taken = backbone.model(**arguments).logits.flatten().tolist()
        of_trunk, given_to_head = hidden
        is_usual = given_to_head is of_trunk and taken == [_scored_place(row, pad) for row in rows]
        return None if is_usual else "it scores something other than its last token's hidden state"


def _scored_place(row: Sequence[int], pad: int) -> int:
    return next((place for place in reversed(range(len(row))) if row[place] != pad), 0)


def _is_known_kind(model: nn.Module) -> bool:
    """Other code round the layers could do anything, and SDPA may leave out a soft cap that a forest applies."""
    core = unwrapped(model)
    if not (type(core).__module__.startswith("transformers.") and hasattr(core, "score")):
        return False
    config = core.config.get_text_config()
    skips_cap = getattr(config, "attn_logit_softcapping", None) and config._attn_implementation == "sdpa"
    adapters = getattr(model, "peft_config", {}).values()
    is_bare_or_lora = model is core or type(model).__module__.startswith("peft.")
    return is_bare_or_lora and not skips_cap and all(adapter.peft_type == "LORA" for adapter in adapters)
