"""TRL's `environment_factory`: instances that are made once and reused, and whose public methods are tools."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from transformers.utils import get_json_schema

from covey.data.encoding import ROUTING_COLUMN
from covey.errors import UsageError
from covey.generate.protocol import Key
from covey.rollout.agents import Episode
from covey.rollout.callees import Callee
from covey.rollout.calls import CallError, Limit, WrongThread
from covey.rollout.instances import Instance, Lease, play_leased, reward_of
from covey.rollout.openings import Opener
from covey.rollout.tools import Method, ToolAgent
from covey.trace import Trace


def methods_of(instance: Instance) -> dict[str, Method]:
    """Those that are tools, by the names that the model sees. They are listed on the class, so no property is read."""
    members = inspect.getmembers(type(instance.environment), inspect.isfunction)
    return {
        function.__name__: Method(instance, name)
        for name, function in members
        if name not in ("reset", "get_reward") and not name.startswith("_")
    }


class Pool:
    """One factory's instances. The first is made at once, to learn its tools; more, only when all are in use."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.maker = Callee(factory)
        first = self._first()
        self.kind = type(first.environment)
        self.has_reward = callable(getattr(self.kind, "get_reward", None))
        self.tools = [method.function for method in methods_of(first).values()]
        self._idle = [first]
        if not callable(getattr(self.kind, "reset", None)):
            raise UsageError(f"environment_factory gave a {self.kind.__name__}, which has no reset(). Give it one.")
        for tool in self.tools:
            try:
                get_json_schema(tool)
            except Exception as error:  # transformers' errors for this have no common base
                raise UsageError(
                    f"Each public method of {self.kind.__name__} is a tool, but {tool.__name__} cannot be described "
                    f"to the model: {error}\nGive it type hints and a docstring, or start its name with `_`."
                ) from error

    def _first(self) -> Instance:
        instance = Instance(self.maker)
        try:
            instance.environment = instance.making(set()).start().result()
            return instance
        except WrongThread as why:
            self.maker.move(why)
        except CallError as error:
            raise UsageError(f"environment_factory cannot make an environment: {error}") from error
        return self._first()

    def lease(self) -> Lease:
        while self._idle:
            instance = self._idle.pop()
            if self.maker.suits(instance.worker):
                return Lease(instance, self._take_back)
        return Lease(Instance(self.maker), self._take_back)

    def _take_back(self, lease: Lease) -> Future[None]:
        if lease.was_played_out and not lease.instance.was_late:
            self._idle.append(lease.instance)
        ended: Future[None] = Future()
        ended.set_result(None)
        return ended


@dataclass(frozen=True)
class FactoryAgent:
    """Resets an instance for each episode, lets the policy call its methods, and asks it for its reward."""

    pools: Mapping[Any, Pool]  # by the name in a row's `environment` column, or the only one under None
    tool_agent: ToolAgent | None  # None if there is no tool at all
    opener: Opener
    limit: Limit
    withheld: Collection[str] = ()  # the columns that reset does not get
    _latest: dict[Key, dict[Key, Lease]] = field(default_factory=dict)  # of the rollout that began last

    @property
    def environments(self) -> list[Any] | None:
        """Those of the latest rollout, one for each of this process's completions."""
        leases = [leases[key] for leases in self._latest.values() for key in sorted(leases)]
        return [lease.environment for lease in leases] or None

    async def __call__(self, episode: Episode) -> Trace:
        row = {name: value for name, value in episode.prompt.columns.items() if name not in self.withheld}
        pool = self.pools[None if None in self.pools else row.pop(ROUTING_COLUMN)]
        rollout = episode.key[:-2]  # the last two are the prompt's place and the sibling
        if rollout not in self._latest or episode.key in self._latest[rollout]:
            self._latest.clear()
        leases = self._latest.setdefault(rollout, {})

        def lease() -> Lease:
            leases[episode.key] = pool.lease()
            return leases[episode.key]

        return await play_leased(episode, lease, functools.partial(self._play, episode, row))

    async def _play(self, episode: Episode, row: dict[Any, Any], instance: Instance) -> Trace:
        await self.opener.open(episode, instance, row)
        counts = {}
        if self.tool_agent:
            counts = await self.tool_agent.play(episode, methods_of(instance))
        else:
            await episode.write()

        kinds = [pool.kind for pool in self.pools.values() if pool.has_reward]
        rewards: dict[str, float | None] = {kind.__name__: None for kind in kinds}
        if (kind := type(instance.environment)) in kinds:
            reward = await instance.call("get_reward", self.limit, None)
            rewards[kind.__name__] = reward_of(reward, instance.name_of("get_reward"))
        return episode.trace(counts, rewards)
