"""The agent that plays against a user's environment."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from covey.calling import call_with, keywords_for
from covey.concurrency import in_thread, result_of
from covey.data.copies import own_copy
from covey.errors import RewardError, UsageError
from covey.rollout.chat import ChatFormat
from covey.trace import Message, Prompt, Trace, Turn

if TYPE_CHECKING:  # so that `covey.Environment` does without torch
    from covey.rollout.agents import Episode


class Environment(Protocol):
    """A game or a task that answers the policy. Each completion gets an instance of its own."""

    def reset(self, **row: Any) -> str | None:
        """Starts from a dataset row. Returned text is added to the prompt, and must be the same for siblings."""

    def step(self, text: str) -> tuple[str | list[Message] | None, float | None, bool]:
        """From the policy's turn to (reply, reward, done). It runs in a thread, while other rows go on decoding."""


@dataclass(frozen=True)
class EnvironmentAgent:
    """Makes and resets an environment for each sibling, and plays it until it is done."""

    new_environment: Callable[[], Environment]
    chat: ChatFormat
    max_replies: int | None
    encode_row: Callable[[dict[str, Any], str], Prompt | None]
    said: set[str] = field(default_factory=set)  # the run's warnings so far

    async def __call__(self, episode: "Episode") -> Trace:
        environment = self.new_environment()
        if opening := self._reset(environment, episode.prompt):
            episode.begin(self._opened(episode.prompt, opening))
        return await self.play(environment, episode)

    def _reset(self, environment: Environment, prompt: Prompt) -> str | None:
        keywords = keywords_for(environment.reset, prompt.columns, ["prompt"], self.said)
        row = {keyword: prompt.columns[column] for keyword, column in keywords.items()}
        return call_with(environment.reset, **own_copy(row | {"prompt": prompt.content}))

    async def play(self, environment: Environment, episode: "Episode") -> Trace:
        turns = episode.turns
        for replies_so_far in itertools.count():
            segment = await episode.write()
            message = {"role": "assistant", "content": episode.text_of(segment.ids)}
            if not episode.finished:
                turns.append(Turn(message, 0.0, episode.length))
                break
            reply, reward, done = await _step(environment, message["content"])
            turns.append(Turn(message, reward, episode.length))
            if done or replies_so_far == self.max_replies:
                break
            replies = reply if isinstance(reply, list) else [{"role": "user", "content": reply or ""}]
            if episode.prompt.is_chat:
                ids = self.chat.after(message, replies, episode.is_at_stop_token)
            else:
                ids = self.chat.encode(reply or "")
            if not episode.read(ids):
                break
            turns += map(Turn, replies)
        return episode.trace({"turns/mean": replies_so_far + 1})

    def _opened(self, prompt: Prompt, opening: str) -> Prompt:
        content = prompt.content
        if isinstance(content, str):
            content += opening
        else:
            content = [*content[:-1], content[-1] | {"content": content[-1]["content"] + opening}]
        opened = self.encode_row({"prompt": content}, "a prompt with its environment's opening text")
        if opened is None:
            raise UsageError("With the text from the environment's reset a prompt is too long. Shorten one of them.")
        return replace(opened, columns=prompt.columns)


async def _step(environment: Environment, text: str) -> tuple[Any, float, bool]:
    try:
        reply, reward, done = await result_of(in_thread(lambda: environment.step(text)))
        return own_copy(reply), 0.0 if reward is None else float(reward), done
    except Exception as error:
        raise RewardError(
            f"{type(environment).__name__}.step, which must return (reply, reward, done), failed: {error!r}"
        ) from error
