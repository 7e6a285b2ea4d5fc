"""The plain generator: transformers' `generate` on padded rows, with Covey's own draws."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from covey.generate.draws import Draws, Filters, draw
from covey.generate.protocol import LINGER, Job, Key, Request, RequestQueue
from covey.memory import Budget
from covey.models.backbone import Batching, dropout_mode, unwrapped
from covey.models.loading import context_of
from covey.models.network import Network
from covey.models.overrides import overridden
from covey.models.sight import Viewer
from covey.models.tower_outputs import Records
from covey.pictures import has_pictures, pictures_in, plain_ids
from covey.trace import Ids, Segment

# `generate` would apply these after a token is already chosen, so they are applied here.
_WARPERS = {
    "typical_p": "TypicalLogitsWarper",
    "epsilon_cutoff": "EpsilonLogitsWarper",
    "eta_cutoff": "EtaLogitsWarper",
    "top_h": "TopHLogitsWarper",
}


class PlainGenerator:
    """For a model that cannot decode on pages, and for options that only `generate` has. Each turn starts afresh."""

    network: Network  # while it is serving
    rows: int

    def __init__(self, filters: Filters, stop_ids: Sequence[int], temperature: float, options: dict[str, Any]) -> None:
        self.filters = filters
        self.stop_ids = list(stop_ids)
        self.logprob_temperature = temperature
        self.options = {key: value for key, value in options.items() if key not in _WARPERS}
        self.warpers = [getattr(transformers, _WARPERS[key])(options[key]) for key in _WARPERS if key in options]
        self.tokens_computed = 0
        self._waiting: list[Job] = []
        self._records = Records()  # its own, so that no pass with a gradient is answered from them
        self._row_budget = Budget("local_rollout_forward_batch_size")
        self._queue = RequestQueue(self._step, LINGER)

    @contextmanager
    def serving(self, network: Network, rows: int) -> Iterator[None]:
        self.network = network
        self.rows = 1 if network.policy.switches_rope or network.policy.batching is Batching.NONE else rows
        self.tokens_computed = 0
        # The checkpoint's own generation config would change what is sampled, but not what is trained on.
        blank = overridden("generation_config", [(unwrapped(network.policy.model), transformers.GenerationConfig())])
        try:
            with blank, dropout_mode(network, False):
                yield
        finally:
            self._records.clear()

    async def generate(self, request: Request) -> Segment:
        return await self._queue.submit(request)

    def forget(self, key: Key) -> None:
        """It keeps nothing."""

    @torch.no_grad()
    def _step(self, arrived: list[Job]) -> bool:
        waiting = self._waiting = [job for job in (*self._waiting, *arrived) if not job.withdrawn]
        if waiting:
            kinds = [self._kind_of(job) for job in waiting]
            jobs = [job for job, kind in zip(waiting, kinds, strict=True) if kind == kinds[0]]
            self._row_budget.run(lambda rows: self._write(jobs[:rows]), min(self.rows, len(jobs)))
        return any(not job.withdrawn for job in waiting)

    def _kind_of(self, job: Job) -> object:
        """Jobs of one kind may share a batch. With pictures those are siblings, as `generate` repeats one row."""
        policy = self.network.policy
        context = job.request.context.path()
        if policy.sight and has_pictures(context):
            return context if _can_be_repeated(context, policy.sight.viewer) else job
        if policy.batching is Batching.EQUAL or policy.counters:  # those would count padding as positions
            return len(context)
        return None

    def _write(self, jobs: list[Job]) -> None:
        network = self.network
        first = jobs[0].request.context.path()
        sight = network.policy.sight if has_pictures(first) else None
        contexts = [torch.tensor(plain_ids(job.request.context.path())) for job in jobs]
        limits = [job.request.max_tokens for job in jobs]
        # A row that is over still advances in `generate`, and must not run past the context.
        context = context_of(network.policy.config)
        if len(jobs) > 1 and context and max(map(len, contexts)) + max(limits) > context:
            for job in jobs:
                self._write([job])
            return

        def padded(rows: list[Tensor], side: str) -> Tensor:
            return pad_sequence(rows, batch_first=True, padding_side=side).to(network.policy.device)

        ids = padded(contexts, "left")
        mask = padded([torch.ones_like(row) for row in contexts], "left")
        uniforms = padded([torch.from_numpy(job.request.uniforms()) for job in jobs], "right")
        lengths = ids.new_tensor(limits)
        stop_ids = ids.new_tensor(self.stop_ids)
        raw_logits: list[Tensor] = []
        steps: list[Draws] = []

        def choose(so_far: Tensor, scores: Tensor) -> Tensor:
            so_far = torch.cat([ids, so_far[:, ids.shape[1] :]], 1)  # in which a drawn placeholder has its own id
            real = torch.nn.functional.pad(mask, (0, len(steps)), value=1)
            seen = torch.zeros_like(scores, dtype=torch.long).scatter_add_(1, so_far, real) > 0
            filtered = self.filters(scores / network.temperature, seen)
            for warper in self.warpers:
                filtered = warper(so_far, filtered)
            steps.append(draw(raw_logits.pop().float() / network.temperature, filtered, uniforms[:, len(steps)]))
            return torch.full_like(scores, -torch.inf).scatter_(1, steps[-1].tokens[:, None], 0.0)

        def is_over(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
            stopped = torch.isin(steps[-1].tokens, stop_ids)
            if any(job.request.stop_strings for job in jobs):
                turns = zip(jobs, so_far[:, ids.shape[1] :].tolist(), strict=True)
                stopped |= stopped.new_tensor([bool(job.request.stop_in(turn, len(turn) - 1)) for job, turn in turns])
            lengths.copy_(torch.where(stopped, lengths.clamp(max=len(steps)), lengths))
            return lengths <= len(steps)

        config = transformers.GenerationConfig(
            **self.options, max_new_tokens=max(limits), eos_token_id=self.stop_ids or None, pad_token_id=0
        )
        config.disable_compile = True
        if sight:
            config.update(do_sample=True, num_return_sequences=len(jobs))  # though `choose` leaves it no choice
        model: Any = network.policy.model
        hooks = {"logits_processor": [choose], "stopping_criteria": [is_over], "generation_config": config}

        def run() -> None:
            text = nullcontext({"input_ids": ids, "attention_mask": mask})
            with sight.own_arguments(first, self._records) if sight else text as arguments:
                model.generate(**arguments, **hooks)

        with unwrapped(model).register_forward_hook(lambda _, __, out: raw_logits.append(out.logits[:, -1].clone())):
            network(run)

        self.tokens_computed += ids.numel() + len(ids) * (len(steps) - 1)
        columns = [torch.stack(column, 1).tolist() for column in zip(*steps, strict=True)]
        for job, length, tokens, logprobs, entropy in zip(jobs, lengths.tolist(), *columns, strict=True):
            job.answer(tokens[:length], logprobs[:length], entropy[:length])


def _can_be_repeated(context: Ids, viewer: Viewer) -> bool:
    """`generate` may repeat each entry of a tensor's first axis in turn, and so mix up several pictures or tiles."""
    first, *others = pictures_in(context)
    has_one_entry = all(isinstance(x, Tensor) and len(x) == 1 for x in first.tensors(viewer.processor).values())
    return has_one_entry and not others
