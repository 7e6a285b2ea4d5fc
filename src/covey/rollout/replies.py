"""What a tool or an environment answers, as the policy's next context."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from covey.trace import Message, Turn

if TYPE_CHECKING:  # so that `covey.Environment` does without torch
    from covey.rollout.agents import Episode
    from covey.rollout.chat import ChatFormat


class Conversation:
    """An episode's chat, as the template is given it."""

    def __init__(self, episode: "Episode", chat: "ChatFormat", tools: Sequence[Any] | None = None) -> None:
        self.episode = episode
        self.chat = chat
        self.tools = tools
        self.messages: list[Any] = list(episode.prompt.content)

    def answer(self, turn: Message, replies: list[Message]) -> bool:
        """Puts the replies after the policy's turn. False if they would leave it no room to go on."""
        episode = self.episode
        self.messages += [turn, *replies]
        sampled = [episode.root, *episode.segments]
        if has_room := episode.follow(self.chat.context(self.messages, self.tools, sampled, prompt=episode.prompt)):
            episode.turns += map(Turn, replies)
        return has_room
