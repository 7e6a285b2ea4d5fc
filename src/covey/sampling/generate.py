"""The plain sampler: transformers' `generate` on padded rows, with Covey's own draws."""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from covey.models.loading import context_of
from covey.models.network import Network, unwrapped
from covey.models.overrides import overridden
from covey.sampling.choice import Choice, draw
from covey.sampling.request import Request, turn_by_turn

# `generate` would apply these after a token is already chosen, so they are applied here.
_WARPERS = {
    "typical_p": "TypicalLogitsWarper",
    "epsilon_cutoff": "EpsilonLogitsWarper",
    "eta_cutoff": "EtaLogitsWarper",
    "top_h": "TopHLogitsWarper",
}


class GenerateSampler:
    def __init__(self, choice: Choice, stop_ids: list[int], options: dict[str, Any]) -> None:
        self.choice, self.stop_ids, self.computed = choice, stop_ids, 0
        self.options = {key: value for key, value in options.items() if key not in _WARPERS}
        self.warpers = [getattr(transformers, _WARPERS[key])(options[key]) for key in _WARPERS if key in options]

    def release(self) -> None:
        """It keeps nothing."""

    @torch.no_grad()
    def sample(self, network: Network, requests: list[Request], rows: int) -> int:
        rows, self.computed = 1 if network.policy.rows_alone else rows, 0
        model = unwrapped(network.policy.model)

        def write_turns(pending: list[Request]) -> list[bool]:
            return [x for i in range(0, len(pending), rows) for x in self._write(network, pending[i : i + rows])]

        # The checkpoint's own generation config would change what is sampled, but not what is trained on.
        blank = overridden("generation_config", [(model, transformers.GenerationConfig())])
        with blank, overridden("training", ((module, False) for module in network.modules())):
            turn_by_turn(requests, write_turns)
        return self.computed

    def _write(self, network: Network, requests: list[Request]) -> list[bool]:
        device = network.policy.device
        rows = [torch.tensor(r.prompt.ids + r.completion.ids) for r in requests]
        ids, mask = (
            pad_sequence(x, batch_first=True, padding_side="left").to(device)
            for x in (rows, [torch.ones_like(row) for row in rows])
        )
        draws = [torch.from_numpy(r.uniforms()[len(r.completion.ids) :]) for r in requests]
        budgets = torch.tensor([len(x) for x in draws], device=device)
        # A row that is over still advances in `generate`, and must not run past the context.
        context = context_of(network.policy.config)
        if len(requests) > 1 and context and max(map(len, rows)) + max(map(len, draws)) > context:
            return [x for request in requests for x in self._write(network, [request])]
        uniforms = pad_sequence(draws, batch_first=True).to(device)
        raw: list[Tensor] = []
        steps: list[tuple[Tensor, Tensor, Tensor]] = []
        lengths = budgets.clone()

        def choose(so_far: Tensor, scores: Tensor) -> Tensor:
            real = torch.nn.functional.pad(mask, (0, len(steps)), value=1)
            seen = torch.zeros_like(scores, dtype=torch.long).scatter_add_(1, so_far, real) > 0
            filtered = self.choice.filter(scores / network.temperature, seen)
            for warper in self.warpers:
                filtered = warper(so_far, filtered)
            steps.append(draw(raw.pop().float() / network.temperature, filtered, uniforms[:, len(steps)]))
            return torch.full_like(scores, -torch.inf).scatter_(1, steps[-1][0][:, None], 0.0)

        def is_over(so_far: Tensor, *_: Any, **__: Any) -> Tensor:
            stopped = torch.isin(steps[-1][0], torch.tensor(self.stop_ids, device=device))
            lengths.copy_(torch.where(stopped, lengths.clamp(max=len(steps)), lengths))
            return lengths <= len(steps)

        config = transformers.GenerationConfig(
            **self.options, max_new_tokens=int(budgets.max()), eos_token_id=self.stop_ids or None, pad_token_id=0
        )
        config.disable_compile = True
        model = unwrapped(network.policy.model)
        with model.register_forward_hook(lambda _, __, out: raw.append(out.logits[:, -1].clone())):
            hooks = {"logits_processor": [choose], "stopping_criteria": [is_over], "generation_config": config}
            network(lambda: network.policy.model.generate(input_ids=ids, attention_mask=mask, **hooks))  # type: ignore[operator]
        self.computed += ids.numel() + len(ids) * (len(steps) - 1)
        columns = [torch.stack(column, 1).tolist() for column in zip(*steps, strict=True)]
        return [
            request.end_turn(tokens[:length], logprobs[:length], entropy[:length], self.stop_ids)
            for request, length, tokens, logprobs, entropy in zip(requests, lengths.tolist(), *columns, strict=True)
        ]
