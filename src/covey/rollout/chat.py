"""Between a chat's messages and the policy's tokens, in both directions, by the tokenizer's own chat template."""

import functools
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from transformers.utils import get_json_schema

from covey.console import warn_once
from covey.data.messages import images_in, text_in
from covey.data.picture_ids import PictureEncoder
from covey.errors import EpisodeError, UsageError
from covey.rollout.contexts import Contexts, last_ids
from covey.rollout.dialect import MARK, QUESTION, Dialect
from covey.rollout.gallery import Gallery
from covey.rollout.turns import (
    MALFORMED,
    MAX_TURN_CHARACTERS,
    REASONING_FORMATS,
    ReasoningFormat,
    checked_calls,
    read_own_way,
    read_turn,
)
from covey.trace import Message, Prompt, Segment

Tools = Sequence[Any] | None  # functions, or their JSON schemas
_REASONING_TAGS = " ".join(known.opens + known.closes for known in REASONING_FORMATS if not known.lead)
_PREFIX_TOKENS = 1024  # of a turn's context, in which a response_template finds where the turn began


class ChatFormat:
    """Reads the policy's turns as messages, and writes chats as contexts. All the episodes of a run share one."""

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Sequence[int],
        template_options: dict[str, Any],
        pictures: PictureEncoder | None = None,
    ) -> None:
        self.can_see = pictures is not None
        self._gallery = None if pictures is None else Gallery(pictures)
        self.tokenizer = tokenizer
        self.template_options = template_options
        self.stop_ids = frozenset(stop_ids)
        added = tokenizer.added_tokens_decoder
        special = {*tokenizer.all_special_ids, *(token for token in added if added[token].special)}
        self.contexts = Contexts(tokenizer, end_markers=self.stop_ids & special, gallery=self._gallery)
        self.special_texts = {token: self.contexts.decode([token]) for token in special}
        self.dialect = Dialect(tokenizer, template_options, [self.special_texts[i] for i in self.stop_ids & special])
        self._parsed: WeakKeyDictionary[Segment, tuple[str, str]] = WeakKeyDictionary()  # gist, and content as written
        self._said: set[str] = set()

    @property
    def _own_fields(self) -> Sequence[str]:
        """Those that the tokenizer's response_template reads."""
        return list((getattr(self.tokenizer, "response_template", None) or {}).get("fields", ()))

    def check_reads_tool_calls(self) -> None:
        if "tool_calls" not in self._own_fields and self.dialect.calls is None:
            raise UsageError(
                "This tokenizer does not say how its tool calls are written. Use a model whose chat template "
                "supports tools, set tokenizer.response_template, or pass an `environment`, which works with any model."
            )
        if not self.dialect.shows_results:
            raise UsageError(
                "This chat template leaves out or refuses a message with the role 'tool', so the model would never "
                "see a result. Set a tokenizer.chat_template that writes it, or pass an `environment`."
            )
        if not self.dialect.shows_tools:
            message = "This chat template does not show the tools to the model. Describe them in the system prompt."
            warn_once(self._said, "tools not shown", message)

    def parse(self, turn: Segment, tools: Tools) -> Message | None:
        """The assistant's message, or None if a call is malformed. With no tools, whatever looks like one is text."""
        text = self.contexts.decode(turn.ids)
        try:
            message = self._read(turn, text, bool(tools))
            if "tool_calls" in message:
                message["tool_calls"] = checked_calls(message["tool_calls"], _schemas(tools))
        except MALFORMED:
            if tools:
                return None
            message = {"content": self._unclosed(turn, text)}
        plain = {key: self._plain(turn, value) if isinstance(value, str) else value for key, value in message.items()}
        plain = {"role": "assistant", "content": ""} | {key: value for key, value in plain.items() if value}
        if tools and "reasoning_content" in plain and not self._own_fields:
            warn_once(
                self._said, "reasoning", "A turn's reasoning is in its reasoning_content, as in TRL, not in content."
            )
        self._parsed[turn] = (_gist(plain), self._as_written(turn, text, message))
        return plain

    def _read(self, turn: Segment, text: str, has_tools: bool) -> Message:
        if len(text) > MAX_TURN_CHARACTERS:
            raise ValueError("The turn is too long to read.")
        whole = self._unclosed(turn, text)
        if self._own_fields and (not has_tools or "tool_calls" in self._own_fields):
            message = read_own_way(self.tokenizer, text, self.contexts.decode(last_ids(turn.parent, _PREFIX_TOKENS)))
            if has_tools or "tool_calls" not in message:  # but with the white space that was sampled
                return message | ({"content": whole} if whole.strip() == message["content"] else {})
        reasoning = self.dialect.reasoning
        calls = self.dialect.calls if has_tools else None
        thought = self._thought_in(turn, whole) if calls and not reasoning else ""  # which stays in the content
        text = self._begun(turn, reasoning) + whole if reasoning else whole.removeprefix(thought)
        if calls and calls.closes and turn.ids[-1] not in self.stop_ids:
            last = re.split(calls.opens, text)[1:][-1:]
            if last and not re.search(calls.closes, last[0]):
                raise ValueError("The turn was ended inside a call.")
        message = read_turn(self.tokenizer, text, reasoning, calls)
        return message | {"content": thought + message["content"]}

    def _begun(self, turn: Segment, reasoning: ReasoningFormat) -> str:
        """What the generation prompt wrote of the turn."""
        before = self.contexts.decode(last_ids(turn.parent, len(reasoning.opens) + 8))  # with room for white space
        return reasoning.opens if before.rstrip().endswith(reasoning.opens) else reasoning.lead

    def _thought_in(self, turn: Segment, text: str) -> str:
        """The start of the text, as far as it is reasoning."""
        reasoning = self.dialect.reasoning or REASONING_FORMATS[0]
        is_open = (self._begun(turn, reasoning) + text).lstrip().startswith(reasoning.opens)
        return "".join(text.partition(reasoning.closes)[:2]) if is_open else ""

    def _as_written(self, turn: Segment, text: str, message: Message) -> str:
        """The content with which the template would come closest to writing the turn again, if given no calls."""
        reasoning = self.dialect.reasoning
        if "tool_calls" in message:
            text = self._unclosed(turn, text)
            if reasoning and (thought := self._thought_in(turn, text)):
                return text.removeprefix(thought).lstrip(None if reasoning.is_padded else "")
            return text
        if reasoning and reasoning.lead:  # all its special tokens are the template's to write
            return self._plain(turn, message["content"])
        content: str = message["content"].removeprefix(self.dialect.opening)
        closing = self.dialect.closing  # of which the policy may have written a part, up to a special token
        parts = [closing[: closing.find(each) + len(each)] for each in self._specials_in(turn) if each in closing]
        return content.removesuffix(max(filter(content.endswith, parts), key=len, default=""))

    def _unclosed(self, turn: Segment, text: str) -> str:
        """Without the stop token, unless that is a word of the answer."""
        if turn.ids[-1] not in self.stop_ids:
            return text
        stop = self.contexts.decode(turn.ids[-1:])
        is_marker = turn.ids[-1] in self.special_texts or self.dialect.closing.rstrip() == stop.rstrip() != ""
        return text.removesuffix(stop) if is_marker else text

    def _plain(self, turn: Segment, text: str) -> str:
        """Without the special tokens that the policy wrote, but for those that set its reasoning apart."""
        for special in self._specials_in(turn):
            if special not in _REASONING_TAGS:
                text = text.replace(special, "")
        return text

    def _specials_in(self, turn: Segment) -> list[str]:
        return [self.special_texts[token] for token in sorted(self.special_texts.keys() & set(turn.ids))]

    def context(
        self, messages: Sequence[Message], tools: Tools, sampled: Sequence[Segment], prompt: Prompt | None = None
    ) -> Segment:
        """What the policy must see to write the chat's next turn. It is the end of a path: its own ids are what is new.

        sampled: the episode's segments so far. The path goes through them as far as the template's text does.
        prompt: the row's, if the chat starts with its messages, and the first of `sampled` is or follows its ids.
        """
        schemas = _schemas(tools)
        chat = self.dialect.fitted(messages)
        opening = [] if prompt is None else chat[: len(prompt.content)]
        self._restore(chat[len(opening) :], sampled, is_own_chat=prompt is not None)
        is_begun = bool(opening) and opening[-1]["role"] == "assistant"
        if is_begun and len(chat) > len(opening):
            chat[len(opening) - 1 : len(opening) + 1] = [self._joined(opening[-1], chat[len(opening)])]
        text = self._render(chat, schemas)
        if opening:
            root = sampled[0].parent or sampled[0]
            sampled = [*self.contexts.stand_in(root, lambda: self._render(opening, schemas, is_begun), text), *sampled]
        return self.contexts.segment(text, sampled, lambda: self._ending(chat, schemas))

    def _joined(self, begun: Message, turn: Message) -> Message:
        """A prompt's last message, and the turn that went on with it. A response_template has read both already."""
        if images_in([begun]):
            return begun | turn | {"content": [*begun["content"], {"type": "text", "text": turn["content"]}]}
        start = text_in(begun["content"])
        is_whole = self._own_fields and turn["content"].startswith(start.strip())
        return begun | turn | {"content": turn["content"] if is_whole else start + turn["content"]}

    def _render(self, chat: Sequence[Message], tools: Tools, goes_on: bool = False) -> str:
        render = functools.partial(self._templated, goes_on=goes_on)
        return self._gallery.rendered(chat, tools, render) if self._gallery else render(chat, tools)

    def _templated(self, chat: Sequence[Message], tools: Tools, goes_on: bool) -> str:
        try:
            text = self.dialect.render(chat, tools, add_generation_prompt=not goes_on, continue_final_message=goes_on)
        except Exception as error:  # a template is a program, and may raise anything
            raise EpisodeError(f"The chat template refused the chat: {type(error).__name__}: {error!s:.300}") from error
        return text.encode(errors="replace").decode()  # a tokenizer refuses half a character

    def _ending(self, chat: list[Message], tools: Tools) -> str:
        """The chat from its last assistant's turn on, with other text in that turn."""
        last = max((at for at, message in enumerate(chat) if message["role"] == "assistant"), default=None)
        if last is None:
            return ""
        turn = dict(chat[last])
        if "tool_calls" in turn and not self.dialect.drops_calls:  # Gemma puts such a turn's text after the results
            marked = {"arguments": {"a": MARK}}
            turn["tool_calls"] = [call | {"function": call["function"] | marked} for call in turn["tool_calls"]]
        else:
            turn["content"] = MARK
        try:
            return self._render([QUESTION, turn, *chat[last + 1 :]], tools).rpartition(MARK)[2]
        except EpisodeError:
            return ""

    def _restore(self, chat: Sequence[Message], sampled: Sequence[Segment], is_own_chat: bool) -> None:
        """Puts the policy's unchanged turns back as they were written, which a message cannot always tell.

        is_own_chat: if not, it is an agent's, and gets only what any server would have to put back.
        """
        turns: dict[str, deque[str]] = defaultdict(deque)
        for segment in sampled:
            if segment in self._parsed:
                gist, text = self._parsed[segment]
                turns[gist].append(text)
        dialect = self.dialect
        for message in chat:
            is_wanted = is_own_chat
            if "tool_calls" in message:
                is_wanted = dialect.drops_calls or (is_own_chat and dialect.takes_calls_as_text)
            if is_wanted and message["role"] == "assistant" and (texts := turns.get(_gist(message))):
                message.pop("tool_calls", None)
                message["content"] = texts[0]
                texts.rotate(-1)

    def encode(self, text: str) -> list[int]:
        return list(self.contexts.encode(text))


def _schemas(tools: Tools) -> list[Any]:
    return [get_json_schema(tool) if callable(tool) else tool for tool in tools or ()]


def _gist(message: Message) -> str:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return repr([message["content"], [(call.get("name"), call.get("arguments")) for call in calls]])
