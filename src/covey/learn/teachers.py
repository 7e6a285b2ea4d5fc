"""The frozen models that a student learns from, and which of them teaches a row."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from covey.errors import UsageError
from covey.functional._distillation import Outputs, distil
from covey.functional._head import Head
from covey.learn.batch import Batch
from covey.learn.microbatches import Microbatch
from covey.learn.passes import Passes
from covey.models.backbone import Backbone
from covey.models.forest import Reading
from covey.models.network import IDLE, Network
from covey.pictures import PictureToken
from covey.trace import LONE, TEACHER_COLUMN, Prompt, teacher_name

_SUM = "divergence from "
_COUNT = "tokens of "


@dataclass(frozen=True)
class Teacher:
    """One of them. No run changes it, so no checkpoint holds it."""

    network: Network
    key: Any  # the value of TEACHER_COLUMN that picks it. A lone one has None
    source: str  # its name on the Hub or its folder, if it has one
    digest: str  # of its weights as they were loaded
    embedded: int  # the ids that it can read


@dataclass(frozen=True)
class Teachers:
    """The learner asks them about each micro-batch just before the student's pass, so nothing of theirs is stored."""

    by_name: Mapping[str, Teacher]  # by `teacher_name`
    are_sharded: bool
    device: torch.device  # the student's. A teacher with a device map may end on another

    @property
    def backbones(self) -> list[Backbone]:
        return [teacher.network.policy for teacher in self.by_name.values()]

    def name_for(self, prompt: Prompt) -> str:
        key = prompt.columns.get(TEACHER_COLUMN)
        name = LONE if LONE in self.by_name else teacher_name(key)
        if name not in self.by_name:
            raise self._unknown(key)
        return name

    def _unknown(self, key: Any) -> UsageError:
        known = [teacher.key for teacher in self.by_name.values()]
        return UsageError(f"A row of the rollout has the {TEACHER_COLUMN} {key!r:.60}, but the teachers are {known}.")

    @torch.no_grad()
    def outputs_for(self, part: Microbatch | None) -> Outputs | None:
        """Those of its teacher, if it has tokens to learn. Sharded teachers each need every process for every pass."""
        wanted = part.teacher if part and len(part.selection.ids) else None
        if wanted is not None and wanted not in self.by_name:  # a resume inside a rollout has renamed them
            raise self._unknown(wanted or None)
        found = None
        for name, teacher in self.by_name.items():
            if part and name == wanted:
                found = self._run(teacher.network, _readable(part.readings, teacher.embedded))
            elif self.are_sharded:
                self._run(teacher.network, IDLE)
        return found

    def _run(self, network: Network, readings: Sequence[Reading]) -> Outputs:
        def read() -> Outputs:
            features, _ = network.read(readings)
            head = network.head()
            if isinstance(head, Head):  # a sharded one is whole only for the length of this call
                weight = head.weight.to(self.device, network.autocast, copy=self.are_sharded)
                bias = None if head.bias is None else head.bias.to(self.device, copy=self.are_sharded)
                head = replace(head, weight=weight, bias=bias)
            return Outputs(head, features.to(self.device))

        with network.running():
            return network(read)

    @staticmethod
    def sums(part: Microbatch, divergences: Tensor) -> dict[str, Tensor]:
        return {f"{_SUM}{part.teacher}": divergences.sum(), f"{_COUNT}{part.teacher}": torch.tensor(len(divergences))}

    def averaged(self, totals: Mapping[str, float]) -> dict[str, float]:
        """With means in place of the totals of `sums`. A teacher that had no token has a divergence of NaN."""
        metrics = {name: value for name, value in totals.items() if not name.startswith((_SUM, _COUNT))}
        sums = {name: totals.get(_SUM + name, 0) for name in self.by_name}
        tokens = {name: totals.get(_COUNT + name, 0) for name in self.by_name}
        all_tokens = sum(tokens.values())
        metrics["divergence"] = sum(sums.values()) / (all_tokens or math.nan)
        for name in () if LONE in self.by_name else self.by_name:
            metrics[f"teacher/{name}/jsd"] = sums[name] / (tokens[name] or math.nan)
            metrics[f"teacher/{name}/token_frac"] = tokens[name] / max(all_tokens, 1)
        return metrics

    def pooled(self, parts: Sequence[tuple[Mapping[str, float], int]]) -> dict[str, float]:
        """The metrics of several rollouts as those of one. parts: each one's means, and its number of tokens."""
        totals: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        shares = {f"teacher/{name}/jsd": f"teacher/{name}/token_frac" for name in self.by_name}
        for metrics, tokens in parts:
            for name, mean in metrics.items():
                count = round(tokens * metrics[shares[name]]) if name in shares else tokens
                totals.update({name: mean * count if count else 0})
                counts[name] += count
        return {name: total / (counts[name] or math.nan) for name, total in totals.items()}

    @torch.no_grad()
    def measure(self, student: Network, passes: Passes, batch: Batch, beta: float) -> dict[str, float]:
        """The metrics of a whole rollout, with no gradient. Every process must call it."""

        def compare(part: Microbatch | None, taught: Outputs | None) -> dict[str, float]:
            features, _ = student.read(part.readings if part else IDLE)
            if part is None or taught is None:
                return {}
            ids = part.selection.ids.to(features.device)
            found = distil(Outputs(student.head(), features), taught, beta, features.new_zeros(len(ids)), ids)
            return {name: float(total) for name, total in self.sums(part, found.divergences).items()}

        def work(parts: list[Microbatch | None]) -> list[dict[str, float]]:
            with student.running():
                return [student(functools.partial(compare, part, self.outputs_for(part))) for part in parts]

        totals: Counter[str] = Counter()
        for sums in passes.run(
            student,
            batch,
            batch.survivors,
            needed=batch.mask.any(1).tolist(),
            work=work,
            in_lockstep=self.are_sharded,
            most_rows=passes.limits.measured_rows,
            beside=self.backbones,
        ):
            totals.update(sums)
        return self.averaged(totals)


def _readable(readings: Sequence[Reading], embedded: int) -> list[Reading]:
    """A student whose head has more padding can draw an id that the teacher lacks. That reads its last id instead."""

    def readable(token: int) -> int:
        return token if token < embedded or isinstance(token, PictureToken) else embedded - 1

    return [Reading(tuple(map(readable, reading.ids)), reading.positions) for reading in readings]
