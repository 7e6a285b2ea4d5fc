"""A row's prompt as the token ids that the model sees: the chat template, one BOS, and the length limits."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from covey.data.messages import as_written, checked_messages
from covey.data.rows import Row
from covey.data.templates import rendered
from covey.errors import UsageError
from covey.trace import Message, Prompt

ROUTING_COLUMN = "environment"  # picks a row's factory, and so its tools
_BATCH_CHARACTERS = 200_000


class _Unwritten(str):
    """The empty text that stands in for a prompt which its row lacks."""


def is_unwritten(content: str | list[Message]) -> bool:
    return not isinstance(content, str) and isinstance(content[-1].get("content"), _Unwritten)


@dataclass
class Encoded:
    prompt: Prompt | None  # None if it was skipped
    cut: bool = False


class PromptEncoder:
    """Turns rows into prompts. A prompt's `content` stays whole when its ids are cut.

    tools: for every row, or for each value of ROUTING_COLUMN.
    may_be_blank: an environment will add to the prompts, so they may be empty or missing.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        context: int | None,
        max_prompt_length: int | None = None,
        overlong_prompts: str = "error",
        chat_template_kwargs: dict[str, Any] | None = None,
        as_chat: bool = False,
        system_prompt: str | None = None,
        tools: Sequence[Any] | Mapping[Any, Sequence[Any]] | None = None,
        may_be_blank: bool = False,
    ) -> None:
        if overlong_prompts not in ("error", "skip"):
            raise UsageError(f"overlong_prompts is {overlong_prompts!r}. Use 'error' or 'skip'.")
        if max_prompt_length is not None and max_prompt_length < 1:
            raise UsageError(f"max_prompt_length is {max_prompt_length}. Use 1 or more, or None for no limit.")
        self.tokenizer = tokenizer
        self.context = context
        self.max_prompt_length = max_prompt_length
        self.skip = overlong_prompts == "skip"
        self.as_chat = as_chat or system_prompt is not None
        self.system_prompt = system_prompt
        self.tools = tools
        self.may_be_blank = may_be_blank
        self.template_kwargs = dict(chat_template_kwargs or {})
        self._vocabulary = len(tokenizer)
        # Only what the tokenizer puts before a text is wanted: an EOS after it would end the prompt.
        marked = tokenizer("a", return_special_tokens_mask=True)
        self._bos: list[int] = marked["input_ids"][: [*marked["special_tokens_mask"], 0].index(0)]

    def encode(self, row: Row, where: str) -> Prompt | None:
        """The row's prompt, or None if it is too long and such prompts are skipped."""
        return next(self.encode_many([(where, row)])).prompt

    def encode_many(self, rows: Iterable[tuple[str, Row]]) -> Iterator[Encoded]:
        """One result for each row, in order. Tokenises in batches of bounded size."""
        batch: list[tuple[str, Prompt, str]] = []
        size = 0
        for where, row in rows:
            prompt, text = self._read(row, where)
            batch.append((where, prompt, text))
            size += len(text) + len(prompt.ids)
            if size >= _BATCH_CHARACTERS or len(batch) == 512:
                yield from self._finish(batch)
                batch = []
                size = 0
        if batch:
            yield from self._finish(batch)

    def _read(self, row: Row, where: str) -> tuple[Prompt, str]:
        """The prompt, and the text that its ids are still to come from (empty if the row gave the ids)."""
        columns = dict(row)
        content = columns.pop("prompt", None)
        if any(_is_image(columns.get(name)) for name in ("image", "images")):
            raise UsageError(f"{where} has an image column, but Covey trains on text only. Remove the column.")
        tools = self._tools_for(columns, where)
        if content is None and columns.get("input_ids") is not None:
            ids = self._given_ids(columns.pop("input_ids"), columns.pop("attention_mask", None), where)
            return Prompt(ids, self.tokenizer.decode(ids, skip_special_tokens=True), columns), ""
        if content is None or (isinstance(content, (str, list, tuple)) and not content):
            if not self.may_be_blank:
                raise UsageError(f"{where} has an empty prompt. Fill it in, or delete the row.")
            content = [{"role": "user", "content": _Unwritten()}]
        if isinstance(content, str) and self.as_chat:
            content = [{"role": "user", "content": content}]
        if not isinstance(content, str):
            content = self._checked(content, where)
            if self.system_prompt is not None and content[0]["role"] not in ("system", "developer"):
                content.insert(0, {"role": "system", "content": self.system_prompt})
        text = content if isinstance(content, str) else self._render(content, where, tools)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"{where} holds half a character, {text[error.start]!a}. Remove it.") from error
        return Prompt([], content, columns), text

    def _checked(self, chat: Any, where: str) -> list[Message]:
        if self.may_be_blank and isinstance(chat, list | tuple):
            return checked_messages([*chat, {"role": "user", "content": "the text to come"}], where)[:-1]
        return checked_messages(chat, where)

    def _tools_for(self, columns: Row, where: str) -> Sequence[Any] | None:
        if not isinstance(self.tools, Mapping):
            return self.tools
        if (name := columns.get(ROUTING_COLUMN)) not in list(self.tools):
            raise UsageError(
                f"{where} has {name!r:.60} in its {ROUTING_COLUMN!r} column, which must name one of "
                f"environment_factory's {list(self.tools)}."
            )
        return self.tools[name]

    def _given_ids(self, ids: Any, mask: Any, where: str) -> list[int]:
        if self.as_chat:
            raise UsageError(f"{where} has input_ids, which as_chat and system_prompt cannot wrap. Give it as text.")
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, (list, tuple)) or not all(type(i) is int and 0 <= i < self._vocabulary for i in ids):
            raise UsageError(
                f"{where} has input_ids {ids!r:.60}. Give a flat list of this tokenizer's ids, "
                f"0 to {self._vocabulary - 1}."
            )
        if mask is not None and len(mask) != len(ids):
            raise UsageError(f"{where} has {len(ids)} input_ids but an attention_mask of {len(mask)}. Make them match.")
        return list(ids) if mask is None else [i for i, real in zip(ids, mask, strict=True) if real]

    def _render(self, messages: list[Message], where: str, tools: Sequence[Any] | None) -> str:
        if not (self.tokenizer.chat_template or self.template_kwargs.get("chat_template")):
            raise UsageError(
                f"{where} is a chat, but the tokenizer has no chat template. Use an instruct model, set "
                "tokenizer.chat_template, or give plain text without as_chat and system_prompt."
            )
        goes_on = messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on}
        options = {**options, **({"tools": list(tools)} if tools else {}), **self.template_kwargs}
        try:
            return rendered(self.tokenizer, as_written(messages), **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise UsageError(f"{where} does not fit the chat template: {error!s:.300}. Change its messages.") from error

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        batch = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        bos = self._bos
        return [ids if not ids or ids[: len(bos)] == bos else bos + ids for ids in batch["input_ids"]]

    def _finish(self, batch: list[tuple[str, Prompt, str]]) -> Iterator[Encoded]:
        for (where, prompt, _), ids in zip(batch, self._tokenize([text for *_, text in batch]), strict=True):
            yield self._fit(replace(prompt, ids=prompt.ids or ids), where)

    def _fit(self, prompt: Prompt, where: str) -> Encoded:
        if not prompt.ids:
            raise UsageError(f"{where} has an empty prompt: it comes to no tokens. Fill it in, or delete the row.")
        limit = self.max_prompt_length or len(prompt.ids)
        cut = len(prompt.ids) > limit
        if cut and self.skip:
            return Encoded(None)
        if cut:
            ids = self._cut_ids(prompt.ids, limit) if isinstance(prompt.content, str) else self._cut_chat(prompt, where)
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
            )
        return Encoded(prompt, cut)

    @cached_property
    def _opening(self) -> list[int]:
        """The ids that the chat template puts before a first user message."""
        try:
            text = self._render(
                [{"role": "user", "content": "\ue000"}], "", None if isinstance(self.tools, Mapping) else self.tools
            )
        except UsageError:
            return []
        return self._tokenize([text.partition("\ue000")[0].rstrip(" ")])[0]

    def _cut_ids(self, ids: list[int], limit: int) -> list[int] | None:
        """Keep the end, and the start as far as it is BOS or the opening of a template that was already applied."""
        starts = (self._opening, self._bos, [self.tokenizer.bos_token_id])
        kept = max((len(start) for start in starts if ids[: len(start)] == start), default=0)
        return ids[:kept] + ids[kept - limit :] if kept < limit else None

    def _cut_chat(self, prompt: Prompt, where: str) -> list[int] | None:
        """Shorten the messages' text, oldest first. The system message is spared unless nothing else would be left."""
        assert self.max_prompt_length and not isinstance(prompt.content, str)
        for spared in (("system", "developer"), ()):
            messages = deepcopy(prompt.content)
            ids = prompt.ids
            for message in messages:
                while message["role"] not in spared and message.get("content"):
                    message["content"] = self._drop_tokens(message["content"], len(ids) - self.max_prompt_length)
                    if not any(other.get("content") for other in messages if other["role"] not in spared):
                        break
                    ids = self._tokenize([self._render(messages, where, self._tools_for(prompt.columns, where))])[0]
                    if len(ids) <= self.max_prompt_length:
                        return ids
        return None

    def _drop_tokens(self, text: str, count: int) -> str:
        if not self.tokenizer.is_fast:  # no offsets: a character is the safe step, and the caller goes round again
            return text[count:]
        spans = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return text[max(spans["offset_mapping"][count][0], 1) :] if count < len(spans["input_ids"]) else ""


def _is_image(value: Any) -> bool:
    """Whether a cell holds pixels or an encoded picture, and not just text or numbers that describe one."""
    if isinstance(value, list | tuple):
        return any(map(_is_image, value))
    if isinstance(value, Mapping):
        return "bytes" in value or any(map(_is_image, value.values()))
    is_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    return isinstance(value, bytes) or (is_array and getattr(value, "ndim", 2) >= 2)
