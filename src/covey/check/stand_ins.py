"""A model and a tokenizer that need no download."""

from typing import Any

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "Qwen2.5-1.5B": (151_936, 1536, 8960, 28, 12, 2),
    "Qwen2.5-0.5B": (151_936, 896, 4864, 24, 14, 2),
    "SmolLM2-135M": (49_152, 576, 1536, 30, 9, 3),
    "30M": (8192, 512, 1536, 8, 8, 4),
}


def random_model(shape: str, **changes: Any) -> Any:
    sizes = dict(zip(_SIZES, SHAPES[shape], strict=True))
    config = transformers.Qwen2Config(**sizes | changes, tie_word_embeddings=True, eos_token_id=0)
    return transformers.Qwen2ForCausalLM(config)


def numbered_words(count: int) -> Any:
    """A tokenizer of the words w0, which ends a text, w1, and so on."""
    core = Tokenizer(models.WordLevel({f"w{i}": i for i in range(count)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0", pad_token="w0")
