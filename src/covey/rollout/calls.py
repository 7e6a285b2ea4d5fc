"""A call of a user's tool or environment: plain or async, with a time limit, and on a thread that suits it."""

import asyncio
import contextvars
import functools
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from covey.calling import cause_of
from covey.concurrency import in_thread, needs_calling_thread, on_calling_thread, result_of
from covey.console import warn_once
from covey.errors import EpisodeError, UsageError
from covey.rollout.threads import Lane, Worker, interruptible, noticing_the_wrong_thread
from covey.users_loop import on_users_loop, replace_if_blocked

PATIENCE = 3600.0  # seconds for a call that the user has set no limit on
SLOW = 60.0  # seconds after which such a call is warned of
_GRACE = 2.0  # seconds for a plain call to end, once nobody waits for it
_TICK = 0.05

_users_loop = Lane()

Read = Callable[[Any], Any]


@dataclass(frozen=True)
class Limit:
    """The time that a call may take, from when it begins."""

    seconds: float | None  # None if the user has set none
    said: set[str]  # the run's warnings so far

    @property
    def allowed(self) -> float:
        return self.seconds or PATIENCE

    def warn_if_slow(self, what: str, seconds: float) -> None:
        """what: the words before the time, such as "look has taken over"."""
        if self.seconds is None and seconds > SLOW:
            warn_once(self.said, what, f"{what} {SLOW:g} s. It has {PATIENCE:g} s, unless tool_timeout is set.")


class CallError(EpisodeError):
    """A call raised, or ran out of time. told: that, in the words for the model."""

    def __init__(self, cause: str, told: str, is_late: bool = False) -> None:
        super().__init__(cause)
        self.told = told
        self.is_late = is_late


class WrongThread(CallError):
    """A call on a worker did what only the calling thread can do, and was stopped there."""


class _Stop(BaseException):
    """Ends a user's function past its `except Exception`."""


