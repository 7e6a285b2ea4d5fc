"""The one event loop that all users' coroutines share. It has a thread, so it never waits for the model."""

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Collection
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any

from covey.concurrency import CANCEL_SECONDS, Result, in_thread
from covey.console import log
from covey.errors import EpisodeError

_BEAT = 0.05  # seconds
_depth = ContextVar("depth", default=0)  # of users' coroutines that are blocked in a call of Covey, and so in its loop
_lock = threading.RLock()


class LoopBlockedError(EpisodeError):
    """A coroutine was left behind on a loop that another one had blocked."""


@dataclass(eq=False)
class _Job:
    awaitable: Awaitable[Any]
    context: Context = field(default_factory=copy_context)
    future: Future[Any] = field(default_factory=Future)
    task: asyncio.Task[Any] | None = None  # once it has begun


class _Loop:
    def __init__(self) -> None:
        self.jobs: dict[_Job, None] = {}  # in order
        self.last_beat = time.monotonic()
        self._loop = asyncio.new_event_loop()
        self._loop.call_soon(self._beat)
        in_thread(self._run_for_ever)

    def _run_for_ever(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # they leave the loop, but reach their task's caller too
                self._loop.run_forever()

    def _beat(self) -> None:
        self.last_beat = time.monotonic()
        self._loop.call_later(_BEAT, self._beat)

    def start(self, job: _Job) -> None:
        self.jobs[job] = None
        self._loop.call_soon_threadsafe(lambda: self._loop.create_task(self._run(job), context=job.context))

    async def _run(self, job: _Job) -> None:
        with _lock:
            if job not in self.jobs:  # it has moved to this loop's successor
                return
            job.task = task = asyncio.current_task()
        assert task
        _depth.set(_depth.get() + 1)
        job.future.add_done_callback(lambda done: done.cancelled() and self._loop.call_soon_threadsafe(task.cancel))
        with suppress(InvalidStateError):
            try:
                result = await job.awaitable
            except BaseException as error:
                job.future.set_exception(error)
            else:
                job.future.set_result(result)
        self.jobs.pop(job, None)
        if job.future.cancelled():
            job.future.set_running_or_notify_cancel()  # which `cancel_all` waits for


# They last as long as the process, because users' clients bind to theirs. A forked child makes its own.
_loops: dict[tuple[int, int], _Loop] = {}


def on_users_loop(awaitable: Awaitable[Result]) -> Future[Result]:
    """Starts it there. Cancelling the future cancels it."""
    job = _Job(awaitable)
    key = (os.getpid(), _depth.get())
    with _lock:
        _loops[key] = _loops.get(key) or _Loop()
        _loops[key].start(job)
    return job.future


def cancel_all(futures: Collection[Future[Any]]) -> None:
    """With a moment to clean up."""
    wait([future for future in futures if future.cancel()], timeout=CANCEL_SECONDS)


def replace_if_blocked(limit: float) -> None:
    """For when a coroutine has run out of that time. If it blocks the loop, every later one would too."""
    key = (os.getpid(), 0)
    with _lock:
        old = _loops.get(key)
        if old is None or time.monotonic() - old.last_beat < max(limit / 2, 5 * _BEAT):
            return
        _loops[key] = new = _Loop()
        jobs, old.jobs = list(old.jobs), {}
        for job in jobs:
            if job.task is None:
                new.start(job)
    log.warning(
        "Async code has blocked its event loop, so the rest goes on with a new one. Make that a plain function."
    )
    for job in jobs:
        if job.task is not None:
            with suppress(InvalidStateError):
                job.future.set_exception(LoopBlockedError("Other async code blocked the event loop."))
