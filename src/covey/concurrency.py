"""How Covey waits.

Its own coroutines run on an event loop of the calling thread, between the generator's steps. Users' coroutines share a
second loop, in `users_loop.py`. A user's blocking call gets a daemon thread.
"""

import asyncio
import atexit
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")

CANCEL_SECONDS = 2  # for cancelled coroutines to clean up
# A loop is used again. A forked child makes its own, and so does a call from inside the loop or beside it.
_idle_loops: defaultdict[int, list[asyncio.AbstractEventLoop]] = defaultdict(list)
_errands: defaultdict[asyncio.AbstractEventLoop, list[tuple[Callable[[], Any], asyncio.Future[Any]]]]
_errands = defaultdict(list)  # for the thread that runs each loop


def in_thread(work: Callable[[], Result]) -> Future[Result]:
    """Starts the work in a daemon thread. A pool's thread that never returned would hold up the exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def result_of(future: Future[Result], timeout: float | None = None) -> Result:
    """Raises TimeoutError only if the thread is still at work: the loop itself may be late, busy with the model."""
    loop = asyncio.get_running_loop()
    done = asyncio.Event()

    def wake(_: Future[Result]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await done.wait()
    return future.result(timeout=0)


async def on_calling_thread(work: Callable[[], Result]) -> Result:
    """For a user's function that is bound to the thread which called the trainer. The loop stops for it."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Result] = loop.create_future()
    _errands[loop].append((work, future))
    loop.stop()
    return await future


def needs_calling_thread(error: BaseException | None) -> bool:
    """Whether it comes of a signal handler, or of an SQLite connection, that was used from another thread."""
    while error is not None:
        if any(sign in str(error) for sign in ("only works in main thread", "can only be used in that same thread")):
            return True
        error = error.__cause__ or error.__context__
    return False


def wait_for_all(futures: Collection[Future[Any]]) -> None:
    """Blocks, and raises the first error. It wakes now and then, since a signal may reach another thread."""
    pending = set(futures)
    while pending:
        done, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
        for future in done:
            future.result()


class Tasks:
    """Coroutines that run while their owner waits for something, on its thread, and stand still in between."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None  # while there are any
        self._tasks: list[asyncio.Task[Any]] = []

    def start(self, coroutine: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        if self._loop is None:
            idle = _idle_loops[os.getpid()]
            self._loop = idle.pop() if idle else asyncio.new_event_loop()
        self._tasks.append(task := self._loop.create_task(coroutine))
        task.add_done_callback(_stop_if_failed)
        return task

    def run(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """Runs them all until this one ends. An error in any, or a signal, cancels them all."""
        try:
            awaited = self.start(coroutine)
            awaited.add_done_callback(_stop)
            while not awaited.done():
                _run_until_stopped(awaited.get_loop())
                for task in filter(_has_failed, self._tasks):
                    task.result()
            return awaited.result()
        except BaseException:
            self.cancel()
            raise
        finally:
            self._forget_those_done()

    def cancel(self) -> None:
        """All of them, with a moment to clean up."""
        tasks, self._tasks = self._tasks, []
        deadline = time.monotonic() + CANCEL_SECONDS
        for task in tasks:
            task.add_done_callback(_stop)
            task.cancel()
        while self._loop and not all(task.done() for task in tasks) and (seconds := deadline - time.monotonic()) > 0:
            alarm = self._loop.call_later(seconds, self._loop.stop)
            # These two leave the loop anew from each task that they pass through, and the caller has its error already.
            with suppress(SystemExit, KeyboardInterrupt):
                _run_until_stopped(self._loop)
            alarm.cancel()
        for task in tasks:
            mark_retrieved(task)
        self._forget_those_done()

    def _forget_those_done(self) -> None:
        self._tasks = [task for task in self._tasks if not task.done()]
        if self._loop and not self._tasks:
            _idle_loops[os.getpid()].append(self._loop)
            self._loop = None


def run_all(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Runs them side by side, and returns their results in order. The first error, or a signal, cancels the rest."""
    tasks = Tasks()
    started = [tasks.start(coroutine) for coroutine in coroutines]
    tasks.run(all_done(started))
    return [task.result() for task in started]


async def all_done(tasks: Collection[asyncio.Future[Any]]) -> None:
    if tasks:
        await asyncio.wait(tasks)


def _has_failed(task: asyncio.Task[Any]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is not None


def _stop(task: asyncio.Task[Any]) -> None:
    task.get_loop().stop()


def _stop_if_failed(task: asyncio.Task[Any]) -> None:
    if _has_failed(task):
        _stop(task)


def mark_retrieved(task: asyncio.Future[Any]) -> None:
    """Keeps asyncio from printing an error that has already reached the caller another way."""
    if task.done() and not task.cancelled():
        task.exception()


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    if _has_running_loop():
        _run_beside(loop)
    else:
        loop.run_forever()
    for work, future in _errands.pop(loop, ()):
        if not future.cancelled():
            try:
                future.set_result(work())
            except (Exception, SystemExit) as error:
                future.set_exception(error)


def _run_beside(loop: asyncio.AbstractEventLoop) -> None:
    """For a notebook, whose own loop has this thread."""
    may_begin = threading.Event()  # not before the `try`, or a signal could leave the loop running

    def run() -> None:
        may_begin.wait()
        loop.run_forever()

    running = in_thread(run)
    try:
        may_begin.set()
        running.result()
    except BaseException:
        loop.call_soon_threadsafe(loop.stop)
        may_begin.set()
        wait([running])
        raise


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@atexit.register
def _close_loops() -> None:
    for loop in _idle_loops[os.getpid()]:
        loop.close()
