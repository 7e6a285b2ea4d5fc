"""A text classifier as a reward."""

import os
from typing import Any

from covey.digests import made_from
from covey.errors import UsageError
from covey.rewards._contract import Reward, Text, answer_text
from covey.variables import loading_every_weight


def classifier(
    model: str | os.PathLike[str],
    label: str,
    *,
    with_prompt: bool = False,
    batch_size: int = 32,
    device: str | None = None,
) -> Reward:
    """The probability that a sequence classifier, given by name or folder, assigns to `label`.

    with_prompt: classify the prompt followed by the completion. Text over the model's limit is cut from the left.
    device: by default the process's GPU if there is one.
    """
    if batch_size < 1:
        raise UsageError(f"classifier needs a batch_size of 1 or more, and got {batch_size}.")

    import torch

    network, tokenizer = _load(model)
    config = network.config
    indices = {name.casefold(): index for index, name in config.id2label.items()}
    if (index := indices.get(str(label).casefold())) is None:
        raise UsageError(f"{model} has no label {label!r}. Choose one of {list(config.id2label.values())}.")
    independent = config.num_labels == 1 or config.problem_type == "multi_label_classification"
    limit = tokenizer.model_max_length
    if limit > (positions := getattr(config, "max_position_embeddings", None) or 4096):
        limit = positions - 2  # RoBERTa and its kin reserve two positions
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id != config.pad_token_id:
        batch_size = 1  # a decoder finds a row's end by the config's pad id, so padding would change its score

    def reward(completions: list[Text], prompts: list[Text] | None = None, **_: Any) -> list[float]:
        texts = [answer_text(completion) for completion in completions]
        if with_prompt:
            texts = [_prompt_text(prompt) + text for prompt, text in zip(prompts or [], texts, strict=True)]
        network.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))  # by now the process has chosen its GPU
        scores: list[float] = []
        for start in range(0, len(texts), batch_size):
            rows = tokenizer(texts[start : start + batch_size], truncation=True, max_length=limit)
            if not all(rows["input_ids"]):  # a model cannot read zero tokens
                filler = tokenizer.eos_token or tokenizer.unk_token or "."
                filled = [texts[start + row] if ids else filler for row, ids in enumerate(rows["input_ids"])]
                rows = tokenizer(filled, truncation=True, max_length=limit)
            batch = tokenizer.pad(rows, padding=batch_size > 1, return_tensors="pt", verbose=False).to(network.device)
            with torch.no_grad():
                logits = network(**batch).logits.float()
            scores += (logits.sigmoid() if independent else logits.softmax(-1))[:, index].tolist()
        return scores

    reward.__name__ = f"classifier_{str(label).lower()}"
    heads = [weight for name, weight in network.named_parameters() if not name.startswith(network.base_model_prefix)]
    return made_from(reward, [f"{float(weight.double().abs().sum()):.5g}" for weight in heads])  # wherever it lies


def _load(model: str | os.PathLike[str]) -> tuple[Any, Any]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    try:
        with loading_every_weight():
            network, loading = AutoModelForSequenceClassification.from_pretrained(
                model, trust_remote_code=False, use_kernels=False, output_loading_info=True
            )
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load {model} as a text classifier: {error}") from error
    if missing := sorted(loading["missing_keys"]):
        raise UsageError(
            f"{model} has no trained weights for {missing[:4]}, so its scores would be noise. "
            "Name a model that was trained for sequence classification."
        )
    tokenizer.truncation_side = "left"
    tokenizer.padding_side = "right"
    return network.eval().requires_grad_(False), tokenizer


def _prompt_text(prompt: Text) -> str:
    if isinstance(prompt, str):
        return prompt
    text = "\n\n".join(_words(message.get("content") or "") for message in prompt)
    return text if prompt[-1]["role"] == "assistant" else text + "\n\n"  # a last assistant message is continued


def _words(content: str | list[dict[str, Any]]) -> str:
    """In a run with pictures, a message's content is a list of parts."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
