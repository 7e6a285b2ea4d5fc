"""From prompts to groups of traces. Each process does its share of the groups, and then all have them all."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from covey.concurrency import run_all
from covey.console import warn_once
from covey.data.copies import own_copies, own_copy, survives_sending
from covey.data.messages import as_written
from covey.errors import EpisodeError, UsageError
from covey.generate.paged import PagedGenerator
from covey.generate.protocol import Generator, Key
from covey.generate.text import StopStrings
from covey.models.inputs import Inputs
from covey.models.network import IDLE, Network, dropout_mode
from covey.parallel.engine import Engine, NoRoom
from covey.rollout.agents import Agent, Episode, Rules, single_turn
from covey.rollout.external import OutputReader
from covey.trace import Group, Prompt, Trace, traces_of


@dataclass(frozen=True)
class Fallback:
    """For a rollout at which sharded weights cannot be gathered."""

    generator: Generator  # which samples from the shards
    room: int  # the bytes that must be free beside the gathered weights


@dataclass(frozen=True)
class Sampler:
    """Sets an agent to work on each completion, all at once on one generator; or calls the user's `rollout_func`."""

    generator: Generator
    agent: Agent
    engine: Engine
    tokenizer: Any
    id_count: int  # the tokenizer's, which the model's may exceed
    stop_ids: list[int]
    max_tokens: int  # in a completion
    context: int | None  # the most tokens in a prompt with its completion
    rows: int  # decoded at once
    max_turn_tokens: int | None = None
    from_shards: bool = False  # token by token, in step with the other processes
    generator_gathers: bool = False  # vLLM is sent the weights a layer at a time, so they are never whole here
    fallback: Fallback | None = None
    rollout_func: Callable[[list[Any], int], dict[str, Any]] | None = None
    stop_strings: list[str] = field(default_factory=list)
    said: set[str] = field(default_factory=set)  # the run's warnings so far

    @functools.cached_property
    def _stops(self) -> StopStrings | None:
        return StopStrings(self.stop_strings, self.tokenizer) if self.stop_strings else None

    @property
    def can_repeat(self) -> bool:
        """Whether the paged generator can be put through the same passes again, with no tool or environment."""
        return isinstance(self.generator, PagedGenerator) and self.agent is single_turn

    def sample(
        self, prompts: list[Prompt], group_size: int, key: Key, first_place: int = 0, rows: int | None = None
    ) -> tuple[list[Group], int]:
        """The groups, and the tokens that went through the model. The key and a prompt's place seed its group.

        The groups share nothing with the prompts, so they may be handed to a user to edit.
        """
        world = self.engine.world
        prompts = _own(prompts)
        computed = 0

        def work(places: list[int]) -> list[Group]:
            nonlocal computed
            if self.rollout_func is None:
                keyed = {(*key, first_place + place): prompts[place] for place in places}
                groups, computed = self._play(keyed, group_size, rows or self.rows)
            else:
                groups = self._call_rollout_func([prompts[place] for place in places], group_size)
                computed = self.generator.tokens_computed
            # Every process has the dataset's columns already, and they may be large or impossible to send.
            return [Group(replace(group.prompt, columns={}), group.traces) for group in groups]

        found = world.map(work, costs=[len(prompt.ids) + group_size * self.max_tokens for prompt in prompts])
        self._warn_of_spare_ids(traces_of(found))
        groups = [
            Group(replace(group.prompt, columns=prompt.columns), group.traces)
            for prompt, group in zip(prompts, found, strict=True)
        ]
        return groups, sum(world.gather(computed))

    def _warn_of_spare_ids(self, traces: list[Trace]) -> None:
        highest = max((max(segment.ids) for trace in traces for segment in trace.segments if segment.ids), default=0)
        if highest >= self.id_count:
            warn_once(
                self.said,
                "spare ids",
                f"The id {highest} was sampled, but the tokenizer's vocabulary ends at {self.id_count - 1}. Such "
                "ids are trained on, and have no text. Check that the tokenizer is the model's. To rule them out, "
                "call model.resize_token_embeddings(len(tokenizer)).",
            )

    def _call_rollout_func(self, prompts: list[Prompt], group_size: int) -> list[Group]:
        if not (prompts and self.rollout_func):
            return []
        contents = [own_copy(prompt.content) for prompt in prompts for _ in range(group_size)]
        output = self.rollout_func(contents, group_size)
        vocab_size = self.engine.network.policy.config.vocab_size
        reader = OutputReader(self.tokenizer, vocab_size, self.stop_ids, self._stops, self.said)
        groups = reader.groups(output, prompts, group_size)
        if self.engine.world.size > 1:
            _check_can_be_sent(traces_of(groups))
        return groups

    def _play(self, prompts: dict[Key, Prompt], group_size: int, rows: int) -> tuple[list[Group], int]:
        vocab_size = self.engine.network.policy.config.vocab_size
        rules = Rules(
            self.tokenizer, self.stop_ids, self.max_tokens, self.max_turn_tokens, self.context, vocab_size, self._stops
        )
        with self._policy() as (network, generator):
            episodes = [
                Episode(prompt, (*key, sibling), generator, rules)
                for key, prompt in prompts.items()
                for sibling in range(group_size)
            ]
            with generator.serving(network, min(rows, len(episodes))):
                traces = run_all(_play_one(self.agent, episode, generator) for episode in episodes)
        starts = range(0, len(episodes), group_size)
        groups = [Group(episodes[start].prompt, tuple(traces[start : start + group_size])) for start in starts]
        return groups, generator.tokens_computed

    @contextmanager
    def _policy(self) -> Iterator[tuple[Network, Generator]]:
        """Every process makes the same choice, anew for each rollout, since what else is held grows as a run starts."""
        engine = self.engine
        with ExitStack() as stack:
            if self.generator_gathers:
                yield engine.network, self.generator
            elif not self.from_shards and (whole := self._gathered(stack)) is not None:
                yield whole, self.generator
            else:
                stack.enter_context(engine.world.lockstep(engine.network, self._idle))
                yield engine.network, self.fallback.generator if self.fallback else self.generator

    def _gathered(self, stack: ExitStack) -> Network | None:
        if self.fallback is None:
            return stack.enter_context(self.engine.whole())
        with suppress(NoRoom):
            if self.engine.can_gather(beside=self.fallback.room):
                return stack.enter_context(self.engine.whole())
        warn_once(
            self.said,
            "no room to gather",
            "The whole policy does not fit beside its cache, so each layer is gathered for each token, which is slow.",
        )
        return None

    @torch.no_grad()
    def _idle(self) -> None:
        network = self.engine.network
        with dropout_mode(network, False), network.policy.on_layouts():
            network.logits(Inputs.as_forest(IDLE, network.policy.device))


async def _play_one(agent: Agent, episode: Episode, generator: Generator) -> Trace:
    try:
        return await agent(episode)
    except EpisodeError as error:
        return replace(episode.trace(), failure=str(error))
    finally:
        generator.forget(episode.key)


def _own(prompts: list[Prompt]) -> list[Prompt]:
    columns = own_copies(prompt.columns for prompt in prompts)
    return [Prompt(each.ids, as_written(each.content), own) for each, own in zip(prompts, columns, strict=True)]


def _check_can_be_sent(traces: list[Trace]) -> None:
    for trace in traces:
        if names := [str(name) for name, value in trace.columns.items() if not survives_sending(value)]:
            raise UsageError(
                f"rollout_func returned {', '.join(names)}, which cannot be pickled, but another process may score "
                "that completion. Return plain data."
            )
