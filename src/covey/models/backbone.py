"""One transformers model, and the fast paths that it has."""

import enum
import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from covey.errors import UsageError
from covey.functional._tile import LogitTransform
from covey.models import attention
from covey.models.forest import Reading
from covey.models.fused import fused_blocks
from covey.models.inputs import Inputs
from covey.models.interception import output_of
from covey.models.kept import worth_keeping
from covey.models.last_mlp import Outline, outline_of
from covey.models.overrides import overridden
from covey.models.recurrence import counters_of, following_the_layout, mixers_of, parts_of
from covey.models.scan_choice import cpu_scans
from covey.models.sight import Sight


class Capability(enum.Enum):
    """The fast paths. Each is probed at start-up, and given up alone."""

    SHARED_PREFIXES = "shared prefixes"  # or else padded rows
    PAGED_DECODING = "paged decoding"  # or else transformers' `generate`
    TILED_HEAD = "tiled head"  # or else the model's own logits


class Batching(enum.Enum):
    """The rows that transformers' `generate` may take together, without changing what any of them samples."""

    PADDED = "rows of any length"
    EQUAL = "rows of one length"
    NONE = "one row"


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT one. Its layers are the adapted ones."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks, which are the unit of activation checkpointing and of sharding."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    blocks = [child for module in model.modules() if isinstance(module, nn.ModuleList) for child in module]
    return [block for block in blocks if isinstance(block, GradientCheckpointingLayer) or type(block).__name__ in names]


def dropout_mode(module: nn.Module, dropout: bool) -> AbstractContextManager[None]:
    """Evaluation mode is what turns off every kind of dropout."""
    return overridden("training", ((part, dropout) for part in module.modules()))


