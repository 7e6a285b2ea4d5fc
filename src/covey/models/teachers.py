"""What makes a model fit to teach: the student's vocabulary, and as little memory as gives the same outputs."""

import copy
import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey.console import log
from covey.cpu import products
from covey.errors import UsageError
from covey.models.backbone import unwrapped
from covey.models.forest import Reading
from covey.models.inputs import Inputs
from covey.models.linears import is_plain
from covey.models.loading import Loader, is_name, name_of
from covey.models.mapping import give_back_freed_memory
from covey.models.network import Network
from covey.models.precision import matrices
from covey.models.probe import fault_in_trial, logprobs_of, sample_ids
from covey.pictures import Pictures

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json", "adapter_config.json")


def check_vocabulary(title: str, model: Any, loader: Loader, tokenizer: Any, students_size: int) -> None:
    """Raises unless each id is the same token to both, as far as can be told. No weight is loaded.

    title: such as "the teacher". students_size: the outputs of its head.
    """
    ours = {place: token for token, place in tokenizer.get_vocab().items()}
    size = loader.config(model).get_text_config().vocab_size
    advice = "Distillation compares the two token by token, so use a teacher with the student's tokenizer."
    if (own := _own_tokenizer(model, loader)) is not None:
        theirs = {place: token for token, place in own.get_vocab().items()}
        only_ours = _added_past(tokenizer, theirs)
        idle = _added_past(own, ours) | {place for place in only_ours if place >= students_size}  # no row holds these
        # The tokenizer where a model came from knows nothing of the tokens that it has been resized for since.
        resized_for = set() if is_name(model) else {place for place in only_ours - idle if place < size}
        excused = idle | resized_for
        if differing := sorted(x for x in ours | theirs if ours.get(x) != theirs.get(x) and x not in excused):
            first = differing[0]
            to_student, to_teacher = (repr(each[first]) if first in each else "no token" for each in (ours, theirs))
            raise UsageError(
                f"The tokenizers of the student and {title} disagree on {len(differing):,} ids: {first} is "
                f"{to_student} to the student and {to_teacher} to the teacher. {advice}"
            )
        if resized_for:
            log.warning(
                f"The stored tokenizer of {title} lacks {len(resized_for):,} of the student's added tokens, such as "
                f"{ours[min(resized_for)]!r}. It has embeddings at their ids, which are taken on trust to be theirs."
            )
    if size < min(students_size, max(ours) + 1):
        raise UsageError(f"The student's vocabulary has {max(ours) + 1:,} ids, but that of {title} {size:,}. {advice}")
    if own is None:
        say = log.info if size == students_size and not is_name(model) else log.warning
        say(f"No tokenizer came with {title}, so it is taken on trust to have the student's.")


def _added_past(tokenizer: Any, others: dict[int, str]) -> set[int]:
    """The ids of its added tokens that come after all those of another tokenizer."""
    last = max(others, default=-1)
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    return {place for place in added.values() if place > last}


def has_head(model: nn.Module) -> bool:
    """A classifier or a bare decoder has none."""
    core = unwrapped(model)
    return hasattr(core, "get_output_embeddings") and core.get_output_embeddings() is not None


def shares_layers(one: nn.Module, other: nn.Module) -> bool:
    """Those with weights."""
    return any(list(layer.parameters(recurse=False)) for layer in set(one.modules()) & set(other.modules()))


def _own_tokenizer(model: Any, loader: Loader) -> Any:
    """None if it has none. For a folder with no such files, transformers would make up an empty one."""
    name = name_of(model)
    if not name or (Path(name).is_dir() and not any(any(Path(name).glob(files)) for files in _TOKENIZER_FILES)):
        return None
    try:
        return loader.tokenizer(model, "processing_class")
    except UsageError:
        if is_name(model):
            raise
        return None


def process_alike(one: Any, other: Any, slot: str) -> bool:
    """Whether two processors give the same ids and tensors for a picture. slot: what a text has in its place."""
    from PIL import Image

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 500, 3), dtype=np.uint8))
    ours = Pictures([image], slot).processed(one)
    try:
        torch.testing.assert_close(dict(Pictures([image], slot).processed(other)), dict(ours), atol=0.02, rtol=0)
    except (AssertionError, ValueError):  # the tolerance is for libraries that resize a little differently
        return False
    return True


def second_handle(model: nn.Module) -> nn.Module:
    """A copy with the same weights in the same memory. It can be frozen, cast, moved or sharded without the model."""
    handles = {
        id(weight): nn.Parameter(weight.data, requires_grad=False) if type(weight) is nn.Parameter else weight
        for weight in model.parameters()
    }
    return copy.deepcopy(model, handles)


def narrow_without_loss(network: Network) -> None:
    """Most checkpoints are in bf16, so half of each fp32 matrix is zeros. Such a one is widened only while it is used.

    For a frozen network that computes in fp32. It is undone if the model's outputs change.
    """
    backbone = network.policy
    names = matrices(network, torch.bfloat16)
    spared = {network.output_layer, *backbone.towers}  # the tiled head reads the one, and the trial misses the others
    layers = [
        layer
        for name, layer in network.named_modules()
        if f"{name}.weight" in names and type(layer) is nn.Linear and is_plain(layer)
        if layer not in spared and torch.equal(layer.weight, layer.weight.bfloat16().float())
    ]
    inputs = Inputs.padded([Reading(sample_ids(backbone, 4), range(4))], backbone.device)

    def narrow() -> str | None:
        before = logprobs_of(network, inputs)
        for layer in layers:
            layer.weight.data = layer.weight.data.bfloat16()
            layer.forward = functools.partial(_widened, layer)  # type: ignore[method-assign]
        return None if torch.allclose(logprobs_of(network, inputs), before, rtol=1e-5, atol=2e-4) else "they change"

    if layers and fault_in_trial(backbone, narrow):
        for layer in layers:
            layer.weight.data = layer.weight.data.float()
            vars(layer).pop("forward", None)
    give_back_freed_memory()  # the loading threads' own heaps held it, which no later tensor would use


def _widened(layer: nn.Linear, input: Tensor) -> Tensor:
    if input.dtype != torch.float32:  # the model has cast it to the weight's type, which the trial is there to find
        raise TypeError(f"A layer that computes in float32 was given {input.dtype}.")
    return products.linear(input, layer.weight.float(), layer.bias)
