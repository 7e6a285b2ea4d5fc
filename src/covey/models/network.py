"""A policy, a reference or a policy with its critic, as one module that uses whichever capabilities it has."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from covey.functional._head import Head
from covey.functional._tile import LogitTransform, entropy_of
from covey.models.backbone import Backbone, Capability, dropout_mode, layers_of, unwrapped
from covey.models.forest import Reading
from covey.models.half_linears import half_linears
from covey.models.inputs import Inputs
from covey.models.kept import KeptOutputs
from covey.models.last_mlp import last_mlp_on_read_tokens
from covey.models.overrides import overridden, without_cudnn_attention

Result = TypeVar("Result")

IDLE = (Reading((0, 0), (0, 1)),)  # what a process with no work runs, to keep a sharded pass in step


@dataclass(frozen=True)
class LogitsHead:
    """What stands in for the tiled head when the model has already made the logits."""

    transform: LogitTransform

    def logprobs(self, hidden: Tensor, tokens: Tensor, entropy: bool = False) -> tuple[Tensor, Tensor]:
        logprobs = self.transform(hidden).log_softmax(-1)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        return chosen, entropy_of(logprobs) if entropy else torch.zeros_like(chosen)


class Network(nn.Module):
    """The policy and any critic, which train together. The learner and the generators run it.

    All use of the weights goes through `forward`, so that a sharding engine sees it. Checkpoints name weights by the
    attributes `policy`, `critic` and `value_head`. "Features" are what the head takes: hidden states for the tiled
    head, and otherwise the model's own logits.
    """

    def __init__(self, model: nn.Module, temperature: float = 1.0, autocast: torch.dtype | None = None) -> None:
        super().__init__()
        self.policy = Backbone(model)
        self.critic: Backbone | None = None  # None when the value head sits on the policy
        self.value_head: nn.Module | None = None
        self.temperature = temperature
        self.autocast = autocast
        self.kept = KeptOutputs()

    @without_cudnn_attention()
    def forward(self, work: Callable[[], Result]) -> Result:
        with torch.autocast(self.policy.device.type, self.autocast, self.autocast is not None, cache_enabled=False):
            return work()

    @property
    def backbones(self) -> list[Backbone]:
        return [self.policy] if self.critic is None else [self.policy, self.critic]

    def critics_linears_to_keep(self) -> set[nn.Module]:
        """Empty unless the policy has kept outputs too."""
        return self.critic.linears_worth_keeping() if self.critic and self.kept.has_outputs else set()

    @property
    def is_fp32(self) -> bool:
        return self.autocast is None and all(p.dtype in (torch.float32, torch.float64) for p in self.parameters())

    @property
    def compute_type(self) -> torch.dtype:
        return self.autocast or next(self.parameters()).dtype

    @property
    def output_layer(self) -> Any:
        return unwrapped(self.policy.model).get_output_embeddings()

    @property
    def logit_transform(self) -> LogitTransform:
        if not self.policy.has(Capability.TILED_HEAD):
            return LogitTransform(self.temperature)
        return replace(self.policy.after_head, temperature=self.temperature)

    def head(self) -> Head | LogitsHead:
        if self.policy.has(Capability.TILED_HEAD):
            return Head(self.output_layer.weight, self.output_layer.bias, self.logit_transform)
        return LogitsHead(self.logit_transform)

    def logits(self, inputs: Inputs) -> Tensor:
        """[reads, V] in fp32, over the temperature, to draw from."""
        return self.logit_transform(self.raw_logits(inputs)).float()

    def raw_logits(self, inputs: Inputs) -> Tensor:
        """Before `logit_transform`. Unlike `head`, it calls the output layer."""
        if self.policy.has(Capability.TILED_HEAD):
            return self(lambda: self._by_output_layer(self.policy.hidden(inputs)))
        return self(lambda: self.policy.logits(inputs))[0]

    def _by_output_layer(self, hidden: Tensor) -> Tensor:
        """Some models keep their stream in fp32, whatever their weights' type."""
        layer = self.output_layer
        return layer(hidden if self.autocast else hidden.to(layer.weight.dtype))

    def read(self, readings: Sequence[Reading], policy: bool = True, values: bool = False) -> tuple[Any, Any]:
        """At each position that is read: the policy's features, and the critic's value. Each only if asked for."""
        features = hidden = None
        values_from_policy = values and self.critic is None
        if policy or values_from_policy:
            inputs = self.policy.inputs(readings)
            if self.policy.has(Capability.TILED_HEAD):
                features = hidden = self.policy.hidden(inputs)
            else:
                features, hidden = self.policy.logits(inputs, with_hidden=values_from_policy)
        if not values:
            return features, None
        head: Any = self.value_head
        if self.critic is not None:
            head = unwrapped(self.critic.model).score
            hidden = self.critic.hidden(self.critic.inputs(readings))
        assert hidden is not None
        with torch.autocast(hidden.device.type, enabled=False):  # bf16 is too coarse for a value
            return features, head(hidden.to(next(head.parameters()).dtype))[:, 0].float()

    @contextmanager
    def running(
        self, *, dropout: bool = False, checkpointing: dict[str, Any] | None = None, keeps_casts: bool = False
    ) -> Iterator[None]:
        """Sets the models up for `read`. Checkpointing is Covey's own, as that of transformers needs dropout on.

        keeps_casts: as in `half_linears`.
        """
        with ExitStack() as stack:
            stack.enter_context(dropout_mode(self, dropout))
            stack.enter_context(without_cudnn_attention())  # here too, for the checkpoints of padded rows
            for backbone in self.backbones:
                if backbone.ends_in_mlp and not dropout:  # first, as it leaves alone a part that is changed already
                    stack.enter_context(last_mlp_on_read_tokens(layers_of(backbone.decoder)[-1], backbone.trunk))
            if self.autocast is not None:
                stack.enter_context(half_linears(self, keeps_casts))
            for backbone in self.backbones:
                if backbone.has(Capability.SHARED_PREFIXES):
                    stack.enter_context(backbone.on_layouts())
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
        twin.policy.take_findings(self.policy)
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
