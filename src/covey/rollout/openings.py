"""How an episode with an environment begins: `reset` gets the row, and may add to the prompt."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from covey.calling import keywords_for, parameters_of, taken_by
from covey.console import warn_once
from covey.data.copies import own_copy
from covey.data.encoding import ROUTING_COLUMN, is_unwritten
from covey.errors import EpisodeError, UsageError
from covey.rollout.calls import Limit
from covey.rollout.instances import Instance
from covey.rollout.replies import text_of
from covey.trace import Prompt

if TYPE_CHECKING:  # so that `covey.Environment` does without torch
    from covey.rollout.agents import Episode

_GATHERING = 0.25  # the most seconds that an episode waits for the others' resets
_MAY_BE_EMPTY = (type(None), str, list, tuple, dict, int)


class Opener:
    """Resets environments side by side. Quick ones start together and in order, so that siblings share a prefill."""

    def __init__(self, encode_row: Callable[[dict[str, Any], str], Prompt | None], limit: Limit) -> None:
        self.encode_row = encode_row
        self.limit = limit
        self._under_way = 0
        self._starts: list[asyncio.Future[None]] = []

    async def open(self, episode: "Episode", instance: Instance, row: Mapping[Any, Any]) -> None:
        loop = asyncio.get_running_loop()
        self._starts.append(start := loop.create_future())
        self._under_way += 1
        try:
            if opening := await self._reset(instance, row, episode.prompt.content):
                episode.begin(self._opened(episode.prompt, opening))
        finally:
            self._under_way -= 1
            while self._starts and not self._under_way:
                loop.call_soon(self._starts.pop(0).set_result, None)
        await asyncio.wait([start], timeout=_GATHERING)

    async def _reset(self, instance: Instance, row: Mapping[Any, Any], content: Any) -> str:
        said = self.limit.said
        if instance.environment is None:
            instance.environment = await instance.making(said).result()
        reset = instance.method("reset")
        name = instance.name_of("reset")
        given = {keyword: row[column] for keyword, column in keywords_for(reset, row, ["prompt"], said).items()}
        if "prompt" in parameters_of(reset) or (taken_by(reset, ["prompt"]) and not is_unwritten(content)):
            given["prompt"] = content
        opening = await instance.call("reset", self.limit, **own_copy(given))
        if (text := "" if isinstance(opening, _MAY_BE_EMPTY) and not opening else text_of(opening)) is None:
            raise EpisodeError(f"{name} returned {opening!r:.80}. Return text, text blocks or None.")
        if not text and is_unwritten(content):
            warn_once(said, "no prompt", f"A row has no prompt, and {name} gave none, so the model is asked nothing.")
        return text

    def _opened(self, prompt: Prompt, opening: str) -> Prompt:
        content = prompt.content
        if isinstance(content, str):
            content += opening
        else:
            content = [*content[:-1], content[-1] | {"content": content[-1].get("content", "") + opening}]
        row = {"prompt": content, ROUTING_COLUMN: prompt.columns.get(ROUTING_COLUMN)}
        try:
            encoded = self.encode_row(row, "With the text from reset, a row")
        except UsageError as error:
            raise EpisodeError(str(error)) from error
        if encoded is None:
            raise EpisodeError("With the text from reset, a prompt is too long. Raise max_prompt_length.")
        return replace(encoded, columns=prompt.columns)
