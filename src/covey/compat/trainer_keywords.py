"""The keywords that other releases of TRL's trainers take."""

from typing import Any

from covey.compat.overrides import NEVER_USED
from covey.console import log
from covey.errors import UsageError

_OLDER = {"config": "args", "policy": "model", "ref_policy": "ref_model", "tokenizer": "processing_class"}


def respelt(trainer: Any, others: dict[str, Any], **present: Any) -> dict[str, Any]:
    """`present`, with what `others` gives under older names. Whatever else it gives is refused."""
    for name, value in others.items():
        if value is None:
            continue
        if name in _OLDER:
            if present[_OLDER[name]] is not None and present[_OLDER[name]] is not value:
                raise UsageError(f"{name} is an older name of {_OLDER[name]}. Pass one of them.")
            present[_OLDER[name]] = value
        elif name == "data_collator":
            only_pads = type(value).__name__ == "DataCollatorWithPadding"
            say = log.info if only_pads else log.warning
            say("data_collator is not called, as Covey pads nothing. To change rows, map the dataset.")
        else:
            advice = NEVER_USED.get(name, f"put options in {trainer._config.__name__}")
            raise UsageError(f"{type(trainer).__name__} takes no {name}: {advice}.")
    return present
