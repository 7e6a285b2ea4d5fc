"""The generator of a run that samples with vLLM."""

from typing import Any

from covey.config.common import TrainerConfig
from covey.generate.draws import Filters
from covey.generate.protocol import Generator
from covey.generate.vllm import VLLMGenerator
from covey.parallel.engine import Engine


def vllm_generator(
    args: TrainerConfig,
    engine: Engine,
    filters: Filters,
    stop_ids: list[int],
    longest: int | None,
    running: Generator | None,
) -> Generator:
    """running: the generator so far, when a run's options have changed. A vLLM engine is started only once."""
    if isinstance(running, VLLMGenerator):
        running.sample_with(filters, stop_ids, args.temperature)
        return running
    return VLLMGenerator(engine.network, filters, stop_ids, _vllm_options(args, longest))


def _vllm_options(args: TrainerConfig, longest: int | None) -> dict[str, Any]:
    options = {
        "gpu_memory_utilization": args.vllm_gpu_memory_utilization,
        "max_model_len": args.vllm_max_model_length or longest,
        "enable_sleep_mode": args.vllm_enable_sleep_mode,
        "model_impl": args.vllm_model_impl,
        "trust_remote_code": args.trust_remote_code,
    }
    if args.local_rollout_forward_batch_size:
        options["max_num_seqs"] = args.local_rollout_forward_batch_size
    return options | dict(args.vllm_engine_kwargs or {})  # type: ignore[arg-type]
