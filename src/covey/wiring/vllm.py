"""The generator of a run that samples with vLLM, and which of vLLM's options have a job in it."""

from pathlib import Path
from typing import Any

from covey.config.common import TrainerConfig
from covey.console import log
from covey.errors import UsageError
from covey.generate.draws import Filters
from covey.generate.protocol import Generator
from covey.generate.vllm import VLLMGenerator
from covey.generate.vllm_client import Client
from covey.generate.vllm_pictures import Slots
from covey.generate.vllm_sampling import Sampling
from covey.generate.vllm_server import ServerGenerator
from covey.parallel.engine import Engine
from covey.parallel.shards import full
from covey.parallel.teams import Team
from covey.wiring.prompts import Datasets

_OF_THE_ADDRESS = ("vllm_server_host", "vllm_server_port")
OF_THE_SERVER = ("vllm_server_base_url", *_OF_THE_ADDRESS, "vllm_server_timeout", "vllm_group_port")
OF_THE_ENGINE = (
    *("vllm_tensor_parallel_size", "vllm_gpu_memory_utilization", "vllm_enable_sleep_mode"),
    *("vllm_model_impl", "vllm_engine_kwargs"),
)


def vllm_generator(
    args: TrainerConfig,
    engine: Engine,
    datasets: Datasets,
    filters: Filters,
    stop_ids: list[int],
    has_turns: bool,
    running: Generator | None,
) -> Generator:
    """running: the generator so far, when a run's options have changed. vLLM is started or joined only once."""
    longest = datasets.longest_row(args.max_completion_length)
    slots = Slots(datasets.processor) if datasets.processor else None
    sampling = Sampling(filters, stop_ids, args.temperature, banned=slots.token if slots and has_turns else None)
    if args.vllm_mode == "server":
        server = running if isinstance(running, ServerGenerator) else _join_server(args, engine, slots)
        longest = min(filter(None, (longest, args.vllm_max_model_length)), default=None)
        server.sample_with(sampling, longest)
        if datasets.has_pictures:
            server.check_takes_pictures()
        return server
    if isinstance(running, VLLMGenerator):
        running.sample_with(sampling)
        return running
    team = Team(engine.world, args.vllm_tensor_parallel_size, args.ddp_timeout)
    return VLLMGenerator(engine.network, sampling, _vllm_options(args, longest), team, full, slots)


def _join_server(args: TrainerConfig, engine: Engine, slots: Slots | None) -> ServerGenerator:
    world = engine.world
    joined = []

    def join() -> None:
        client = Client(_server_url(args), args.vllm_server_timeout)
        folder = Path(args.output_dir)
        joined.append(ServerGenerator(client, engine.network, world, full, args.vllm_group_port, folder, slots))

    world.together(join)  # it may be out of reach from one machine only
    return joined[0]


def _server_url(args: TrainerConfig) -> str:
    host = args.vllm_server_host
    if host == "0.0.0.0":  # where a server listens, which is no address to call
        host = "127.0.0.1"
    elif ":" in host and not host.startswith("["):
        host = f"[{host}]"
    return args.vllm_server_base_url or f"http://{host}:{args.vllm_server_port}"


def _vllm_options(args: TrainerConfig, longest: int | None) -> dict[str, Any]:
    options = {
        "gpu_memory_utilization": args.vllm_gpu_memory_utilization,
        "max_model_len": args.vllm_max_model_length or longest,
        "enable_sleep_mode": args.vllm_enable_sleep_mode,
        "model_impl": args.vllm_model_impl,
        "trust_remote_code": args.trust_remote_code,
    }
    if args.local_rollout_forward_batch_size:
        options["max_num_seqs"] = args.local_rollout_forward_batch_size * args.vllm_tensor_parallel_size
    return options | dict(args.vllm_engine_kwargs or {})  # type: ignore[arg-type]


def samples_coarsely(args: TrainerConfig, generator: Generator) -> bool:
    """Whether vLLM has been told to compute in less than fp32, whatever the trainer does."""
    if isinstance(generator, ServerGenerator):
        return generator.settings.dtype.itemsize < 4
    dtype = _vllm_options(args, None).get("dtype", "float32")
    return str(dtype).removeprefix("torch.") not in ("float32", "float")


def check_tensor_parallel_size(args: TrainerConfig, processes: int) -> None:
    size = args.vllm_tensor_parallel_size
    if args.use_vllm and args.vllm_mode == "colocate" and processes % size:
        raise UsageError(
            f"vllm_tensor_parallel_size is {size}, which does not divide the number of processes, {processes}. Each "
            "engine is split over that many training processes, so launch a multiple of it."
        )


def tell_of_unused_options(args: TrainerConfig) -> None:
    def tell(names: tuple[str, ...], why: str) -> None:
        fields = TrainerConfig.__dataclass_fields__
        if given := [name for name in names if getattr(args, name) != fields[name].default]:
            log.warning(f"{', '.join(given)} {'is' if len(given) == 1 else 'are'} not used, as {why}.")

    if not args.use_vllm:
        tell(("vllm_mode", "vllm_max_model_length", *OF_THE_SERVER, *OF_THE_ENGINE), "use_vllm is off")
    elif args.vllm_mode == "colocate":
        tell(OF_THE_SERVER, "vLLM runs inside the trainer. To sample from a server, set vllm_mode='server'")
    else:
        tell(OF_THE_ENGINE, "a server has settings of its own. Pass them to `vllm serve`")
        tell(_OF_THE_ADDRESS if args.vllm_server_base_url else (), "vllm_server_base_url is set")
