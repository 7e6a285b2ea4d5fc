"""The agent that plays against a user's environment."""

import functools
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from covey.data.copies import own_copy
from covey.errors import EpisodeError, UsageError
from covey.rollout.callees import Callee
from covey.rollout.calls import Limit
from covey.rollout.instances import Instance, Lease, play_leased, reward_of
from covey.rollout.openings import Opener
from covey.rollout.replies import Conversation
from covey.rollout.reply_parts import NEEDS_A_CHAT, parts_of, printed, text_of
from covey.trace import Ending, Message, Trace, Turn

if TYPE_CHECKING:  # so that `covey.Environment` does without torch
    from covey.rollout.agents import Episode
    from covey.rollout.chat import ChatFormat


class Environment(Protocol):
    """A game or a task that answers the policy. Each completion gets an instance of its own, on a thread of its own.

    Its methods may be async. If it has a `close`, that is called once the reward functions have seen it.
    """

    def reset(self, **row: Any) -> Any:
        """Starts from a dataset row. What it returns is added to the prompt: text, a picture, or a list of both."""

    def step(self, text: str) -> tuple[Any, float | None, bool]:
        """From the policy's turn to (reply, reward, done). Other rows go on decoding meanwhile.

        The reply is text, a picture, a list of both, or a list of messages.
        """


@dataclass(frozen=True)
class EnvironmentAgent:
    """Makes and resets an environment for each sibling, and plays it until it is done."""

    maker: Callee
    chat: "ChatFormat"
    max_replies: int | None
    opener: Opener
    limit: Limit

    async def __call__(self, episode: "Episode") -> Trace:
        return await play_leased(episode, self._lease, functools.partial(self._play, episode))

    def _lease(self) -> Lease:
        return Lease(Instance(self.maker), on_end=lambda lease: lease.instance.close(self.limit))

    async def _play(self, episode: "Episode", instance: Instance) -> Trace:
        prompt = episode.prompt
        await self.opener.open(episode, instance, prompt.columns)
        step = instance.name_of("step")
        conversation = Conversation(episode, self.chat) if prompt.is_chat else None

        def read(is_last: bool, returned: Any) -> tuple[list[Message], float, bool]:
            """As the call returns, before a frame that is shared can be drawn on again."""
            reply, reward, done = _checked(returned, step)
            return [] if done or is_last else _as_messages(reply, prompt.is_chat, step, self.chat.can_see), reward, done

        for replies_so_far in itertools.count():
            segment = await episode.write()
            message = {"role": "assistant", "content": episode.text_of(segment.ids)}
            episode.turns.append(Turn(message, 0.0, episode.length))
            if not (episode.finished or episode.was_capped):
                break
            reading = functools.partial(read, replies_so_far == self.max_replies)
            replies, reward, done = await instance.call("step", self.limit, reading, message["content"])
            episode.turns[-1] = Turn(message, reward, episode.length)
            episode.finished |= done  # a game that was played out is finished, even if its last turn was capped
            if done or replies_so_far == self.max_replies:
                episode.ending = Ending.DONE if done else Ending.MOST_TURNS
                break
            if conversation:
                has_room = conversation.answer(self.chat.parse(segment, None) or message, replies)
            elif has_room := episode.read(self.chat.encode(replies[0]["content"])):
                episode.turns += map(Turn, replies)
            if not has_room:
                break
        return episode.trace({"turns/mean": replies_so_far + 1})


def _as_messages(reply: Any, is_chat: bool, step: str, can_see: bool) -> list[Message]:
    if parts := parts_of(reply, step, can_see):
        if not is_chat:
            raise UsageError(f"{step} returned a picture, but {NEEDS_A_CHAT}")
        return [{"role": "user", "content": parts}]
    is_list = isinstance(reply, list) and (is_chat or reply)
    if (text := text_of(reply if is_list else printed(reply or "", step, can_see))) is not None:
        return [{"role": "user", "content": text}]
    if not (is_chat and all(isinstance(each, dict) and "role" in each for each in reply)):
        raise EpisodeError(f"{step} replied {reply!r:.80}. Reply with text, or in a chat with a list of messages.")

    def own(message: Message) -> Message:
        parts = parts_of(message.get("content"), step, can_see)
        return own_copy(message | {"content": None}) | {"content": parts} if parts else own_copy(message)

    return list(map(own, reply))


def _checked(returned: Any, step: str) -> tuple[Any, float, bool]:
    try:
        reply, reward, done = returned
        return reply, reward_of(reward, step) or 0.0, bool(done)
    except (TypeError, ValueError, RuntimeError) as error:
        raise EpisodeError(f"{step} returned {returned!r:.80}, but must return (reply, reward, done).") from error
