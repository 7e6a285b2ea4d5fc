"""Where episodes ask for their turns. They may outlast the weights, and the generator, that they began with."""

import asyncio
import time
from collections.abc import Callable, Collection, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from covey.concurrency import Tasks, wait_for_all
from covey.generate.protocol import LINGER, Generator, Key, Request
from covey.trace import Lease, Segment

_WITNESSES = 8
_MOMENT = 0.3  # seconds


class _Waiters:
    """Unlike asyncio's condition it belongs to no loop, and is woken from outside one."""

    def __init__(self) -> None:
        self._futures: list[asyncio.Future[None]] = []

    async def until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            self._futures.append(future := asyncio.get_running_loop().create_future())
            await future

    def wake(self) -> None:
        futures, self._futures = self._futures, []
        for future in futures:
            if not future.done():
                future.set_result(None)


class Desk:
    """Holds a process's episodes under way, and their environments. The sampler opens it between updates.

    A request that comes while it is closed waits for the next weights, so one turn is written by one policy.
    """

    def __init__(self) -> None:
        self.tasks = Tasks()
        self.playing: set[Key] = set()  # the episodes
        self.tokens_computed = 0  # by all its generators
        self.seconds_waited = 0.0  # while it was open, with no turn to write
        self.clearings = 0
        self.witnesses: list[Segment] = []  # the first few turns since it last opened
        self._starting: set[Key] = set()  # episodes that have yet to ask for a turn
        self._generator: Generator | None = None
        self._is_open = False
        self._writing = 0  # requests that the generator has
        self._waits_since = 0.0
        self._last_change = 0.0
        self._changes = _Waiters()
        self._opening = _Waiters()  # apart, so that an arrival does not wake every request before it
        self._leases: dict[int, Lease] = {}
        self._closing: list[Future[None]] = []

    def enter(self, keys: Collection[Key]) -> None:
        self.playing.update(keys)
        self._starting.update(keys)

    def leave(self, key: Key) -> None:
        self.playing.discard(key)
        self._starting.discard(key)
        self.forget(key)
        self._tell()

    async def generate(self, request: Request) -> Segment:
        self._starting -= {request.key[:length] for length in range(len(request.key) + 1)}  # a call's key is longer
        self._tell()
        await self._opening.until(lambda: self._is_open)
        assert self._generator is not None
        self._count_writing(+1)
        try:
            segment = await self._generator.generate(request)
        finally:
            self._count_writing(-1)
            self._tell()
        self.witnesses += [segment][: _WITNESSES - len(self.witnesses)]
        return segment

    def _count_writing(self, change: int) -> None:
        now = time.monotonic()
        self.seconds_waited += 0.0 if self._writing else now - self._waits_since
        self._waits_since = now
        self._writing += change

    def forget(self, key: Key) -> None:
        if self._generator:
            self._generator.forget(key)

    def serve(self, generator: Generator, rows: int, until: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Lets the episodes play on a generator that is serving. If anything fails, all of them are cancelled."""

        async def serve() -> None:
            await until()
            # Others may be under way, and their environments should have work during the update. So new ones get a
            # moment to ask, all go on while they fill a fair batch, and the turns that have begun are finished.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changes.until(lambda: not self._starting), _MOMENT)
            while self.playing and not await self._is_quiet(below=max(1, rows // 4)):
                pass
            self._is_open = False
            await self._changes.until(lambda: not self._writing)

        self._generator = generator
        self._is_open = True
        self._waits_since = time.monotonic()
        self.witnesses = []
        self._opening.wake()
        self._tell()
        try:
            self.tasks.run(serve())
            self._count_writing(0)
            self.tokens_computed += generator.tokens_computed
        finally:
            self._generator = None
            self._is_open = False

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._writing else time.monotonic() - self._last_change

    async def _is_quiet(self, below: int) -> bool:
        """Waits until fewer turns than that are being written, and tells whether it is still so a moment later."""
        await self._changes.until(lambda: self._writing < below)
        await asyncio.sleep(LINGER)
        return self._writing < below

    def _tell(self) -> None:
        self._last_change = time.monotonic()
        self._changes.wake()

    # Environments

    def hold(self, lease: Lease) -> None:
        self._leases[id(lease)] = lease

    def end(self, leases: Iterable[Lease | None]) -> None:
        """Those that have not ended yet. It does not wait."""
        self._closing = [closing for closing in self._closing if not closing.done()]
        for lease in leases:
            if held := self._leases.pop(id(lease), None):
                self._closing.append(held.end())

    def wait_for_closing(self) -> None:
        wait_for_all(self._closing)

    def clear(self) -> None:
        """Ends every episode and every lease."""
        self.tasks.cancel()
        self.playing.clear()
        self._starting.clear()
        self.clearings += 1
        self.end(list(self._leases.values()))
