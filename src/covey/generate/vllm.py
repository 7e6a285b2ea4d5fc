"""Sampling through a vLLM engine in this process. It gets the policy's weights before each rollout."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from covey.errors import UsageError
from covey.generate.protocol import LINGER, Job, Key, Request, RequestQueue
from covey.generate.vllm_pictures import Slots, check_widened, images_in
from covey.generate.vllm_sampling import Sampling, Written
from covey.generate.vllm_weights import Gather, check_model, merged_weights, served_model, ties_embeddings
from covey.models.backbone import unwrapped
from covey.models.network import Network
from covey.pictures import has_pictures
from covey.trace import Segment

if TYPE_CHECKING:
    from covey.parallel.teams import Team

Asked = tuple[dict[str, Any], dict[str, Any]]  # a prompt, and its sampling parameters


class VLLMGenerator:
    """Hands the requests that are waiting to a vLLM engine, as one batch. options: for `vllm.LLM`.

    team: the processes over which the engine is split. Each runs a scheduler of its own, and those must take the same
    steps. So they sample in rounds: all pool their requests, all submit the whole pool, and each takes its own results.
    slots: if the run sees pictures. The engine then gets the whole model and its processor, not the text part alone.
    """

    def __init__(
        self,
        network: Network,
        sampling: Sampling,
        options: dict[str, Any],
        team: "Team | None" = None,
        gather: Gather = Tensor.detach,
        slots: Slots | None = None,
    ) -> None:
        launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
        self.vllm = _library(launched)
        check_model(network.policy.model)
        self.team = team
        self.gather = gather
        self.slots = slots
        self.gives_raw_logprobs = sampling.needs_raw_logprobs
        self.sample_with(sampling)
        self.sleeps = options.get("enable_sleep_mode", False)
        self.asleep = False
        self.tokens_computed = 0
        self._queue = RequestQueue(self._step, LINGER)
        self._is_in_step = True  # with the team: no round has broken off
        self.served = model = (unwrapped if slots else served_model)(network.policy.model)
        as_served = {
            "architectures": [type(model).__name__],
            "tie_word_embeddings": ties_embeddings(network.policy.model),
        }
        config = type(model.config).from_dict(model.config.to_dict() | as_served)
        # For a model that it runs through transformers, vLLM patches the class that the trainer runs too.
        type(model.base_model).do_not_compile = True
        self.folder = tempfile.TemporaryDirectory()
        config.get_text_config().tie_word_embeddings = config.tie_word_embeddings
        config.save_pretrained(self.folder.name)
        defaults = {
            "load_format": "dummy",
            "dtype": network.autocast or unwrapped(network.policy.model).dtype,
            "skip_tokenizer_init": slots is None,
            "generation_config": "vllm",
            "logprobs_mode": "raw_logprobs" if self.gives_raw_logprobs else "processed_logprobs",
            "distributed_executor_backend": "external_launcher" if launched else "uni",
            "tensor_parallel_size": team.size if team else 1,
        }
        if slots:
            slots.processor.save_pretrained(self.folder.name)
            defaults["limit_mm_per_prompt"] = {"video": 0, "audio": 0}  # or it would set memory aside for those
        if hasattr(getattr(self.vllm, "EngineArgs", None), "enable_extensible_kv_cache"):  # from 0.34 on
            defaults["enable_extensible_kv_cache"] = False  # it would cap torch's allocator, for the trainer too
        self.engine = self.vllm.LLM(self.folder.name, **defaults | options)

    @property
    def description(self) -> str:
        return f"vLLM, each engine on {self.team.size} processes" if self.team and self.team.size > 1 else "vLLM"

    def sample_with(self, sampling: Sampling) -> None:
        """For the requests from now on."""
        if sampling.needs_raw_logprobs and not self.gives_raw_logprobs:
            raise UsageError(
                "This vLLM engine was started with no filter, so it would report the filtered log-probs. Set top_k, "
                "top_p, min_p or repetition_penalty before the trainer is made; they can then be changed."
            )
        self.sampling = sampling
        self.logprob_temperature = 1.0 if self.gives_raw_logprobs else sampling.temperature

    @contextmanager
    def serving(self, network: Network, rows: int) -> Iterator[None]:
        """Every process must call it, even with nothing to ask. The engine has its own limit on rows."""
        self.tokens_computed = 0
        try:
            self._together(self._wake)
            self._together(lambda: self.send_weights(network))
            with self._serving_the_team():
                yield
        finally:
            if self.sleeps and not self.asleep:
                self.engine.sleep(level=1)
                self.asleep = True

    def _together(self, work: Any) -> None:
        """If one process has failed by now, none goes on to wait for it in a gather or a round."""
        self.team.world.together(work) if self.team else work()

    def _wake(self) -> None:
        if self.asleep:
            torch.cuda.empty_cache()
            self.engine.wake_up()
            self.asleep = False

    @torch.no_grad()
    def send_weights(self, network: Network) -> None:
        weights = merged_weights(network.policy.model, self.served, self.gather)
        self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self.engine.reset_prefix_cache()
        if self.slots:
            self.engine.llm_engine.reset_encoder_cache()

    @contextmanager
    def _serving_the_team(self) -> Iterator[None]:
        """A process whose episodes have ended, or failed, runs its part of the engine until the others are done."""
        self._is_in_step = True
        try:
            yield
        finally:
            while self._is_in_step and self._round(None) is not None:
                pass

    async def generate(self, request: Request) -> Segment:
        return await self._queue.submit(request)

    def forget(self, key: Key) -> None:
        """The engine's prefix cache looks after itself."""

    def _step(self, jobs: list[Job]) -> bool:
        asked = [(self._prompt(job.request), self.sampling.parameters(job.request)) for job in jobs]
        for job, result in zip(jobs, self._round(asked) or (), strict=True):
            if has_pictures(context := job.request.context.path()):
                check_widened(context, result.prompt_token_ids, "Sample without use_vllm.")
            (output,) = result.outputs
            ids = list(output.token_ids)
            self.tokens_computed += len(result.prompt_token_ids) - (result.num_cached_tokens or 0) + len(ids) - 1
            Written(ids, [table[token].logprob for token, table in zip(ids, output.logprobs, strict=True)]).answer(job)
        return False

    def _prompt(self, request: Request) -> dict[str, Any]:
        context = request.context.path()
        if self.slots and has_pictures(context):
            return {"prompt_token_ids": self.slots.narrowed(context), "multi_modal_data": {"image": images_in(context)}}
        return {"prompt_token_ids": list(context)}

    @torch.no_grad()
    def _round(self, mine: list[Asked] | None) -> list[Any] | None:
        """mine: None once this process is done. Returns its results, or None once the whole team is done."""
        self._is_in_step = False
        shares = self.team.gather(mine) if self.team else [mine]
        if all(share is None for share in shares):
            return None
        pool = [asked for share in shares for asked in share or ()]
        prompts = [prompt for prompt, _ in pool]
        settings = [self.vllm.SamplingParams(**parameters, detokenize=False) for _, parameters in pool]
        results = self.engine.generate(prompts, settings, use_tqdm=False) if pool else []
        self._is_in_step = True
        first = sum(len(share or ()) for share in shares[: self.team.rank if self.team else 0])
        return results[first : first + len(mine or ())]


def _library(launched: bool) -> Any:
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # weights are handed over by reference
    if not launched:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    try:
        import vllm
    except ImportError as error:
        raise UsageError("use_vllm needs vLLM: install Covey's `vllm` extra.") from error
    return vllm
