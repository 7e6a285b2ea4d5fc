"""What every generator is asked, and the queue through which it takes requests."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from covey.concurrency import mark_retrieved
from covey.generate.text import StopStrings
from covey.models.network import Network
from covey.trace import Segment

Key = tuple[int, ...]  # names an episode: the seed, the stream, the rollout, the prompt's place in it, the sibling
LINGER = 0.02  # seconds: long enough for quick tools to answer, so that their episodes share the next batch
_HOPS = 6  # turns of the loop between two steps, so that a caller does not lose a step to each `await` on its way


@dataclass(frozen=True)
class Request:
    """One turn to write. It ends with a stop token or a stop string, or at `max_tokens`."""

    context: Segment  # the last segment of what the policy sees
    max_tokens: int
    key: Key
    offset: int = 0  # the tokens that the episode already has
    stop_strings: StopStrings | None = None

    def uniforms(self) -> np.ndarray:
        """One draw per token. They depend on nothing but the key and the position, so neither do the samples."""
        return np.random.default_rng(self.key).random(self.offset + self.max_tokens, dtype=np.float32)[self.offset :]

    def stop_in(self, ids: Sequence[int], first: int = 0) -> int | None:
        """The turn's length, if one of its tokens from `first` on completes a stop string."""
        if self.stop_strings is None:
            return None
        ends = range(first + 1, len(ids) + 1)
        return next((end for end in ends if self.stop_strings.reached(ids, end)), None)


class Writer(Protocol):
    """What an episode asks for its turns."""

    async def generate(self, request: Request) -> Segment:
        """Cancelling the call withdraws the request."""

    def forget(self, key: Key) -> None:
        """That episode will ask for nothing more, so nothing need be kept for its next turn."""


class Generator(Writer, Protocol):
    """Samples from the policy for any caller on the event loop, and batches whatever is waiting."""

    logprob_temperature: float  # at which it reports log-probs
    tokens_computed: int  # since it began to serve

    def serving(self, network: Network, rows: int) -> AbstractContextManager[None]:
        """Takes requests for the length of the block, `rows` at a time, with the network's present weights.

        What it holds for them is freed at the end.
        """


@dataclass(frozen=True, eq=False)
class Job:
    """A request, and the caller who awaits it."""

    request: Request
    future: asyncio.Future[Segment]

    @property
    def withdrawn(self) -> bool:
        return self.future.done()

    def answer(self, ids: Sequence[int], logprobs: Sequence[float], entropy: Sequence[float] | None = None) -> None:
        segment = Segment(
            tuple(ids),
            parent=self.request.context,
            by_policy=True,
            logprobs=tuple(logprobs),
            entropy=None if entropy is None else tuple(entropy),
        )
        if not self.withdrawn:
            self.future.set_result(segment)


class RequestQueue:
    """Runs a generator's steps on the event loop while there is work, and lets callers in between them.

    step: takes the jobs that have arrived, does some work, and returns whether any is left.
    linger: seconds to wait for more callers before a step, for a generator whose steps are long.
    """

    def __init__(self, step: Callable[[list[Job]], bool], linger: float = 0.0) -> None:
        self._step = step
        self._linger = linger
        self._arrived: list[Job] = []
        self._unanswered: set[Job] = set()
        self._server: asyncio.Task[None] | None = None

    async def submit(self, request: Request) -> Segment:
        job = Job(request, asyncio.get_running_loop().create_future())
        self._arrived.append(job)
        self._unanswered.add(job)
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
            self._server.add_done_callback(mark_retrieved)
        try:
            return await job.future
        finally:
            self._unanswered.discard(job)
            if not self._unanswered and self._server is not None:
                self._server.cancel()
                self._server = None

    async def _serve(self) -> None:
        busy = True
        try:
            while busy:
                await asyncio.sleep(self._linger)
                for _ in range(_HOPS):
                    await asyncio.sleep(0)
                arrived = self._arrived
                self._arrived = []
                busy = self._step([job for job in arrived if not job.withdrawn])
        except (asyncio.CancelledError, KeyboardInterrupt, SystemExit):  # the last two stop the loop itself
            raise
        except BaseException as error:
            for job in self._unanswered:
                if not job.withdrawn:
                    job.future.set_exception(error)
