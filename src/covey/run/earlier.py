"""Reads a checkpoint of a wrapped model that trained other weights than a run now does, to the same effect.

The first release loaded either the language model alone, whose weights have other names, or the whole with its towers
among the weights that train. Those got no gradient, so their state is passed over. Where a reply may now have a
picture, a tower that it never loaded starts as it is in the model.
"""

import copy
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from covey.errors import UsageError
from covey.models.backbone import unwrapped
from covey.models.towers import is_wrapped, picture_weights, text_only_name
from covey.parallel.shards import full
from covey.run.checkpoints import SavedTensors, read_state
from covey.run.run import Run

_BEFORE_THE_MODELS_OWN = ("policy.model.base_model.model.", "policy.model.")  # with an adapter, and without


def _present_names(run: Run, then: dict[str, Any]) -> dict[str, str | None]:
    """For each weight that trained then, its name now, or None if it is a tower's."""
    model = unwrapped(run.engine.network.policy.model)
    renamed = {}
    for name in run.engine.trained if is_wrapped(model.config) else ():
        prefix = next(filter(name.startswith, _BEFORE_THE_MODELS_OWN), None)
        if prefix and (alone := text_only_name(model, name.removeprefix(prefix))):
            renamed[prefix + alone] = name
    unchanged: dict[str, str | None] = {name: name for name in run.engine.trained} | dict.fromkeys(run.engine.unused)
    return {name: unchanged.get(name, renamed.get(name, name)) for name in then["trained"]}


def _new_towers(run: Run, names: dict[str, str | None]) -> set[str]:
    """The weights that train for pictures now, if the language model was loaded alone then."""
    was_alone = any(present not in (name, None) for name, present in names.items())
    if not was_alone or run.engine.layout.startswith("ZeRO"):
        return set()
    return picture_weights(run.engine.network) & run.engine.trained.keys()


def present_identity(run: Run, then: dict[str, Any]) -> dict[str, Any]:
    names = _present_names(run, then)
    trained = {names[name]: shape for name, shape in then["trained"].items() if names[name]}
    trained |= {name: list(run.engine.trained[name].shape) for name in _new_towers(run, names)}
    of_text = run.fingerprint_of_text
    had_no_towers = of_text is not None and math.isclose(then["frozen"], of_text, rel_tol=1e-6)
    return then | {"trained": trained, "frozen": run.frozen_fingerprint if had_no_towers else then["frozen"]}


def present_tensors(run: Run, path: Path, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    then = read_state(path)["identity"]
    names = _present_names(run, then)
    renamed = _Renamed(saved, names)
    if towers := sorted(_new_towers(run, names)):
        return ChainMap({f"weights/{name}": full(run.engine.trained[name]) for name in towers}, renamed)  # type: ignore[arg-type]
    if all(names.values()) or not run.engine.layout.startswith("ZeRO"):
        return renamed
    others = {entry: renamed[entry] for entry in renamed if "/partition" not in entry}
    return others | _partitions_without_towers(run, path, saved, then["trained"])


def _partitions_without_towers(
    run: Run, path: Path, saved: Mapping[str, Any], shapes: dict[str, list[int]]
) -> dict[str, Any]:
    """ZeRO lays weights end to end, matrices first. Stage 3 holds a share of each, and stage 2 one of each group."""
    world = run.world
    options = getattr(run.engine, "options", {})
    reordering = [name for name in ("round_robin_gradients", "parameter_alignment") if options.get(name)]
    if reordering and not run.engine.shards_weights:
        raise UsageError(f"{path} holds a tower's state, which cannot be told from the rest under {reordering[0]}.")
    matrices = [name for name, shape in shapes.items() if len(shape) > 1]
    vectors = [name for name, shape in shapes.items() if len(shape) <= 1]
    sizes = [len(value) for entry, value in run.engine.state().items() if entry.startswith("weights/")]
    count = sum(entry.startswith("weights/") for entry in saved)

    def kept(flat: Tensor, names: list[str], shares: int) -> Tensor:
        lengths = [math.ceil(math.prod(shapes[name]) / shares) for name in names]
        pieces = zip(names, flat[: sum(lengths)].split(lengths), strict=True)
        return torch.cat([piece for name, piece in pieces if name not in run.engine.unused])

    def cut_again(kind: str) -> Sequence[Any]:
        first = saved[f"{kind}0"]
        if not (isinstance(first, Tensor) and first.dim()):  # a count of steps
            return [copy.deepcopy(first) for _ in sizes]
        if run.engine.shards_weights:
            flat = torch.cat([saved[f"{kind}{number}"] for number in range(count)])
            return kept(flat, matrices + vectors, world.size).split(sizes)
        joined = SavedTensors(path, rank=None)
        parts = []
        for number, (size, names) in enumerate(zip(sizes, filter(None, (matrices, vectors)), strict=False)):
            flat = kept(joined[f"{kind}{number}"], names, shares=1)
            parts.append(pad(flat, (0, size * world.size - len(flat))).split(size)[world.rank].clone())
        return parts

    kinds = [entry.removesuffix("0") for entry in saved if entry.endswith("/partition0")]
    return {f"{kind}{number}": part for kind in kinds for number, part in enumerate(cut_again(kind))}


class _Renamed(Mapping[str, Any]):
    """A checkpoint's tensors, each under its weight's present name."""

    def __init__(self, saved: Mapping[str, Any], names: dict[str, str | None]) -> None:
        self.saved = saved
        self.entries = {}
        for entry in saved:
            kind, slash, name = entry.rpartition("/")
            if (present := names.get(name, name)) is not None:
                self.entries[kind + slash + present] = entry

    def __getitem__(self, entry: str) -> Any:
        return self.saved[self.entries.get(entry, entry)]  # nested state names its parts as they were stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)
