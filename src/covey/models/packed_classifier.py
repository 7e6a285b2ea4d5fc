"""A decoder with a score on its last token can read its rows as a forest: no padding, and a group's prompt once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey.models.backbone import Capability, unwrapped
from covey.models.forest import Reading
from covey.models.inputs import Inputs
from covey.models.last_mlp import outline_of
from covey.models.network import Network
from covey.models.overrides import is_hooked, overridden
from covey.models.probe import allow_for_rows, fault_in_trial, probe_hidden_states
from covey.models.wrappers import core_of

_TRIAL_SCORES = (-32768.0, -0.25, 0.25, 32768.0)  # by place. Any clip changes some, and half precision holds them all


class PackedClassifier:
    """Stands in for the `forward` of one of transformers' own classifiers, where a trial shows that it may.

    longest: the most tokens that a row can have.
    """

    def __init__(self, model: nn.Module, autocast: torch.dtype | None, longest: int) -> None:
        self.network = Network(model, autocast=autocast)
        self.backbone = self.network.policy
        can_be_tried = _fault_of_kind(model) is None
        self._as_tried = _make_up_of(model) if can_be_tried else None
        self._fault_in_trial = self._fault_in_trials(longest) if can_be_tried else None

    def fault(self) -> str | None:
        """Why it may not stand in now. None if it may."""
        model = self.backbone.model
        if fault := _fault_of_kind(model) or self._fault_in_trial:
            return fault
        return None if _make_up_of(model) == self._as_tried else "it was changed after the trainer was built"

    def logits(self, rows: Sequence[Sequence[int]], pad: int) -> Tensor:
        """[rows, labels]. The caller turns on any autocast."""
        places = [_scored_place(row, pad) for row in rows]
        readings = [Reading(tuple(row[: place + 1]), [place]) for row, place in zip(rows, places, strict=True)]
        with self.network.running():
            return self._head(self.backbone.hidden(self.backbone.inputs(readings)))

    @property
    def _head(self) -> Any:
        return unwrapped(self.backbone.model).score

    def _fault_in_trials(self, longest: int) -> str | None:
        if fault := fault_in_trial(self.backbone, self._pooling_fault):
            return fault
        allow_for_rows(self.network, longest)
        probe_hidden_states(self.backbone)
        return self.backbone.lacks.get(Capability.SHARED_PREFIXES)

    def _pooling_fault(self) -> str | None:
        """The head is made to score each token by its place, so the output shows which is taken, and if unchanged."""
        backbone = self.backbone
        pad = 1
        rows = [[2, 3, 2, 3], [2, 3, pad], [pad, 2, pad, 3], [pad, pad]]
        arguments = Inputs.padded([Reading(tuple(row), [0]) for row in rows], backbone.device).arguments
        arguments["input_ids"].masked_fill_(arguments["attention_mask"] == 0, pad)
        hidden: list[Tensor] = []

        def by_place(x: Tensor) -> Tensor:
            hidden.append(x)
            return x.new_tensor(_TRIAL_SCORES).expand(len(x), -1)[..., None]

        with (
            overridden("pad_token_id", [(backbone.config, pad)]),
            overridden("forward", [(self._head, by_place)]),
            backbone.trunk.register_forward_hook(lambda _, __, out: hidden.append(out[0])),
        ):
            taken = backbone.model(**arguments).logits.flatten().tolist()
        of_trunk, given_to_head = hidden
        is_usual = given_to_head is of_trunk and taken == [_TRIAL_SCORES[_scored_place(row, pad)] for row in rows]
        return None if is_usual else "it scores something other than its last token's hidden state"


def _scored_place(row: Sequence[int], pad: int) -> int:
    return next((place for place in reversed(range(len(row))) if row[place] != pad), 0)


def _make_up_of(model: nn.Module) -> tuple[Any, ...]:
    config = core_of(model).config
    return outline_of(model), config.to_dict(), config.get_text_config()._attn_implementation


def _fault_of_kind(model: nn.Module) -> str | None:
    """Other code round the layers could do anything, and a user's hook must see the model's own call."""
    core = unwrapped(model)
    file_of_forward = getattr(type(core).forward, "__globals__", {}).get("__name__", "")
    is_theirs = all(file.startswith("transformers.") for file in (type(core).__module__, file_of_forward))
    is_bare_or_adapted = model is core or type(model).__module__.startswith("peft.")
    if not (is_theirs and is_bare_or_adapted):
        return "its code is not transformers' own"
    if not hasattr(core, "score"):
        return "it is not a decoder with a `score` layer"
    if any(map(is_hooked, model.modules())):
        return "it has a hook"
    config = core.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None) and config._attn_implementation == "sdpa":
        return "its SDPA attention leaves out the soft cap, which a forest would apply"
    if any(adapter.peft_type != "LORA" for adapter in getattr(model, "peft_config", {}).values()):
        return "it has an adapter other than LoRA"
    return None
