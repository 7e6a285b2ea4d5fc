"""Ctrl-C and SIGTERM, turned into a stop at a point where the run can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from covey.console import log


class Stop(KeyboardInterrupt):
    """An interrupt, so that neither a reward's `except Exception` nor the event loop swallows it."""


class Signals:
    """Notes a signal, for the hooks to act on.

    alone: there is one process. With several, all stop together at the end of a step.
    """

    def __init__(self, alone: bool) -> None:
        self.alone = alone
        self.received = 0  # the signal's number
        self._at_once = False

    def _handle(self, number: int, frame: Any) -> None:
        if self.received == number == signal.SIGINT and self.alone:
            raise KeyboardInterrupt
        if not self.received:
            log.warning("Stopping, with a checkpoint." + " Ctrl-C again stops without one." * self.alone)
        self.received = number
        if self._at_once:
            raise Stop

    @contextmanager
    def installed(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For work that can be thrown away and done again."""
        self._at_once = self.alone
        try:
            yield
        finally:
            self._at_once = False

    def exception(self) -> BaseException:
        return KeyboardInterrupt() if self.received == signal.SIGINT else SystemExit(128 + self.received)
