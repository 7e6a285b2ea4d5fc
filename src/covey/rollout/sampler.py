"""From prompts to groups of traces. Each process does its share of the groups, and then all have them all."""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from covey.concurrency import all_done
from covey.console import warn_once
from covey.data.copies import own_copies, own_copy, survives_sending
from covey.data.messages import as_written
from covey.errors import EpisodeError, UsageError
from covey.generate.paged import PagedGenerator
from covey.generate.protocol import Generator, Key
from covey.generate.text import StopStrings
from covey.models.backbone import dropout_mode
from covey.models.inputs import Inputs
from covey.models.network import IDLE, Network
from covey.parallel.engine import Engine, NoRoom
from covey.rollout.agents import Agent, Episode, Rules, single_turn
from covey.rollout.desk import Desk
from covey.rollout.external import OutputReader
from covey.trace import Group, Prompt, Trace, traces_of

OnGroup = Callable[[int, Group], None]  # hears of each of this process's groups as it ends, with its place


@dataclass(frozen=True)
class Fallback:
    """For a rollout at which sharded weights cannot be gathered."""

    generator: Generator  # which samples from the shards
    room: int  # the bytes that must be free beside the gathered weights


@dataclass(frozen=True)
class Play:
    """The episodes of some prompts, under way. Each process plays a share of the groups."""

    prompts: list[Prompt]
    group_size: int
    places: list[int]  # of this process's share
    tasks: list[asyncio.Task[Group]]  # one for each of those, unless a `rollout_func` plays
    desk: Desk
    clearings: int  # the desk's, when it began

    @property
    def is_lost(self) -> bool:
        return self.desk.clearings != self.clearings

    @property
    def has_ended(self) -> bool:
        return all(task.done() for task in self.tasks)

    async def ended(self, timeout: float | None = None) -> None:
        if not self.has_ended:
            await asyncio.wait(self.tasks, timeout=timeout)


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
    desk: Desk = field(default_factory=Desk)

    @functools.cached_property
    def rules(self) -> Rules:
        return Rules(
            self.tokenizer,
            self.stop_ids,
            self.max_tokens,
            self.max_turn_tokens,
            self.context,
            self.engine.network.policy.config.vocab_size,
            StopStrings(self.stop_strings, self.tokenizer) if self.stop_strings else None,
        )

    @property
    def placeholders(self) -> frozenset[int]:
        """The ids that pictures take the place of. A run on text has none."""
        sight = self.engine.network.policy.sight
        return sight.viewer.placeholders if sight else frozenset()

    @property
    def has_turns(self) -> bool:
        """Whether episodes wait for something between their turns, and so depend on the clock."""
        return self.agent is not single_turn

    @property
    def can_repeat(self) -> bool:
        """Whether the paged generator can be put through the same passes again, with no tool or environment."""
        return isinstance(self.generator, PagedGenerator) and not self.has_turns

    def with_same_weights(self) -> AbstractContextManager[None]:
        """Round several calls of `serve`. A CPU keeps its cache between them. A GPU's learner needs that memory."""
        if isinstance(self.generator, PagedGenerator) and self.engine.world.device.type == "cpu":
            return self.generator.keeping_cache()
        return nullcontext()

    def sample(
        self,
        prompts: list[Prompt],
        group_size: int,
        key: Key,
        first_place: int = 0,
        rows: int | None = None,
        on_group: OnGroup = lambda place, group: None,
    ) -> list[Group]:
        self.desk.wait_for_closing()
        play = self.begin(prompts, group_size, key, first_place, on_group)
        self.serve(play.ended, rows)
        return self.collect(play)

    def begin(
        self,
        prompts: list[Prompt],
        group_size: int,
        key: Key,
        first_place: int = 0,
        on_group: OnGroup = lambda place, group: None,
    ) -> Play:
        """The episodes go on whenever the sampler serves. The key and a prompt's place seed its group.

        The groups share nothing with the prompts, so they may be handed to a user to edit.
        """
        places = self.engine.world.mine([len(prompt.ids) + group_size * self.max_tokens for prompt in prompts])
        play = Play(own_prompts(prompts), group_size, places, [], self.desk, self.desk.clearings)

        keys = {place: [(*key, first_place + place, sibling) for sibling in range(group_size)] for place in places}

        async def play_group(place: int) -> Group:
            episodes = [Episode(play.prompts[place], own_key, self.desk, self.rules) for own_key in keys[place]]
            played = [self.desk.tasks.start(self._play(episode)) for episode in episodes]
            await all_done(played)
            pairs = [(episode.prompt, task.result()) for episode, task in zip(episodes, played, strict=True)]
            shown = next((prompt for prompt, trace in pairs if trace.failure is None), play.prompts[place])
            group = Group(shown, tuple(trace for _, trace in pairs), player=self.engine.world.rank)
            on_group(place, group)
            return group

        if self.rollout_func is None:
            play.tasks.extend(self.desk.tasks.start(play_group(place)) for place in play.places)
            self.desk.enter([own_key for siblings in keys.values() for own_key in siblings])
        return play

    async def _play(self, episode: Episode) -> Trace:
        try:
            return await self.agent(episode)
        except EpisodeError as error:
            return replace(episode.trace(), failure=str(error) or repr(error), ending=None)
        finally:
            self.desk.leave(episode.key)
            if episode.lease:
                self.desk.hold(episode.lease)

    def serve(self, until: Callable[[], Coroutine[Any, Any, None]], rows: int | None = None) -> None:
        """Lets every episode under way play with the present weights. Every process must call it."""

        def serve_own() -> None:
            most_rows = rows or self.rows
            usual_rows = min(most_rows, len(self.desk.playing))  # an agent may make several calls at once
            with (
                self._policy() as (network, generator),
                generator.serving(network, most_rows if self.has_turns else usual_rows),
            ):
                self.desk.serve(generator, usual_rows, until)

        try:
            if self.rollout_func is None:
                self.engine.world.together(serve_own)
        except BaseException:
            self.desk.clear()
            raise

    def collect(self, play: Play) -> list[Group]:
        """Every process's groups, once they have ended."""
        world = self.engine.world
        own: dict[int, Group] = {}

        def to_send() -> dict[int, Group]:
            if self.rollout_func:
                groups = self._call_rollout_func([play.prompts[place] for place in play.places], play.group_size)
            else:
                groups = [task.result() for task in play.tasks]
            own.update(zip(play.places, (replace(group, player=world.rank) for group in groups), strict=True))
            return {place: _portable(group) for place, group in own.items()}

        found = {place: group for share in world.together(to_send) for place, group in share.items()} | own
        groups = [
            replace(found[place], prompt=replace(found[place].prompt, columns=prompt.columns))
            for place, prompt in enumerate(play.prompts)
        ]
        self._warn_of_spare_ids(traces_of(groups))
        return groups

    def release(self, groups: Sequence[Group]) -> None:
        """Their environments have been seen by all who need them."""
        self.desk.end(trace.lease for trace in traces_of(groups))

    def _warn_of_spare_ids(self, traces: list[Trace]) -> None:
        sampled = (segment.ids for trace in traces for segment in trace.segments if segment.by_policy and segment.ids)
        highest = max(map(max, sampled), default=0)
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
        reader = OutputReader(self.tokenizer, vocab_size, self.stop_ids, self.rules.stop_strings, self.said)
        groups = reader.groups(output, prompts, group_size)
        if self.engine.world.size > 1:
            _check_can_be_sent(traces_of(groups))
        return groups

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


def _portable(group: Group) -> Group:
    """Every process has the dataset's columns already, and they may be large or impossible to send, as a lease is."""
    traces = tuple(replace(trace, lease=None) for trace in group.traces)
    return replace(group, prompt=replace(group.prompt, columns={}), traces=traces)


def own_prompts(prompts: list[Prompt]) -> list[Prompt]:
    columns = own_copies(prompt.columns for prompt in prompts)
    return [Prompt(each.ids, as_written(each.content), own) for each, own in zip(prompts, columns, strict=True)]


def _check_can_be_sent(traces: list[Trace]) -> None:
    for trace in traces:
        if names := [str(name) for name, value in trace.columns.items() if not survives_sending(value)]:
            raise UsageError(
                f"rollout_func returned {', '.join(names)}, which cannot be pickled, but another process may score "
                "that completion. Return plain data."
            )
