"""A policy, a reference or a policy with its critic, as one module that runs on the fast path or the plain one."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from covey.functional._head import Head
from covey.functional._tile import Shaping, entropy_of
from covey.models import attention
from covey.models.attention import Layout
from covey.models.overrides import overridden
from covey.models.packing import Packed, Piece

Result = TypeVar("Result")


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PEFT one. Its layers are the adapted ones."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks, which are the unit of activation checkpointing and of sharding."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    blocks = [child for module in model.modules() if isinstance(module, nn.ModuleList) for child in module]
    return [block for block in blocks if isinstance(block, GradientCheckpointingLayer) or type(block).__name__ in names]


@dataclass(frozen=True)
class LogitsHead:
    """The plain path's head: the model has already made the logits."""

    shaping: Shaping

    def logprobs(self, hidden: Tensor, tokens: Tensor, entropy: bool = False) -> tuple[Tensor, Tensor]:
        logprobs = self.shaping(hidden).log_softmax(-1)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        return chosen, entropy_of(logprobs) if entropy else torch.zeros_like(chosen)


class Backbone(nn.Module):
    """One transformers model, with the way to its hidden states."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.plain_reason: str | None = None  # why it is not on the fast path
        self.rows_alone = False  # its output depends on the longest row of a batch

    @property
    def fast(self) -> bool:
        return self.plain_reason is None

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def config(self) -> Any:
        return unwrapped(self.model).config.get_text_config()

    @contextmanager
    def swapped_attention(self) -> Iterator[None]:
        """It has to span the backward pass too, where checkpointed layers run again."""
        with overridden("_attn_implementation_internal", [(self.config, attention.NAME)] if self.fast else []):
            yield

    def run(self, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """[tokens] to [tokens, H], under `swapped_attention`."""
        trunk = unwrapped(self.model).base_model
        out = trunk(input_ids=ids[None], position_ids=positions[None], use_cache=False, covey_layout=layout)
        return out[0].squeeze(0)

    def padded(self, pieces: list[Piece]) -> tuple[dict[str, Any], Tensor]:
        """Right-padded inputs, and the mask of the positions that predict a completion token."""
        rows = [(piece.prompt + ids[:-1], len(piece.prompt) - 1) for piece in pieces for ids in piece.completions]
        ids = pad_sequence([torch.tensor(row) for row, _ in rows], batch_first=True).to(self.device)
        ends, starts = torch.tensor([(len(row), start) for row, start in rows], device=self.device).T[..., None]
        at = torch.arange(ids.shape[1], device=self.device)
        return {"input_ids": ids, "attention_mask": (at < ends).long(), "use_cache": False}, (at >= starts) & (
            at < ends
        )

    def hidden(self, pieces: list[Piece]) -> Tensor:
        """The state that predicts each completion token, [tokens, H]."""
        if self.fast:
            packed = Packed(pieces, self.device)
            return self.run(packed.ids, packed.positions, packed)[packed.reads]
        inputs, reads = self.padded(pieces)
        return unwrapped(self.model).base_model(**inputs)[0][reads]


class Network(nn.Module):
    """All use of the weights goes through `forward`, so that a sharding engine sees it."""

    def __init__(self, model: nn.Module, temperature: float = 1.0, autocast: torch.dtype | None = None) -> None:
        super().__init__()
        self.policy = Backbone(model)
        self.critic: Backbone | None = None  # None when the value head sits on the policy
        self.value_head: nn.Module | None = None
        self.temperature, self.autocast = temperature, autocast

    def forward(self, work: Callable[[], Result]) -> Result:
        with torch.autocast(self.policy.device.type, self.autocast, self.autocast is not None, cache_enabled=False):
            return work()

    @property
    def is_fp32(self) -> bool:
        return self.autocast is None and all(p.dtype in (torch.float32, torch.float64) for p in self.parameters())

    @property
    def output_layer(self) -> Any:
        return unwrapped(self.policy.model).get_output_embeddings()

    @property
    def shaping(self) -> Shaping:
        if not self.policy.fast:
            return Shaping(self.temperature)
        config = self.policy.config
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return Shaping(self.temperature, scale, getattr(config, "final_logit_softcapping", None))

    def head(self) -> Head | LogitsHead:
        if self.policy.fast:
            return Head(self.output_layer.weight, self.output_layer.bias, self.shaping)
        return LogitsHead(self.shaping)

    def read(self, pieces: list[Piece], policy: bool = True, values: bool = False) -> tuple[Any, Any]:
        """Per completion token: what `head` takes, and the critic's value. Each is None unless asked for."""
        features = hidden = None
        shared = values and self.critic is None
        if self.policy.fast and (policy or shared):
            features = hidden = self.policy.hidden(pieces)
        elif policy or shared:
            inputs, reads = self.policy.padded(pieces)
            out = self.policy.model(**inputs, output_hidden_states=shared)
            features, hidden = out.logits[reads], out.hidden_states[-1][reads] if shared else None
        if not values:
            return features, None
        head: Any = self.value_head if self.critic is None else unwrapped(self.critic.model).score
        hidden = hidden if self.critic is None else self.critic.hidden(pieces)
        assert hidden is not None
        with torch.autocast(hidden.device.type, enabled=False):  # bf16 is too coarse for a value
            return features, head(hidden.to(next(head.parameters()).dtype))[:, 0].float()

    @contextmanager
    def running(self, *, dropout: bool = False, checkpointing: dict[str, Any] | None = None) -> Iterator[None]:
        """Evaluation mode turns off every kind of dropout, so checkpointing here does not depend on the mode."""
        with ExitStack() as stack:
            stack.enter_context(overridden("training", ((module, dropout) for module in self.modules())))
            for backbone in filter(None, (self.policy, self.critic)):
                stack.enter_context(backbone.swapped_attention())
            if checkpointing is not None:
                options: dict[str, Any] = checkpointing | {"use_reentrant": False, "determinism_check": "none"}
                layers = layers_of(self)
                wrapped = [(layer, functools.partial(checkpoint, layer.forward, **options)) for layer in layers]
                stack.enter_context(overridden("forward", wrapped))
                stack.enter_context(overridden("gradient_checkpointing", ((layer, False) for layer in layers)))
            yield

    def frozen_copy(self, stand_ins: dict[nn.Parameter, nn.Parameter] | None = None) -> "Network":
        """The policy as it is now. Weights that never train are shared, so under LoRA only the adapter is copied."""
        stand_ins = stand_ins or {p: p for p in self.policy.parameters() if not p.requires_grad}
        model = copy.deepcopy(self.policy.model, {id(p): other for p, other in stand_ins.items()})
        twin = Network(model, self.temperature, self.autocast)
        twin.policy.plain_reason, twin.policy.rows_alone = self.policy.plain_reason, self.policy.rows_alone
        return twin.requires_grad_(False)

    def compiled_parts(self) -> list[tuple[nn.Module, Callable[..., Any]]]:
        """Each layer's MLP and norms, compiled for any length. Without a compiler they run as they are."""
        torch._dynamo.config.suppress_errors = True
        parts = [
            part
            for layer in layers_of(self)
            for name, part in layer.named_children()
            if name == "mlp" or "Norm" in type(part).__name__
        ]
        return [(part, torch.compile(part.forward, dynamic=True)) for part in parts]
