"""What every sampler is asked, and how it is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from covey.models.network import Network
from covey.rollouts import Completion, Prompt
from covey.sampling.episodes import Episode


@dataclass
class Request:
    """One completion to write. The sampler fills `completion` in."""

    prompt: Prompt  # siblings share this object, and are listed together
    key: tuple[int, ...]  # the seed, the rollout, the prompt's place in it, the sibling
    limit: int  # the most tokens, replies included
    completion: Completion
    episode: Episode | None = None

    def uniforms(self) -> np.ndarray:
        """One draw per position. They depend on nothing but the key, so neither do the samples."""
        return np.random.default_rng(self.key).random(self.limit, dtype=np.float32)

    def end_turn(self, ids: list[int], logprobs: list[float], entropy: list[float], stop_ids: list[int]) -> bool:
        """Records what the policy wrote. True if the episode is now working out its answer."""
        self.completion.add_turn(ids, logprobs, entropy)
        self.completion.finished = ids[-1] in stop_ids
        return self.episode is not None and self.episode.hear(ids, self.completion.finished)

    def take_reply(self) -> list[int] | None:
        """Waits for the episode's answer to the last turn and appends it. None if the completion is over."""
        assert self.episode is not None
        reply = self.episode.reply()
        if reply is not None and len(self.completion.ids) + len(reply) >= self.limit:
            self.completion.finished, reply = False, None
        if reply is not None:
            self.episode.accept()
            self.completion.add_reply(reply)
        return reply


class Sampler(Protocol):
    def sample(self, network: Network, requests: list[Request], rows: int) -> int:
        """Writes the completions with the network's present weights, `rows` at a time. Returns the tokens computed."""

    def release(self) -> None:
        """Frees whatever it keeps between calls."""


def turn_by_turn(requests: list[Request], write_turns: Callable[[list[Request]], list[bool]]) -> None:
    """Multi-turn sampling for samplers that start each turn afresh. `write_turns` returns what `end_turn` did."""
    while requests:
        heard = write_turns(requests)
        requests = [r for r, waits in zip(requests, heard, strict=True) if waits and r.take_reply() is not None]
