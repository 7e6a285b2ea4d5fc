"""The ways by which weights reach a vLLM server: NCCL, or a folder that both sides see. One process sends."""

import os
import shutil
import socket
import uuid
import zlib
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from safetensors.torch import save_file

from covey.concurrency import in_thread
from covey.console import log
from covey.errors import TrainingError, UsageError
from covey.generate.vllm_client import Client, ServerError
from covey.generate.vllm_settings import ServerSettings
from covey.generate.vllm_weights import Block

_NCCL_FLAG = """--weight-transfer-config '{"backend": "nccl"}'"""


class Transfer(Protocol):
    """One update is `begin`, `send` for each block, and `finish`; or `abandon`, at any point."""

    name: str

    def begin(self) -> None: ...

    def send(self, block: Block) -> None: ...

    def finish(self) -> None: ...

    def abandon(self) -> None: ...


def choose_transfer(
    client: Client, settings: ServerSettings, device: torch.device, port: int, folder: Path
) -> Transfer:
    """NCCL wherever it can work."""
    obstacle = _obstacle_to_nccl(settings, device)
    if obstacle is None:
        return ByNCCL(client, device, port)
    if settings.load_format == "dummy":
        raise UsageError(f"The vLLM server cannot read weights under --load-format dummy, and {obstacle}.")
    tell = log.warning if device.type == "cuda" else log.info
    tell(f"Weights go to the vLLM server through {folder}, and not by NCCL on vllm_group_port, as {obstacle}.")
    return ByFolder(client, folder)


def _obstacle_to_nccl(settings: ServerSettings, device: torch.device) -> str | None:
    if device.type != "cuda":
        return "the trainer is not on a GPU"
    if settings.transfer_backend != "nccl":
        return f"the server was started without {_NCCL_FLAG}"
    try:
        import vllm
    except ImportError:
        return f"the trainer lacks vLLM {settings.version}"
    if vllm.__version__.split("+")[0] != settings.version.split("+")[0]:  # how tensors are packed differs
        return f"the server has vLLM {settings.version} and the trainer {vllm.__version__}"
    return None


class ByFolder:
    """Writes safetensors, has the server load them, and deletes them."""

    name = "a folder"

    def __init__(self, client: Client, parent: Path) -> None:
        self.client = client
        self.parent = parent.absolute()
        self.prefix = f".vllm-weights-{zlib.crc32(client.url.encode()):08x}-"  # runs may share the parent

    def begin(self) -> None:
        self.abandon()  # what a killed run has left
        # A new name each time, as a network file system may remember what an old one held.
        self.folder = self.parent / f"{self.prefix}{uuid.uuid4().hex}"
        self.folder.mkdir(parents=True)
        self.files = 0

    def send(self, block: Block) -> None:
        copies = {name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in block.items()}
        save_file(copies, self.folder / f"model-{self.files:05d}.safetensors")
        self.files += 1

    def finish(self) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(self.folder)}}
        try:
            self.client.post("/collective_rpc", call)
        except ServerError as error:
            raise TrainingError(
                f"{error} It must run the model that is trained, and see {self.parent} under that path. With no "
                f"shared folder, start it with {_NCCL_FLAG}."
            ) from error
        self.abandon()

    def abandon(self) -> None:
        for folder in self.parent.glob(f"{self.prefix}*"):
            shutil.rmtree(folder, ignore_errors=True)


class ByNCCL:
    """Broadcasts to the server's workers through vLLM's transfer engine, as rank 0 of a group with them."""

    name = "NCCL"
    _last_to_join: ClassVar[dict[str, int]] = {}  # by URL. A server has one group, and a program may have two trainers

    def __init__(self, client: Client, device: torch.device, port: int) -> None:
        self.client = client
        self.device = device
        self.port = port
        self.group: Any = None

    def begin(self) -> None:
        if self.group is None or self._last_to_join.get(self.client.url) != id(self):
            self.abandon()
            self._join()
        try:
            self.client.post("/start_weight_update")
        except ServerError as error:
            if error.status is None:
                raise
            with suppress(ServerError):  # a trainer that died has left its update open
                self.client.post("/finish_weight_update", {})
            self.client.post("/start_weight_update")

    def _join(self) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        meeting = {
            "master_address": os.environ.get("VLLM_HOST_IP") or _address_towards(self.client.host),
            "master_port": self.port,
            "rank_offset": 1,
            "world_size": self.client.get("/get_world_size")["world_size"] + 1,
            "packed": True,
        }
        advice = (
            f"The server's workers must reach {meeting['master_address']}:{self.port} (VLLM_HOST_IP and "
            "vllm_group_port), that port must be free, and they must be on other GPUs than the trainer."
        )
        self.group = self._meet(
            "/init_weight_transfer_engine", {"init_info": meeting}, lambda: trainer_init(meeting), advice
        )
        self.group.group.store = None  # only the meeting needs it, and this closes its port
        self._last_to_join[self.client.url] = id(self)

    def send(self, block: Block) -> None:
        from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_producer

        widest_first = sorted(block, key=lambda name: -block[name].itemsize)  # so each is aligned in the packed bytes
        tensors = {name: block[name].to(self.device).contiguous() for name in widest_first}
        announced = {
            "names": list(tensors),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }
        torch.cuda.synchronize(self.device)  # vLLM packs on streams of its own

        def broadcast() -> None:
            packed_nccl_broadcast_producer(iter(tensors.items()), self.group, 0, lambda pair: pair[1])
            torch.cuda.synchronize(self.device)

        advice = "It must run the model that is trained, and have a few GB free: see its log."
        self._meet("/update_weights", {"update_info": announced}, broadcast, advice)

    def finish(self) -> None:
        self.client.post("/finish_weight_update", {})

    def abandon(self) -> None:
        """A broadcast that nobody receives would hold the GPU for good."""
        group, self.group = self.group, None
        if group is not None:
            group.destroy()

    def _meet(self, route: str, body: dict[str, Any], our_part: Callable[[], Any], advice: str) -> Any:
        """The server does its part while the request is open. NCCL cannot time out, so it is left to a thread."""

        def on_the_device() -> Any:
            torch.cuda.set_device(self.device)  # each thread has its own
            return our_part()

        ours = in_thread(on_the_device)
        theirs = in_thread(lambda: self.client.post(route, body))
        done, waiting = wait([ours, theirs], self.client.timeout, FIRST_EXCEPTION)
        error = next(filter(None, (future.exception() for future in done)), None)
        if error or waiting:
            cause = error or f"{route} took longer than vllm_server_timeout, {self.client.timeout:g} s."
            raise TrainingError(f"Sending weights by NCCL failed. {cause} {advice}") from error
        return ours.result()


def _address_towards(host: str) -> str:
    """This machine's, as that host sees it. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))
        except OSError as error:
            raise UsageError(
                f"There is no IPv4 route to {host}. Set VLLM_HOST_IP to this machine's address."
            ) from error
        return probe.getsockname()[0]
