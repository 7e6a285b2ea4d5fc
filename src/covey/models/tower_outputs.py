"""What a frozen vision tower has made of the pictures that are still in use, so that it runs once on each."""

import itertools
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.utils import ModelOutput

from covey.memory import free_bytes
from covey.models.casts import autocast_type
from covey.models.overrides import overridden
from covey.pictures import Pictures

_SHARE_OF_MEMORY = 0.25  # of what the host has free. Past that, the tower runs again


@dataclass(eq=False)
class Record:
    """What is known of some pictures."""

    offsets: np.ndarray | None = None  # as in `positions.py`
    outputs: dict[Hashable, Any] = field(default_factory=dict)  # by all that each was made from
    size: int = 0  # of those, in bytes


class Records:
    """Pictures with the same pixels share a record, which goes with the last of them."""

    def __init__(self) -> None:
        self._by_digest: weakref.WeakValueDictionary[bytes, Record] = weakref.WeakValueDictionary()
        self._held: weakref.WeakKeyDictionary[Pictures, Record] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Records, ()

    def __getitem__(self, pictures: Pictures) -> Record:
        record = self._held[pictures] = self._by_digest.setdefault(pictures.digest, Record())
        return record

    def clear(self) -> None:
        self._held.clear()
        self._by_digest.clear()

    @property
    def size(self) -> int:
        return sum(record.size for record in self._by_digest.values())

    @contextmanager
    def answering(
        self, tower: nn.Module, pictures: Pictures, weights: Hashable, unread: Collection[int]
    ) -> Iterator[None]:
        """Has the tower answer from the record, or add to it. weights: its `state_of`."""
        record = self[pictures]
        own_forward = tower.forward
        calls = itertools.count()

        def forward(*args: Any, **keywords: Any) -> Any:
            given = tensors_in((args, keywords))
            call = next(calls)
            if not given or any(x.requires_grad for x in given):
                return own_forward(*args, **keywords)
            source = call, weights, _checksums(given), autocast_type(given[0])
            if source in record.outputs:
                return _copied(record.outputs[source], given[0].device)
            with torch.no_grad():
                output = own_forward(*args, **keywords)
            self._keep(record, source, without_states(output, unread))
            return output

        with overridden("forward", [(tower, forward)]):
            yield

    def _keep(self, record: Record, source: Hashable, output: Any) -> None:
        host = torch.device("cpu")
        if self.size + _bytes_of(output) <= _SHARE_OF_MEMORY * free_bytes(host):
            record.outputs[source] = _copied(output, host)
            record.size += _bytes_of(output)


class _NotKept:
    """Stands for a hidden state. It is neither a tensor nor None, so whatever reads it fails."""


def hidden_states_of(output: Any) -> tuple[Any, ...]:
    states = output.get("hidden_states") if isinstance(output, ModelOutput) else None
    return states if isinstance(states, tuple) else ()


def without_states(output: Any, layers: Collection[int]) -> Any:
    if not (layers and (states := hidden_states_of(output))):
        return output
    kept = tuple(_NotKept() if layer in layers else state for layer, state in enumerate(states))
    return type(output)(**{**output, "hidden_states": kept})


def state_of(tower: nn.Module) -> Hashable:
    """It is read from the values: an edit through `.data` leaves no other trace, and a copy is the same tower."""
    return _checksums([*tower.parameters(), *tower.buffers()])


def is_random(tower: nn.Module) -> bool:
    """Whether, in its present mode, two calls may differ."""
    parts = [part for part in tower.modules() if part.training]
    rates = [part.p for part in parts if isinstance(part, nn.modules.dropout._DropoutNd)]
    rates += [value for part in parts for name, value in vars(part).items() if "drop" in name and type(value) is float]
    return any(rates) or any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in parts)


def _checksums(tensors: Iterable[Tensor]) -> Hashable:
    """A sum of words, which wraps round and so loses no bit. Some of them too, as it misses a change of order."""
    shapes = []
    sums: dict[torch.device, list[Tensor]] = {}
    for tensor in filter(Tensor.numel, tensors):
        octets = tensor.data.reshape(-1).view(torch.uint8)
        is_aligned = len(octets) % 4 == 0 and octets.storage_offset() % 4 == 0
        words = octets.view(torch.int32) if is_aligned else octets.int()
        some = words[:: len(words) // 16 + 1]
        sums.setdefault(tensor.device, []).extend([words.sum(0, keepdim=True, dtype=torch.int32), some])
        shapes.append(tensor.shape)
    return *shapes, *(torch.cat(each).cpu().numpy().tobytes() for each in sums.values())


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes_of(tree: Any) -> int:
    return sum(x.nbytes for x in tensors_in(tree))


def _copied(output: Any, device: torch.device) -> Any:
    """Models change a tower's output in place."""
    with torch.inference_mode(False):
        return tree_map_only(Tensor, lambda x: x.detach().to(device, copy=True), output)
