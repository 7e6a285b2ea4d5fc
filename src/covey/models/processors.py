"""A processor where a tokenizer is wanted. Nothing here loads one, as that takes pillow or torchvision."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import cached_file

from covey.errors import UsageError

_WITH_A_TEMPLATE = ("chat_template.json", "processor_config.json")
PROCESSOR_FILES = (
    *_WITH_A_TEMPLATE,
    *("preprocessor_config.json", "video_preprocessor_config.json", "audio_tokenizer_config.json"),
)


def is_processor(given: Any) -> bool:
    holds_one = isinstance(getattr(given, "tokenizer", None), PreTrainedTokenizerBase)
    return holds_one and not isinstance(given, PreTrainedTokenizerBase)


def tokenizer_of(given: Any) -> Any:
    """A tokenizer as it is. Of a processor, its tokenizer with the template that the processor itself would apply."""
    if not is_processor(given):
        if not callable(given) or not hasattr(given, "decode"):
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
    found = {}
    for file in files:
        try:
            if path := cached_file(name, file, **hub_options):
                found[file] = Path(path).read_bytes()
        except (OSError, ValueError):  # most have only some
            continue
    return found


def processors_template(name: str, hub_options: dict[str, Any]) -> str | None:
    """The chat template that only a processor would load from there."""
    contents = processor_files(name, hub_options, _WITH_A_TEMPLATE).values()
    return next(filter(None, (json.loads(content).get("chat_template") for content in contents)), None)
