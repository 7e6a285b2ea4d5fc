"""What a CUDA graph is to a GPU. A small model's Python takes as long as its arithmetic, so a pass is played back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from covey import trials
from covey.cpu import blocks
from covey.cpu.linear import MOST_ROWS
from covey.cpu.recording import Recording
from covey.generate.cpu_decode import CpuAttention
from covey.generate.layouts import Decode
from covey.models.attention import Layer
from covey.models.backbone import Backbone
from covey.models.inputs import Inputs
from covey.models.network import Network
from covey.models.overrides import is_hooked
from covey.models.recurrence import Mixer

_LEAST_STEPS = 16  # that make up for recording


def can_tape(policy: Backbone) -> bool:
    """Ask before Covey changes the modules. A user's hook must see every pass. No decode pass reaches a tower."""
    modules = set(policy.modules()) - policy.towers
    return policy.device.type == "cpu" and not any(map(is_hooked, modules)) and blocks.are_built()


class Tape:
    """One decode pass, which serves for any number of rows up to its room.

    It is the layout of the pass that it records. Attention in C is told where the cache is before each play, and any
    other, like a mixer, is asked afresh. Rows past the live ones keep old numbers, and the linear layers skip them.
    """

    def __init__(self, network: Network, ids: Tensor, positions: Tensor, layout: Decode, room: int) -> None:
        self.network = network
        self.room = room
        self.ids = ids.new_zeros(room)
        self.positions = ids.new_zeros(room)
        self._load(ids, positions, layout)
        self.recording = Recording(room)
        inputs = Inputs.all_read(self.ids, self.positions, self)
        with self.recording.taking():
            self.logits = network.raw_logits(inputs)

    def _load(self, ids: Tensor, positions: Tensor, layout: Decode) -> None:
        self.rows = len(ids)
        self.layout = layout
        self.ids[: self.rows] = ids
        self.positions[: self.rows] = positions

    def play(self, ids: Tensor, positions: Tensor, layout: Decode) -> Tensor:
        self._load(ids, positions, layout)
        self.recording.play(self.rows)
        return self.logits[: self.rows]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with self.recording.paused():
            way = self.layout.find_kernel(query, key, value)
            places = self.layout.places(layer, key, value)
        if not isinstance(way, CpuAttention):
            return self._afresh(lambda live: [self.layout.attend(layer, *live)], [query, key, value])[0]
        with self.recording.changing(way.kernel, lambda: way.of_step(*self.layout.places(layer, key, value))):
            out = way(layer, query, key, value, *places)
        with self.recording.paused():
            out[self.rows :] = 0
        return out

    def mix(self, mixer: Mixer, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._afresh(lambda live: self.network(lambda: self.layout.mix(mixer, live)), inputs)

    def _afresh(
        self, compute: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        def again() -> None:
            for place, x in zip(self._live(outputs), compute(self._live(inputs)), strict=True):
                place.copy_(x)

        with self.recording.in_place_of_block(again):
            spare = self.room - self.rows
            outputs = [torch.cat([x, x.new_zeros(spare, *x.shape[1:])]) for x in compute(self._live(inputs))]
        return outputs

    def _live(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return tensors if self.rows == self.room else [x[: self.rows] for x in tensors]


class Tapes:
    """Keeps a tape that fits the rows. It holds the addresses of a rollout's weights, so it goes with that rollout.

    If one cannot stand for the model, the rest of the run does without them.
    """

    def __init__(self) -> None:
        self.usable = True
        self._tape: Tape | None = None
        self._unchecked = {"full", "with spare rows"}  # each is held to the model's own pass once in a run

    def clear(self) -> None:
        if self._tape:
            self._tape.recording.erase()
        self._tape = None

    def raw_logits(self, network: Network, ids: Tensor, positions: Tensor, layout: Decode, steps_left: int) -> Tensor:
        """[rows, V], which the next call may overwrite. positions: the rotary ones."""
        rows = len(ids)
        room = self._tape.room if self._tape else 0
        is_misfit = rows > room or room >= 4 * max(rows, 8)
        if is_misfit and self.usable and rows <= MOST_ROWS and steps_left >= _LEAST_STEPS:
            room = min(max(rows, 2 * room), MOST_ROWS) if rows > room else rows
            return self._record(network, ids, positions, layout, room)
        use = "full" if rows == room else "with spare rows"
        if self._tape and rows <= room and use in self._unchecked:
            self._unchecked.remove(use)
            self._check(self._tape, ids, positions, layout)
        if self._tape and rows <= room:
            return self._tape.play(ids, positions, layout)
        return network.raw_logits(Inputs.all_read(ids, positions, layout))

    def _record(self, network: Network, ids: Tensor, positions: Tensor, layout: Decode, room: int) -> Tensor:
        self.clear()
        self._tape = tape = Tape(network, ids, positions, layout, room)
        if not tape.recording.is_repeatable:
            self.usable = False
            self.clear()
        return tape.logits[: len(ids)]

    def _check(self, tape: Tape, ids: Tensor, positions: Tensor, layout: Decode) -> None:
        with layout.cache.on_trial():
            plain = tape.network.raw_logits(Inputs.all_read(ids, positions, layout))
        tolerance = 1e-3 if tape.network.is_fp32 else 0.3

        def compare() -> None:
            with layout.cache.on_trial():
                torch.testing.assert_close(
                    tape.play(ids, positions, layout), plain, rtol=0, atol=tolerance, equal_nan=True
                )

        if not trials.passes("Decoding from a recorded pass", compare):
            self.usable = False
            self.clear()
