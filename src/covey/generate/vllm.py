"""Sampling through a vLLM engine in this process. It gets the policy's weights before each rollout."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from covey.errors import UsageError
from covey.generate.draws import Filters
from covey.generate.protocol import LINGER, Job, Key, Request, RequestQueue
from covey.models.classes import skeleton
from covey.models.network import Network, unwrapped
from covey.models.towers import text_only_name
from covey.trace import Segment


def served_model(model: Any) -> Any:
    """What vLLM is told that it runs. Of a wrapped model that is the language model, which needs no processor."""
    base = unwrapped(model)
    text_config = base.config.get_text_config()
    if text_config is base.config:
        return base
    if type(text_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(
            f"use_vllm gives vLLM the language model alone, but that of {type(base).__name__} has no class of its "
            "own. Sample without use_vllm."
        )
    served = skeleton(AutoModelForCausalLM, text_config)
    served.config.tie_word_embeddings = base.get_output_embeddings().weight is base.get_input_embeddings().weight
    return served


def merged_weights(model: Any, served: Any) -> Iterator[tuple[str, Tensor]]:
    """The weights under their names in a checkpoint of `served`. LoRA is added in new tensors, not to the base."""
    from transformers.core_model_loading import revert_weight_conversion

    base = unwrapped(model)
    adapted = {name: module for name, module in base.named_modules() if hasattr(module, "base_layer")}
    plain = {}
    for name, weight in base.named_parameters():
        if "lora_" not in name and ".original_module." not in name:
            parts = name.replace(".base_layer", "").split(".")
            if "modules_to_save" in parts:
                del parts[parts.index("modules_to_save") : parts.index("modules_to_save") + 2]
            plain[".".join(parts)] = weight.detach()
    if type(served) is not type(base):
        plain = {alone: weight for name, weight in plain.items() if (alone := text_only_name(base, name))}
        adapted = {alone: module for name, module in adapted.items() if (alone := text_only_name(base, name))}
    layers = {id(plain[f"{name}.weight"]): module for name, module in adapted.items()}
    for name, weight in revert_weight_conversion(served, plain).items():
        if module := layers.pop(id(weight), None):
            weight = weight.float() + sum(module.get_delta_weight(a) for a in module.active_adapters if a in module.r)
        yield name, weight
    if layers:
        raise UsageError("An adapted layer is stored in another shape than it is run in, so vLLM cannot be given it.")


def check_model(model: Any) -> None:
    configs = getattr(model, "peft_config", {}).values()
    unusual = ("use_dora", "target_parameters", "lora_bias", "trainable_token_indices", "alora_invocation_tokens")
    if any(config.peft_type != "LORA" or any(getattr(config, name, None) for name in unusual) for config in configs):
        raise UsageError("With use_vllm the adapter must be plain LoRA on layers.")
    if getattr(unwrapped(model), "is_quantized", False):
        raise UsageError("use_vllm does not take quantised weights.")
    if any(map(parametrize.is_parametrized, model.modules())):
        raise UsageError("use_vllm does not take parametrized layers, as vLLM is given the stored weights.")


class VLLMGenerator:
    """Hands the requests that are waiting to a vLLM engine, as one batch. options: for `vllm.LLM`."""

    def __init__(self, network: Network, filters: Filters, stop_ids: list[int], options: dict[str, Any]) -> None:
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # weights are handed over by reference
        launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
        if not launched:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        try:
            import vllm
        except ImportError as error:
            raise UsageError("use_vllm needs vLLM: install Covey's `vllm` extra.") from error
        check_model(network.policy.model)
        self.vllm = vllm
        # vLLM gives log-probs either before the temperature or after the filters. Only the former fit a filtered draw.
        self.gives_raw_logprobs = filters != Filters()
        self.sample_with(filters, stop_ids, network.temperature)
        self.sleeps = options.get("enable_sleep_mode", False)
        self.asleep = False
        self.tokens_computed = 0
        self._queue = RequestQueue(self._step, LINGER)
        self.served = model = served_model(network.policy.model)
        config = type(model.config).from_dict(model.config.to_dict() | {"architectures": [type(model).__name__]})
        # For a model that it runs through transformers, vLLM patches the class that the trainer runs too.
        type(model.base_model).do_not_compile = True
        self.folder = tempfile.TemporaryDirectory()
        config.save_pretrained(self.folder.name)
        defaults = {
            "load_format": "dummy",
            "dtype": network.autocast or unwrapped(network.policy.model).dtype,
            "skip_tokenizer_init": True,
            "generation_config": "vllm",
            "logprobs_mode": "raw_logprobs" if self.gives_raw_logprobs else "processed_logprobs",
            "distributed_executor_backend": "external_launcher" if launched else "uni",
        }
        self.engine = vllm.LLM(self.folder.name, **defaults | options)

    def sample_with(self, filters: Filters, stop_ids: list[int], temperature: float) -> None:
        """For the requests from now on."""
        if filters != Filters() and not self.gives_raw_logprobs:
            raise UsageError(
                "This vLLM engine was started with no filter, so it would report the filtered log-probs. Set top_k, "
                "top_p, min_p or repetition_penalty before the trainer is made; they can then be changed."
            )
        self.filters = filters
        self.stop_ids = stop_ids
        self.temperature = temperature
        self.logprob_temperature = 1.0 if self.gives_raw_logprobs else temperature

    @contextmanager
    def serving(self, network: Network, rows: int) -> Iterator[None]:
        """The engine has its own limit on rows."""
        if self.asleep:
            torch.cuda.empty_cache()
            self.engine.wake_up()
            self.asleep = False
        self.tokens_computed = 0
        try:
            self.send_weights(network)
            yield
        finally:
            if self.sleeps:
                self.engine.sleep(level=1)
                self.asleep = True

    @torch.no_grad()
    def send_weights(self, network: Network) -> None:
        weights = merged_weights(network.policy.model, self.served)
        self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self.engine.reset_prefix_cache()

    async def generate(self, request: Request) -> Segment:
        return await self._queue.submit(request)

    def forget(self, key: Key) -> None:
        """The engine's prefix cache looks after itself."""

    @torch.no_grad()
    def _step(self, jobs: list[Job]) -> bool:
        prompts = [{"prompt_token_ids": list(job.request.context.path())} for job in jobs]
        results = self.engine.generate(prompts, [self._settings(job.request) for job in jobs], use_tqdm=False)
        for job, result in zip(jobs, results, strict=True):
            (output,) = result.outputs
            ids = list(output.token_ids)
            self.tokens_computed += len(result.prompt_token_ids) - (result.num_cached_tokens or 0) + len(ids) - 1
            logprobs = [table[token].logprob for token, table in zip(ids, output.logprobs, strict=True)]
            length = job.request.stop_in(ids)  # the engine has no tokenizer, so it writes on past a stop string
            job.answer(ids[:length], logprobs[:length])
        return False

    def _settings(self, request: Request) -> Any:
        return self.vllm.SamplingParams(
            temperature=self.temperature,
            top_k=self.filters.top_k,
            top_p=self.filters.top_p,
            min_p=self.filters.min_p or 0.0,
            repetition_penalty=self.filters.repetition_penalty,
            max_tokens=request.max_tokens,
            stop_token_ids=self.stop_ids,
            ignore_eos=True,  # the stop ids alone end a turn
            seed=int(np.random.SeedSequence((*request.key, request.offset)).generate_state(1)[0]),
            logprobs=0,
            detokenize=False,
        )
