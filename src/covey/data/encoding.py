"""A row's prompt as the token ids that the model sees: the chat template, one BOS, and the length limits."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from covey.console import warn_once
from covey.data.copies import own_containers
from covey.data.images import Checked, UnexpectedPicture, checked, picture
from covey.data.messages import as_written, checked_messages, images_in, is_slot, with_parts
from covey.data.picture_ids import PictureEncoder
from covey.data.picture_rows import (
    PICTURE_COLUMNS,
    holds_pixels,
    in_cell,
    names_pictures,
    parts_of,
    picture_column,
    placed,
    with_images,
)
from covey.data.rows import Row
from covey.data.templates import rendered
from covey.errors import UsageError
from covey.pictures import has_pictures
from covey.trace import Message, Prompt

ROUTING_COLUMN = "environment"  # picks a row's factory, and so its tools
_BATCH_CHARACTERS = 200_000
_BATCH_PICTURES = 32
_THREADS = min(8, os.cpu_count() or 1)
_FEWER = "have the processor make fewer tokens of a picture, with processor_kwargs"
_MERGES = 4  # the most tokens by which a picture's length may be misjudged, as those at its ends merge with the text


class _Unwritten(str):
    """The empty text that stands in for a prompt which its row lacks."""


def is_unwritten(content: str | list[Message]) -> bool:
    last = None if isinstance(content, str) else content[-1].get("content")
    return isinstance(last[-1].get("text") if isinstance(last, list) and last else last, _Unwritten)


@dataclass
class _Draft:
    """A row that has been read. Its pictures are still as the user gave them."""

    where: str
    prompt: Prompt
    text: str = ""  # that its ids are to come from, unless the row gave them
    column: str | None = None  # that its pictures come from
    from_column: Sequence[int] = ()  # which of them do

    @property
    def images(self) -> list[Any]:
        return [] if isinstance(self.prompt.content, str) else images_in(self.prompt.content)


@dataclass
class Encoded:
    prompt: Prompt | None  # None if it was skipped
    cut: bool = False


class PromptEncoder:
    """Turns rows into prompts. A prompt's `content` stays whole when its ids are cut.

    tools: for every row, or for each value of ROUTING_COLUMN.
    may_be_blank: an environment will add to the prompts, so they may be empty or missing.
    pictures: None in a run on text.
    has_pictures: the prompts are known to have some, so whatever is in an image column is one.
    model_sees: if not, a path in an image column is just text.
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
        pictures: PictureEncoder | None = None,
        has_pictures: bool = False,
        model_sees: bool = False,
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
        self.pictures = pictures
        self.has_pictures = has_pictures
        self.model_sees = model_sees
        self._said: set[str] = set()
        self.template_kwargs = dict(chat_template_kwargs or {})
        self._vocabulary = len(tokenizer)
        # Only what the tokenizer puts before a text is wanted: an EOS after it would end the prompt.
        marked = tokenizer("a", return_special_tokens_mask=True)
        self._bos: list[int] = marked["input_ids"][: [*marked["special_tokens_mask"], 0].index(0)]

    def encode(self, row: Row, where: str) -> Prompt | None:
        """The row's prompt, or None if it is too long and such prompts are skipped."""
        return next(self.encode_many([(where, row)])).prompt

    def encode_many(
        self, rows: Iterable[tuple[str, Row]], folder: Path | None = None, checks_only: bool = False
    ) -> Iterator[Encoded]:
        """One result for each row, in order. Tokenises in batches of bounded size.

        folder: of the prompt file that the rows are from.
        checks_only: each picture is a `Checked` in the result, whose ids then tell only their number.
        """
        batch: list[_Draft] = []
        size = pictures = 0
        for where, row in rows:
            batch.append(draft := self._read(row, where, folder))
            size += len(draft.text) + len(draft.prompt.ids)
            pictures += len(draft.images)
            if size >= _BATCH_CHARACTERS or pictures >= _BATCH_PICTURES or len(batch) == 512:
                yield from self._finish(batch, folder, checks_only)
                batch = []
                size = pictures = 0
        if batch:
            yield from self._finish(batch, folder, checks_only)

    def _read(self, row: Row, where: str, folder: Path | None) -> _Draft:
        columns = dict(row)
        content = columns.pop("prompt", None)
        column = self._picture_column(columns, where, folder)
        tools = self._tools_for(columns, where)
        if content is None and columns.get("input_ids") is not None:
            if column:
                raise UsageError(f"{where} has a picture and input_ids. Give its prompt as messages.")
            ids = self._given_ids(columns.pop("input_ids"), columns.pop("attention_mask", None), where)
            return _Draft(where, Prompt(ids, self.tokenizer.decode(ids, skip_special_tokens=True), columns))
        if content is None or (isinstance(content, (str, list, tuple)) and not content):
            if not (self.may_be_blank or column):
                raise UsageError(f"{where} has an empty prompt. Fill it in, or delete the row.")
            content = [{"role": "user", "content": _Unwritten()}]
        if isinstance(content, str) and self.as_chat:
            content = [{"role": "user", "content": content}]
        if isinstance(content, str) and column:
            raise UsageError(
                f"{where} has a picture, but its prompt is plain text, which has no place for one. Set as_chat=True "
                "(--as_chat), or give the prompt as messages, with no chat template applied."
            )
        from_column = []
        if not isinstance(content, str):
            content = self._checked(content, where, may_be_blank=self.may_be_blank or bool(column))
            if self.system_prompt is not None and content[0]["role"] not in ("system", "developer"):
                content.insert(0, {"role": "system", "content": self.system_prompt})
            slots = [part for message in content for part in parts_of(message) if is_slot(part)]
            content = self._with_pictures(content, columns, column, where)
            own = {place for place, part in enumerate(slots) if "image" in part}
            from_column = [place for place in range(len(images_in(content))) if place not in own]
        text = content if isinstance(content, str) else self._render(content, where, tools)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"{where} holds half a character, {text[error.start]!a}. Remove it.") from error
        return _Draft(where, Prompt([], content, columns), text, column, from_column)

    def _picture_column(self, columns: Row, where: str, folder: Path | None) -> str | None:
        """None also where that column holds captions or names."""
        if (column := picture_column(columns)) is None:
            return None
        is_shown = self.has_pictures or any(holds_pixels(columns.get(name)) for name in PICTURE_COLUMNS)
        if not is_shown and "paths" not in self._said and names_pictures(columns, folder):
            is_shown = self.model_sees
            if not is_shown:
                fault = f"names a picture in its {column!r} column, but the model reads text only"
                warn_once(self._said, "paths", f"{where} {fault}. Only reward functions get that column.")
        if is_shown and self.pictures is None:
            raise UnexpectedPicture(where)
        return column if is_shown else None

    def _with_pictures(self, chat: list[Message], columns: Row, column: str | None, where: str) -> list[Message]:
        has_slots = any(isinstance(message.get("content"), list) for message in chat)
        if has_slots and self.pictures is None:
            raise UnexpectedPicture(where)
        if has_slots or column:
            chat = placed(chat, in_cell(columns[column]) if column else [], where)
        has_a_column = column or (self.has_pictures and not columns.keys().isdisjoint(PICTURE_COLUMNS))
        return list(map(with_parts, chat)) if has_a_column else chat  # as TRL's reward functions expect

    def _checked(self, chat: Any, where: str, may_be_blank: bool) -> list[Message]:
        if may_be_blank and isinstance(chat, list | tuple):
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
        messages = as_written(messages)
        if self.pictures and images_in(messages):
            messages = self.pictures.hidden(messages)
            options |= self.pictures.hidden({name: x for name, x in options.items() if name != "chat_template"})
        try:
            return rendered(self.tokenizer, messages, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise UsageError(f"{where} does not fit the chat template: {error!s:.300}. Change its messages.") from error

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        batch = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(map(self._with_bos, batch["input_ids"]))

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if not ids or ids[: len(self._bos)] == self._bos else self._bos + ids

    def _ids_of(self, text: str, images: list[Any], where: str) -> list[int]:
        if not (images and self.pictures):
            return self._tokenize([text])[0]
        if not isinstance(images[0], Checked):
            return self._with_bos(self.pictures.encode(text, images, where))
        self.pictures.check_slots(text, len(images), where)
        added = sum(self.pictures.added_by(image.size, where) for image in images)
        return self._tokenize([self.pictures.shown(text)])[0] + [0] * added

    def _finish(self, batch: list[_Draft], folder: Path | None, checks_only: bool) -> Iterator[Encoded]:
        texts = ["" if draft.images else draft.text for draft in batch]
        with ThreadPoolExecutor(_THREADS) as threads:  # Pillow decodes without the interpreter's lock
            checks = [
                [threads.submit(checked, value, draft.where, folder) for value in draft.images if checks_only]
                for draft in batch
            ]
        for draft, ids, found in zip(batch, self._tokenize(texts), checks, strict=True):
            if not draft.images:
                yield self._fit(replace(draft.prompt, ids=draft.prompt.ids or ids), draft.where)
            elif checks_only:
                yield self._measured(draft, [each.result() for each in found], folder)
            else:
                yield self._drawn(draft, folder)

    def _holding(self, draft: _Draft, images: list[Any], in_column: bool) -> Prompt:
        """The prompt with these in its pictures' places. in_column: also in the column that they came from."""
        assert not isinstance(draft.prompt.content, str)
        left = iter(images)
        content = with_images(draft.prompt.content, lambda _: next(left))
        columns = draft.prompt.columns
        if in_column and draft.column:
            own = [images[place] for place in draft.from_column]
            is_one = draft.column == "image" and len(own) == 1
            columns = columns | {draft.column: own[0] if is_one else own}
        return Prompt(self._ids_of(draft.text, images, draft.where), content, columns)

    def _drawn(self, draft: _Draft, folder: Path | None) -> Encoded:
        images = [picture(value, draft.where, folder) for value in draft.images]
        return self._fit(self._holding(draft, images, in_column=folder is not None), draft.where)

    def _measured(self, draft: _Draft, images: list[Checked], folder: Path | None) -> Encoded:
        """By the pictures' sizes. The processor decides only where that leaves it in doubt whether the row fits."""
        prompt = self._holding(draft, images, in_column=True)
        limit = min(self.max_prompt_length or math.inf, (self.context or math.inf) - 1)
        doubt = _MERGES * len(images)
        is_surely_over = len(prompt.ids) - doubt > limit and len(images) == 1  # several may each be given less
        if len(prompt.ids) + doubt <= limit or (is_surely_over and self.skip):
            return self._fit(prompt, draft.where)
        if (
            is_surely_over
            and self.max_prompt_length == limit
            and self._cut_chat(prompt, draft.where, int(limit) - doubt)
        ):
            return Encoded(replace(prompt, ids=[0] * int(limit)), cut=True)
        real = self._drawn(draft, folder)
        return Encoded(real.prompt and replace(prompt, ids=[0] * len(real.prompt.ids)), real.cut)

    def _fit(self, prompt: Prompt, where: str) -> Encoded:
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

    def _cut_chat(self, prompt: Prompt, where: str, limit: int) -> list[int] | None:
        """Shorten the messages' text, oldest first. The system message is spared unless nothing else would be left."""
        tools = self._tools_for(prompt.columns, where)
        for spared in (("system", "developer"), ()):
            messages = own_containers(prompt.content)
            texts = [text for message in messages if message["role"] not in spared for text in _texts_of(message)]
            ids = prompt.ids
            for holder, key in texts:
                while holder[key]:
                    holder[key] = self._drop_tokens(holder[key], len(ids) - limit)
                    if not any(other[name] for other, name in texts):
                        break
                    ids = self._ids_of(self._render(messages, where, tools), images_in(messages), where)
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