class Backbone(nn.Module):
    """One transformers model, what the probes found of it, and the ways to its hidden states and logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.lacks: dict[Capability, str] = {}  # with the reason
        self.sight: Sight | None = None  # only in a run with pictures
        self.refusal: str | None = None  # of any picture, in a run that may well have none
        self.switches_rope = False  # its output depends on the longest row of a batch
        self.forks_states = True  # its mixers can go on from a state for several tokens
        self.outline_with_last_mlp: Outline | None = None  # as it was, if the probe found that it ends in an MLP
        self.state_bytes = 1  # of all its mixers, for one row. The decoding probe measures it, and needs no limit
        self.batching = Batching.PADDED
        self.after_head = LogitTransform()  # what it does to its head's product

    def take_findings(self, other: "Backbone") -> None:
        """Of which this is a copy."""
        self.lacks = dict(other.lacks)
        self.sight = other.sight and other.sight.of_copy(self.model, self.decoder)
        self.refusal = other.refusal
        self.switches_rope = other.switches_rope
        self.forks_states = other.forks_states
        self.outline_with_last_mlp = other.outline_with_last_mlp
        self.state_bytes = other.state_bytes
        self.batching = other.batching
        self.after_head = other.after_head

    def has(self, capability: Capability) -> bool:
        return capability not in self.lacks

    @property
    def rows_alone(self) -> bool:
        """Whether a pass may have only one row. So it is where pictures need the model's own forward."""
        return self.switches_rope or (self.sight is not None and not self.has(Capability.SHARED_PREFIXES))

    @property
    def ends_in_mlp(self) -> bool:
        """A dense one, after all that mixes tokens. The finding lapses if the model's parts are changed."""
        return self.outline_with_last_mlp is not None and self.outline_with_last_mlp == outline_of(self.trunk)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def config(self) -> Any:
        return unwrapped(self.model).config.get_text_config()

    @functools.cached_property
    def trunk(self) -> Any:
        """All that leads from ids to the last hidden states. In a wrapped model that may include the wrapper."""
        model = unwrapped(self.model)
        head = model.get_output_embeddings()
        parts = (model.base_model, *(part for part in model.modules() if isinstance(part, PreTrainedModel)))
        return next(
            (
                part
                for part in parts
                if part is not model and head not in part.modules() and model.get_input_embeddings() in part.modules()
            ),
            model.base_model,
        )

    @functools.cached_property
    def decoder(self) -> Any:
        """The language model, without any wrapper or head."""
        embeddings = unwrapped(self.model).get_input_embeddings()
        parts = [part for part in self.trunk.modules() if isinstance(part, PreTrainedModel)]
        return next((part for part in reversed(parts) if embeddings in part.modules()), self.trunk)

    @property
    def towers(self) -> set[nn.Module]:
        """All the modules that only pictures reach. None in a run with no pictures."""
        names = self.sight.found.towers if self.sight else ()
        return {part for name in names for part in self.model.get_submodule(name).modules()}

    @functools.cached_property
    def mixers(self) -> list[nn.Module]:
        return mixers_of(self.trunk)

    @functools.cached_property
    def counters(self) -> list[nn.Module]:
        return counters_of(self.trunk)

    def linears_worth_keeping(self) -> set[nn.Module]:
        """Among those that see each token of a pass once. Ask before Covey changes the modules."""
        in_layers = {part for layer in layers_of(self.trunk) for part in layer.modules()}
        return set(filter(worth_keeping, in_layers - parts_of(self.mixers)))

    @contextmanager
    def on_layouts(self, is_traced: bool = False) -> Iterator[None]:
        """Has all that mixes tokens ask a layout. It must span the backward pass, where checkpoints run again.

        is_traced: torch's operations will be recorded, which would miss a kernel in C.
        """
        with (
            overridden("_attn_implementation_internal", [(self.config, attention.NAME)]),
            # There is no padding, and the look for some would have the host read the ids.
            overridden("warn_if_padding_and_no_attention_mask", [(self.trunk, lambda *_: None)]),
            following_the_layout(self.trunk, self.mixers, self.counters),
            cpu_scans(self.mixers if self.device.type == "cpu" else []),
            fused_blocks(self.trunk, self.device, is_traced),
        ):
            yield

    def inputs(self, readings: Sequence[Reading]) -> Inputs:
        arrange = Inputs.as_forest if self.has(Capability.SHARED_PREFIXES) else Inputs.padded
        return arrange(readings, self.device)

    def hidden(self, inputs: Inputs) -> Tensor:
        """[reads, H]."""
        if not self._sees(inputs):
            return inputs.read(self.trunk(**inputs.arguments, use_cache=False)[0])
        with self._arguments(inputs) as arguments:  # not every trunk has the towers
            return inputs.read(output_of(self.trunk, lambda: self.model(**arguments, use_cache=False))[0])

    def _sees(self, inputs: Inputs) -> bool:
        """A critic with no tower reads the placeholders as words."""
        if inputs.shown and self.refusal:
            raise UsageError(self.refusal)
        return bool(inputs.shown and self.sight)

    def _arguments(self, inputs: Inputs) -> AbstractContextManager[dict[str, Any]]:
        if not self._sees(inputs):
            return nullcontext(inputs.arguments)
        assert self.sight and inputs.shown
        if "covey_layout" in inputs.arguments:
            return self.sight.packed_arguments(inputs)
        return self.sight.own_arguments(inputs.shown.sequences[0])

    def logits(self, inputs: Inputs, with_hidden: bool = False) -> tuple[Tensor, Tensor | None]:
        """The model's own, [reads, V]; and the hidden states if asked for."""
        is_one_row = len(inputs.arguments["input_ids"]) == 1
        can_select = is_one_row and "logits_to_keep" in inspect.signature(unwrapped(self.model).forward).parameters
        selection = {"logits_to_keep": inputs.reads} if can_select else {}
        with self._arguments(inputs) as arguments:
            out = self.model(**arguments, **selection, use_cache=False, output_hidden_states=with_hidden)
        logits = out.logits.squeeze(0) if can_select else inputs.read(out.logits)
        return logits, inputs.read(out.hidden_states[-1]) if with_hidden else None
