"""Reading the sampling options: `generation_kwargs`, which are those of transformers' `generate`, and stop tokens."""

import dataclasses
from numbers import Integral
from typing import Any

from covey.config.common import Sampling
from covey.console import log
from covey.errors import UsageError
from covey.generate.draws import Filters
from covey.models.loading import stop_ids_of

_SAME_AS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_SAME_AS["max_new_tokens"] = "max_completion_length"
_READ_HERE = ("do_sample", "eos_token_id", "stop_strings")
_ONLY_IN_GENERATE = (
    *("min_length", "min_new_tokens", "exponential_decay_length_penalty", "forced_bos_token_id", "forced_eos_token_id"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty", "remove_invalid_values"),
    *("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"),
    *("cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
)
# What scripts set so that `generate` will run. Any value gives the same samples.
_PLUMBING = (
    "pad_token_id",
    "bos_token_id",
    "use_cache",
    "disable_compile",
    "transformers_version",
    "_from_model_config",
)
# These do nothing in transformers either, when it samples a decoder token by token and only the ids are kept.
_WITHOUT_EFFECT = (
    *("length_penalty", "early_stopping", "diversity_penalty", "num_beam_groups", "low_memory", "renormalize_logits"),
    *("decoder_start_token_id", "compile_config", "continuous_batching_config", "return_dict_in_generate"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "max_matching_ngram_size"),
)
# Beside None, the value at which each is off.
_OFF = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("length_penalty", "typical_p", "temperature", "top_p", "repetition_penalty"), 1.0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"), 0),
    **dict.fromkeys(("early_stopping", "token_healing", "is_assistant", "use_mtp"), False),
}
_INSTEAD = {
    "max_length": "max_completion_length",
    "max_tokens": "max_completion_length",
    "num_return_sequences": "num_generations",
    "n": "num_generations",
    "stop": "stop_strings",
    "stop_token_ids": "eos_token_id",
}


def _given(options: Sampling) -> dict[str, Any]:
    return options.generation_kwargs if isinstance(options.generation_kwargs, dict) else {}


def _switched_on(options: Sampling) -> dict[str, Any]:
    return {key: value for key, value in _given(options).items() if value is not None and value != _OFF.get(key)}


def apply_generation_kwargs(options: Sampling) -> None:
    """Those that are options of Covey's too set them, and say so if that undoes what the option was given."""
    given = _given(options)
    values = {
        name: _OFF.get(key) if given[key] is None else given[key] for key, name in _SAME_AS.items() if key in given
    }
    if given.get("do_sample") is False:
        values["top_k"] = 1
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    for name, value in values.items():
        if (own := getattr(options, name)) not in (value, defaults[name]):
            log.warning(
                f"generation_kwargs goes before the option: {name} is {value}, not {own}. Set only one of them."
            )
        setattr(options, name, value)
    if idle := [key for key, value in _switched_on(options).items() if key in _WITHOUT_EFFECT and value is not False]:
        log.warning(f"generation_kwargs: {', '.join(idle)} has no effect on sampling. Remove it.")


def only_in_generate(options: Sampling) -> dict[str, Any]:
    """Those that need the plain generator. It refuses any that no generator would honour."""
    given = _switched_on(options)
    known = {*_SAME_AS, *_READ_HERE, *_ONLY_IN_GENERATE, *_PLUMBING, *_WITHOUT_EFFECT}
    if bad := [key for key in given if key not in known]:
        hints = "".join(f" For {key}, set {_INSTEAD[key]}." for key in bad if key in _INSTEAD)
        raise UsageError(
            f"generation_kwargs: {', '.join(bad)} is unknown, or does not draw one sample token by token. "
            f"Remove it.{hints}"
        )
    stop_strings(options)  # so that a wrong one is refused before the model loads
    return {key: value for key, value in given.items() if key in _ONLY_IN_GENERATE}


def stop_strings(options: Sampling) -> list[str]:
    given = _given(options).get("stop_strings")
    strings = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(strings, list | tuple) or not all(isinstance(each, str) and each for each in strings):
        raise UsageError(f"generation_kwargs: stop_strings is {given!r}. Give a text or a list of texts, none empty.")
    return list(strings)


def filters_of(options: Sampling) -> Filters:
    return Filters(max(options.top_k or 0, 0), options.top_p, options.min_p or None, options.repetition_penalty)


def stop_ids(options: Sampling, model: Any, tokenizer: Any) -> list[int]:
    """All that the options name. If they name none, every end-of-sequence id."""
    given = _given(options).get("eos_token_id")
    named = _named_stop_ids(options, tokenizer)
    if given is None:
        return named or stop_ids_of(model, tokenizer)
    ids = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, Integral) and int(each) >= 0 for each in ids):
        raise UsageError(f"generation_kwargs: eos_token_id is {given!r}. Give a token's id, or a list of them.")
    return list(dict.fromkeys(named + list(map(int, ids))))


def _named_stop_ids(options: Sampling, tokenizer: Any) -> list[int]:
    if options.stop_token_id is not None:
        ids = [options.stop_token_id]
    elif options.stop_token is not None:
        token = tokenizer.eos_token if options.stop_token == "eos" else options.stop_token
        ids = tokenizer.encode(token or "", add_special_tokens=False)
    else:
        return []
    if len(ids) != 1 or ids[0] >= len(tokenizer):
        named = options.stop_token or options.stop_token_id
        raise UsageError(
            f"The stop token {named!r} is not one token of the tokenizer. For a longer text, put stop_strings in "
            "generation_kwargs."
        )
    return ids
