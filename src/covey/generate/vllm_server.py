"""Sampling from a stock `vllm serve`. It gets the policy's weights before each rollout."""

import functools
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from covey.concurrency import in_thread
from covey.errors import TrainingError, UsageError
from covey.generate.protocol import LINGER, Job, Key, Request, RequestQueue
from covey.generate.vllm_client import Client, ServerError
from covey.generate.vllm_pictures import Slots, as_url, check_widened, images_in
from covey.generate.vllm_sampling import Sampling, Written, seed_of
from covey.generate.vllm_settings import ServerSettings
from covey.generate.vllm_transfer import choose_transfer
from covey.generate.vllm_weights import Block, Gather, check_model, merged_blocks
from covey.models.network import Network
from covey.pictures import has_pictures
from covey.trace import Ids, Segment

if TYPE_CHECKING:
    from covey.parallel.world import World

_MOST_STOP_STRINGS = 4  # that a server takes by default
_WITH_PICTURES = "/inference/v1/generate"  # the one route that takes both ids and pictures


class ServerGenerator:
    """Every process asks the server for its own episodes, and the main one sends it the weights.

    Each call runs in a thread, so an episode's next turn waits for no other's.
    """

    def __init__(
        self,
        client: Client,
        network: Network,
        world: "World",
        gather: Gather,
        group_port: int,
        folder: Path,
        slots: Slots | None = None,
    ) -> None:
        """Waits for the server. `sample_with` must follow.

        folder: where weights may be left for the server.
        slots: if the run may see pictures.
        """
        check_model(network.policy.model)
        client.wait_until_up()
        self.client = client
        self.world = world
        self.gather = gather
        self.slots = slots
        self._takes_pictures = False  # as far as has been checked
        self.settings = ServerSettings.of(client)
        self.served = self.settings.served_model(network)
        self.transfer = choose_transfer(client, self.settings, world.device, group_port, folder)
        self.description = f"the vLLM server at {client.url}, which gets weights through {self.transfer.name}"
        self.tokens_computed = 0
        self._queue = RequestQueue(self._step, LINGER)
        self._rows = 1
        self._waiting: deque[Job] = deque()
        self._calls: dict[Future[tuple[list[Written], int]], list[Job]] = {}
        self._note_progress(None)

    def sample_with(self, sampling: Sampling, longest: int | None) -> None:
        """For the requests from now on. longest: the most tokens in a prompt with its completion."""
        self.settings.check_sampling(sampling, longest)
        self.sampling = sampling
        self.logprob_temperature = 1.0 if self.settings.gives_raw_logprobs else sampling.temperature

    def check_takes_pictures(self) -> None:
        """At the start if the prompts have some. Otherwise not before a reply has one, as none may ever come."""
        if self._takes_pictures:
            return
        server = f"The vLLM server at {self.client.url}"
        if self.served.config.get_text_config() is self.served.config:
            raise UsageError(f"{server} runs the language model alone, but this run has pictures. Serve the whole.")
        try:
            self.client.post(_WITH_PICTURES, {})  # an open route finds fault with the body instead
        except ServerError as error:
            if error.status in (403, 404):
                raise UsageError(f"{server} takes no pictures with ids. Restart it with --enable-scale-out.") from error
            if error.status not in (400, 422):
                raise
        self._takes_pictures = True

    @contextmanager
    def serving(self, network: Network, rows: int) -> Iterator[None]:
        """Every process must call it, even with nothing to ask."""
        self.tokens_computed = 0
        self._rows = rows
        self.send_weights(network)
        try:
            yield
        finally:  # the next pause ends what the server still works on
            self._waiting.clear()
            self._calls.clear()

    # Weights

    @torch.no_grad()
    def send_weights(self, network: Network) -> None:
        """The processes meet after each block, so if one fails all do, and none is left in a gather.

        After a failure the server stays paused, as it holds parts of two models.
        """
        on_main = self.world.on_main
        self.world.together(lambda: None)  # nobody has a request under way
        try:
            on_main(self._begin_update)
            for block in merged_blocks(network.policy.model, self.served, self.gather, self.settings.dtype):
                on_main(functools.partial(self._send, block))
            on_main(self._finish_update)
        except BaseException:
            if self.world.is_main:
                self.transfer.abandon()
            raise

    def _begin_update(self) -> None:
        self.client.post("/pause")
        self.transfer.begin()

    def _send(self, block: Block) -> None:
        frozen = self.settings.model.get("sleep_preserve_parameter_names") or ()  # the server must not be sent these
        if wanted := {name: x for name, x in block.items() if not any(fnmatchcase(name, each) for each in frozen)}:
            self.transfer.send(wanted)

    def _finish_update(self) -> None:
        self.transfer.finish()
        if not self.client.post("/reset_prefix_cache")["success"]:
            raise TrainingError(f"The vLLM server at {self.client.url} has kept its cache. Is another client using it?")
        if self.slots:
            self.client.post("/reset_encoder_cache")
        self.client.post("/resume")

    # Sampling

    async def generate(self, request: Request) -> Segment:
        return await self._queue.submit(request)

    def forget(self, key: Key) -> None:
        """The server's prefix cache looks after itself."""

    def _step(self, arrived: list[Job]) -> bool:
        if not self._calls:
            self._note_progress(None)
        for call in [call for call in self._calls if call.done()]:
            jobs = self._calls.pop(call)
            answers, computed = call.result()
            self.tokens_computed += computed
            for job, written in zip(jobs, answers, strict=True):
                written.answer(job)
            self._note_progress(None)

        self._waiting.extend(arrived)
        room = self._rows - sum(map(len, self._calls.values()))
        while room > 0 and (jobs := _take_siblings(self._waiting, room)):
            self._calls[in_thread(functools.partial(self._complete, jobs[0].request, len(jobs)))] = jobs
            room -= len(jobs)
        self._check_progress()
        return bool(self._calls)

    def _note_progress(self, tokens: float | None) -> None:
        self._last_progress = time.monotonic()
        self._server_tokens = tokens

    def _check_progress(self) -> None:
        """A server that is silent may be writing long completions, or another process's. Its counters tell."""
        if time.monotonic() - self._last_progress < self.client.timeout:
            return
        tokens = self.client.tokens_so_far()
        if tokens == self._server_tokens:
            raise TrainingError(
                f"The vLLM server at {self.client.url} has computed no token for vllm_server_timeout, "
                f"{self.client.timeout:g} s: it hangs, or something has paused it. If it runs with "
                "--disable-log-stats, drop that or raise the timeout."
            )
        self._note_progress(tokens)

    def _complete(self, request: Request, siblings: int, tells_stop_strings: bool = True) -> tuple[list[Written], int]:
        """That many samples, from the request's seed on; and the tokens that went through the model."""
        strings = request.stop_strings.strings if request.stop_strings else []
        can_stop = tells_stop_strings and not self.settings.model["skip_tokenizer_init"]
        context = request.context.path()
        parameters: dict[str, Any] = self.sampling.parameters(request) | {
            "n": siblings,
            "stop": strings[:_MOST_STOP_STRINGS] if can_stop else [],
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "watermarking": False,
        }
        reply = (self._with_pictures if has_pictures(context) else self._with_text)(context, parameters)
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        answers = [Written(choice["token_ids"], _logprobs(choice["logprobs"])) for choice in choices]
        for choice, written in zip(choices, answers, strict=True):
            if self._is_a_whole_turn(request, written):
                continue
            if choice["stop_reason"] in parameters["stop"]:  # in text that the trainer's tokenizer spells another way
                return self._complete(request, siblings, tells_stop_strings=False)
            raise TrainingError(
                f"The vLLM server at {self.client.url} ended a completion at {len(written.ids)} tokens of "
                f"{request.max_tokens}, with no stop token ({choice['finish_reason']}, {choice['stop_reason']}). "
                "Give the run a server of its own, started with --generation-config vllm."
            )
        return answers, len(context) - _cached(reply) + sum(len(written.ids) - 1 for written in answers)

    def _with_text(self, context: Ids, parameters: dict[str, Any]) -> Any:
        body = {"model": self.settings.name, "prompt": list(context), **parameters}
        return self.client.complete(
            "/v1/completions", body | {"return_token_ids": True, "return_tokens_as_token_ids": True}
        )

    def _with_pictures(self, context: Ids, parameters: dict[str, Any]) -> Any:
        assert self.slots is not None
        self.check_takes_pictures()
        body = {
            "model": self.settings.name,
            "token_ids": self.slots.narrowed(context),
            "content_parts": [{"type": "image_url", "url": as_url(image)} for image in images_in(context)],
            "sampling_params": parameters,
            "return_token_ids": True,
        }
        reply = self.client.complete(_WITH_PICTURES, body)
        check_widened(context, reply["prompt_token_ids"], "Serve a folder that the trainer's processor was saved to.")
        return reply

    def _is_a_whole_turn(self, request: Request, written: Written) -> bool:
        ids = written.ids
        is_at_stop_token = bool(ids) and ids[-1] in self.sampling.stop_ids
        return is_at_stop_token or len(ids) == request.max_tokens or request.stop_in(ids) is not None


def _take_siblings(waiting: deque[Job], most: int) -> list[Job]:
    """The first job, and those after it that differ only by the next seed. One call serves them all."""
    jobs: list[Job] = []
    while waiting and len(jobs) < most and (not jobs or _follows(waiting[0].request, jobs[-1].request)):
        if not (job := waiting.popleft()).withdrawn:
            jobs.append(job)
    return jobs


def _follows(request: Request, last: Request) -> bool:
    return (
        (request.max_tokens, request.stop_strings) == (last.max_tokens, last.stop_strings)
        and seed_of(request) == seed_of(last) + 1
        and request.context.path() == last.context.path()
    )


def _logprobs(given: dict[str, Any]) -> list[float]:
    """The two routes spell them differently."""
    return given["token_logprobs"] if "token_logprobs" in given else [token["logprob"] for token in given["content"]]


def _cached(reply: dict[str, Any]) -> int:
    """The server tells only under --enable-prompt-tokens-details."""
    return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
