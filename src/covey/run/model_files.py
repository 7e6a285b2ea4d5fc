"""Which of a folder's files belong to a Hugging Face model."""

from collections.abc import Iterable
from pathlib import Path

from covey.models.processors import PROCESSOR_FILES

ADAPTER = "adapter_config.json"
_CONFIGS = ("config.json", ADAPTER)
_WEIGHTS = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json", "adapter_model.bin"),
)
_BESIDE = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
# Files of these names are a model's only where its weights are.
_BESIDE_WEIGHTS = (
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model"),
    *("spiece.model", "additional_chat_templates/*.jinja", *PROCESSOR_FILES),
)


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def weight_files(folder: Path) -> list[Path]:
    return _matching(folder, _WEIGHTS)


def model_files(folder: Path) -> list[Path]:
    weights = weight_files(folder)
    return weights + _matching(folder, (*_CONFIGS, *_BESIDE, *(_BESIDE_WEIGHTS if weights else ())))


def in_order_of_arrival(draft: Path) -> list[Path]:
    """Its files' names. A folder loads only once it has a config, so that comes last."""
    names = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
    return sorted(names, key=lambda name: str(name) in _CONFIGS)
