"""Finds at start-up what pictures do to a model, by one small picture, and holds the packed row to its own forward."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves

from covey.errors import UsageError
from covey.models.attention import Unsupported, attends, kinds_of, windows_of
from covey.models.backbone import Backbone, Capability, layers_of, unwrapped
from covey.models.forest import Reading
from covey.models.inputs import Inputs
from covey.models.interception import Arguments, arguments_of, first_called, output_of
from covey.models.network import Network
from covey.models.overrides import overridden
from covey.models.positions import offset_table
from covey.models.probe import fault_in_trial, logprobs_of, mismatch, sample_ids
from covey.models.sight import Findings, Sight, Viewer, is_by_token
from covey.models.tower_outputs import hidden_states_of, tensors_in, without_states
from covey.models.towers import Reads, tower_names, unused_weights
from covey.pictures import Pictures, pictures_in
from covey.trace import Ids

_SPLITTING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")  # each tile would cost a second
_WINDOW = 2  # for the masks, so that the picture is larger


def viewer_of(processor: Any, slot: str, placeholders: Collection[int], is_certain: bool = True) -> Viewer:
    """slot: what a text has in the place of a picture."""
    from PIL import Image

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (84, 112, 3), dtype=np.uint8))
    whole = {name: False for name in _SPLITTING if hasattr(processor.image_processor, name)}

    def with_text(text: str) -> Pictures:
        processed = processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt", **whole)
        return Pictures([image], text, processed)

    pictures = with_text(_chat_with(slot, processor))
    ids = pictures.marked(pictures.processed(processor)["input_ids"][0].tolist(), placeholders)
    return Viewer(processor, frozenset(placeholders), tuple(ids), with_text(slot), is_certain)


def _chat_with(slot: str, processor: Any) -> str:
    """By the template if it can, since a model may look for the marks that this puts around a picture."""
    with suppress(Exception):
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]
        if (text := processor.apply_chat_template(chat, tokenize=False)).count(slot) == 1:
            return str(text)
    return f"a{slot}a"


def give_sight(backbone: Backbone, viewer: Viewer, role: str) -> None:
    """`probe_sight` must follow."""
    if not (towers := tower_names(backbone.model)):
        return _refuse(
            backbone, viewer, f"This run has pictures, but its {role}, {_name(backbone)}, has no vision tower."
        )
    of_towers = frozenset(unused_weights(backbone.model))
    backbone.sight = Sight(backbone.model, backbone.decoder, viewer, Findings(towers, weights=of_towers))


@contextmanager
def keeping_the_trial(network: Network) -> Iterator[None]:
    """Spans all the probes, so that not even a tower which trains has to run in each."""
    sights = [backbone.sight for backbone in network.backbones if backbone.sight]
    with overridden("keeps", [(sight, True) for sight in sights]):
        yield
    for sight in sights:
        sight.records.clear()


def probe_sight(network: Network, role: str = "model") -> None:
    """Call it after `probe_training`."""
    _probe(network.policy, functools.partial(logprobs_of, network), role)
    if network.critic is not None:
        _probe(network.critic, network.critic.hidden, "value model")


def _probe(backbone: Backbone, output: Callable[[Inputs], Tensor], role: str) -> None:
    """Gives up what needs a packed row, unless pictures can be in one. Refuses a model that is wrong even without."""
    if (sight := backbone.sight) is None:
        return
    subject = f"The {role}, {_name(backbone)},"
    if fault := fault_in_trial(backbone, lambda: _find_weights(sight)):
        return _refuse(backbone, sight.viewer, f"{subject} cannot be shown this processor's pictures, as {fault}.")
    fault_in_trial(backbone, lambda: _find_unread(sight))  # after a fault, all are kept
    on_text = dict(backbone.lacks)
    fault = fault_in_trial(backbone, lambda: _find_arguments(backbone, sight))
    if not fault and backbone.has(Capability.SHARED_PREFIXES):
        fault = fault_in_trial(backbone, lambda: _packed_fault(backbone, sight, output))
    if fault:
        sight.found.fault = f"with pictures {fault}"
        backbone.lacks.setdefault(Capability.SHARED_PREFIXES, sight.found.fault)
    if sight.viewer.is_in_case and not backbone.has(Capability.SHARED_PREFIXES):
        backbone.lacks = on_text
        advice = "To allow that, pass its processor as processing_class, or a dataset with a picture."
        return _refuse(backbone, sight.viewer, f"{subject} takes pictures only one row at a time. {advice}")
    if backbone.rows_alone and (fault := fault_in_trial(backbone, lambda: _own_fault(backbone, sight, output))):
        backbone.lacks = on_text
        _refuse(backbone, sight.viewer, f"{subject} cannot be trained on pictures, as {fault}.")


def _refuse(backbone: Backbone, viewer: Viewer, message: str) -> None:
    """Now if pictures are sure to come. Otherwise the run is one on text, until one does."""
    if viewer.is_certain:
        raise UsageError(message)
    backbone.sight = None
    backbone.refusal = message


def _name(backbone: Backbone) -> str:
    return type(unwrapped(backbone.model)).__name__


def _trial_pictures(sight: Sight) -> Pictures:
    return pictures_in(sight.trial_ids)[0]


def _find_weights(sight: Sight) -> None:
    """Leaves out of training what no feature can depend on: a tower for sound, or a layer past the one that is read."""
    found = sight.found
    pictures = _trial_pictures(sight)
    towers = [sight.model.get_submodule(name) for name in found.towers]
    parts = [part for tower in towers for part in tower.modules()]
    call = functools.partial(sight.handed, pictures.processed(sight.viewer.processor))
    if (encoder := first_called(parts, call)) is None:  # the towers are inside the language model
        return
    found.encoder = next(name for name, module in sight.model.named_modules() if module is encoder)

    with ExitStack() as stack:
        called = stack.enter_context(_noting_calls(parts))
        if not any(weight.requires_grad for weight in encoder.parameters()):
            stack.enter_context(sight.answering()(pictures))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)))
        reads = stack.enter_context(Reads())
        handed = call()
    reached = _leaves_of(tensors_in(handed))
    idle = {weight for weight in reads.weights if weight.requires_grad}
    idle |= {weight for tower in towers if called.isdisjoint(tower.modules()) for weight in tower.parameters()}
    idle -= reached
    found.weights -= {name for name, weight in sight.model.named_parameters() if weight in idle}


def _find_unread(sight: Sight) -> None:
    """LLaVA asks its tower for every layer's hidden state, and reads one. So each in turn is withheld."""
    if (encoder := sight.encoder) is None:
        return
    pictures = _trial_pictures(sight)
    answering = sight.answering()

    def handed(*withheld: int) -> list[Tensor]:
        with answering(pictures), encoder.register_forward_hook(lambda _, __, out: without_states(out, withheld)):
            return tensors_in(sight.handed(pictures.processed(sight.viewer.processor)))

    count = len(hidden_states_of(output_of(encoder, handed)))
    with_all = handed() if count else []
    unread = set()
    for layer in range(count):
        with suppress(Exception):
            if _are_equal(handed(layer), with_all):
                unread.add(layer)
    sight.found.unread = frozenset(unread)


