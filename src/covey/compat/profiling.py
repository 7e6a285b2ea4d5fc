"""TRL's timers, for a script's own functions. Covey's own stages are in the `time/` metrics."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from covey.arguments import listed


@contextlib.contextmanager
def profiling_context(trainer: Any, name: str) -> Iterator[None]:
    """Sends the block's seconds to whichever of wandb, trackio and mlflow the run reports to."""
    start = time.perf_counter()
    yield
    timing = {f"profiling/Time taken: {type(trainer).__name__}.{name}": time.perf_counter() - start}
    if not trainer.state.is_world_process_zero:
        return
    chosen = listed(trainer.args.report_to)
    trackers = {tracker: sys.modules[tracker] for tracker in chosen if tracker in sys.modules}
    if "wandb" in trackers and trackers["wandb"].run is not None:
        trackers["wandb"].log(timing)
    if "mlflow" in trackers and trackers["mlflow"].active_run() is not None:
        trackers["mlflow"].log_metrics(timing, step=trainer.state.global_step)
    if "trackio" in trackers:
        trackers["trackio"].log(timing, step=trainer.state.global_step)


def profiling_decorator(func: Callable[..., Any]) -> Callable[..., Any]:
    """`profiling_context` round each call of a trainer's method, under the method's name."""

    @functools.wraps(func)
    def timed(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_trainer = hasattr(self, "state") and hasattr(self, "args")
        with profiling_context(self, func.__name__) if is_trainer else contextlib.nullcontext():
            return func(self, *args, **kwargs)

    return timed
