"""Signals that end a process, turned into a stop at a point where the run can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from covey.console import log
from covey.parallel.world import World

_ALWAYS = (signal.SIGINT, signal.SIGTERM)
# A closed terminal sends the first, and schedulers warn with the others. They are taken only where they would kill.
_IF_FATAL = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)]

_replaced: list[dict[int, Any]] = []  # the handlers from before each run that is open, the outermost first
_forking = threading.local()


class Stop(KeyboardInterrupt):
    """An interrupt, so that neither a reward's `except Exception` nor the event loop swallows it."""


class Signals:
    """Notes a signal, and raises Stop where that is safe. Several processes stop only at points that all pass."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.alone = world.size == 1
        self.received = 0  # the signal's number
        self.insisted = False  # on not waiting for a checkpoint
        self._is_installed = False
        self._at_once = False

    def _handle(self, number: int, frame: Any) -> None:
        if self.received == number == signal.SIGINT and self.alone:
            self.insisted = True
            raise KeyboardInterrupt
        is_first = not self.received
        self.received = number
        if is_first:
            log.warning("Stopping, once the work is saved." + " Ctrl-C again stops at once." * self.alone)
        if self._at_once:
            raise Stop

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A signal that comes in the block has its usual effect at the end of it."""
        if self._is_installed:
            yield
            return
        numbers = [*_ALWAYS, *(number for number in _IF_FATAL if signal.getsignal(number) == signal.SIG_DFL)]
        is_main_thread = threading.current_thread() is threading.main_thread()
        self.received = 0
        self.insisted = False
        before = {number: signal.signal(number, self._handle) for number in numbers if is_main_thread}
        _replaced.append(before)
        self._is_installed = True
        try:
            yield
        except Stop:
            if not self.received:
                raise
        finally:
            self._is_installed = False
            _replaced[:] = [handlers for handlers in _replaced if handlers is not before]
            _restore(before)
            number, self.received = self.received, 0
        if number:
            _end_by(number)

    def stop_if_received(self) -> None:
        """Every process must call it."""
        if self._is_installed and (number := self.world.max(self.received)):
            self.received = number
            raise Stop

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Round work that can be thrown away and done again. Every process must enter it."""
        before = self._at_once
        try:
            self._at_once = self.alone
            self.stop_if_received()
            yield
            if self.alone:
                self.stop_if_received()  # a user's bare `except` may have swallowed it
        finally:
            self._at_once = before


def _restore(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _end_by(number: int) -> NoReturn:
    if callable(users_handler := signal.getsignal(number)):
        users_handler(number, None)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _before_fork() -> None:
    """Python forgets a signal that reaches a child before its handlers are put back, so it is held until then."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [number for each in _replaced for number in each])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    while _replaced:
        _restore(_replaced.pop())
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
