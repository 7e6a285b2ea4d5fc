"""Covey steps down from a fast path that fails, so a test's numbers can be right though the path is wrong."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from covey import trials
from covey.console import log
from covey.generate.decoder import Decoder
from covey.generate.paged_attention import plain_kernel
from tests import pretend


@contextmanager
def guarded() -> Iterator[list[str]]:
    """The faults of the block, complete once it has ended."""
    faults: list[str] = []

    def note_step_down(record: logging.LogRecord) -> bool:
        if "failed its check" in record.getMessage():
            faults.append(record.getMessage())
        return True

    earlier = dict(trials.outcomes)
    mixed_before = len(pretend.wrong_devices)
    log.addFilter(note_step_down)
    try:
        with mock.patch.object(Decoder, "step", _step_that_may_not_wait(faults)):
            yield faults
    finally:
        log.removeFilter(note_step_down)
        faults += pretend.wrong_devices[mixed_before:]
        off = {name: why for name, why in trials.outcomes.items() if why is not None and earlier.get(name) != why}
        faults += [f"{name} is off: {why}" for name, why in off.items()]
        for name in off:  # or the same fault in a later test would look old
            del trials.outcomes[name]


def _step_that_may_not_wait(faults: list[str]):
    """A rollout's first step is let off, as kernels are tried and buffers made in it. So is a model's probe."""
    usual, warmed = Decoder.step, None

    def step(decoder, *args, **kwargs):
        nonlocal warmed
        if warmed is not decoder.stop_ids or decoder.find_kernel is plain_kernel:
            warmed = decoder.stop_ids  # to keep the decoder itself would keep its memory
            return usual(decoder, *args, **kwargs)
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            return usual(decoder, *args, **kwargs)
        except RuntimeError as error:
            if "synchronizing" in str(error) or "capturing" in str(error):
                faults.append(f"A decode step waited for the host: {error}")
            raise
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    return step
