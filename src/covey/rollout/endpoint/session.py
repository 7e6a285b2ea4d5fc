"""One episode's calls, as they pass between the server's thread and Covey's loop."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from covey.rollout.endpoint.request import ChatRequest, Refusal, TooLong, wrong_key
from covey.rollout.endpoint.response import Answer


@dataclass(frozen=True, eq=False)
class Call:
    """A request that awaits its answer. Cancelling the future withdraws it."""

    request: ChatRequest
    digest: bytes  # of its body, by which a retry is known
    room: int  # the tokens that the episode had left when it came
    earlier: tuple[Answer, ...]  # all that the agent had been given by then
    future: Future[Answer] = field(default_factory=Future)

    def end(self, outcome: Answer | Refusal) -> None:
        with suppress(InvalidStateError):  # it has been withdrawn
            self.future.set_result(outcome) if isinstance(outcome, Answer) else self.future.set_exception(outcome)


class Silence:
    """How long an agent has worked by itself since its last answer. Any thread may tell it, or read it.

    The clock stands while the agent has a call under way, and before and after it runs.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holds = 1
        self._since = time.monotonic()
        self._seconds = 0.0
        self._longest = 0.0

    @property
    def longest(self) -> float:
        """Of the silences so far."""
        self._tell(0)
        return self._longest

    def hold(self) -> None:
        self._tell(+1)

    def release(self, is_broken: bool = False) -> None:
        self._tell(-1, is_broken)

    def _tell(self, change: int, is_broken: bool = False) -> None:
        with self._lock:
            now = time.monotonic()
            self._seconds += 0.0 if self._holds else now - self._since
            self._longest = max(self._longest, self._seconds)
            self._seconds *= not is_broken
            self._holds += change
            self._since = now


class Session:
    """Keeps an episode within its limits, and knows which answers have reached the agent. Only those count.

    The server's thread calls `begin` and `settle`, so neither waits for Covey's loop, which calls `close`.
    start: hands a call to that loop.
    most_bytes: in a request.
    """

    def __init__(
        self, start: Callable[[Call], object], max_tokens: int, max_calls: int | None, most_bytes: int
    ) -> None:
        self.most_bytes = most_bytes
        self.answers: list[Answer] = []  # in the order that they were sent
        self.silence = Silence()
        self._met_limit = False  # one on the whole episode
        self._chat_was_too_long = False  # and no call has been answered since
        self._start = start
        self._max_tokens = max_tokens
        self._max_calls = max_calls
        self._lock = threading.Lock()
        self._is_open = True
        self._under_way: set[Call] = set()
        self._sent: dict[bytes, Answer] = {}  # the last for each body
        self._abandoned: Counter[bytes] = Counter()

    @property
    def is_out_of_room(self) -> bool:
        """Whether the agent has been refused for lack of room, and has not got round that."""
        return self._met_limit or self._chat_was_too_long

    def answer_to_repeat(self, digest: bytes) -> Answer | None:
        """For a client's retry. If the attempt before it was answered after all, that answer got lost on its way."""
        if self._abandoned[digest]:
            self._abandoned[digest] -= 1
            return None
        return self._sent.get(digest)

    def begin(self, request: ChatRequest, digest: bytes) -> Call:
        """Each call must be settled."""
        with self._lock:
            if not self._is_open:
                raise wrong_key()
            call = Call(
                request, digest, self._max_tokens - sum(each.sampled for each in self.answers), (*self.answers,)
            )
            if limit := self._limit_met(call):
                self._met_limit = True
                call.end(Refusal(f"The episode has {limit}.", "episode_limit_exceeded"))
            else:
                self._start(call)
            self._under_way.add(call)
        self.silence.hold()
        return call

    def _limit_met(self, call: Call) -> str | None:
        if call.room <= 0:
            return f"sampled the {self._max_tokens} tokens that max_completion_length allows"
        if self._max_calls and len(self.answers) + len(self._under_way) >= self._max_calls:
            return f"made the {self._max_calls} calls that max_tool_calling_iterations allows"
        return None

    def settle(self, call: Call, outcome: Answer | Refusal | None) -> None:
        """outcome: what is about to be sent, or None if the client has gone."""
        with self._lock:
            self._under_way.discard(call)
            if self._is_open and isinstance(outcome, Answer):
                self.answers.append(outcome)
                self._sent[call.digest] = outcome
                self._chat_was_too_long = False
            elif self._is_open and isinstance(outcome, TooLong):
                self._chat_was_too_long = True
            elif self._is_open and outcome is None:
                self._abandoned[call.digest] += 1
                call.future.cancel()
        self.silence.release(is_broken=isinstance(outcome, Answer))

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            for call in self._under_way:
                call.end(wrong_key())
