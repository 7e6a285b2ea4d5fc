"""`torch.cuda`, as one H100 would answer it. The memory figures are those of the tensors that are alive."""

import contextlib
import time
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from tests.pretend import graphs, memory, stream

CARD = SimpleNamespace(
    name="Pretend H100",
    major=9,
    minor=0,
    total_memory=80 * 2**30,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
    L2_cache_size=50 * 2**20,
    warp_size=32,
    clock_rate=1_980_000,  # kHz
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    is_integrated=0,
)


class Event:
    """It times the host, which does the device's work."""

    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False) -> None:
        self._is_timed = enable_timing
        self._seconds = None

    def record(self, stream=None) -> None:
        self._seconds = time.perf_counter()

    def wait(self, stream=None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        stream.host_read("Event.synchronize")

    def elapsed_time(self, end_event: "Event") -> float:
        if not all(event._is_timed and event._seconds is not None for event in (self, end_event)):
            raise RuntimeError("Both events must be created with enable_timing=True, and recorded.")
        return 1000 * (end_event._seconds - self._seconds)


class Stream(contextlib.nullcontext):
    cuda_stream = 0
    device = torch.device("cuda", 0)

    def __init__(self, device=None, priority=0) -> None:
        super().__init__(self)

    def wait_stream(self, stream) -> None:
        pass

    def wait_event(self, event) -> None:
        pass

    def record_event(self, event=None) -> Event:
        event = event or Event()
        event.record()
        return event

    def is_capturing(self) -> bool:
        return stream.capture is not None

    def synchronize(self) -> None:
        stream.host_read("Stream.synchronize")


@contextlib.contextmanager
def drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """Lends a device generator's state to the CPU's kernels, and leaves the host's own state as it was."""
    generator = generator or torch.cuda.default_generators[0]
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        if stream.capture is None:
            generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _set_sync_debug_mode(mode) -> None:
    stream.forbids_waits = mode in (2, "error")


def _deepcopy(tensor, memo, usual=torch.Tensor.__deepcopy__):
    """The usual way makes a bare storage, for which a CPU build of torch has no CUDA branch."""
    if not tensor.is_cuda or not tensor.is_leaf:
        return usual(tensor, memo)
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))


def install() -> None:
    if torch.cuda.is_available():
        raise SystemExit("This machine has a real CUDA device. Use that, or hide it with CUDA_VISIBLE_DEVICES=''.")
    memory.plug_in()
    only_stream = Stream()
    answers = {
        "_initialized": True,
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "_exchange_device": lambda index: 0,
        "_maybe_exchange_device": lambda index: 0,
        "get_device_properties": lambda device=None: CARD,
        "synchronize": lambda device=None: stream.host_read("synchronize"),
        "set_sync_debug_mode": _set_sync_debug_mode,
        "get_sync_debug_mode": lambda: 2 if stream.forbids_waits else 0,
        "Event": Event,
        "Stream": Stream,
        "stream": contextlib.nullcontext,
        "current_stream": lambda device=None: only_stream,
        "default_stream": lambda device=None: only_stream,
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capturing,
        "graph_pool_handle": lambda: (0, 0),
        "is_current_stream_capturing": only_stream.is_capturing,
        "empty_cache": lambda: None,
        "mem_get_info": lambda device=None: (CARD.total_memory - memory.allocated_bytes(), CARD.total_memory),
        "memory_allocated": lambda device=None: memory.allocated_bytes(),
        "memory_reserved": lambda device=None: memory.allocated_bytes(),
        "max_memory_allocated": lambda device=None: memory.peak_bytes(),
        "max_memory_reserved": lambda device=None: memory.peak_bytes(),
        "reset_peak_memory_stats": lambda device=None: memory.reset_peak(),
    }
    vars(torch.cuda).update(answers)
    vars(torch.cuda.random).update({name: answers[name] for name in ("current_device", "device_count")})
    torch.cuda.default_generators = (torch.Generator("cuda"),)
    torch.Tensor.__deepcopy__ = _deepcopy
