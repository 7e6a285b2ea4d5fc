"""The threads that users' plain functions run on, and how one is seen to need the calling thread instead."""

import functools
import importlib
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, ClassVar

from covey.concurrency import needs_calling_thread

MOST_THREADS = 1024

_notice: ContextVar[Callable[[BaseException], None] | None] = ContextVar("notice", default=None)


class Lane:
    """Where calls take turns. One that has not begun is not late while the one before it is within its time."""

    due = 0.0  # when the time is up for the call that began last


class Worker(Lane):
    """A daemon thread that works through what it is given, in order. It ends once nobody holds it."""

    _all: ClassVar["weakref.WeakSet[Worker]"] = weakref.WeakSet()
    _taking = threading.RLock()  # the garbage collector may end a lease at any time

    def __init__(self) -> None:
        self.is_stuck = False  # in a call that was given up
        self._taken = 0.0
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=_work_through, args=(self._queue,), name="covey-worker", daemon=True).start()
        weakref.finalize(self, self._queue.put, None)

    @classmethod
    def take(cls) -> "Worker":
        """A new one. Past MOST_THREADS, or when the system refuses another thread, they are shared in turn."""
        with cls._taking:
            worker = None
            if len(cls._all) < MOST_THREADS:
                with suppress(RuntimeError):
                    worker = cls()
            worker = worker or min((x for x in cls._all if not x.is_stuck), key=lambda x: x._taken, default=None)
            worker = worker or cls()
            worker._taken = time.monotonic()
            cls._all.add(worker)
            return worker

    def put(self, work: Callable[[], None]) -> None:
        self._queue.put(work)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Worker._all.clear)


def _work_through(queue: SimpleQueue[Callable[[], None] | None]) -> None:
    while work := queue.get():
        work()
        del work  # which holds the worker


@contextmanager
def noticing_the_wrong_thread(notice: Callable[[BaseException], None]) -> Iterator[None]:
    """Calls `notice` where the block raises an error for being on the wrong thread, before any `except` has seen it.

    What `notice` raises takes that error's place.
    """
    _listen()
    token = _notice.set(notice)
    try:
        yield
    finally:
        _notice.reset(token)


@functools.cache
def _listen() -> None:
    """At the two places where Python makes that error. Outside a user's call both go on as they did.

    Tracing would change neither, but makes Python code several times slower, and gives way to a debugger.
    """
    in_c: Any = importlib.import_module("_signal")  # which `signal.signal` calls, however it was imported
    set_handler = in_c.signal

    @functools.wraps(set_handler)
    def setting_handler(*arguments: Any) -> Any:
        try:
            return set_handler(*arguments)
        except ValueError as error:
            _see(error)
            raise

    def making_error(error: Exception, *arguments: Any) -> None:
        Exception.__init__(error, *arguments)
        _see(error)

    in_c.signal = setting_handler
    with suppress(ImportError):  # a Python built without SQLite
        importlib.import_module("sqlite3").ProgrammingError.__init__ = making_error


def _see(error: BaseException) -> None:
    if (notice := _notice.get()) and needs_calling_thread(error):
        notice(error)


@contextmanager
def interruptible(interrupt: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Gives a function by which another thread makes this one call `interrupt`. Only the main thread can be made to.

    The signal is one that scripts leave alone, and that does nothing if it comes too late.
    """
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_kill"):
        yield lambda: None
        return
    before = signal.signal(signal.SIGURG, lambda *_: interrupt())
    try:
        yield functools.partial(signal.pthread_kill, threading.get_ident(), signal.SIGURG)
    finally:
        signal.signal(signal.SIGURG, before or signal.SIG_DFL)
