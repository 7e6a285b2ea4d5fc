"""From names and folders to models and tokenizers."""

import copy
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from covey.console import log
from covey.errors import UsageError
from covey.models.adapters import (
    adapted,
    adapter_base,
    adapter_folder,
    adapter_modules,
    load_adapter,
    outputs_in_adapter,
    shape_of_adapter,
    targeted,
)
from covey.models.backbone import unwrapped
from covey.models.classes import has_classifier, own_class, refuse_encoder_decoder, skeleton, text_only_class
from covey.models.leftovers import Leftovers
from covey.models.overrides import overridden
from covey.models.processors import load_processor, placeholders_of, processor_files, processors_template
from covey.models.quantized import prepare_quantized_layers
from covey.models.towers import is_wrapped, text_only_name
from covey.models.wrappers import bare
from covey.variables import loading_every_weight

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


@dataclass(frozen=True)
class _Source:
    """What a name stands for."""

    base: str  # the name of the whole model
    options: dict[str, Any]  # for `from_pretrained` of that
    adapter: str | None = None  # a folder


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _HUB_OPTIONS if key in options}


@dataclass
class Loader:
    """Loads every model of a run.

    options: what `from_pretrained` gets for the policy and the reference.
    holding: spans each load of weights, and decides where they lie.
    adopt: is given each model that the user has loaded.
    needs_towers: the prompts have pictures, so a model's text-only class will not do.
    needs_every_weight: the model will not train, so a weight that its files lack would stay random.
    """

    trust_remote_code: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    holding: Callable[[], AbstractContextManager[None]] = nullcontext
    adopt: Callable[[nn.Module], None] = lambda _: None
    needs_towers: bool = False
    needs_every_weight: bool = False
    _sources: dict[tuple[str, bool], _Source] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.options = {key: value for key, value in self.options.items() if value is not None}
        self.trust_remote_code |= bool(self.options.pop("trust_remote_code", False))
        self.options.setdefault("dtype", self.options.pop("torch_dtype", "float32"))

    def _source(self, name: str, with_options: bool = True) -> _Source:
        if (name, with_options) not in self._sources:
            options = dict(self.options) if with_options else {}
            adapter = adapter_folder(name, _hub_options(options))
            if adapter not in (None, name):  # on the Hub, so the revision was the adapter's
                options.pop("revision", None)
            self._sources[name, with_options] = _Source(adapter_base(adapter) if adapter else name, options, adapter)
        return self._sources[name, with_options]

    def _from_pretrained(self, kind: Any, name: str, **options: Any) -> tuple[Any, dict[str, Any]]:
        options.setdefault("use_kernels", "kernel_config" in options)  # on a GPU it would run code from the Hub unasked
        with loading_every_weight(), self.holding():
            return kind.from_pretrained(
                name, **options | {"trust_remote_code": self.trust_remote_code, "output_loading_info": True}
            )

    def tokenizer(self, model: Any, argument: str) -> Any:
        name = name_of(model)
        if not name:
            raise UsageError(f"A model built in memory has no tokenizer to load: pass {argument}.")
        is_policys = argument == "processing_class"
        options = _hub_options(self.options) if is_policys else {}
        with _explained("tokenizer of", name):
            source = self._source(name, is_policys)
            if source.adapter and not (Path(source.adapter) / "tokenizer_config.json").is_file():
                name = source.base
                options = _hub_options(source.options)
            loaded = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=self.trust_remote_code, **options
            )
            loaded.chat_template = loaded.chat_template or processors_template(name, options)
        return loaded

    def processor(self, model: Any, settings: dict[str, Any]) -> Any:
        """That beside an adapter if there is one, and else its base's."""
        name = name_of(model)
        if not name:
            raise UsageError("Pictures need a processor, and a model built in memory has none: pass processing_class.")
        options = _hub_options(self.options)
        with _explained("processor of", name):
            source = self._source(name)
            if source.adapter and not processor_files(name, options):
                name = source.base
                options = _hub_options(source.options)
            options |= {"trust_remote_code": self.trust_remote_code}
            return load_processor(name, self.config(model), options, settings)

    def has_towers(self, model: Any, peft_config: Any) -> bool:
        """Of a vision-language model: whether it is loaded whole."""
        if not is_name(model) or text_only_class(self.config(model)) is None:
            return True
        return self.class_of(str(model), peft_config) is not transformers.AutoModelForCausalLM

    def config(self, model: Any) -> Any:
        if not is_name(model):
            return unwrapped(model).config
        with _explained("model", str(model)):
            return self._stored_config(self._source(str(model)))

    def _stored_config(self, source: _Source) -> Any:
        options = _hub_options(source.options)
        return transformers.AutoConfig.from_pretrained(source.base, trust_remote_code=self.trust_remote_code, **options)

    def causal(self, model: Any, peft_config: Any = None, like: Any = None) -> nn.Module:
        """peft_config: of the adapter that it is about to get. like: a model whose class it should have if it can."""
        config = self.config(model)
        refuse_encoder_decoder(config)
        if is_name(model):
            if (
                self.needs_towers
                and like is None
                and placeholders_of(config)
                and not self.has_towers(model, peft_config)
            ):
                raise UsageError(
                    f"The prompts have pictures, but {model} would be loaded without its vision tower: it, or the "
                    f"adapter, names the modules of {text_only_class(config).__name__}. Name the whole model's."
                )
            with _explained("model", str(model)):
                model = self._load_causal(str(model), self.class_of(str(model), peft_config, like))
        else:
            self.adopt(model)
        _prepare(model)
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
        adapter = self._source(name).adapter
        if not adapter and peft_config is None:
            return own
        whole, alone = (skeleton(kind, config, self.trust_remote_code) for kind in (own, text_only))
        if adapter:
            stored = adapter_modules(adapter)
            fits = [len(stored & dict(each.named_modules()).keys()) for each in (whole, alone)]
        else:
            fits = [len(targeted(each, peft_config)) for each in (whole, alone)]
        return text_only if fits[1] > fits[0] else own

    def skeleton(self, name: str, peft_config: Any = None, kind: Any = None) -> Any:
        """The model with its adapter, on the meta device. kind: by default, the class that a policy would have."""
        source = self._source(name, with_options=kind is None)
        with _explained("model", name):
            config = self._stored_config(source)
            model = skeleton(kind or self.class_of(name, peft_config), config, self.trust_remote_code)
            with torch.device("meta"):
                return adapted(model, shape_of_adapter(source.adapter, peft_config), spares_towers=True)

    def _load_causal(self, name: str, kind: Any) -> nn.Module:
        source = self._source(name)
        seeded = torch.get_rng_state()
        loaded, info = self._from_pretrained(kind, source.base, **source.options)
        can_do_without = kind is not transformers.AutoModelForCausalLM and text_only_class(loaded.config)
        if can_do_without and not all(text_only_name(loaded, key) for key in info["missing_keys"]):
            if self.needs_towers:
                raise UsageError(f"The prompts have pictures, but {source.base} lacks the weights of its vision tower.")
            log.warning(f"{source.base} lacks weights of {type(loaded).__name__}, so its language model trains alone.")
            del loaded
            torch.set_rng_state(seeded)  # the missing weights were drawn from it
            return self._load_causal(name, transformers.AutoModelForCausalLM)
        if self.needs_every_weight and (missing := sorted(info["missing_keys"])):
            raise UsageError(
                f"{source.base} lacks {len(missing):,} of the weights of {type(loaded).__name__}, such as "
                f"{missing[0]}, so it would teach from random ones. Name a whole language model."
            )
        return load_adapter(loaded, source.adapter, is_trainable=True) if source.adapter else loaded

    def leftovers(self, given: Any, loaded: Any) -> Leftovers:
        """given: the policy as the user named or passed it. For one that is passed, nothing is downloaded."""
        model = unwrapped(loaded)
        source = model.config.name_or_path
        found = Leftovers()
        if not source:
            return found
        as_loaded = {"revision": getattr(model.config, "_commit_hash", None), "local_files_only": True}
        named = self._source(str(given)) if is_name(given) else None
        options = _hub_options(named.options) if named else as_loaded
        if is_wrapped(model.config):
            of_the_adapter = processor_files(str(given), _hub_options(self.options)) if named and named.adapter else {}
            found.files = of_the_adapter or processor_files(source, options)
        is_of_stored_class = model.config.architectures == [type(model).__name__]
        if is_of_stored_class and not getattr(model, "is_quantized", False) and not hasattr(loaded, "peft_config"):
            found.note_weights(model, options)
        return found

    def classifier(self, model: Any, role: str) -> Any:
        """A model with one output per sequence. role: "reward model" or "value model"."""
        if is_name(model):
            model = self._load_classifier(str(model), role)
        else:
            self.adopt(model := bare(model))
        _prepare(model)
        return model

    def _load_classifier(self, name: str, role: str) -> Any:
        """It is built with one label, whatever its config says, and the stored head's shape tells if that is right."""
        with _explained(role, name):
            source = self._source(name, with_options=False)
            adapter = source.adapter
            stated = self._stored_config(source)
            if is_wrapped(stated) and not has_classifier(stated):
                raise ValueError(f"transformers has no sequence classifier for {stated.model_type}.")
            config = copy.deepcopy(stated)
            config.num_labels = 1
            loaded, info = self._from_pretrained(
                transformers.AutoModelForSequenceClassification,
                source.base,
                config=config,
                dtype=self.options["dtype"],
                ignore_mismatched_sizes=True,
            )
        stored_rows = {key: shape[0] for key, shape, _ in info["mismatched_keys"]}
        in_adapter = outputs_in_adapter(adapter, [*info["missing_keys"], *_head_weights(loaded)]) if adapter else {}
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
            return load_adapter(loaded, adapter, is_trainable=role == "value model") if adapter else loaded


def _prepare(model: nn.Module) -> None:
    """For training in evaluation mode, which is how Covey turns dropout off."""
    prepare_quantized_layers(model)
    if getattr(core := unwrapped(model), "use_kernels", False):
        with overridden("training", [(part, part.training) for part in core.modules()]):
            core.train()  # which swaps any of the Hub's kernels that have no backward pass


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
