"""How a vLLM server was started, and whether a run can sample from it."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from covey.console import log
from covey.errors import UsageError
from covey.generate.vllm_client import Client, ServerError
from covey.generate.vllm_sampling import Sampling
from covey.generate.vllm_weights import served_model, ties_embeddings
from covey.models.backbone import unwrapped
from covey.models.network import Network

_SHAPE = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)


@dataclass(frozen=True)
class ServerSettings:
    """What a server says of itself. Each check names the flag that would mend what it finds."""

    url: str
    version: str
    name: str  # of the model, in a request
    model: dict[str, Any]  # vLLM's ModelConfig
    load_format: str
    transfer_backend: str | None

    @classmethod
    def of(cls, client: Client) -> "ServerSettings":
        try:
            config = client.get("/server_info?config_format=json")["vllm_config"]
        except ServerError as error:
            if error.status != 404:
                raise
            raise UsageError(
                f"The vLLM server at {client.url} cannot take new weights. Restart it with VLLM_SERVER_DEV_MODE=1 in "
                "its environment."
            ) from error
        return cls(
            client.url,
            version=client.get("/version")["version"],
            name=client.get("/v1/models")["data"][0]["id"],
            model=config["model_config"],
            load_format=config["load_config"]["load_format"],
            transfer_backend=(config["weight_transfer_config"] or {}).get("backend"),
        )

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.model["dtype"].removeprefix("torch."))

    @property
    def gives_raw_logprobs(self) -> bool:
        return self.model["logprobs_mode"] == "raw_logprobs"

    def check_sampling(self, sampling: Sampling, longest: int | None) -> None:
        """longest: the most tokens in a prompt with its completion."""
        model = self.model
        mode = "raw_logprobs" if sampling.needs_raw_logprobs else "processed_logprobs"
        modes_agree = self.gives_raw_logprobs and sampling.temperature == 1
        why = "a filter such as top_p" if sampling.needs_raw_logprobs else "the temperature"
        length = model["max_model_len"]
        self._refuse(
            {
                f"It reports {model['logprobs_mode']}, which do not go with {why}: restart it with --logprobs-mode "
                f"{mode}.": model["logprobs_mode"] != mode and not modes_agree,
                f"It takes {length} tokens, and a prompt with its completion may have {longest}: restart it with "
                f"--max-model-len {longest}, or cut rows short with vllm_max_model_length={length}.": (
                    longest and longest > length
                ),
                "It caps every completion: take max_new_tokens out of its --override-generation-config.": (
                    "max_new_tokens" in model["override_generation_config"]
                ),
                "It changes the logits: restart it without --logits-processors.": model.get("logits_processors"),
            }
        )

    def served_model(self, network: Network) -> Any:
        """The policy or its language model alone, whichever the server runs. Refuses any other model."""
        policy = network.policy.model
        served = unwrapped(policy)
        ours = network.autocast or served.dtype
        if ours != self.dtype:
            name = str(ours).removeprefix("torch.")
            log.warning(
                f"The vLLM server computes in {self.dtype} and the trainer in {ours}, which widens the gap between "
                f"their log-probs. Restart it with --dtype {name}."
            )
        theirs = self._model_config()
        if theirs is None:
            log.info(f"{self.model['model']} is not on this machine, so only log-probs will show if it is the policy.")
            return served
        if theirs.get_text_config() is theirs:
            served = served_model(policy)
        pairs = [("model_type", theirs.model_type, served.config.model_type)]
        their_text, our_text = theirs.get_text_config(), served.config.get_text_config()
        pairs += [(name, getattr(their_text, name, None), getattr(our_text, name, None)) for name in _SHAPE]
        differences = {name: f"{name} is {a!r}, not {b!r}" for name, a, b in pairs if a != b and None not in (a, b)}
        self._refuse(
            {
                f"It runs {self.model['model']}, whose {', '.join(differences.values())}: serve the model that is "
                "trained.": differences,
                "Its checkpoint is quantised, so it cannot take the trainer's weights: serve the unquantised one.": (
                    getattr(theirs, "quantization_config", None)
                ),
                "It ties the head to the embeddings, and the trainer keeps them apart: set ensure_weight_tying in "
                "peft_config, or leave both out of the adapter.": (
                    getattr(theirs, "tie_word_embeddings", False) and not ties_embeddings(policy)
                ),
            }
        )
        return served

    def _model_config(self) -> Any:
        """The server does not tell its model's shape, only its name. Nothing is downloaded to find out."""
        overrides = self.model["hf_overrides"]
        try:
            return AutoConfig.from_pretrained(
                self.model["hf_config_path"] or self.model["model"],
                revision=self.model["revision"],
                local_files_only=True,
                trust_remote_code=False,
                **overrides if isinstance(overrides, dict) else {},
            )
        except (OSError, ValueError):
            return None

    def _refuse(self, rules: dict[str, Any]) -> None:
        if broken := [rule for rule, is_broken in rules.items() if is_broken]:
            raise UsageError(f"The vLLM server at {self.url} does not fit this run. {' '.join(broken)}")
