"""Groups laid end to end as [prompt | completion 1 | completion 2 ...], with no padding and each prompt once."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.console import log
from covey.models.attention import Layer, dense, visible

_BLOCK_TOKENS = 160  # short siblings share one masked call up to this size, as a call has a fixed cost


@dataclass
class Piece:
    """A prompt and some of its completions."""

    prompt: list[int]
    completions: list[list[int]]

    @property
    def tokens(self) -> int:
        """How many go through the model. A completion's last token predicts nothing, so it does not."""
        return len(self.prompt) + sum(len(ids) - 1 for ids in self.completions)


class Packed:
    """The model's inputs for some pieces, and the layout in which a completion sees its prompt and itself."""

    def __init__(self, pieces: list[Piece], device: torch.device) -> None:
        ids: list[int] = []
        positions: list[int] = []
        reads: list[int] = []
        self.lengths: list[tuple[int, list[int]]] = []  # per piece: the prompt's, and the completions' that are fed
        for piece in pieces:
            size = len(piece.prompt)
            ids += piece.prompt
            positions += range(size)
            prompt_end = len(ids) - 1
            for completion in piece.completions:
                reads += [prompt_end, *range(len(ids), len(ids) + len(completion) - 1)]
                ids += completion[:-1]
                positions += range(size, size + len(completion) - 1)
            self.lengths.append((size, [len(c) - 1 for c in piece.completions if len(c) > 1]))
        self.device = device
        self.ids, self.positions = torch.tensor([ids, positions], device=device)
        self.reads = torch.tensor(reads, dtype=torch.long, device=device)  # the state that predicts each token
        self._masks: dict[tuple[int, int | None], Tensor | None] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        fits_kernel = layer.softcap is None and not layer.dropout and query.dtype != torch.float32
        if query.is_cuda and fits_kernel and (kernel := varlen_kernel(query.device, query.dtype, query.shape[-1])):
            return self.attend_at_once(kernel, layer, query, key, value)
        return self.attend_by_block(layer, query, key, value)

    @functools.cached_property
    def _blocks(self) -> list[tuple[int | None, list[int]]]:
        """In order: (None, [a prompt's length]) or (the block that holds the prompt, some siblings' lengths)."""
        blocks: list[tuple[int | None, list[int]]] = []
        for prompt, completions in self.lengths:
            home = len(blocks)
            blocks.append((None, [prompt]))
            for length in completions:
                if blocks[-1][0] is None or sum(blocks[-1][1]) + length > _BLOCK_TOKENS:
                    blocks.append((home, []))
                blocks[-1][1].append(length)
        return blocks

    def _mask(self, block: int, window: int | None) -> Tensor | None:
        home, lengths = self._blocks[block]
        prompt = 0 if home is None else self._blocks[home][1][0]
        if home is None and (window is None or lengths[0] <= window):
            return None
        positions = torch.cat([torch.arange(prompt), *(torch.arange(prompt, prompt + n) for n in lengths)])
        owners = torch.repeat_interleave(torch.tensor([prompt, *lengths]))
        related = (owners == 0) | (owners[prompt:, None] == owners)
        return (related & visible(positions[prompt:], positions, window)).to(self.device)

    def attend_by_block(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sizes = [sum(lengths) for _, lengths in self._blocks]
        queries, keys, values = query.split(sizes), key.split(sizes), value.split(sizes)
        out = []
        for i, (home, _) in enumerate(self._blocks):
            if (i, layer.window) not in self._masks:
                self._masks[i, layer.window] = self._mask(i, layer.window)
            seen = [x[i] if home is None else torch.cat([x[home], x[i]]) for x in (keys, values)]
            out.append(dense(layer, queries[i], seen[0], seen[1], self._masks[i, layer.window]))
        return torch.cat(out)

    @functools.cached_property
    def _sequences(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """Each prompt and completion as a sequence whose keys start with its prompt's."""
        keys, query_counts, start = [], [], 0
        for prompt, completions in self.lengths:
            shared = torch.arange(start, start + prompt)
            keys.append(shared)
            start += prompt
            for length in completions:
                keys.append(torch.cat([shared, torch.arange(start, start + length)]))
                start += length
            query_counts += [prompt, *completions]
        key_counts = [len(index) for index in keys]
        edges = [[0, *itertools.accumulate(counts)] for counts in (query_counts, key_counts)]
        query_edges, key_edges = (torch.tensor(x, dtype=torch.int32, device=self.device) for x in edges)
        return torch.cat(keys).to(self.device), query_edges, key_edges, max(query_counts), max(key_counts)

    def attend_at_once(
        self, kernel: Callable[..., Tensor], layer: Layer, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """One variable-length flash-attention call, whose causal mask lines the last query up with the last key."""
        index, *extents = self._sequences
        window = (-1 if layer.window is None else layer.window - 1, 0)
        key, value = key.index_select(0, index), value.index_select(0, index)
        return kernel(query.contiguous(), key, value, *extents, scale=layer.scale, window_size=window, enable_gqa=True)


def check_varlen(kernel: Callable[..., Tensor], device: torch.device, dtype: torch.dtype, head_size: int) -> None:
    """Raises unless the kernel's output and gradients are those of the block loop."""
    packed = Packed([Piece([0] * 7, [[0] * 5, [0], [0] * 9]), Piece([0] * 3, [[0] * 4])], device)
    generator = torch.Generator().manual_seed(0)
    shapes = [(len(packed.ids), heads, head_size) for heads in (4, 2, 2)]
    # Identity hooks keep these tensors out of the activation checkpoint that this may be running in.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
        inputs = [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]
        for window in (None, 4):
            layer = Layer(torch.nn.Identity(), head_size**-0.5, window)
            outputs = packed.attend_at_once(kernel, layer, *inputs), packed.attend_by_block(layer, *inputs)
            fast, plain = ((out, *torch.autograd.grad(out, inputs, inputs[0].detach())) for out in outputs)
            torch.testing.assert_close(fast, plain, atol=0.1, rtol=0.05)


@functools.cache
def varlen_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> Callable[..., Tensor] | None:
    try:
        from torch.nn.attention.varlen import varlen_attn

        kernel: Callable[..., Tensor] = varlen_attn  # type: ignore[assignment]
        check_varlen(kernel, device, dtype, head_size)
    except Exception as error:
        log.warning(f"Fused attention failed its check, so it runs block by block, which is slower: {error}")
        return None
    return kernel
