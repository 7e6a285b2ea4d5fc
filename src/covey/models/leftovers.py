"""What a checkpoint holds and the loaded model does not, kept so that it can be saved with the model again."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file
from transformers.utils.hub import get_checkpoint_shard_files


@dataclass
class Leftovers:
    files: dict[str, bytes] = field(default_factory=dict)  # the processor's
    kept: dict[str, Any] = field(default_factory=dict)  # each weight's file, held open in case it is replaced
    lost: list[str] = field(default_factory=list)  # weights that the class knows nothing of

    def weights(self) -> dict[str, Tensor]:
        return {name: file.get_tensor(name) for name, file in self.kept.items()}

    def note_weights(self, model: Any, hub_options: dict[str, Any]) -> None:
        """Keeps those that the class says it passes over, such as a head for multi-token prediction."""
        stored = _stored_weights(model.config.name_or_path, hub_options)
        own = model.state_dict()
        if stored.keys() <= own.keys():
            return
        saved = _names_when_saved(model, own)
        buffers = {name.rpartition(".")[2] for name, _ in model.named_buffers()}
        passed_over = model._keys_to_ignore_on_load_unexpected or ()
        keeps_its_names = not saved.isdisjoint(stored)  # or else a weight that trains could pass for one of those
        for name in sorted(stored.keys() - saved - own.keys()) if keeps_its_names else ():
            if any(re.search(pattern, name) for pattern in passed_over):
                self.kept[name] = stored[name]
            elif name.rpartition(".")[2] not in buffers:
                self.lost.append(name)


def _names_when_saved(model: Any, weights: dict[str, Tensor]) -> set[str]:
    from transformers.core_model_loading import revert_weight_conversion

    hollow = {name: torch.empty_like(weight, device="meta") for name, weight in weights.items()}
    return set(revert_weight_conversion(model, hollow))


def _stored_weights(name: str, hub_options: dict[str, Any]) -> dict[str, Any]:
    """Each name with its open file, as far as the files are on this machine."""
    options = hub_options | {"local_files_only": True}
    try:
        folder = Path(str(cached_file(name, "config.json", **options))).parent
        single = folder / "model.safetensors"
        index = str(folder / "model.safetensors.index.json")
        paths = [single] if single.is_file() else get_checkpoint_shard_files(str(folder), index)[0]
        files = [safe_open(path, "pt") for path in paths]
    except (OSError, ValueError, SafetensorError):
        return {}
    return {key: file for file in files for key in file.keys()}  # noqa: SIM118
