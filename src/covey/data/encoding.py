"""A row's prompt as the token ids that the model sees: the chat template, its pictures, and one BOS."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from covey.data.images import HIDING, Checked, UnexpectedPicture, checked, picture
from covey.data.lengths import Encoded, LengthLimits
from covey.data.messages import as_written, checked_messages, images_in, slots_in
from covey.data.picture_ids import PictureEncoder
from covey.data.picture_rows import PictureFinder, holds_pixels, with_images
from covey.data.rows import FOLDER_COLUMN, Row
from covey.data.templates import rendered
from covey.errors import UsageError
from covey.trace import Message, Prompt

ROUTING_COLUMN = "environment"  # picks a row's factory, and so its tools
_BATCH_CHARACTERS = 200_000
_BATCH_PICTURES = 32
_THREADS = min(8, os.cpu_count() or 1)


class _Unwritten(str):
    """The empty text that stands in for a prompt which its row lacks."""


def is_unwritten(content: str | list[Message]) -> bool:
    last = None if isinstance(content, str) else content[-1].get("content")
    return isinstance(last[-1].get("text") if isinstance(last, list) and last else last, _Unwritten)


def bos_of(tokenizer: Any) -> list[int]:
    """The ids that it puts before a text. An EOS that it puts after one is not wanted, as it would end the prompt."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    return list(marked["input_ids"][: [*marked["special_tokens_mask"], 0].index(0)])


@dataclass
class _Draft:
    """A row that has been read. Its pictures are still as the user gave them."""

    where: str
    prompt: Prompt
    folder: Path | None = None  # that its pictures' paths start from
    text: str = ""  # that its ids are to come from, unless the row gave them
    column: str | None = None  # that its pictures come from
    from_column: Sequence[int] = ()  # which of them do

    @property
    def images(self) -> list[Any]:
        return [] if isinstance(self.prompt.content, str) else images_in(self.prompt.content)


class PromptEncoder:
    """Turns rows into prompts. A prompt's `content` stays whole when its ids are cut.

    tools: for every row, or for each value of ROUTING_COLUMN.
    may_be_blank: an environment will add to the prompts, so they may be empty or missing.
    pictures: None in a run on text.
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
        finder: PictureFinder | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.limits = LengthLimits(
            tokenizer, context, max_prompt_length, overlong_prompts, self._ids_of_chat, lambda: self._starts
        )
        self.as_chat = as_chat or system_prompt is not None
        self.system_prompt = system_prompt
        self.tools = tools
        self.may_be_blank = may_be_blank
        self.pictures = pictures
        self.finder = finder or PictureFinder()
        self.template_kwargs = dict(chat_template_kwargs or {})
        self._vocabulary = len(tokenizer)
        self._bos = bos_of(tokenizer)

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
                yield from self._finish(batch, checks_only)
                batch = []
                size = pictures = 0
        if batch:
            yield from self._finish(batch, checks_only)

    def _read(self, row: Row, where: str, folder: Path | None) -> _Draft:
        columns = dict(row)
        content = columns.pop("prompt", None)
        folder = Path(own) if (own := columns.pop(FOLDER_COLUMN, None)) else folder
        column = self.finder.column_of(columns, where, folder)
        if column and self.pictures is None:
            raise UnexpectedPicture(where, "" if holds_pixels(columns[column]) else HIDING)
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
        from_column: list[int] = []
        if not isinstance(content, str):
            content = self._checked(content, where, may_be_blank=self.may_be_blank or bool(column))
            if self.system_prompt is not None and content[0]["role"] not in ("system", "developer"):
                content.insert(0, {"role": "system", "content": self.system_prompt})
            if self.pictures is None and slots_in(content):
                raise UnexpectedPicture(where)
            if images_in(content) and len(images_in(content)) == len(slots_in(content)):
                column = None  # it is there for rewards
            content, from_column = self.finder.placed(content, columns, column, where)
        text = content if isinstance(content, str) else self._render(content, where, tools)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"{where} holds half a character, {text[error.start]!a}. Remove it.") from error
        return _Draft(where, Prompt([], content, columns), folder, text, column, from_column)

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

    def _ids_of_chat(self, messages: list[Message], columns: Row, where: str) -> list[int]:
        return self._ids_of(self._render(messages, where, self._tools_for(columns, where)), images_in(messages), where)

    def _finish(self, batch: list[_Draft], checks_only: bool) -> Iterator[Encoded]:
        texts = ["" if draft.images else draft.text for draft in batch]
        with ThreadPoolExecutor(_THREADS) as threads:  # Pillow decodes without the interpreter's lock
            checks = [
                [threads.submit(checked, value, draft.where, draft.folder) for value in draft.images if checks_only]
                for draft in batch
            ]
        for draft, ids, found in zip(batch, self._tokenize(texts), checks, strict=True):
            if not draft.images:
                yield self.limits.fit(replace(draft.prompt, ids=draft.prompt.ids or ids), draft.where)
            elif checks_only:
                yield self._measured(draft, [each.result() for each in found])
            else:
                yield self._drawn(draft)

    def _holding(self, draft: _Draft, images: list[Any], in_column: bool) -> Prompt:
        """The prompt with these in its pictures' places. in_column: also in the column that they came from."""
        assert not isinstance(draft.prompt.content, str)
        content = with_images(draft.prompt.content, images)
        columns = draft.prompt.columns
        if in_column and draft.column:
            own = [images[place] for place in draft.from_column]
            is_one = draft.column == "image" and len(own) == 1
            columns = columns | {draft.column: own[0] if is_one else own}
        return Prompt(self._ids_of(draft.text, images, draft.where), content, columns)

    def _drawn(self, draft: _Draft) -> Encoded:
        images = [picture(value, draft.where, draft.folder) for value in draft.images]
        return self.limits.fit(self._holding(draft, images, in_column=draft.folder is not None), draft.where)

    def _measured(self, draft: _Draft, images: list[Checked]) -> Encoded:
        """By the pictures' sizes. The processor decides only where that leaves it in doubt whether the row fits."""
        prompt = self._holding(draft, images, in_column=True)
        if sure := self.limits.fit_estimate(prompt, len(images), draft.where):
            return sure
        real = self._drawn(draft)
        return Encoded(real.prompt and replace(prompt, ids=[0] * len(real.prompt.ids)), real.cut)

    @cached_property
    def _starts(self) -> list[list[int]]:
        """BOS, and the ids that the chat template puts before a first user message."""
        starts = [self._bos, [self.tokenizer.bos_token_id]]
        tools = None if isinstance(self.tools, Mapping) else self.tools
        try:
            text = self._render([{"role": "user", "content": "\ue000"}], "", tools)
        except UsageError:
            return starts
        return starts + self._tokenize([text.partition("\ue000")[0].rstrip(" ")])
