"""The device's side of sampling: every sequence's tokens so far, and the model calls that add to them.

A decode step reads and writes tensors only, and has fixed shapes for a number of rows, so it can be a CUDA graph.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.models.attention import Layout
from covey.models.network import Network
from covey.models.packing import Packed, Piece
from covey.sampling.cache import Cache
from covey.sampling.choice import Choice, draw
from covey.sampling.layouts import Decode, Extend, Prefill
from covey.sampling.request import Request


@dataclass(frozen=True)
class Sizes:
    sequences: int
    rows: int
    slots: int
    lanes: int
    prompt: int
    completion: int


class Runner:
    def __init__(self, network: Network, sizes: Sizes, choice: Choice, stop_ids: list[int]) -> None:
        self.network, self.sizes, self.choice, self.shaping = network, sizes, choice, network.shaping
        self.device, self.output_layer = network.policy.device, network.output_layer
        self.cache = Cache(sizes.slots, sizes.prompt, sizes.rows)
        self.stop_ids = self.tensor(stop_ids)
        self.computed = 0
        count = sizes.sequences + 1  # the last is a finished stand-in that fills a graph's spare rows
        with torch.device(self.device):
            self.tokens = torch.zeros(count, sizes.completion + 1, dtype=torch.long)
            self.uniforms, self.logprobs, self.entropy = torch.zeros(3, *self.tokens.shape, dtype=torch.float32)
            self.length, self.limit, self.prompt_length = torch.ones(3, count, dtype=torch.long)
            self.slot, self.lane = torch.zeros(2, count, dtype=torch.long)
            self.done = torch.ones(count, dtype=torch.bool)
            width = self.output_layer.out_features if choice.repetition_penalty != 1 else 0
            self.seen = torch.zeros(count, width, dtype=torch.bool)
            self.order = torch.zeros(sizes.rows, dtype=torch.long)  # the sequence in each row
            self.grid = torch.zeros(sizes.slots, sizes.lanes, dtype=torch.long)
        self.first_logits: dict[int, Tensor] = {}  # by slot

    def tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def load(self, requests: list[Request]) -> None:
        uniforms = torch.zeros(self.uniforms.shape, dtype=torch.float32)
        self.seen.zero_()
        for i, request in enumerate(requests):
            uniforms[i, : request.limit] = torch.from_numpy(request.uniforms())
            if self.seen.numel():
                self.seen[i, request.prompt.ids] = True
        self.uniforms.copy_(uniforms)
        self.limit[: len(requests)] = self.tensor([request.limit for request in requests])
        self.prompt_length[: len(requests)] = self.tensor([len(request.prompt.ids) for request in requests])
        self.computed = 0

    def logits(self, ids: Tensor, positions: Tensor, layout: Layout, reads: Tensor | None = None) -> Tensor:
        def work() -> Tensor:
            hidden = self.network.policy.run(ids, positions, layout)
            return self.output_layer(hidden if reads is None else hidden[reads])

        return self.shaping(self.network(work)).float()

    def prefill(self, prompts: dict[int, list[int]]) -> None:
        """Computes each prompt once, into its slot."""
        packed = Packed([Piece(ids, [[0]]) for ids in prompts.values()], self.device)
        slots = self.tensor([slot for slot, ids in prompts.items() for _ in ids])
        logits = self.logits(packed.ids, packed.positions, Prefill(self.cache, packed, slots), packed.reads)
        self.first_logits |= zip(prompts, logits, strict=True)
        self.computed += len(packed.ids)

    def start(self, sequences: list[int], slots: list[int], lanes: list[int]) -> None:
        """Draws each sequence's first token from its prompt's logits."""
        index = self.tensor(sequences)
        self.slot[index], self.lane[index] = self.tensor(slots), self.tensor(lanes)
        self.length[index], self.done[index] = 0, False
        self.append(index, torch.stack([self.first_logits[slot] for slot in slots]))

    def extend(self, sequences: list[int], spans: list[tuple[int, int, int, int, int]], ids: list[list[int]]) -> None:
        """Feeds each sequence its last token and a reply, then draws the next one."""
        index, flat = self.tensor(sequences), self.tensor([token for part in ids for token in part])
        positions = self.tensor([p for _, _, prompt, start, end in spans for p in range(prompt + start, prompt + end)])
        counts = self.tensor([len(part) for part in ids])
        if self.seen.numel():
            self.seen[index.repeat_interleave(counts), flat] = True
        self.length[index], self.done[index] = self.tensor([end for *_, end in spans]), False
        self.append(index, self.logits(flat, positions, Extend(self.cache, spans), counts.cumsum(0) - 1))
        self.computed += len(flat)

    def arrange(self, sequences: list[int], cells: list[tuple[int, int]]) -> None:
        """Says which sequence, with which (slot, lane), is in each live row."""
        self.order.copy_(torch.tensor(sequences + [self.sizes.sequences] * (self.sizes.rows - len(sequences))))
        grid = [[0] * self.sizes.lanes for _ in range(self.sizes.slots)]
        for row, (slot, lane) in enumerate(cells):
            grid[slot][lane] = row
        self.grid.copy_(torch.tensor(grid))

    def step(
        self, rows: int, extents: tuple[int, int, int] | None = None, kernel: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """One more token for the first rows. extents: the slots, prompt tokens and own tokens to look at."""
        slots, prompt, own = extents or (self.sizes.slots, self.sizes.prompt, self.cache.capacity)
        index = self.order[:rows]
        at, prompt_lengths = self.length[index] - 1, self.prompt_length[index]
        place = self.slot[index], self.lane[index], prompt_lengths, at
        layout = Decode(self.cache, *place, self.grid[:slots], prompt, own, kernel, by_cpu_kernel=extents is not None)
        logits = self.logits(self.tokens[index, at], prompt_lengths + at, layout)
        self.append(index, logits)
        return logits

    def append(self, index: Tensor, logits: Tensor) -> None:
        """A sequence that is done writes just past its end, where nothing reads."""
        at, done = self.length[index], self.done[index]
        seen = self.seen[index] if self.seen.numel() else None
        tokens, logprobs, entropy = draw(logits, self.choice.filter(logits, seen), self.uniforms[index, at])
        self.tokens[index, at], self.logprobs[index, at], self.entropy[index, at] = tokens, logprobs, entropy
        if seen is not None:
            self.seen[index, tokens] = self.seen[index, tokens] | ~done
        self.length[index] = at + ~done
        self.done[index] = done | (tokens[:, None] == self.stop_ids).any(1) | (at + 1 >= self.limit[index])
