"""From names and folders to models and tokenizers."""

import copy
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from covey.console import log
from covey.errors import UsageError
from covey.models.adapters import adapter_base, adapter_modules, load_adapter, outputs_in_adapter, targeted
from covey.models.classes import has_classifier, own_class, refuse_encoder_decoder, skeleton, text_only_class
from covey.models.leftovers import Leftovers
from covey.models.network import unwrapped
from covey.models.processors import processor_files, processors_template
from covey.models.quantized import prepare_quantized_layers
from covey.models.towers import is_wrapped, text_only_name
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
    except UsageError:
        raise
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
        return {key: self.options[key] for key in _HUB_OPTIONS if key in self.options}

    def tokenizer(self, model: Any, argument: str) -> Any:
        name = name_of(model)
        if not name:
            raise UsageError(f"A model built in memory has no tokenizer to load: pass {argument}.")
        if not (Path(name) / "tokenizer_config.json").is_file():
            name = adapter_base(name) or name
        options = self._hub_options() if argument == "processing_class" else {}
        with _explained("tokenizer of", name):
            loaded = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=self.trust_remote_code, **options
            )
            loaded.chat_template = loaded.chat_template or processors_template(name, options)
        return loaded

    def config(self, model: Any) -> Any:
        if not is_name(model):
            return unwrapped(model).config
        with _explained("model", str(model)):
            return transformers.AutoConfig.from_pretrained(
                adapter_base(model) or str(model), trust_remote_code=self.trust_remote_code, **self._hub_options()
            )

    def causal(self, model: Any, peft_config: Any = None, like: Any = None) -> nn.Module:
        """peft_config: of the adapter that it is about to get. like: a model whose class it should have if it can."""
        config = self.config(model)
        refuse_encoder_decoder(config)
        if is_name(model):
            with _explained("model", str(model)):
                model = self._load_causal(str(model), self.class_of(str(model), peft_config, like))
        prepare_quantized_layers(model)
        return model

    def class_of(self, name: str, peft_config: Any = None, like: Any = None) -> Any:
        """The checkpoint's own, unless an adapter names its modules as the text-only class does."""
        config = self.config(name)
        own = own_class(config, self.trust_remote_code)
        if text_only_class(config) is None:
            return own
        text_only = transformers.AutoModelForCausalLM
        if type(unwrapped(like)) is text_only_class(config):
            return text_only
        is_adapter = adapter_base(name) is not None
        if not is_adapter and peft_config is None:
            return own
        whole, alone = (skeleton(kind, config, self.trust_remote_code) for kind in (own, text_only))
        if is_adapter:
            stored = adapter_modules(name)
            fits = [len(stored & dict(each.named_modules()).keys()) for each in (whole, alone)]
        else:
            fits = [len(targeted(each, peft_config)) for each in (whole, alone)]
        return text_only if fits[1] > fits[0] else own

    def _load_causal(self, name: str, kind: Any) -> nn.Module:
        base = adapter_base(name)
        options = self.options | {"trust_remote_code": self.trust_remote_code}
        seeded = torch.get_rng_state()
        loaded, info = kind.from_pretrained(base or name, **options | {"output_loading_info": True})
        can_do_without = kind is not transformers.AutoModelForCausalLM and text_only_class(loaded.config)
        if can_do_without and not all(text_only_name(loaded, key) for key in info["missing_keys"]):
            log.warning(f"{base or name} lacks weights of {type(loaded).__name__}, so its language model trains alone.")
            del loaded
            torch.set_rng_state(seeded)  # the missing weights were drawn from it
            return self._load_causal(name, transformers.AutoModelForCausalLM)
        return loaded if base is None else load_adapter(loaded, name, is_trainable=True)

    def leftovers(self, given: Any, loaded: Any) -> Leftovers:
        """given: the policy as the user named or passed it. For one that is passed, nothing is downloaded."""
        model = unwrapped(loaded)
        source = model.config.name_or_path
        found = Leftovers()
        if not source:
            return found
        as_loaded = {"revision": getattr(model.config, "_commit_hash", None), "local_files_only": True}
        options = self._hub_options() if is_name(given) else as_loaded
        if is_wrapped(model.config):
            of_the_adapter = processor_files(str(given), {}) if is_name(given) and adapter_base(given) else {}
            found.files = of_the_adapter or processor_files(source, options)
        is_as_stored = model.config.architectures == [type(model).__name__] and not getattr(
            model, "is_quantized", False
        )
        if is_as_stored and not hasattr(loaded, "peft_config"):
            found.note_weights(model, options)
        return found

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
            if is_wrapped(stated) and not has_classifier(stated):
                raise ValueError(f"transformers has no sequence classifier for {stated.model_type}.")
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


def fingerprint(module: nn.Module, left_out: Collection[str] = ()) -> float:
    """A number that tells one set of frozen weights from another."""
    weights = [weight for name, weight in module.named_parameters() if name not in left_out]
    frozen = [p.detach().flatten() for p in weights if not p.requires_grad and p.is_floating_point()]
    samples = [p[:: max(1, len(p) // 4096)].cpu().to(torch.float64) for p in frozen]
    # 4-bit weights that are stored in a floating type can have any pattern of bits.
    return sum(sample.nan_to_num(nan=0, posinf=0, neginf=0).abs().sum().item() for sample in samples)
