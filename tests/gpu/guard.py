"""Covey steps down from a fast path that fails, so a test's numbers can be right though the path is wrong."""

import logging
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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
    """A capture refuses to wait of itself. Without graphs, torch's debug mode does.

    A model's probe is let off, and so is a rollout's first step, in which kernels are tried and buffers made.
    """
    usual, warmed = Decoder.step, None

    def step(decoder, *args, **kwargs):
        nonlocal warmed
        is_first = warmed is None or warmed() is not decoder
        warmed = weakref.ref(decoder)
        is_let_off = decoder.is_traced or is_first or decoder.find_kernel is plain_kernel
        try:
            with nullcontext() if is_let_off else no_waiting():
                return usual(decoder, *args, **kwargs)
        except RuntimeError as error:
            if "synchronizing" in str(error) or "capturing" in str(error):
                faults.append(f"A decode step waited for the host: {error}")
            raise

    return step


@contextmanager
def no_waiting() -> Iterator[None]:
    """Whatever has the host wait for the device raises."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
