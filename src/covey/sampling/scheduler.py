"""Who decodes when: finished rows leave the batch, and replies and waiting prompts take their place."""

from collections import Counter, deque
from concurrent.futures import FIRST_COMPLETED, wait

from torch import Tensor

from covey.sampling.graphs import Graphs
from covey.sampling.request import Request
from covey.sampling.runner import Runner

_PREFILL_TOKENS = 4096
_GRAPH_STEPS = 8  # between two looks at the device; a finished row idles for at most this long


class Scheduler:
    """Sequences are numbered as the requests are."""

    def __init__(self, runner: Runner, requests: list[Request], graphs: Graphs | None) -> None:
        self.runner, self.requests, self.graphs = runner, requests, graphs
        self.waiting = deque(range(len(requests)))
        self.live: list[int] = []  # by row
        self.parked: dict[int, list[Tensor]] = {}  # awaiting a reply, with their keys and values
        self.cells: dict[int, tuple[int, int]] = {}  # each started sequence's slot and lane
        self.slots: dict[int, int] = {}  # by the prompt's id()
        self.unfinished = Counter(id(request.prompt) for request in requests)
        self.started: Counter[int] = Counter()
        self.longest = 0
        runner.load(requests)

    def run(self) -> None:
        while self.waiting or self.live or self.parked:
            if self._resume() | self._admit():
                self._arrange()
            elif self.live:
                self._decode()
            elif self.parked:
                wait([self.requests[i].episode.pending for i in self.parked], return_when=FIRST_COMPLETED)  # type: ignore[union-attr]
            self._retire()

    def _arrange(self) -> None:
        self.runner.arrange(self.live, [self.cells[i] for i in self.live])

    def _reserve(self, length: int) -> None:
        if self.runner.cache.reserve(length, self.runner.sizes.completion + _GRAPH_STEPS) and self.graphs:
            self.graphs.clear()

    def _admit(self) -> bool:
        sizes, new = self.runner.sizes, []
        prompts: dict[int, list[int]] = {}
        while self.waiting and len(self.live) < sizes.rows:
            prompt = self.requests[self.waiting[0]].prompt
            if id(prompt) not in self.slots:
                free = set(range(sizes.slots)) - set(self.slots.values())
                if not free or (prompts and sum(map(len, prompts.values())) + len(prompt.ids) > _PREFILL_TOKENS):
                    break
                self.slots[id(prompt)] = min(free)
                prompts[min(free)] = prompt.ids
            new.append(self.waiting.popleft())
            self.live.append(new[-1])
            self.cells[new[-1]] = self.slots[id(prompt)], self.started[id(prompt)]
            self.started[id(prompt)] += 1
        if prompts:
            self.runner.prefill(prompts)
        if new:
            self.runner.start(new, [self.cells[i][0] for i in new], [self.cells[i][1] for i in new])
        return bool(new)

    def _resume(self) -> bool:
        sequences, spans, fed = [], [], []
        for i in list(self.parked):
            request = self.requests[i]
            assert request.episode is not None
            if len(self.live) == self.runner.sizes.rows or not request.episode.pending.done():
                continue
            cached, start = self.parked.pop(i), len(request.completion.ids) - 1
            if request.take_reply() is None:
                self._release(i)
                continue
            ids, row = request.completion.ids, len(self.live)
            self._reserve(len(ids))
            self.runner.cache.write_row(row, cached)
            self.live.append(i)
            sequences.append(i)
            spans.append((row, self.cells[i][0], len(request.prompt.ids), start, len(ids)))
            fed.append(ids[start:])
        if sequences:
            self.runner.extend(sequences, spans, fed)
        return bool(sequences)

    def _decode(self) -> None:
        rows = len(self.live)
        self._reserve(self.longest + (_GRAPH_STEPS if self.graphs else 0))
        if self.graphs and (step := self.graphs.step_for(self.runner, rows)):
            for _ in range(_GRAPH_STEPS):
                step()
            self.runner.computed += rows * _GRAPH_STEPS
        else:
            slots = 1 + max(self.cells[i][0] for i in self.live)
            prompt = max(len(self.requests[i].prompt.ids) for i in self.live)
            self.runner.step(rows, (slots, prompt, self.longest))
            self.runner.computed += rows

    def _retire(self) -> None:
        runner, index = self.runner, self.runner.order[: len(self.live)]
        lengths, done = runner.length[index].tolist(), runner.done[index].tolist()
        for row in reversed([row for row, over in enumerate(done) if over]):
            self._end_turn(self.live[row], row, lengths[row])
            last, last_length = self.live.pop(), lengths.pop()
            if row < len(self.live):
                self.live[row], lengths[row] = last, last_length
                runner.cache.write_row(row, runner.cache.row(len(self.live), last_length - 1))
        self.longest = max(lengths, default=0)
        if any(done):
            self._arrange()

    def _end_turn(self, i: int, row: int, length: int) -> None:
        request, runner = self.requests[i], self.runner
        turn = slice(len(request.completion.ids), length)
        ids, logprobs, entropy = (x[i, turn].tolist() for x in (runner.tokens, runner.logprobs, runner.entropy))
        if request.end_turn(ids, logprobs, entropy, runner.stop_ids.tolist()):
            self.parked[i] = [x.clone() for x in runner.cache.row(row, length - 1)]
        else:
            self._release(i)

    def _release(self, i: int) -> None:
        prompt = id(self.requests[i].prompt)
        self.unfinished[prompt] -= 1
        if not self.unfinished[prompt]:
            del self.slots[prompt]
