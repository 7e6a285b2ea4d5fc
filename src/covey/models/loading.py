"""From names and folders to models and tokenizers."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from covey.console import log
from covey.errors import UsageError
from covey.models.adapters import adapter_base, load_adapter, outputs_in_adapter
from covey.models.network import unwrapped
from covey.models.quantized import prepare_quantized_layers
from covey.models.wrappers import bare

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")


def is_name(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def name_of(model: Any) -> str:
    return str(model) if is_name(model) else unwrapped(model).config.name_or_path


def context_of(config: Any) -> int | None:
    config = config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


def stop_ids_of(model: Any, tokenizer: Any) -> list[int]:
    """Every end-of-sequence id that the tokenizer or the generation config knows."""
    known = getattr(getattr(unwrapped(model), "generation_config", None), "eos_token_id", None)
    return sorted({tokenizer.eos_token_id, *(known if isinstance(known, list) else [known])} - {None})


@contextmanager
def _explained(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(f"Could not load the {what} {name!r}: {error}") from error


def too_many_outputs(role: str, name: str, config: Any, count: int) -> UsageError:
    has = f"the labels {', '.join(config.id2label.values())}" if config.num_labels == count else f"{count} outputs"
    advice = "Name the one to reward: covey.rewards.classifier(model, label)."
    return UsageError(f"The {role} {name} has {has}. {advice if role == 'reward model' else 'It must have one label.'}")


@dataclass
class Loader:
    """options: what `from_pretrained` gets for the policy and the reference."""

    trust_remote_code: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.options = {key: value for key, value in self.options.items() if value is not None}
        self.trust_remote_code |= bool(self.options.pop("trust_remote_code", False))
        self.options.setdefault("dtype", self.options.pop("torch_dtype", "float32"))

    def _hub_options(self) -> dict[str, Any]:
        shared = {key: self.options[key] for key in _HUB_OPTIONS if key in self.options}
        return shared | {"trust_remote_code": self.trust_remote_code}

    def tokenizer(self, model: Any, argument: str) -> Any:
        name = name_of(model)
        if not name:
            raise UsageError(f"A model built in memory has no tokenizer to load: pass {argument}.")
        if not (Path(name) / "tokenizer_config.json").is_file():
            name = adapter_base(name) or name
        options = self._hub_options() if argument == "processing_class" else {}
        with _explained("tokenizer of", name):
            options["trust_remote_code"] = self.trust_remote_code
            return transformers.AutoTokenizer.from_pretrained(name, **options)

    def config(self, model: Any) -> Any:
        if not is_name(model):
            return unwrapped(model).config
        with _explained("model", str(model)):
            return transformers.AutoConfig.from_pretrained(adapter_base(model) or str(model), **self._hub_options())

    def causal(self, model: Any) -> nn.Module:
        model = self._load_causal(str(model)) if is_name(model) else model
        prepare_quantized_layers(model)
        return model

    def _load_causal(self, name: str) -> nn.Module:
        base = adapter_base(name)
        with _explained("model", name):
            options = self.options | {"trust_remote_code": self.trust_remote_code}
            loaded = transformers.AutoModelForCausalLM.from_pretrained(base or name, **options)
            return loaded if base is None else load_adapter(loaded, name, is_trainable=True)

    def classifier(self, model: Any, role: str) -> Any:
        """A model with one output per sequence. role: "reward model" or "value model"."""
        model = self._load_classifier(str(model), role) if is_name(model) else bare(model)
        prepare_quantized_layers(model)
        return model

    def _load_classifier(self, name: str, role: str) -> Any:
        """It is built with one label, whatever its config says, and the stored head's shape tells if that is right."""
        options = {"trust_remote_code": self.trust_remote_code}
        with _explained(role, name):
            base = adapter_base(name)
            stated = transformers.AutoConfig.from_pretrained(base or name, **options)
            config = copy.deepcopy(stated)
            config.num_labels = 1
            loaded, info = transformers.AutoModelForSequenceClassification.from_pretrained(
                base or name,
                config=config,
                dtype=self.options["dtype"],
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **options,
            )
        stored_rows = {key: shape[0] for key, shape, _ in info["mismatched_keys"]}
        in_adapter = {} if base is None else outputs_in_adapter(name, [*info["missing_keys"], *_head_weights(loaded)])
        for key, rows in (stored_rows | in_adapter).items():
            is_head = key in _head_weights(loaded)
            if is_head and rows != 1:
                raise too_many_outputs(role, name, stated, rows)
            if not is_head and key not in in_adapter:
                raise UsageError(f"Could not load the {role} {name!r}: its {key} is not of its config's shape.")
        if (missing := set(info["missing_keys"]) - set(in_adapter)) and role == "reward model":
            log.warning(
                f"THE REWARD MODEL {name} HAS NO TRAINED HEAD ({', '.join(sorted(missing))} is random). "
                "Its scores are noise: fine for a smoke test, useless for training."
            )
        with _explained(role, name):
            return loaded if base is None else load_adapter(loaded, name, is_trainable=role == "value model")


def _head_weights(classifier: nn.Module) -> list[str]:
    """Of a classifier with one label."""
    return [name for name, weight in classifier.named_parameters() if weight.shape[:1] == (1,)]


def adapted(model: Any, peft_config: Any) -> nn.Module:
    """The model with a new adapter, if one is asked for."""
    if peft_config is not None:
        if hasattr(model, "peft_config"):
            raise UsageError("The model already has an adapter. Drop peft_config to train it on, or merge it first.")
        from peft import get_peft_model

        model = get_peft_model(model, peft_config)
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise UsageError("Prompt and prefix tuning are not supported. Use an adapter such as LoRA.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("The model has no trainable weights. Load an adapter with is_trainable=True.")
    return model


def fingerprint(module: nn.Module) -> float:
    """A number that tells one set of frozen weights from another."""
    frozen = [p.detach().flatten() for p in module.parameters() if not p.requires_grad and p.is_floating_point()]
    samples = [p[:: max(1, len(p) // 4096)].cpu().to(torch.float64) for p in frozen]
    # 4-bit weights that are stored in a floating type can have any pattern of bits.
    return sum(sample.nan_to_num(nan=0, posinf=0, neginf=0).abs().sum().item() for sample in samples)
