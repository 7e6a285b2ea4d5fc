"""How Covey waits.

Its own coroutines run on an event loop of the calling thread, between the generator's steps. Users' coroutines share a
second loop, which has a thread and so never waits for the model. A user's blocking call gets a daemon thread.
"""

import asyncio
import atexit
import os
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")

_CANCEL_SECONDS = 2  # for cancelled coroutines to clean up
# Loops last as long as the process, because users' clients bind to theirs. A forked child makes its own, and so does a
# call from inside a loop or beside it.
_idle_loops: defaultdict[int, list[asyncio.AbstractEventLoop]] = defaultdict(list)
_users_loops: dict[tuple[int, int], asyncio.AbstractEventLoop] = {}
_depth = ContextVar("depth", default=0)  # of users' coroutines that are blocked in a call of Covey
_starting = threading.Lock()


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


def on_users_loop(awaitable: Awaitable[Result]) -> Future[Result]:
    """Starts it on the one loop that all users' coroutines share. Cancelling the future cancels it."""
    depth = _depth.get()

    async def run() -> Result:
        _depth.set(depth + 1)
        return await awaitable

    with _starting:
        if (loop := _users_loops.get((os.getpid(), depth))) is None:
            loop = _users_loops[os.getpid(), depth] = asyncio.new_event_loop()
            in_thread(lambda: _run_for_ever(loop))
    return asyncio.run_coroutine_threadsafe(run(), loop)


def _run_for_ever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # they leave the loop, but reach their task's caller too
            loop.run_forever()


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
    """For a user's function that is bound to the thread which called the trainer. All else waits for it."""
    return work()


def needs_calling_thread(error: BaseException | None) -> bool:
    """Whether it comes of a signal handler, or of an SQLite connection, that was used from another thread."""
    while error is not None:
        if any(sign in str(error) for sign in ("only works in main thread", "can only be used in that same thread")):
            return True
        error = error.__cause__ or error.__context__
    return False


def run_all(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Runs them side by side, and returns their results in order. The first error, or a signal, cancels the rest."""
    idle = _idle_loops[os.getpid()]
    loop = idle.pop() if idle else asyncio.new_event_loop()
    tasks = [loop.create_task(coroutine) for coroutine in coroutines]
    try:
        if tasks:
            _run_until(loop, asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION))
        for task in tasks:
            if task.done():
                task.result()  # raises the first error, and not the cancellations that it is about to cause
        return [task.result() for task in tasks]
    finally:
        _cancel(loop, tasks)
        for task in tasks:
            mark_retrieved(task)
        idle.append(loop)


def _cancel(loop: asyncio.AbstractEventLoop, tasks: list[asyncio.Task[Any]]) -> None:
    deadline = time.monotonic() + _CANCEL_SECONDS
    for task in tasks:
        task.cancel()
    while not all(task.done() for task in tasks) and (seconds := deadline - time.monotonic()) > 0:
        # These two leave the loop anew from each task that they pass through, and the caller has its error already.
        with suppress(SystemExit, KeyboardInterrupt):
            _run_until(loop, asyncio.wait(tasks, timeout=seconds))


def mark_retrieved(task: asyncio.Future[Any]) -> None:
    """Keeps asyncio from printing an error that has already reached the caller another way."""
    if task.done() and not task.cancelled():
        task.exception()


def _run_until(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Any]) -> None:
    task = loop.create_task(coroutine)
    if not _has_running_loop():
        try:
            loop.run_until_complete(task)
        finally:
            task.cancel()
        return
    # A notebook's own loop has this thread.
    may_begin = threading.Event()  # not before the `try`, or a signal could leave the loop running

    def run() -> None:
        may_begin.wait()
        loop.run_until_complete(task)

    running = in_thread(run)
    try:
        may_begin.set()
        running.result()
    finally:
        loop.call_soon_threadsafe(task.cancel)
        may_begin.set()
        wait([running])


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
