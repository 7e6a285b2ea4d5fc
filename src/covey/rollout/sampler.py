"""From prompts to groups of traces. Each process does its share of the groups, and then all have them all."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from covey.concurrency import run_all
from covey.errors import UsageError
from covey.generate.protocol import Generator, Key
from covey.models.network import IDLE, Inputs, Network
from covey.parallel.engine import Engine
from covey.rollout.agents import Agent, AgentFactory, Episode
from covey.rollout.external import groups_from
from covey.trace import Group, Prompt, Trace


@dataclass(frozen=True)
class Sampler:
    """Sets an agent to work on each completion, all at once on one generator; or calls the user's `rollout_func`."""

    generator: Generator
    agents: AgentFactory
    engine: Engine
    tokenizer: Any
    stop_ids: list[int]
    max_tokens: int  # in a completion
    context: int | None  # the most tokens in a prompt with its completion
    rows: int  # decoded at once
    from_shards: bool = False  # token by token, in step with the other processes
    rollout_func: Callable[[list[Any], int], dict[str, Any]] | None = None

    def sample(
        self, prompts: list[Prompt], group_size: int, key: Key, first_place: int = 0, rows: int | None = None
    ) -> tuple[list[Group], int]:
        """The groups, and the tokens that went through the model. The key and a prompt's place seed its group."""
        world = self.engine.world

        def work(places: list[int]) -> list[Group]:
            if self.rollout_func is None:
                keyed = {(*key, first_place + place): prompts[place] for place in places}
                groups = self._play(keyed, group_size, rows or self.rows)
            else:
                groups = self._call_rollout_func([prompts[place] for place in places], group_size)
            # Every process has the dataset's columns already, and they may be large or impossible to send.
            return [Group(replace(group.prompt, columns={}), group.traces) for group in groups]

        found = world.map(work, costs=[len(prompt.ids) + group_size * self.max_tokens for prompt in prompts])
        groups = [
            Group(replace(group.prompt, columns=prompt.columns), group.traces)
            for prompt, group in zip(prompts, found, strict=True)
        ]
        return groups, sum(world.gather(self.generator.tokens_computed))

    def _call_rollout_func(self, prompts: list[Prompt], group_size: int) -> list[Group]:
        if not (prompts and self.rollout_func):
            return []
        contents = [copy.deepcopy(prompt.content) for prompt in prompts for _ in range(group_size)]
        return groups_from(self.rollout_func(contents, group_size), prompts, group_size, self.stop_ids, self.tokenizer)

    def _play(self, prompts: dict[Key, Prompt], group_size: int, rows: int) -> list[Group]:
        with self._policy() as network:
            casts = {key: self.agents(prompt, group_size) for key, prompt in prompts.items()}
            episodes = [
                (agent, self._episode(prompt, (*key, sibling), network))
                for key, (prompt, agents) in casts.items()
                for sibling, agent in enumerate(agents)
            ]
            with self.generator.serving(network, min(rows, len(episodes))):
                traces = run_all(self._play_one(agent, episode) for agent, episode in episodes)
        return [
            Group(prompt, tuple(traces[place * group_size : (place + 1) * group_size]))
            for place, (prompt, _) in enumerate(casts.values())
        ]

    async def _play_one(self, agent: Agent, episode: Episode) -> Trace:
        try:
            return await agent(episode)
        finally:
            self.generator.forget(episode.key)

    def _episode(self, prompt: Prompt, key: Key, network: Network) -> Episode:
        if (largest := max(prompt.ids)) >= network.policy.config.vocab_size:
            raise UsageError(f"A prompt has the token id {largest}, which the model lacks. Check the tokenizer.")
        max_tokens = min(self.max_tokens, self.context - len(prompt.ids)) if self.context else self.max_tokens
        return Episode(prompt, key, max_tokens, self.generator, self.stop_ids, self.tokenizer)

    @contextmanager
    def _policy(self) -> Iterator[Network]:
        if self.from_shards:
            with self.engine.world.lockstep(self.engine.network, self._idle):
                yield self.engine.network
        else:
            with self.engine.whole() as network:
                yield network

    @torch.no_grad()
    def _idle(self) -> None:
        network = self.engine.network
        with network.running(), network.policy.swapped_attention():
            network.logits(Inputs.as_forest(IDLE, network.policy.device))
