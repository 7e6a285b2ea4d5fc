"""What becomes of a prompt that is too long: it is cut, skipped or refused."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from covey.data.copies import own_containers
from covey.data.messages import is_slot
from covey.errors import UsageError
from covey.pictures import has_pictures
from covey.trace import Message, Prompt

_FEWER = "have the processor make fewer tokens of a picture, with processor_kwargs"
_MERGES = 4  # the most tokens by which a picture's length may be misjudged, as those at its ends merge with the text


@dataclass
class Encoded:
    """A row's prompt, once it has been held to the limits."""

    prompt: Prompt | None  # None if it was skipped
    cut: bool = False
    doubt: int = 0  # how many tokens longer it may turn out, if its length is an estimate


class LengthLimits:
    """Holds each prompt to `max_prompt_length` and the model's context, for the encoder.

    ids_of: those of a row, given its messages, its columns and the words that name it.
    starts: gives the beginnings that a cut of plain text keeps.
    """

    def __init__(
        self,
        tokenizer: Any,
        context: int | None,
        max_prompt_length: int | None,
        overlong_prompts: str,
        ids_of: Callable[[list[Message], dict[str, Any], str], list[int]],
        starts: Callable[[], list[list[int]]],
    ) -> None:
        self.tokenizer = tokenizer
        self.context = context
        self.max_prompt_length = max_prompt_length
        self.skip = overlong_prompts == "skip"
        self.ids_of = ids_of
        self.starts = starts

    def fit(self, prompt: Prompt, where: str) -> Encoded:
        if not prompt.ids:
            raise UsageError(f"{where} has an empty prompt: it comes to no tokens. Fill it in, or delete the row.")
        limit = self.max_prompt_length or len(prompt.ids)
        cut = len(prompt.ids) > limit
        if cut and self.skip:
            return Encoded(None)
        if cut:
            is_text = isinstance(prompt.content, str)
            ids = self._cut_ids(prompt.ids, limit) if is_text else self._cut_chat(prompt, where, limit)
            if ids is None and has_pictures(prompt.ids):
                raise UsageError(
                    f"{where} cannot be cut from {len(prompt.ids):,} tokens to max_prompt_length={limit}: a picture is "
                    f"never cut, and leaves no room for the text. Raise max_prompt_length, or {_FEWER}."
                )
            if ids is None:
                raise UsageError(
                    f"{where} cannot be cut to max_prompt_length={limit}: BOS and the chat template leave no room "
                    "for its text. Raise max_prompt_length."
                )
            prompt = replace(prompt, ids=ids)
        if self.context is not None and len(prompt.ids) >= self.context:
            if self.skip:
                return Encoded(None)
            raise UsageError(
                f"{where} has a prompt of {len(prompt.ids):,} tokens, which leaves no room for a completion in the "
                f"model's context of {self.context:,}. Set max_prompt_length below that to cut such prompts from the "
                "left, or overlong_prompts='skip' to leave them out."
                + (f" Or {_FEWER}." if has_pictures(prompt.ids) else "")
            )
        return Encoded(prompt, cut)

    def fit_estimate(self, prompt: Prompt, pictures: int, where: str) -> Encoded | None:
        """For a prompt whose length is judged by its pictures' sizes. None if that leaves the outcome in doubt."""
        limit = min(self.max_prompt_length or math.inf, (self.context or math.inf) - 1)
        doubt = _MERGES * pictures
        is_surely_over = len(prompt.ids) - doubt > limit and pictures == 1  # several may each be given less
        if len(prompt.ids) + doubt <= limit or (is_surely_over and self.skip):
            return replace(self.fit(prompt, where), doubt=doubt)
        if is_surely_over and self.max_prompt_length == limit and self._cut_chat(prompt, where, int(limit) - doubt):
            return Encoded(replace(prompt, ids=prompt.ids[: int(limit)]), cut=True)
        return None

    def _cut_ids(self, ids: list[int], limit: int) -> list[int] | None:
        """Keep the end, and the start as far as it is BOS or the opening of a template that was already applied."""
        kept = max((len(start) for start in self.starts() if ids[: len(start)] == start), default=0)
        return ids[:kept] + ids[kept - limit :] if kept < limit else None

    def _cut_chat(self, prompt: Prompt, where: str, limit: int) -> list[int] | None:
        """Shorten the messages' text, oldest first. The system message is spared unless nothing else would be left."""
        for spared in (("system", "developer"), ()):
            messages = own_containers(prompt.content)
            texts = [text for message in messages if message["role"] not in spared for text in _texts_of(message)]
            ids = prompt.ids
            for holder, key in texts:
                while holder[key]:
                    holder[key] = self._drop_tokens(holder[key], len(ids) - limit)
                    if not any(other[name] for other, name in texts):
                        break
                    ids = self.ids_of(messages, prompt.columns, where)
                    if len(ids) <= limit:
                        return ids
        return None

    def _drop_tokens(self, text: str, count: int) -> str:
        if not self.tokenizer.is_fast:  # no offsets: a character is the safe step, and the caller goes round again
            return text[count:]
        spans = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return text[max(spans["offset_mapping"][count][0], 1) :] if count < len(spans["input_ids"]) else ""


def _texts_of(message: Message) -> list[tuple[dict[str, Any], str]]:
    """Each as its dict and its key."""
    if isinstance(content := message.get("content"), list):
        return [(part, "text") for part in content if not is_slot(part)]
    return [(message, "content")] if content else []
