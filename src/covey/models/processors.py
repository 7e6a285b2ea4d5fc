"""A processor where a tokenizer is wanted, and its files. Only a run with pictures loads one, as that takes Pillow."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from covey.errors import UsageError

_VIDEO = "video_processor"
VIDEO_FILE = "video_preprocessor_config.json"
_WITH_A_TEMPLATE = ("chat_template.json", "processor_config.json")
PROCESSOR_FILES = (*_WITH_A_TEMPLATE, "preprocessor_config.json", VIDEO_FILE, "audio_tokenizer_config.json")


def is_processor(given: Any) -> bool:
    """By its attributes, as the helpers for a dataset's rows do without transformers."""
    return hasattr(getattr(given, "tokenizer", None), "apply_chat_template") and not hasattr(given, "get_vocab")


def reads_pictures(given: Any) -> bool:
    return is_processor(given) and getattr(given, "image_processor", None) is not None


def placeholders_of(config: Any) -> list[int]:
    """The ids at which a model puts a picture's features. None for a model of text."""
    ids = (getattr(config, name, None) for name in ("image_token_id", "image_token_index"))
    return sorted({each for each in ids if isinstance(each, int)}) if getattr(config, "vision_config", None) else []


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


def load_processor(name: str, config: Any, hub_options: dict[str, Any], settings: dict[str, Any]) -> Any:
    """config: the model's. settings: for the processor, or for its image processor."""
    import transformers

    options = settings | hub_options
    try:
        processor = transformers.AutoProcessor.from_pretrained(name, **options)
    except (ImportError, ValueError) as error:
        if "torchvision" not in str(error).lower():
            raise
        processor = None
    if not reads_pictures(processor):  # a class that transformers does not know gives the tokenizer alone
        stored, _ = transformers.ProcessorMixin.get_processor_dict(name, **hub_options)
        kind = getattr(transformers, stored.get("processor_class") or "", None)
        kind = kind or transformers.PROCESSOR_MAPPING.get(type(config), None)
        if kind and _VIDEO in kind.get_attributes():
            kind = _for_stills(kind)
            options[_VIDEO] = stored.get(_VIDEO)
        processor = kind and kind.from_pretrained(name, **options)
    if not reads_pictures(processor):
        raise ValueError("it has none for pictures. Pass one as processing_class.")
    for key in (*settings, _VIDEO):  # the tokenizer got them too, and once saved there they would outlast any change
        processor.tokenizer.init_kwargs.pop(key, None)
    part = processor.image_processor
    known = {*vars(processor), *vars(part), *getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())}
    if unknown := sorted(settings.keys() - known):
        offered = ", ".join(sorted(key for key in vars(part) if not key.startswith("_")))
        raise UsageError(f"processor_kwargs has {unknown[0]}, which {type(part).__name__} lacks. It has {offered}.")
    return processor


class _VideoSettings(dict[str, Any]):
    """Stands in for a video processor, whose settings some processors read even for a picture."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("fps", "num_frames"):
            raise AttributeError(name)
        return self.get(name)


def _for_stills(kind: Any) -> Any:
    """That class without its video processor, which needs torchvision. It is saved as the class itself would be."""
    from transformers import ProcessorMixin

    parts = kind.get_attributes()

    class WithoutVideo(ProcessorMixin):
        video_processor = _VideoSettings()

        def __init__(self, *given: Any, **named: Any) -> None:
            named |= dict(zip(parts, given, strict=False))
            if settings := named.pop(_VIDEO, None):
                self.video_processor = _VideoSettings(settings)
            super().__init__(**named)

        @classmethod
        def get_attributes(cls) -> list[str]:
            return [part for part in parts if part != _VIDEO]

    return type(kind.__name__, (kind, WithoutVideo), {})
