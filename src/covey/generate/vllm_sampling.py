"""What vLLM is asked for a request, whether it runs in this process or in a server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey.generate.draws import Filters
from covey.generate.protocol import Job, Request


@dataclass(frozen=True)
class Sampling:
    """The settings that all requests share.

    banned: a token that is never drawn. vLLM would take a drawn slot for that of a later turn's picture.
    """

    filters: Filters
    stop_ids: list[int]
    temperature: float
    banned: int | None = None

    @property
    def needs_raw_logprobs(self) -> bool:
        """vLLM gives log-probs before the temperature, or after the filters. Only the former fit a filtered draw."""
        return self.filters != Filters()

    def parameters(self, request: Request) -> dict[str, Any]:
        """All that shapes a draw is spelt out, as a server would fill a gap from the model's generation config."""
        return {
            "temperature": self.temperature,
            "top_k": self.filters.top_k,
            "top_p": self.filters.top_p,
            "min_p": self.filters.min_p or 0.0,
            "repetition_penalty": self.filters.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "max_tokens": request.max_tokens,
            "stop_token_ids": self.stop_ids,
            "ignore_eos": True,  # the stop ids alone end a turn
            "seed": seed_of(request),
            "logprobs": 0,
            "logit_bias": None if self.banned is None else {self.banned: -100.0},
        }


def seed_of(request: Request) -> int:
    """Siblings count up from their group's seed, as vLLM's `n` samples do. So batching them changes no draw."""
    *group, sibling = request.key
    return int(np.random.SeedSequence((*group, request.offset)).generate_state(1)[0]) + sibling


class Written(NamedTuple):
    """vLLM's answer to one request."""

    ids: Sequence[int]
    logprobs: Sequence[float]

    def answer(self, job: Job) -> None:
        length = job.request.stop_in(self.ids)  # vLLM may have written on past a stop string
        job.answer(self.ids[:length], self.logprobs[:length])
