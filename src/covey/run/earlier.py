"""Reads a checkpoint of a wrapped model that trained other weights than a run now does, to the same effect.

The first release loaded either the language model alone, whose weights have other names, or the whole with its towers
among the weights that train. Those got no gradient, so their state is passed over.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from covey.models.network import unwrapped
from covey.models.towers import is_wrapped, text_only_name
from covey.run.run import Run

_BEFORE_THE_MODELS_OWN = ("policy.model.base_model.model.", "policy.model.")  # with an adapter, and without


def present_names(run: Run, then: dict[str, Any]) -> dict[str, str | None]:
    """For each weight that trained then, its name now, or None if it is a tower's."""
    model = unwrapped(run.engine.network.policy.model)
    renamed = {}
    for name in run.engine.trained if is_wrapped(model.config) else ():
        prefix = next(filter(name.startswith, _BEFORE_THE_MODELS_OWN), None)
        if prefix and (alone := text_only_name(model, name.removeprefix(prefix))):
            renamed[prefix + alone] = name
    unchanged: dict[str, str | None] = {name: name for name in run.engine.trained} | dict.fromkeys(run.engine.unused)
    return {name: unchanged.get(name, renamed.get(name, name)) for name in then["trained"]}


def present_identity(run: Run, then: dict[str, Any]) -> dict[str, Any]:
    names = present_names(run, then)
    trained = {names[name]: shape for name, shape in then["trained"].items() if names[name]}
    of_text = run.fingerprint_of_text
    had_no_towers = of_text is not None and math.isclose(then["frozen"], of_text, rel_tol=1e-6)
    return then | {"trained": trained, "frozen": run.frozen_fingerprint if had_no_towers else then["frozen"]}


class Renamed(Mapping[str, Any]):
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