class Call:
    """One call. Its `future` always comes to an end, with the result or a CallError, even while our loop stands still.

    A plain function runs on `worker`, or with none on the thread that starts it. What is async goes to the users' loop.
    read: gets the result there, before a later call can change it. Its EpisodeError or UsageError ends the future too.
    """

    def __init__(
        self, name: str, work: Callable[[], Any], limit: Limit, worker: Worker | None, read: Read | None = None
    ) -> None:
        self._read = read
        self.future: Future[Any] = Future()
        self.name = name
        self.limit = limit
        self._work = work
        self._worker = worker
        self._lane = _users_loop if inspect.iscoroutinefunction(work) else worker
        self._seconds = limit.allowed
        self._made = time.monotonic()
        self._began: float | None = None
        self._is_in_plain_code = False
        self._misplaced: BaseException | None = None  # the error that showed its thread to be the wrong one
        self._stop: Callable[[], Any] | None = None
        self._context = contextvars.copy_context()  # which says which loop is the users'

    def start(self) -> Future[Any]:
        _watch(os.getpid()).add(self)
        if self._lane is _users_loop:
            on_users_loop(self._await(None))
        elif self._worker:
            self._worker.put(self._run)
        else:
            with interruptible(self._interrupt) as self._stop:
                self._run()
        return self.future

    async def result(self) -> Any:
        """Starts it, from Covey's loop."""
        try:
            return await result_of(self.start() if self._lane else await on_calling_thread(self.start))
        finally:
            if not self.future.done():
                self._abandon()

    def _begin(self) -> bool:
        self._began = time.monotonic()
        if self._lane:
            self._lane.due = self.due
        return not self.future.done()

    def _run(self) -> None:
        if not self._begin():
            return
        try:
            with noticing_the_wrong_thread(self._on_the_wrong_thread):
                try:
                    self._is_in_plain_code = True
                    result = self._work()
                finally:
                    self._is_in_plain_code = False
            if self._misplaced:
                self._fail(self._misplaced)
            elif inspect.isawaitable(result):
                self._context.run(on_users_loop, self._await(result))
            else:
                self._end(result)
        except BaseException as error:
            # Libraries catch the error for a missing loop and make one, so that counts only if nothing has caught it.
            if self._worker and (needs_calling_thread(error) or "no current event loop in thread" in str(error)):
                self._misplaced = self._misplaced or error
            self._fail(self._misplaced or error)
            if isinstance(error, KeyboardInterrupt) and not self._worker:
                raise
        finally:
            if self._worker:
                self._worker.is_stuck = False
            self._worker = self._lane = None  # an error's traceback holds this call, and would keep the thread alive

    async def _await(self, awaitable: Awaitable[Any] | None) -> None:
        task = asyncio.current_task()
        assert task
        self._stop = functools.partial(task.get_loop().call_soon_threadsafe, task.cancel)
        try:
            if awaitable is not None:
                if self.future.done():
                    task.cancel()
                self._end(await awaitable)
            elif self._begin():
                self._end(await self._work())
        except BaseException as error:
            self._fail(error)

    def _on_the_wrong_thread(self, error: BaseException) -> None:
        if self._worker:
            self._misplaced = self._misplaced or error
            raise _Stop
        warn_once(
            self.limit.said,
            f"{self.name} on no thread",
            f"{self.name} fails on the calling thread too: {error} Train on the main thread, and open a shared "
            "connection before the trainer is built, or with check_same_thread=False.",
        )

    def _end(self, result: Any) -> None:
        self.check()
        try:
            result = self._read(result) if self._read else result
        except (EpisodeError, UsageError) as error:
            return self._settle(error)
        with suppress(InvalidStateError):
            self.future.set_result(result)

    def _fail(self, error: BaseException) -> None:
        self.check()
        kind = WrongThread if self._misplaced else CallError
        failure = kind(f"{self.name} raised {cause_of(error)}", f"{type(error).__name__}: {error}")
        failure.__cause__ = error
        self._settle(failure)

    def _settle(self, failure: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(failure)

    # The time limit

    @property
    def due(self) -> float:
        lane = self._lane
        return (self._began or max(self._made, lane.due if lane else 0.0)) + self._seconds

    def check(self) -> None:
        """From any thread."""
        now = time.monotonic()
        if now > self.due:
            if self._lane is _users_loop and not self.future.done():
                replace_if_blocked(self._seconds)
            self._give_up()
        else:
            self.limit.warn_if_slow(f"{self.name} has taken over", now - (self._began or now))

    def _abandon(self) -> None:
        if self._is_in_plain_code and self._began is not None:
            self._seconds = min(self._seconds, time.monotonic() - self._began + _GRACE)
        else:
            self._give_up()

    def _give_up(self) -> None:
        if self.future.done():
            return
        if (worker := self._worker) and self._is_in_plain_code:
            worker.is_stuck = True
        told = f"no answer in {self._seconds:g} s"
        why = "" if self._began else ", as an earlier call still blocks its thread"
        self._settle(CallError(f"{self.name} gave {told}{why}. tool_timeout is the limit.", told, is_late=True))
        if self._stop:
            self._stop()

    def _interrupt(self) -> None:
        if self._is_in_plain_code and self.future.done():
            raise _Stop


class _Watch:
    """A thread that holds the calls under way to their limits."""

    def __init__(self) -> None:
        self._calls: set[Call] = set()
        self._has_calls = threading.Event()
        in_thread(self._run)

    def add(self, call: Call) -> None:
        self._calls.add(call)
        self._has_calls.set()

    def _run(self) -> None:
        while self._has_calls.wait():
            self._has_calls.clear()
            while self._calls:
                self._check()
                time.sleep(_TICK)

    def _check(self) -> None:
        for call in self._calls.copy():
            if call.future.done():
                self._calls.remove(call)
            else:
                call.check()


@functools.cache
def _watch(process: int) -> _Watch:
    return _Watch()
