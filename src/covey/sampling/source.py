"""Where rollouts come from: a sampler, or the user's own function. Each process does its share of the groups."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from covey.distributed.replicated import Replicated
from covey.errors import UsageError
from covey.memory import Budget
from covey.models.network import Network
from covey.models.packing import Packed, Piece
from covey.rollouts import Completion, Group, Prompt, Rollouts
from covey.sampling.episodes import Episode
from covey.sampling.external import groups_from
from covey.sampling.request import Request, Sampler


@dataclass
class Source:
    sampler: Sampler
    engine: Replicated
    tokenizer: Any
    stop_ids: list[int]
    max_tokens: int
    context: int | None
    rows: int  # decoded at once
    gather: bool = True  # False to sample from the shards, token by token, in step with the other processes
    episodes: Callable[[Prompt, list[Completion]], tuple[Prompt, list[Episode]]] | None = None
    rollout_func: Callable[[list[Any], int], dict[str, Any]] | None = None
    computed: int = 0  # tokens, in the last call

    def __post_init__(self) -> None:
        self.budget = Budget("local_rollout_forward_batch_size", can_retry=self.gather)

    def sample(
        self, prompts: list[Prompt], group: int, key: tuple[int, ...], first: int = 0, rows: int | None = None
    ) -> Rollouts:
        """key and first: what, with a prompt's place among these, seeds its completions."""
        world, self.computed = self.engine.world, 0

        def work(indices: list[int]) -> list[Group]:
            if self.rollout_func is not None:
                mine = [prompts[i] for i in indices]
                contents = [copy.deepcopy(prompt.content) for prompt in mine for _ in range(group)]
                return groups_from(self.rollout_func(contents, group), mine, group, self.stop_ids) if mine else []
            mine_by_key = {(*key, first + i): copy.copy(prompts[i]) for i in indices}
            with ExitStack() as stack:
                network = stack.enter_context(self.engine.whole()) if self.gather else self.engine.network
                if not self.gather:
                    stack.enter_context(world.lockstep(network, lambda: _idle(network)))
                if not indices:
                    return []
                most = min(rows or self.rows, len(indices) * group)
                return self.budget.run(lambda size: self._write(network, mine_by_key, group, size), most)

        def without_columns(indices: list[int]) -> list[tuple[Any, ...]]:
            """Every process has the dataset's columns already, and they may be large or impossible to send."""
            return [(group.prompt.ids, group.prompt.content, group.completions) for group in work(indices)]

        found = world.map(without_columns, [len(prompt.ids) + group * self.max_tokens for prompt in prompts])
        self.computed = sum(world.gather(self.computed))
        pairs = zip(prompts, found, strict=True)
        rollouts = Rollouts(
            [Group(Prompt(ids, content, prompt.columns), rows) for prompt, (ids, content, rows) in pairs]
        )
        for row in rollouts.completions:
            row.text = self.tokenizer.decode(row.ids, skip_special_tokens=True)
        return rollouts

    def _write(self, network: Network, prompts: dict[tuple[int, ...], Prompt], group: int, rows: int) -> list[Group]:
        groups, requests = [], []
        for key, prompt in prompts.items():
            completions = [Completion() for _ in range(group)]
            prompt, episodes = self.episodes(prompt, completions) if self.episodes else (prompt, [None] * group)
            limit = min(self.max_tokens, self.context - len(prompt.ids)) if self.context else self.max_tokens
            if max(prompt.ids) >= network.policy.config.vocab_size:
                raise UsageError(
                    f"A prompt has the token id {max(prompt.ids)}, which the model lacks. Check the tokenizer."
                )
            groups.append(Group(prompt, completions))
            requests += [Request(prompt, (*key, i), limit, completions[i], episodes[i]) for i in range(group)]
        try:
            self.computed = self.sampler.sample(network, requests, rows)
        except BaseException:
            self.sampler.release()
            raise
        if self.engine.shards_weights:
            self.sampler.release()
        return groups


@torch.no_grad()
def _idle(network: Network) -> None:
    packed = Packed([Piece([0], [[0]])], network.policy.device)
    with network.running():
        network(lambda: network.output_layer(network.policy.run(packed.ids, packed.positions, packed)))