@contextmanager
def _noting_calls(parts: Iterable[nn.Module]) -> Iterator[set[nn.Module]]:
    called: set[nn.Module] = set()
    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_pre_hook(lambda module, _: called.add(module)))
        yield called


def _leaves_of(tensors: list[Tensor]) -> set[Tensor]:
    """The weights that they have a gradient for."""
    seen = set()
    waiting: list[Any] = [x.grad_fn for x in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _find_arguments(backbone: Backbone, sight: Sight) -> str | None:
    """Compares what the language model is handed with the picture, and with its ids alone."""
    config = backbone.config
    pictures = _trial_pictures(sight)
    processed = pictures.processed(sight.viewer.processor)
    is_placeholder = sight.is_placeholder(pictures)
    with (
        overridden("_attn_implementation_internal", [(config, "eager")]),  # which always has a mask
        overridden("sliding_window", [(config, _WINDOW)] if getattr(config, "sliding_window", None) else []),
        sight.answering()(pictures),
    ):
        handed = sight.handed(processed)
        of_text = sight.handed({name: processed[name] for name in ("input_ids", "attention_mask") if name in processed})
    with sight.embeddings.register_forward_hook(lambda _, __, out: out + 1), sight.answering()(pictures):
        shifted = sight.handed(processed)

    passed_on = set(processed) - set(inspect.signature(type(sight.decoder).forward).parameters)
    changed = [name for name in handed if name not in passed_on and not _are_equal(handed[name], of_text.get(name))]
    merged = [name for name in changed if name not in ("attention_mask", "position_ids")]
    for name in merged:
        if not _is_of_placeholders(handed[name], of_text.get(name), is_placeholder):
            return f"its language model takes {name}"
    if "inputs_embeds" not in merged or of_text.get("inputs_embeds") is None:
        return "its language model is not handed them as embeddings"
    if "position_ids" in changed:
        table = offset_table(handed["position_ids"], is_placeholder)
        if not np.array_equal(table, sight.measured_offsets(sight.viewer.bare_trial)):
            return "its positions depend on the text around one"
    both_ways = _both_ways(config, handed, of_text, is_placeholder) if "attention_mask" in changed else frozenset()

    found = sight.found
    found.merged = merged
    found.has_axes = "position_ids" in changed
    found.both_ways = both_ways
    found.reads_embeddings = not torch.equal(*(each["inputs_embeds"][0, is_placeholder] for each in (handed, shifted)))
    return None


def _are_equal(first: Any, second: Any) -> bool:
    (ours, shape), (theirs, their_shape) = tree_flatten(first), tree_flatten(second)
    return shape == their_shape and all(
        isinstance(b, Tensor) and torch.equal(a, b) if isinstance(a, Tensor) else not isinstance(b, Tensor) and a == b
        for a, b in zip(ours, theirs, strict=True)
    )


def _is_of_placeholders(value: Any, of_text: Any, is_placeholder: np.ndarray) -> bool:
    """Whether it holds features or flags of each placeholder, and nothing new for any other token."""
    leaves = tree_leaves(value)
    for x, plain in zip(leaves, [None] * len(leaves) if of_text is None else tree_leaves(of_text), strict=True):
        if not isinstance(x, Tensor):
            continue
        if is_by_token(x, len(is_placeholder)) and (x.is_floating_point() or x.dtype == torch.bool):
            plain = torch.zeros_like(x) if plain is None else plain
            if not torch.equal(x[0, ~is_placeholder], plain[0, ~is_placeholder].to(x.dtype)):
                return False
        elif plain is not None or x.dim() != 2 or len(x) != is_placeholder.sum() or not x.is_floating_point():
            return False
    return any(isinstance(x, Tensor) for x in leaves)


def _both_ways(config: Any, handed: Arguments, of_text: Arguments, is_placeholder: np.ndarray) -> frozenset[int | None]:
    """The windows of the layers in which a placeholder also sees the later ones of its run."""
    places = np.arange(len(is_placeholder))
    runs = np.where(is_placeholder, np.cumsum(~is_placeholder), -1 - places)
    back = places[:, None] - places
    windows = set()
    for kind, window in set(zip(filter(attends, kinds_of(config)), windows_of(config), strict=True)):
        mask, plain = (_of_kind(each["attention_mask"], kind) for each in (handed, of_text))
        if _are_equal(mask, plain):
            continue
        expected = ((back >= 0) | (runs[:, None] == runs)) & (back < (_WINDOW if window else len(places)))
        if mask.dim() != 4 or not np.array_equal((mask[0, 0] == 0).cpu().numpy(), expected):
            raise Unsupported("its attention has a mask of its own kind")
        windows.add(window)
    return frozenset(windows)


def _of_kind(mask: Any, kind: str) -> Any:
    return mask[kind] if isinstance(mask, Mapping) else mask


def _words(backbone: Backbone, sight: Sight, count: int) -> tuple[int, ...]:
    """Ids that mean nothing to the wrapper, which may look for others beside the placeholders."""
    settings = vars(unwrapped(backbone.model).config)
    marks = {value for name, value in settings.items() if "token" in name and isinstance(value, int)}
    marks |= sight.viewer.placeholders
    return tuple(token for token in sample_ids(backbone, 8 * count) if token not in marks)[:count]


def _packed_fault(backbone: Backbone, sight: Sight, output: Callable[[Inputs], Tensor]) -> str | None:
    """The picture is at two places, so its positions must move with it."""
    words = _words(backbone, sight, 9)
    sequences = [sight.trial_ids + words[:3], words[3:6] + sight.trial_ids + words[6:]]
    readings = [Reading(ids, range(len(ids) - 4, len(ids))) for ids in sequences]
    plain = torch.cat([output(Inputs.padded([reading], backbone.device)) for reading in readings])
    with backbone.on_layouts():
        return mismatch(backbone, output(Inputs.as_forest(readings, backbone.device)), plain)


def _own_fault(backbone: Backbone, sight: Sight, output: Callable[[Inputs], Tensor]) -> str | None:
    """It also counts among the towers any layer that text skips, such as one of cross-attention."""
    words = _words(backbone, sight, 8)
    at = len(sight.trial_ids)
    readings = [Reading(sight.trial_ids + words[:1] + tail, [at]) for tail in (words[1:4], words[4:7])]
    with _noting_calls(layers_of(sight.decoder)) as with_picture:
        first, second = (output(Inputs.padded([reading], backbone.device)) for reading in readings)
    with _noting_calls(with_picture) as with_text:
        output(Inputs.padded([Reading(words, [0])], backbone.device))
    for name, layer in sight.model.named_modules():
        if layer in with_picture and layer not in with_text:
            sight.found.towers = [*sight.found.towers, name]
            sight.found.weights |= set(dict(layer.named_parameters(name)))
    sees_ahead = _mask_looks_ahead(backbone, sight, readings[0].ids) or mismatch(backbone, first, second)
    return "its text sees the text that follows" if sees_ahead else None


def _mask_looks_ahead(backbone: Backbone, sight: Sight, ids: Ids) -> bool:
    """From the last token but one. In half precision, numbers might not tell."""
    with overridden("_attn_implementation_internal", [(backbone.config, "eager")]), sight.own_arguments(ids) as given:
        handed = arguments_of(sight.decoder, lambda: sight.model(**given, use_cache=False))
    masks = [x for x in tensors_in(handed.get("attention_mask")) if x.dim() == 4]
    return any(mask[0, 0, -2, -1] == 0 for mask in masks if mask.is_floating_point())
