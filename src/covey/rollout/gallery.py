"""The pictures of chats. In a chat's text each is a name made of its pixels, which becomes the processor's ids."""

import re
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from covey.data.messages import images_in
from covey.data.picture_ids import PictureEncoder
from covey.errors import EpisodeError, UsageError
from covey.pictures import Pictures, pictures_in, plain_ids
from covey.trace import Ids, Message

Render = Callable[[Sequence[Message], Any], str]  # from a chat and its tools


class Gallery:
    """Lets `Contexts` tell chats apart by their text alone, though their templates write every picture alike.

    Each picture goes through the processor by itself, and once for as long as any episode has it, so it has the same
    ids in every context. Nothing here keeps a picture alive.
    """

    def __init__(self, encoder: PictureEncoder) -> None:
        self._encoder = encoder
        self._tokenizer = encoder.tokenizer
        self._salt = secrets.token_hex(16)  # so that no text can spell a name
        self._name = re.compile(f"({self._salt}[0-9a-f]{{32}})")
        self._stand_in = min(encoder.placeholders)
        self._names: dict[int, str] = {}  # by an image's id
        self._images: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._processed: weakref.WeakValueDictionary[str, Pictures] = weakref.WeakValueDictionary()

    def rendered(self, chat: Sequence[Message], tools: Any, render: Render) -> str:
        """With a name in place of each slot."""
        encoder = self._encoder
        if not (names := [self._name_of(image) for image in images_in(chat)]):
            return render(chat, tools)
        first, *others = render(encoder.hidden(list(chat)), encoder.hidden(tools)).split(encoder.slot)
        if len(others) != len(names):
            roles = " or ".join(dict.fromkeys(repr(each["role"]) for each in chat if images_in([each])))
            raise EpisodeError(
                f"The chat template shows {len(others)} of a chat's {len(names)} pictures, which are in messages with "
                f"the role {roles}. Set a chat template that shows them all, or send them in a user's message. "
                "If only the processor's own template shows pictures, pass the processor as processing_class."
            )
        if sum(each["role"] == "tool" and bool(images_in([each])) for each in chat) > 1:
            names = self._as_written(chat, tools, render) or names
        return encoder.shown(first + "".join(name + text for name, text in zip(names, others, strict=True)))

    def _as_written(self, chat: Sequence[Message], tools: Any, render: Render) -> list[str] | None:
        """Some templates write tools' results in the order of the calls, and not of the messages."""

        def named(message: Message) -> Message:
            images = images_in([message])
            return message | {"content": " ".join(map(self._name_of, images))} if images else message

        names = self._name.findall(render(list(map(named, chat)), tools))
        return names if len(names) == len(images_in(chat)) else None

    def _name_of(self, image: Any) -> str:
        if id(image) not in self._names:
            self._names[id(image)] = self._salt + Pictures([image], "").digest.hex()
            weakref.finalize(image, self._names.pop, id(image))
        self._images[self._names[id(image)]] = image
        return self._names[id(image)]

    def encode(self, text: str, encode_words: Callable[[str], Ids]) -> Ids:
        """The tokenizer gets one placeholder for each picture, so what the processor puts round it merges as usual."""
        if self._salt not in text:
            return encode_words(text)
        spelling = self._tokenizer.convert_ids_to_tokens(self._stand_in)
        pieces = self._name.split(text)
        meant: list[Sequence[int]] = []  # by each placeholder that the tokenizer will give
        for place, piece in enumerate(pieces):
            if place % 2:
                before, ids, after = self._written(piece)
                pieces[place] = before + spelling + after
                meant.append(ids)
            else:
                meant += [[self._stand_in]] * piece.count(spelling)
        words = encode_words("".join(pieces))
        if words.count(self._stand_in) != len(meant):
            raise UsageError(f"The tokenizer does not read {spelling} as one token. Use the processor's own.")
        remaining = iter(meant)
        return tuple(each for word in words for each in (next(remaining) if word == self._stand_in else [word]))

    def _written(self, name: str) -> tuple[str, list[int], str]:
        """The processor's ids for a slot, from the first placeholder to the last, and its text on either side."""
        encoder = self._encoder
        if (pictures := self._processed.get(name)) is None:
            try:
                (pictures,) = pictures_in(encoder.encode(encoder.slot, [self._images[name]], "A message"))
            except UsageError as error:
                raise EpisodeError(str(error)) from error
            self._processed[name] = pictures
        ids = pictures.marked(pictures.processed(encoder.processor)["input_ids"][0].tolist(), encoder.placeholders)
        places = [place for place, token in enumerate(plain_ids(ids)) if token in encoder.placeholders]
        before, after = (
            self._tokenizer.decode(part, clean_up_tokenization_spaces=False)
            for part in (ids[: places[0]], ids[places[-1] + 1 :])
        )
        return before, ids[places[0] : places[-1] + 1], after
