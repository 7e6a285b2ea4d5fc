"""What made a run beside its config, and what has changed since its first step."""

from dataclasses import dataclass, field
from typing import Any

from covey.config.fields import Options, fixed_options
from covey.config.plan import LENGTH_OPTIONS
from covey.digests import PYTHON

_MOST_CHANGES = 1000


@dataclass
class Record:
    """run.json and each checkpoint hold it. A resume compares it, and a report groups runs by it."""

    given: dict[str, str]  # a short text for each dataset column, reward, hook and so on
    model: dict[str, Any]  # the settings that decide what the model computes
    changes: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # as the script gave them, when the run was opened
    length: dict[str, Any] = field(default_factory=dict)  # likewise
    callbacks: list[str] = field(default_factory=list)  # likewise
    edits: dict[str, Any] = field(default_factory=dict)  # to those, by a callback or a loop by hand
    waiting: dict[str, Any] = field(default_factory=dict)  # edits that hold once the rollout in hand is used up

    @property
    def made_from(self) -> dict[str, str]:
        return self.given | ({"callbacks": ", ".join(self.callbacks)} if self.callbacks else {})

    def open(self, config: Options, callbacks: list[str]) -> None:
        self.options = fixed_options(config)
        self.length = {name: getattr(config, name) for name in LENGTH_OPTIONS}
        self.callbacks = callbacks
        self.edits = {}

    def note_changes(self, step: int, before: dict[str, Any], after: dict[str, Any]) -> list[str]:
        """Notes each entry that differs, and returns a phrase for each."""
        was, now = _without_default_type(before), _without_default_type(after)
        names = [name for name in before | after if not _is_same(was.get(name), now.get(name))]
        found = [{"step": step, "name": name, "was": before.get(name), "is": after.get(name)} for name in names]
        self.changes += found[: _MOST_CHANGES - len(self.changes)]
        return [f"{name} was {before.get(name)!r:.200} and is {after.get(name)!r:.200}" for name in names]


def _without_default_type(options: dict[str, Any]) -> dict[str, Any]:
    """The commands of earlier releases stored it."""
    loading = (options.get("model_init_kwargs") or {}).items()
    return options | {"model_init_kwargs": dict(item for item in loading if item != ("dtype", "float32"))}


def _is_same(before: Any, after: Any) -> bool:
    """Code that another version of Python digested can be compared by name alone."""
    if isinstance(before, str) and isinstance(after, str) and f" {PYTHON}:" in after and f" {PYTHON}:" not in before:
        return before.rpartition(" ")[0] == after.rpartition(" ")[0]
    return bool(before == after)
