"""How a reply becomes the tokens that follow the policy's turn."""

import os
from collections.abc import Sequence
from typing import Any

from covey.data.templates import rendered
from covey.generate.text import decoded
from covey.trace import Message

_MARK = "\ue000"  # a character that no template writes


class ChatFormat:
    """Encodes replies by the chat template, without encoding the policy's turn again."""

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int], template_options: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.template_options = template_options
        self.stop_texts = [text for token in stop_ids if (text := decoded(tokenizer, [token]))]

    def after(self, turn: Message, replies: list[Message], is_closed: bool = True) -> list[int]:
        """What the chat template puts between the end of `turn` and the start of the next one.

        is_closed: the policy wrote the turn's end marker. After a stop string it has not, so the marker comes first.
        """
        chat = [{"role": "user", "content": "?"}, turn]
        before = rendered(self.tokenizer, chat, **self.template_options)
        whole = rendered(self.tokenizer, chat + replies, add_generation_prompt=True, **self.template_options)
        # Counting end markers survives templates that rewrite earlier turns, as those that drop reasoning do.
        end = max((stop for stop in self.stop_texts if stop in before), key=before.rfind, default=None)
        rest = whole.split(end, before.count(end))[-1] if end else whole[len(os.path.commonprefix([before, whole])) :]
        return self.encode(rest if is_closed else self._closing(end) + rest)

    def _closing(self, end: str | None) -> str:
        """What follows a turn's text, as far as that end marker if there is one."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        closing = rendered(self.tokenizer, chat, **self.template_options).rpartition(_MARK)[2]
        return closing if end is None else closing.rpartition(end)[0] + end

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])
