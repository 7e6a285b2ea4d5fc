"""Instances of users' environments: made, called and closed on a thread of their own, and leased to an episode."""

import functools
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from covey.concurrency import on_calling_thread, result_of
from covey.console import warn_once
from covey.errors import EpisodeError, UsageError
from covey.rollout.callees import Callee
from covey.rollout.calls import Call, CallError, Limit, Read, WrongThread
from covey.rollout.threads import Worker
from covey.trace import Trace

if TYPE_CHECKING:  # so that `covey.Environment` does without torch
    from covey.rollout.agents import Episode

_MOMENT = 0.25  # seconds


class Instance:
    """A user's environment, with the thread on which it is made and its plain methods run."""

    def __init__(self, maker: Callee) -> None:
        self.maker = maker
        self.worker = maker.worker()
        self.environment: Any = None
        self.was_late = False  # so a call may still be changing it
        self._last: Call | None = None

    def making(self, said: set[str]) -> Call:
        """tool_timeout does not bound it, as a sandbox may take minutes to start."""

        def keep(made: Future[Any]) -> None:
            self.environment = None if made.exception() else made.result()

        self._last = Call(f"{self.maker.name}()", self.maker.function, Limit(None, said), self.worker)
        self._last.future.add_done_callback(keep)
        return self._last

    def name_of(self, method: str) -> str:
        return f"{type(self.environment).__name__}.{method}"

    def method(self, name: str) -> Any:
        if not callable(method := getattr(self.environment, name, None)):
            raise UsageError(f"{self.maker.name}() gave a {type(self.environment).__name__}, which has no {name}().")
        return method

    async def call(self, method: str, limit: Limit, read: Read | None, /, *args: Any, **keywords: Any) -> Any:
        work = functools.partial(self.method(method), *args, **keywords)
        self._last = Call(self.name_of(method), work, limit, self.worker, read)
        try:
            return await self._last.result()
        except CallError as error:
            self.was_late |= error.is_late
            raise

    def close(self, limit: Limit) -> Future[None]:
        """A failure is only warned of, as the episode is over."""
        closing = self._closing(limit, self.worker)
        if self.worker and (self.maker.has_moved or not self.maker.has_closed_one):
            # If it needs the calling thread, that shows at once, and this is the last chance to give it that.
            self.maker.has_closed_one = True
            if wait([closing], _MOMENT).done and isinstance(why := closing.result(), WrongThread):
                self.maker.move(why)
                closing = self._closing(limit, None)
        closed: Future[None] = Future()

        def end(_: Future[Any]) -> None:
            if error := closing.result():
                warn_once(limit.said, self.name_of("close"), str(error))
            if isinstance(error, WrongThread):
                self.maker.move(error)
            self.worker = self._last = None  # which ends the thread
            closed.set_result(None)

        closing.add_done_callback(end)
        return closed

    def _closing(self, limit: Limit, worker: Worker | None) -> Future[BaseException | None]:
        """It begins once the last call has ended or run out of time, and gives its error, if any."""
        closing: Future[BaseException | None] = Future()

        def begin(_: Future[Any]) -> None:
            if not callable(close := getattr(self.environment, "close", None)):
                return closing.set_result(None)
            free = Worker.take() if worker and worker.is_stuck else worker  # closing may be what frees it
            call = Call(self.name_of("close"), close, limit, free)
            call.start().add_done_callback(lambda done: closing.set_result(done.exception()))

        assert self._last
        self._last.future.add_done_callback(begin)
        return closing


@dataclass
class Lease:
    """One episode's hold on an instance."""

    instance: Instance
    on_end: Callable[["Lease"], Future[None]]
    was_played_out: bool = False  # its episode did not fail

    @property
    def environment(self) -> Any:
        return self.instance.environment

    def end(self) -> Future[None]:
        return self.on_end(self)


async def play_leased(
    episode: "Episode", take: Callable[[], Lease], play: Callable[[Instance], Awaitable[Trace]]
) -> Trace:
    """If the environment turns out to need the calling thread, the episode starts again with an instance there."""
    prompt = episode.prompt
    lease = episode.lease = take()

    def give_back() -> Future[None]:
        episode.lease = None  # not sooner: if this coroutine is cancelled first, the sampler ends it
        return lease.end()

    try:
        trace = await play(lease.instance)
        lease.was_played_out = True
        return trace
    except WrongThread as why:
        lease.instance.maker.move(why)
    await result_of(await on_calling_thread(give_back))
    episode.begin(prompt)
    return await play_leased(episode, take, play)


def reward_of(value: Any, name: str) -> float | None:
    """name: of the method that gave it."""
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if value is None or not math.isinf(value := float(value)):
            return value
    raise EpisodeError(f"{name} gave the reward {value!r:.80}. Give a finite number or None.")
