"""The policy's weights as vLLM takes them: under their names in a checkpoint, with LoRA added, a layer at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from covey.errors import UsageError
from covey.models.backbone import unwrapped
from covey.models.classes import skeleton
from covey.models.overrides import overridden
from covey.models.towers import text_only_name

Block = dict[str, Tensor]  # the weights of one layer, or of one module outside the layers
Gather = Callable[[Tensor], Tensor]  # from a weight to the whole of it. If it is sharded, every process must call

_PEFT_PARTS = re.compile(r"\.base_layer|\.modules_to_save\.[^.]+")
_BLOCK_NAME = re.compile(r".*?\.\d+\.|.*\.|")


def check_model(model: Any) -> None:
    configs = getattr(model, "peft_config", {}).values()
    unusual = ("use_dora", "target_parameters", "lora_bias", "trainable_token_indices", "alora_invocation_tokens")
    if any(config.peft_type != "LORA" or any(getattr(config, name, None) for name in unusual) for config in configs):
        raise UsageError("With use_vllm the adapter must be plain LoRA on layers.")
    if getattr(unwrapped(model), "is_quantized", False):
        raise UsageError("use_vllm does not take quantised weights.")
    if any(map(parametrize.is_parametrized, model.modules())):
        raise UsageError("use_vllm does not take parametrized layers, as vLLM is given the stored weights.")


def ties_embeddings(model: Any) -> bool:
    """Whether one matrix still serves as the embeddings and the head, with the adapter added."""
    base = unwrapped(model)
    ends = (base.get_input_embeddings(), base.get_output_embeddings())
    are_adapted = any(hasattr(end, "base_layer") for end in ends)
    adapters_are_tied = any(
        getattr(x, "ensure_weight_tying", False) for x in getattr(model, "peft_config", {}).values()
    )
    return ends[0].weight is ends[1].weight and (adapters_are_tied or not are_adapted)


def served_model(model: Any) -> Any:
    """The language model alone, which vLLM can run with no processor. Only its class and its config are of use."""
    base = unwrapped(model)
    text_config = base.config.get_text_config()
    if text_config is base.config:
        return base
    if type(text_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(
            f"use_vllm gives vLLM the language model alone, but that of {type(base).__name__} has no class of its "
            "own. Sample with vllm_mode='server', or without use_vllm."
        )
    served = skeleton(AutoModelForCausalLM, text_config)
    served.config.tie_word_embeddings = ties_embeddings(model)
    return served


def merged_blocks(model: Any, served: Any, gather: Gather, dtype: torch.dtype | None = None) -> Iterator[Block]:
    """The weights of `served`, which is the model or its language model. Only the block in hand is gathered or copied.

    dtype: for the matrices. vLLM keeps some vectors in fp32, whatever type it runs in.
    """
    from transformers.core_model_loading import revert_weight_conversion

    for stored in _stored_blocks(unwrapped(model), served):
        block = {}
        for name, (weight, adapted) in stored.items():
            whole = gather(weight)
            if adapted is not None:
                whole = whole.float() + _lora_delta(adapted, gather)
            block[name] = whole.to(dtype) if dtype and whole.ndim > 1 and whole.is_floating_point() else whole
        yield revert_weight_conversion(served, block)


def merged_weights(model: Any, served: Any, gather: Gather = Tensor.detach) -> Iterator[tuple[str, Tensor]]:
    for block in merged_blocks(model, served, gather):
        yield from block.items()


def _stored_blocks(base: Any, served: Any) -> list[dict[str, tuple[Tensor, Any]]]:
    """Each tensor, with the LoRA layer that adapts it if one does.

    A checkpoint may join or split the weights of a layer, so those are converted together.
    """
    adapted = {f"{name}.base_layer.weight": part for name, part in base.named_modules() if hasattr(part, "base_layer")}
    blocks: dict[str, dict[str, tuple[Tensor, Any]]] = defaultdict(dict)
    seen = set()
    for stored_name, tensor in _saved_tensors(base):
        layer = adapted.get(stored_name)
        is_tied_to_another = (id(tensor), layer) in seen
        if "lora_" in stored_name or ".original_module." in stored_name or is_tied_to_another:
            continue
        seen.add((id(tensor), layer))
        plain_name = _PEFT_PARTS.sub("", stored_name)
        if name := plain_name if type(served) is type(base) else text_only_name(base, plain_name):
            blocks[_BLOCK_NAME.findall(name)[0]][name] = (tensor, layer)
    return list(blocks.values())


def _saved_tensors(base: Any) -> Iterator[tuple[str, Tensor]]:
    yield from base.named_parameters(remove_duplicate=False)
    for name, buffer in base.named_buffers():  # such as a router's bias
        owner, _, key = name.rpartition(".")
        if key not in base.get_submodule(owner)._non_persistent_buffers_set:
            yield name, buffer


@torch.no_grad()
def _lora_delta(layer: Any, gather: Gather) -> Tensor | int:
    """PEFT's own formula, on whole factors in fp32."""
    if layer.merged or layer.disable_adapters:
        return 0
    holders = [part for name, part in layer.named_modules() if name.startswith("lora_")]
    factors = [
        (part, {name: None if x is None else gather(x).float() for name, x in part._parameters.items()})
        for part in holders
    ]
    with overridden("_parameters", factors):
        return sum(layer.get_delta_weight(adapter) for adapter in layer.active_adapters if adapter in layer.r)
