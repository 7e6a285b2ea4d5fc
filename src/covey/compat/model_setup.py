"""TRL's helpers that prepare a model before a trainer is given it."""

import copy
import itertools
import os
import re
from typing import Any

import torch
import transformers
from torch import nn

from covey.errors import UsageError
from covey.models.processors import is_processor


def get_kbit_device_map() -> dict[str, int] | None:
    """The `device_map` that puts a quantised model whole on this process's GPU. None without one."""
    has_gpu = torch.cuda.is_available() or torch.xpu.is_available()
    return {"": max(int(os.environ.get("LOCAL_RANK", 0)), 0)} if has_gpu else None


def create_reference_model(
    model: nn.Module, num_shared_layers: int | None = None, pattern: str | None = None
) -> nn.Module:
    """A frozen copy of the model, for `ref_model`.

    num_shared_layers: the weights that come before this layer are not copied, but shared, and frozen in `model` too.
    pattern: how that layer is named, as in "model.layers.{layer}".
    """
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        raise UsageError("A model that ZeRO-3 has sharded cannot be copied. Pass no ref_model: the trainer makes one.")
    shared = [] if num_shared_layers is None else _weights_before(model, num_shared_layers, pattern)
    for weight in shared:
        weight.requires_grad_(False)
    same_storage = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in shared}
    return copy.deepcopy(model, same_storage).requires_grad_(False).eval()


def _weights_before(model: nn.Module, layer: int, pattern: str | None) -> list[nn.Parameter]:
    wanted = re.escape(pattern.format(layer=layer)) if pattern else rf"\b(layers|h)\.{layer}\."
    names = [name for name, _ in model.named_parameters()]
    first = next((place for place, name in enumerate(names) if re.search(wanted, name)), None)
    if first is None:
        raise UsageError(f"The model has no layer {layer} by that pattern. Its last weights are {names[-4:]}.")
    return list(model.parameters())[:first]


def clone_chat_template(
    model: Any, tokenizer: Any, source_tokenizer_path: str, resize_to_multiple_of: int | None = 64
) -> tuple[Any, Any, list[int]]:
    """Gives the tokenizer another's template, added tokens and EOS, and fits the model to it. Both are changed.

    Returns them, with the ids of the new tokens. Those include fillers, which give every row of the embedding a token.
    """
    source = transformers.AutoTokenizer.from_pretrained(source_tokenizer_path, trust_remote_code=False)
    given = tokenizer
    tokenizer = given.tokenizer if is_processor(given) else given
    given.chat_template = tokenizer.chat_template = source.get_chat_template()
    known = tokenizer.get_vocab()
    tokenizer.add_tokens([token for token in source.added_tokens_decoder.values() if token.content not in known])
    tokenizer.eos_token = source.eos_token
    model.config.get_text_config().eos_token_id = tokenizer.eos_token_id
    if model.can_generate():
        model.generation_config.eos_token_id = tokenizer.eos_token_id

    rows = model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=resize_to_multiple_of).num_embeddings
    taken = tokenizer.get_vocab()
    fillers = (name for number in itertools.count() if (name := f"<extra_id_{number}>") not in taken)
    tokenizer.add_tokens(list(itertools.islice(fillers, rows - len(tokenizer))))
    return model, given, sorted(index for token, index in tokenizer.get_vocab().items() if token not in known)
