"""The processes of a run. With one process, each call here is a plain local one."""

import atexit
import functools
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from covey.concurrency import in_thread
from covey.console import printable
from covey.errors import RewardError, TrainingError, UsageError
from covey.models.overrides import overridden

Item = TypeVar("Item")
Result = TypeVar("Result")

_GRACE_SECONDS = 30  # for the others to reach a point where all can stop in order
_MEETING_SECONDS = 5  # for the others to fail too, as they do when the cause is in code that all of them run
_unaided_calls: Counter[str] = Counter()


def deal(costs: Sequence[float], hands: int) -> list[list[int]]:
    """Indices per hand, the dearest first and each to the hand that holds least."""
    loads = [0.0] * hands
    dealt: list[list[int]] = [[] for _ in range(hands)]
    for i in sorted(range(len(costs)), key=lambda i: -costs[i]):
        hand = loads.index(min(loads))
        loads[hand] += costs[i]
        dealt[hand].append(i)
    return [sorted(hand) for hand in dealt]


def _device(use_cpu: bool) -> torch.device:
    if not use_cpu and torch.cuda.is_available():
        torch.cuda.set_device(index := int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        return torch.device("cuda", index)
    return torch.device("mps" if not use_cpu and torch.backends.mps.is_available() else "cpu")


class World:
    """This process's device and rank, and every exchange with the others. All must make the same calls, in order."""

    def __init__(self, use_cpu: bool = False, backend: str | None = None, timeout: float = 1800) -> None:
        launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
        self.device = _device(use_cpu or (launched and not torch.cuda.is_available()))
        if launched and not dist.is_initialized():
            backend = backend or ("nccl" if self.device.type == "cuda" else "gloo")
            dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
            atexit.register(_leave)
        # An engine may start a process group of one, which does not count.
        self.rank = dist.get_rank() if launched else 0
        self.size = dist.get_world_size() if launched else 1
        self._agreed: BaseException | None = None  # the error that every process is raising

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @functools.cached_property
    def mesh(self) -> Any:
        return dist.init_device_mesh(self.device.type, (self.size,))

    def gather(self, value: Item) -> list[Item]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def max(self, value: int) -> int:
        if self.size == 1:
            return value
        tensor = torch.tensor([int(value)], device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def start_sum_(self, tensor: torch.Tensor) -> Any:
        """Among several processes. The tensor holds the sum once the result's `wait` has returned."""
        return dist.all_reduce(tensor, async_op=True)

    def broadcast_(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            first = tensor.detach().to(self.device, copy=True).contiguous()
            dist.broadcast(first, 0)
            if not first.equal(tensor.detach().to(self.device)):  # a write would copy a weight that is only mapped
                tensor.detach().copy_(first)

    def mine(self, costs: Sequence[float]) -> list[int]:
        return deal(costs, self.size)[self.rank]

    def together(self, work: Callable[[], Result]) -> list[Result]:
        """Each process's result. If one raises, all do."""
        if self.size == 1:
            return [work()]
        result = failure = None
        try:
            result = work()
        except BaseException as error:
            if error is self._agreed:
                raise
            failure = error
            self._announce(error)
        kind = next((kind for kind in (RewardError, UsageError) if isinstance(failure, kind)), TrainingError)
        outcomes = self.gather((result, None if failure is None else (kind, self._describe(failure))))
        if causes := [cause for _, cause in outcomes if cause]:
            self._agreed = causes[0][0](causes[0][1]) if failure is None else failure
            raise self._agreed
        return [result for result, _ in outcomes]  # type: ignore[misc]

    def on_main(self, work: Callable[[], Result]) -> Result:
        return self.together(lambda: work() if self.is_main else None)[0]  # type: ignore[return-value]

    def on_main_unaided(self, name: str, work: Callable[[], Result]) -> Result | None:
        """For what a script may call on the main process alone. Any other that calls, by that name, waits for it."""
        if self.size == 1:
            return work()
        _unaided_calls[name] += 1
        key = f"covey/done/{name}/{_unaided_calls[name]}"
        if not self.is_main:
            _store().wait([key])
            return None
        try:
            with self.alone():
                return work()
        finally:
            _store().set(key, "yes")

    def map(self, work: Callable[[list[int]], list[Result]], costs: Sequence[float]) -> list[Result]:
        """Deals the items out, runs `work` on this process's indices, and gives every process all results in order."""
        hands = deal(costs, self.size)
        results: dict[int, Result] = {}
        for hand, part in zip(hands, self.together(lambda: work(hands[self.rank])), strict=True):
            results |= dict(zip(hand, part, strict=True))
        return [results[i] for i in range(len(costs))]

    @contextmanager
    def lockstep(self, sharded: nn.Module, idle: Callable[[], Any]) -> Iterator[None]:
        """A sharded forward pass needs every process, so one that is done runs `idle` until all are."""
        try:
            with sharded.register_forward_pre_hook(lambda *_: self.max(True) and None, prepend=True):
                yield
        finally:
            while self.max(False):
                idle()

    def leave(self) -> None:
        """Waits for the others. Nothing can be exchanged after it."""
        if self.size > 1 and dist.is_initialized():
            self.max(0)
            dist.destroy_process_group()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """In the block, this process acts as if there were no other."""
        with overridden("size", [(self, 1)]), overridden("rank", [(self, 0)]):
            yield

    @contextmanager
    def after_failure(self, error: BaseException, reaches_all: bool) -> Iterator[Literal["all", "alone", "none"]]:
        """Who can act on an error: all processes together, this one alone, or none but another, which is waited for.

        A process that has not failed is stuck in its next exchange, so the others cannot count on it.
        """
        if self.size == 1 or reaches_all or error is self._agreed:
            self._agreed = error
            yield "all"
            return
        store = _store()
        store.add("covey/failed", 1)
        deadline = time.monotonic() + _MEETING_SECONDS
        while (missing := self.size - store.add("covey/failed", 0)) and time.monotonic() < deadline:
            time.sleep(0.05)
        actor = store.compare_set("covey/actor", "", str(self.rank) if missing else "all").decode()
        if actor == "all":
            self._agreed = error
            yield "all"
        elif actor == str(self.rank):
            try:
                yield "alone"
            finally:
                store.set("covey/acted", "yes")
        else:
            store.wait(["covey/acted"])  # a launcher ends all processes once one has gone
            yield "none"

    def _describe(self, error: BaseException) -> str:
        return f"Process {self.rank} failed: {type(error).__name__}: {error}"

    def _announce(self, error: BaseException) -> None:
        _store().set("covey/failure", self._describe(error))

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Ends this process, with the cause, if another fails while this one is busy or stuck in a collective."""
        if self.size == 1:
            yield
            return
        over = threading.Event()
        store = _store().clone()

        def cause() -> str | None:
            try:
                return store.get("covey/failure").decode() if store.check(["covey/failure"]) else None
            except RuntimeError:
                return "The process that coordinates the run has ended."

        def watch() -> None:
            while not over.wait(1):
                if found := cause():
                    print(f"covey, process {self.rank}: stopping. {printable(found)}", file=sys.stderr, flush=True)
                    if not over.wait(_GRACE_SECONDS) and self._agreed is None:  # once agreed, all are saving
                        os._exit(1)
                    return

        for key in ("failure", "failed", "actor", "acted") if self.is_main else ():
            store.delete_key(f"covey/{key}")
        self._agreed = None
        self.max(0)
        in_thread(watch)
        try:
            yield
        except BaseException as error:
            if self._agreed is None and not cause():
                self._announce(error)
                time.sleep(3)  # the others read the cause before the launcher takes the store down
            raise
        finally:
            over.set()


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _leave() -> None:
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
