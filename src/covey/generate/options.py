"""Reading the sampling options: `generation_kwargs`, which are those of transformers' `generate`, and stop tokens."""

from typing import Any

import transformers

from covey.config.common import Sampling
from covey.errors import UsageError
from covey.generate.draws import Filters
from covey.models.loading import stop_ids_of

_SAME_AS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_SAME_AS["max_new_tokens"] = "max_completion_length"
_IDLE = ("do_sample", "eos_token_id", "pad_token_id", "bos_token_id", "use_cache", "disable_compile")
_REFUSED = (
    "num_beams",
    "num_return_sequences",
    "max_length",
    "penalty_alpha",
    "stop_strings",
    "guidance_scale",
    "max_time",
)


def _given(options: Sampling) -> dict[str, Any]:
    return options.generation_kwargs if isinstance(options.generation_kwargs, dict) else {}


def apply_generation_kwargs(options: Sampling) -> None:
    """Those that are options of Covey's too set them."""
    given = _given(options)
    for key in set(given) & set(_SAME_AS):
        setattr(options, _SAME_AS[key], given[key])
    if given.get("do_sample") is False:
        options.top_k = 1


def only_in_generate(options: Sampling) -> dict[str, Any]:
    """Those that need the plain generator."""
    rest = {key: value for key, value in _given(options).items() if key not in _SAME_AS and key not in _IDLE}
    if bad := [key for key in rest if key in _REFUSED or not hasattr(transformers.GenerationConfig(), key)]:
        raise UsageError(f"generation_kwargs: {', '.join(bad)} is unknown, or does not draw one sample token by token.")
    return rest


def filters_of(options: Sampling) -> Filters:
    return Filters(max(options.top_k or 0, 0), options.top_p, options.min_p or None, options.repetition_penalty)


def stop_ids(options: Sampling, model: Any, tokenizer: Any) -> list[int]:
    if options.stop_token_id is not None:
        ids = [options.stop_token_id]
    elif options.stop_token is not None:
        token = tokenizer.eos_token if options.stop_token == "eos" else options.stop_token
        ids = tokenizer.encode(token or "", add_special_tokens=False)
    elif (given := _given(options).get("eos_token_id")) is not None:
        return given if isinstance(given, list) else [given]
    else:
        return stop_ids_of(model, tokenizer)
    if len(ids) != 1 or ids[0] >= len(tokenizer):
        named = options.stop_token or options.stop_token_id
        raise UsageError(f"The stop token {named!r} is not one token of the tokenizer.")
    return ids
