"""How an episode with an environment begins: `reset` gets the row, and may add to the prompt."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from covey.calling import keywords_for, parameters_of, taken_by
from covey.console import log, warn_once
from covey.data.copies import own_copy
from covey.data.encoding import ROUTING_COLUMN, is_unwritten
from covey.data.messages import with_parts
from covey.digests import code_text
from covey.errors import EpisodeError, UsageError
from covey.rollout.calls import Limit
from covey.rollout.instances import Instance
from covey.rollout.reply_parts import NEEDS_A_CHAT, Parts, parts_of, text_of
from covey.trace import Message, Prompt

if TYPE_CHECKING:  # so that `covey.Environment` does without torch
    from covey.rollout.agents import Episode

_GATHERING = 0.25  # the most seconds that an episode waits for the others' resets
_SEEDS_THE_PROCESS = re.compile(r"('random' LOAD_\w+|LOAD_GLOBAL)'seed'|'(manual_seed|set_seed|seed_everything)'")
_MAY_BE_EMPTY = (type(None), str, list, tuple, dict, int)


@dataclass
class _Opening:
    """What a reset gave."""

    content: str | Parts
    prompt: Prompt | None = None  # once that has been added to it


class Opener:
    """Resets environments side by side. Quick ones start together and in order, so that siblings share a prefill.

    Those that seed a global random generator take turns, or each would draw from another's seed.
    """

    def __init__(self, encode_row: Callable[[dict[str, Any], str], Prompt | None], limit: Limit, can_see: bool) -> None:
        self.can_see = can_see
        self.encode_row = encode_row
        self.limit = limit
        self._under_way = 0
        self._starts: list[asyncio.Future[None]] = []
        self._openings: dict[tuple[int, ...], _Opening] = {}  # each group's first, of the resets under way
        self._seeds: dict[type, bool] = {}
        self._last_turn: asyncio.Future[None] | None = None

    async def open(self, episode: "Episode", instance: Instance, row: Mapping[Any, Any]) -> None:
        loop = asyncio.get_running_loop()
        self._starts.append(start := loop.create_future())
        self._under_way += 1
        try:
            if instance.environment is None:
                instance.environment = await instance.making(self.limit.said).result()
            takes_turns = self._seeds_the_process(instance)
            async with self._turn() if takes_turns else nullcontext():
                content = await self._reset(instance, row, episode.prompt.content)
            opening = self._shared_with_siblings(_Opening(content), episode)
            if content:
                opening.prompt = opening.prompt or self._opened(episode.prompt, content)
                episode.begin(opening.prompt)
        finally:
            self._under_way -= 1
            while self._starts and not self._under_way:
                self._openings.clear()
                loop.call_soon(self._starts.pop(0).set_result, None)
        await asyncio.wait([start], timeout=None if takes_turns else _GATHERING)

    def _seeds_the_process(self, instance: Instance) -> bool:
        kind = type(instance.environment)
        if kind not in self._seeds:
            self._seeds[kind] = bool(_SEEDS_THE_PROCESS.search(code_text(kind)))
            if self._seeds[kind] and f"{kind} seeds" not in self.limit.said:
                self.limit.said.add(f"{kind} seeds")
                log.info(f"{kind.__name__} seeds a global generator, so its resets take turns. random.Random need not.")
        return self._seeds[kind]

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """A lock would bind to one loop."""
        before = self._last_turn
        self._last_turn = own = asyncio.get_running_loop().create_future()
        try:
            if before and not before.done():
                await asyncio.wait([before])
            yield
        finally:
            own.set_result(None)

    def _shared_with_siblings(self, opening: _Opening, episode: "Episode") -> _Opening:
        """So that a group's pictures go through the processor once."""
        if (first := self._openings.setdefault(episode.key[:-1], opening)).content == opening.content:
            return first
        kind = "texts" if isinstance(opening.content, str) else "pictures or texts"
        warn_once(
            self.limit.said,
            "siblings differ",
            f"reset gave siblings different {kind}, and they are each other's baseline. To give them one task, draw "
            "it from random.Random(seed), with a seed in the row.",
        )
        return opening

    async def _reset(self, instance: Instance, row: Mapping[Any, Any], content: Any) -> str | Parts:
        said = self.limit.said
        reset = instance.method("reset")
        name = instance.name_of("reset")
        given = {keyword: row[column] for keyword, column in keywords_for(reset, row, ["prompt"], said).items()}
        if "prompt" in parameters_of(reset) or (taken_by(reset, ["prompt"]) and not is_unwritten(content)):
            given["prompt"] = content
        opening, parts = await instance.call(
            "reset", self.limit, lambda result: (result, parts_of(result, name, self.can_see)), **own_copy(given)
        )
        if parts:
            if isinstance(content, str):
                raise UsageError(f"{name} returned a picture, but {NEEDS_A_CHAT}")
            return parts
        if (text := "" if isinstance(opening, _MAY_BE_EMPTY) and not opening else text_of(opening)) is None:
            raise EpisodeError(f"{name} returned {opening!r:.80}. Return text, text blocks, pictures or None.")
        if not text and is_unwritten(content):
            warn_once(said, "no prompt", f"A row has no prompt, and {name} gave none, so the model is asked nothing.")
        return text

    def _opened(self, prompt: Prompt, opening: str | Parts) -> Prompt:
        content = prompt.content
        content = f"{content}{opening}" if isinstance(content, str) else [*content[:-1], _added(content[-1], opening)]
        row = {"prompt": content, ROUTING_COLUMN: prompt.columns.get(ROUTING_COLUMN)}
        try:
            encoded = self.encode_row(row, "With the text from reset, a row")
        except UsageError as error:
            raise EpisodeError(str(error)) from error
        if encoded is None:
            raise EpisodeError("With the text from reset, a prompt is too long. Raise max_prompt_length.")
        return replace(encoded, columns=prompt.columns)


def _added(message: Message, opening: str | Parts) -> Message:
    before = message.get("content", "")
    if isinstance(before, str) and isinstance(opening, str):
        return message | {"content": before + opening}
    parts = [part for each in (before, opening) if each for part in with_parts({"content": each})["content"]]
    return message | {"content": parts}
