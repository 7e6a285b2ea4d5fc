"""A fast path is held to the plain one before it is used. What came of each such trial is kept, for `covey check`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from covey.console import log

outcomes: dict[str, str | None] = {}
"""By the name of each fast path that has been tried in this process: why it is off, or None if it never failed."""
unused: dict[str, str] = {}
"""The fast paths that are off through no fault, each with the reason."""


class DoesNotApply(Exception):
    """A trial raises it to give such a reason. The message goes on from "as"."""


def do_without(name: str, reason: str) -> None:
    if name not in unused:
        log.info(f"{name} is off, as {reason}.")
    unused[name] = reason


def passes(name: str, trial: Callable[[], object]) -> bool:
    """Whether the trial raises nothing. If it does, the user is told. name: what is tried, as a sentence starts."""
    try:
        trial()
    except torch.OutOfMemoryError:
        raise
    except DoesNotApply as reason:
        do_without(name, str(reason))
        return False
    except Exception as error:
        outcomes[name] = str(error) or type(error).__name__
        log.warning(f"{name} failed its check, so a slower way is used: {outcomes[name]}")
        return False
    outcomes.setdefault(name, None)
    return True


@contextmanager
def outside_the_pass() -> Iterator[None]:
    """For a trial at first use: gradients are on, and no activation checkpoint or autocast sees it."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
