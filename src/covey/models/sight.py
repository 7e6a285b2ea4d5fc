"""How a wrapped model is shown pictures. No family is named here.

A wrapper turns ids and pixels into the arguments of its language model. So it is run that far on each prompt's or
reply's pictures, alone, as the processor gave them. What it hands over for each placeholder then takes that
placeholder's place in the packed row. `sight_probe.py` finds which arguments those are, and whether that is exact.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from covey.models.inputs import Inputs
from covey.models.interception import Arguments, arguments_of, by_name
from covey.models.own_rows import all_pictures, for_row
from covey.models.positions import offset_table, offsets_of
from covey.models.tower_outputs import Records, is_random, state_of
from covey.pictures import Pictures, PictureToken, has_pictures, token_types
from covey.trace import Ids


@dataclass(frozen=True)
class Viewer:
    """What every model of a run is shown its pictures by."""

    processor: Any
    placeholders: frozenset[int]
    trial_ids: Ids  # a short chat with one small picture
    bare_trial: Pictures  # that picture with no text, as a reply's is
    is_certain: bool = True  # the prompts have pictures. If not, none may ever come
    is_in_case: bool = False  # nor did the user ask for it, so it must not slow text down


@dataclass
class Findings:
    """What the probe found of one model. Modules and weights go by their names, so that a copy can share it."""

    towers: Sequence[str]  # the outermost modules that text does not reach
    encoder: str | None = None  # the first of their parts to be called, which is given the pixels
    weights: frozenset[str] = frozenset()  # that pictures reach and text does not
    unread: frozenset[int] = frozenset()  # the encoder's hidden states that the wrapper has no use for
    merged: Sequence[str] = ()  # the language model's arguments that pictures change, other than positions and masks
    reads_embeddings: bool = True  # a placeholder's features depend on embeddings of ids
    has_axes: bool = False  # its positions have several
    both_ways: frozenset[int | None] = frozenset()  # the windows of the layers in which a picture sees all of itself
    fault: str | None = None  # why pictures cannot be packed


@dataclass(eq=False)
class Sight:
    """Gives a backbone's model its arguments for a pass with pictures. The backbone owns it.

    It must be used inside a call of that backbone's network, where the weights are whole.
    """

    model: Any  # with any adapter
    decoder: Any  # its language model
    viewer: Viewer
    found: Findings
    records: Records = field(default_factory=Records)
    keeps: bool | None = None  # the encoder's outputs: by default if it is frozen, and in a copy if the policy's is

    def of_copy(self, model: nn.Module, decoder: nn.Module) -> "Sight":
        return Sight(model, decoder, self.viewer, self.found, self.records, self.keeps_outputs)

    @property
    def trial_ids(self) -> Ids:
        return self.viewer.trial_ids

    @property
    def has_axes(self) -> bool:
        return self.found.has_axes

    def shift(self, ids: Sequence[int]) -> int:
        """The rotary position of the token after these, less its place."""
        return int(offsets_of(tuple(ids), self._offset_table)[0, -1]) if self.has_axes and has_pictures(ids) else 0

    # A packed row

    @contextmanager
    def packed_arguments(self, inputs: Inputs) -> Iterator[Arguments]:
        """The model's, for one call inside the block."""
        assert inputs.shown is not None
        tokens = inputs.shown.tokens
        places = torch.tensor(list(tokens), dtype=torch.long, device=inputs.reads.device)
        changes = self._features(list(tokens.values()))
        position_ids = self._position_ids(inputs) if self.has_axes else None

        def merge(_: nn.Module, args: tuple[Any, ...], keywords: Arguments) -> tuple[tuple[()], Arguments]:
            given = by_name(self.decoder, args, keywords)
            length = inputs.arguments["input_ids"].shape[1]
            given |= {name: _merged(given.get(name), new, places, length) for name, new in changes.items()}
            return (), given if position_ids is None else given | {"position_ids": position_ids}

        both_ways = {"covey_both_ways": self.found.both_ways} if self.found.both_ways else {}
        with self.decoder.register_forward_pre_hook(merge, with_kwargs=True, prepend=True):
            yield inputs.arguments | both_ways

    def _features(self, tokens: list[PictureToken]) -> Arguments:
        """For each argument that pictures change, its entries for those placeholders."""
        distinct = {token.pictures.digest: token.pictures for token in tokens}
        if not distinct:
            return {}
        answering = self.answering()
        features = []
        starts = {}
        count = 0
        for digest, pictures in distinct.items():
            is_placeholder = self.is_placeholder(pictures)
            with answering(pictures):
                handed = self.handed(pictures.processed(self.viewer.processor))
            if self.has_axes:
                self.records[pictures].offsets = offset_table(handed["position_ids"], is_placeholder)
            of_placeholders = functools.partial(_of_placeholders, np.flatnonzero(is_placeholder), len(is_placeholder))
            features.append({name: tree_map_only(Tensor, of_placeholders, handed[name]) for name in self.found.merged})
            starts[digest] = count
            count += int(is_placeholder.sum())
        rows = torch.tensor([starts[token.pictures.digest] + token.index for token in tokens], device=self._device)

        def gathered(*parts: Any) -> Any:
            if not isinstance(parts[0], _Entries):
                return parts[0]
            return _Entries(torch.cat([part.values for part in parts])[rows], parts[0].is_by_token)

        return dict(tree_map(gathered, *features))

    def _position_ids(self, inputs: Inputs) -> Tensor:
        assert inputs.shown is not None
        positions = inputs.arguments["position_ids"]
        offsets = None
        for ids, places in zip(inputs.shown.sequences, inputs.shown.places, strict=True):
            own = offsets_of(ids, self._offset_table)
            offsets = np.zeros((len(own), positions.shape[1]), dtype=np.int64) if offsets is None else offsets
            offsets[:, places] = own[:, len(ids) - len(places) : -1]
        return (positions + torch.as_tensor(offsets, device=positions.device))[:, None]

    def _offset_table(self, pictures: Pictures) -> np.ndarray:
        record = self.records[pictures]
        if record.offsets is None:
            record.offsets = self.measured_offsets(pictures)
        return record.offsets

    def measured_offsets(self, pictures: Pictures) -> np.ndarray:
        with torch.no_grad(), self.answering()(pictures):
            position_ids = self.handed(pictures.processed(self.viewer.processor))["position_ids"]
        return offset_table(position_ids, self.is_placeholder(pictures))

    def is_placeholder(self, pictures: Pictures) -> np.ndarray:
        """For each token of the processor's own row."""
        ids = pictures.processed(self.viewer.processor)["input_ids"][0]
        return np.isin(ids.numpy(), list(self.viewer.placeholders))

    def handed(self, processed: Mapping[str, Any]) -> Arguments:
        """What the language model is given for one row of the processor's."""
        with ExitStack() as stack:
            if not self.found.reads_embeddings:  # whose gradient, all zeros, would be as large as they are
                stack.enter_context(self.embeddings.register_forward_hook(lambda _, __, out: out.detach()))
            return arguments_of(self.decoder, lambda: self.model(**self._taken(processed), use_cache=False))

    # One row, by the model's own forward

    @contextmanager
    def own_arguments(self, ids: Sequence[int], for_sampling: Records | None = None) -> Iterator[Arguments]:
        """For one call of the model, or of its `generate`, inside the block."""
        if not has_pictures(ids):
            row = torch.tensor([ids], device=self._device)
            yield {"input_ids": row, "attention_mask": torch.ones_like(row)}
            return
        pictures = all_pictures(tuple(ids))
        processed, unseen = for_row(tuple(ids), pictures.processed(self.viewer.processor), self.viewer.placeholders)
        arguments = self._taken(processed)
        with self.answering(for_sampling)(pictures), self._as_words(ids, unseen, arguments["input_ids"]):
            yield arguments

    @contextmanager
    def _as_words(self, ids: Sequence[int], unseen: list[int], row: Tensor) -> Iterator[None]:
        """Beside pictures a wrapper may embed some ids differently, though they were drawn as words. So at those places
        the language model gets what it makes of them in a text. It would count a placeholder, so it gets another id.
        """
        if not unseen:
            yield
            return
        placeholders = self.viewer.placeholders
        of_text = arguments_of(self.decoder, lambda: self.model(input_ids=row.clone(), use_cache=False))
        drawn = [place for place in unseen if ids[place] in placeholders]
        row[:, drawn] = min(set(range(len(placeholders) + 1)) - placeholders)
        places = row.new_tensor(unseen)

        def restore(_: nn.Module, args: tuple[Any, ...], keywords: Arguments) -> tuple[tuple[()], Arguments]:
            given = by_name(self.decoder, args, keywords)
            for name in given.keys() & of_text.keys() - {"attention_mask", "position_ids"}:
                own, plain = given[name], of_text[name]
                if not (isinstance(own, Tensor) and isinstance(plain, Tensor) and is_by_token(plain, len(ids))):
                    continue
                if own.shape[1:] == plain.shape[1:]:  # `generate` repeats the row, and then feeds a token at a time
                    words = plain[:, places].expand(len(own), -1, *plain.shape[2:])
                    if drawn or not torch.equal(own[:, places], words):  # else it would only cost a second gradient
                        given[name] = own.index_copy(1, places, words)
            return (), given

        with self.decoder.register_forward_pre_hook(restore, with_kwargs=True):
            yield

    # The model's parts

    @property
    def embeddings(self) -> nn.Module:
        return self.decoder.get_input_embeddings()

    @property
    def _device(self) -> torch.device:
        return next(self.embeddings.parameters()).device

    @functools.cached_property
    def _parameters(self) -> set[str]:
        holders = [part for part in self.model.modules() if self.decoder in part.modules()]
        return {name for part in holders for name in inspect.signature(type(part).forward).parameters}

    def _taken(self, processed: Mapping[str, Any]) -> Arguments:
        """On the device and in the tower's type, less the token types of a model that has no use for them."""
        parts = self.encoder.modules() if self.encoder is not None else ()
        # A linear layer may be quantized, or be held in the type of autocast.
        weights = (x for part in parts if not isinstance(part, nn.Linear) for x in part.parameters(recurse=False))
        dtype = next(filter(Tensor.is_floating_point, weights), next(self.embeddings.parameters())).dtype

        def placed(x: Tensor) -> Tensor:
            return x.to(self._device, dtype if x.is_floating_point() else x.dtype)

        unused = token_types(processed) - self._parameters | {"labels"}
        return {name: tree_map_only(Tensor, placed, x) for name, x in processed.items() if name not in unused}

    @property
    def encoder(self) -> nn.Module | None:
        return None if self.found.encoder is None else self.model.get_submodule(self.found.encoder)

    @property
    def keeps_outputs(self) -> bool:
        if self.keeps is not None or self.encoder is None:
            return bool(self.keeps)
        return not any(weight.requires_grad for weight in self.encoder.parameters())

    def answering(self, for_sampling: Records | None = None) -> Callable[[Pictures], AbstractContextManager[None]]:
        """From pictures to a block in which the encoder runs on them only if it has no record of them.

        It holds while the weights stand still. for_sampling: where even a tower that trains keeps its outputs.
        """
        encoder = self.encoder
        records = self.records if self.keeps_outputs else for_sampling
        if encoder is None or records is None or is_random(encoder):
            return lambda _: nullcontext()
        return functools.partial(records.answering, encoder, weights=state_of(encoder), unread=self.found.unread)


@dataclass(frozen=True)
class _Entries:
    """Those of one of the language model's tensors that belong to placeholders."""

    values: Tensor  # [placeholders, ...]
    is_by_token: bool  # the tensor is [1, tokens, ...]. If not, it has only those entries


def is_by_token(x: Tensor, length: int) -> bool:
    return x.shape[:2] == (1, length)


def _of_placeholders(places: np.ndarray, length: int, x: Tensor) -> _Entries:
    return _Entries(x[0, places], True) if is_by_token(x, length) else _Entries(x, False)


def _merged(of_text: Any, new: Any, places: Tensor, length: int) -> Any:
    """of_text: the argument as the wrapper made it with no pictures."""

    def merged(entries: Any, whole: Tensor | None = None) -> Any:
        if not isinstance(entries, _Entries):
            return entries
        if not entries.is_by_token:
            return entries.values
        whole = entries.values.new_zeros(1, length, *entries.values.shape[1:]) if whole is None else whole
        return whole.index_copy(1, places, entries.values[None].to(whole.dtype))

    return tree_map(merged, new) if of_text is None else tree_map(merged, new, of_text)
