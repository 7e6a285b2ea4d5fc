"""A processor where a tokenizer is wanted. Nothing here loads one, as that takes pillow or torchvision."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from covey.errors import UsageError

_WITH_A_TEMPLATE = ("chat_template.json", "processor_config.json")
PROCESSOR_FILES = (
    *_WITH_A_TEMPLATE,
    *("preprocessor_config.json", "video_preprocessor_config.json", "audio_tokenizer_config.json"),
)


def is_processor(given: Any) -> bool:
    """By its attributes, as the helpers for a dataset's rows do without transformers."""
    return hasattr(getattr(given, "tokenizer", None), "apply_chat_template") and not hasattr(given, "get_vocab")


def tokenizer_of(given: Any) -> Any:
    """A tokenizer as it is. Of a processor, its tokenizer with the template that the processor itself would apply."""
    if not is_processor(given):
        if not (hasattr(given, "decode") or hasattr(given, "apply_chat_template")):
            raise UsageError(f"A {type(given).__name__} is neither a tokenizer nor a processor that holds one.")
        return given
    template = getattr(given, "chat_template", None)
    if template in (None, given.tokenizer.chat_template):
        return given.tokenizer
    tokenizer = copy.copy(given.tokenizer)
    tokenizer.chat_template = template
    return tokenizer


def processor_files(name: str, hub_options: dict[str, Any], files: Iterable[str] = PROCESSOR_FILES) -> dict[str, bytes]:
    """Those that a model's folder or repository has."""
    from transformers.utils import cached_file

    found = {}
    for file in files:
        try:
            if path := cached_file(name, file, **hub_options):
                found[file] = Path(path).read_bytes()
        except (OSError, ValueError):  # most have only some
            continue
    return found


def without_templates(files: dict[str, bytes]) -> dict[str, bytes]:
    """A processor would prefer a template in these to the one that is saved beside them."""
    kept = {name: content for name, content in files.items() if name != "chat_template.json"}
    settings = json.loads(kept.get("processor_config.json", "{}"))
    if settings.pop("chat_template", None):
        kept["processor_config.json"] = json.dumps(settings, indent=2).encode()
    return kept


def processors_template(name: str, hub_options: dict[str, Any]) -> str | None:
    """The chat template that only a processor would load from there."""
    contents = processor_files(name, hub_options, _WITH_A_TEMPLATE).values()
    return next(filter(None, (json.loads(content).get("chat_template") for content in contents)), None)
