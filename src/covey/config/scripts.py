"""The options of a training script that are not a trainer's: which model, which adapter, which data."""

import re
from dataclasses import dataclass
from typing import Any

from covey.config.common import COUNT, POSITIVE
from covey.config.fields import Options, option
from covey.errors import UsageError

_TYPES = ("auto", "bfloat16", "float16", "float32")


@dataclass(kw_only=True)
class ScriptArguments(Options):
    """Which prompts a script uses."""

    dataset_name: str | None = option(None, "A file, a dataset folder or a Hub name.")
    dataset_config: str | None = option(None, "The Hub dataset's configuration.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_test_split: str = option("test", "The split to evaluate on.")
    dataset_streaming: bool = option(False, "Stream the dataset.")


@dataclass(kw_only=True)
class ModelConfig(Options):
    """Which model a script loads, and with what adapter."""

    model_name_or_path: str | None = option(None, "A Hub name or a folder.")
    model_revision: str | None = option(None, "A branch, tag or commit.")
    dtype: str | None = option("float32", "The type of the weights.", _TYPES)
    attn_implementation: str | None = option(None, "The attention for padded rows and for `generate`.")
    use_peft: bool = option(False, "Train a LoRA adapter.")
    lora_r: int = option(16, "Its rank.", COUNT)
    lora_alpha: float = option(32, "Its scale is this over the rank.", POSITIVE)
    lora_dropout: float = option(0.05, "Applies only with disable_dropout off.", "[0, 1)")
    lora_target_modules: list[str] | str | None = option(None, "The layers to adapt, or all-linear.")
    lora_target_parameters: list[str] | None = option(None, "Bare parameters to adapt, such as experts.")
    lora_modules_to_save: list[str] | None = option(None, "Layers to train in full beside the adapter.")
    lora_task_type: str = option("CAUSAL_LM", "PEFT's task type.")
    use_rslora: bool = option(False, "Scale by the rank's square root.")
    use_dora: bool = option(False, "Use DoRA.")
    load_in_8bit: bool = option(False, "Keep the frozen base in 8 bits.")
    load_in_4bit: bool = option(False, "Keep the frozen base in 4 bits (QLoRA).")
    bnb_4bit_quant_type: str = option("nf4", "The 4-bit type.", ("nf4", "fp4"))
    use_bnb_nested_quant: bool = option(False, "Quantise the quantisation constants too.")
    bnb_4bit_quant_storage: str | None = option(None, "The type that 4-bit weights are stored in.")

    trust_remote_code = False  # for scripts that read it here; the parser gives it the trainer's config's value

    def _conflicts(self) -> list[str]:
        return ["set load_in_8bit or load_in_4bit, not both"] if self.load_in_8bit and self.load_in_4bit else []


def get_peft_config(model_args: ModelConfig) -> Any:
    """The LoraConfig that the options describe, or None without `use_peft`."""
    if not model_args.use_peft:
        return None
    from peft import LoraConfig

    return LoraConfig(
        task_type=model_args.lora_task_type,
        r=model_args.lora_r,
        lora_alpha=model_args.lora_alpha,
        lora_dropout=model_args.lora_dropout,
        target_modules=_lora_targets(model_args.lora_target_modules),
        target_parameters=model_args.lora_target_parameters,
        modules_to_save=model_args.lora_modules_to_save,
        use_rslora=model_args.use_rslora,
        use_dora=model_args.use_dora,
    )


def _lora_targets(targets: list[str] | str | None) -> list[str] | str | None:
    """PEFT takes names in a list, but a pattern or `all-linear` as bare text. A flag cannot tell the two apart."""
    if isinstance(targets, list) and len(targets) == 1:
        targets = targets[0]
    is_name = isinstance(targets, str) and re.fullmatch(r"[\w.]+", targets)
    return [str(targets)] if is_name else targets


def get_quantization_config(model_args: ModelConfig) -> Any:
    """The BitsAndBytesConfig that the options describe, or None."""
    if not (model_args.load_in_4bit or model_args.load_in_8bit):
        return None
    from transformers import BitsAndBytesConfig
    from transformers.utils import is_bitsandbytes_available

    if not is_bitsandbytes_available():
        raise UsageError("Quantised loading needs bitsandbytes: install Covey's `qlora` extra.")
    if model_args.load_in_8bit:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_compute_dtype=None if model_args.dtype == "auto" else model_args.dtype,
        bnb_4bit_quant_type=model_args.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=model_args.use_bnb_nested_quant,
        bnb_4bit_quant_storage=model_args.bnb_4bit_quant_storage,
    )
