"""Which thread a tool, or a class of environments, works on."""

import functools
import inspect
import re
import signal
from collections.abc import Callable
from typing import Any

from covey.console import log
from covey.data.copies import own_copy
from covey.digests import code_text
from covey.rollout.calls import Call, Limit, Read, WrongThread
from covey.rollout.threads import Worker

_SETS_AN_ALARM = re.compile(r"('signal' LOAD_\w+|LOAD_GLOBAL)'(alarm|setitimer)'")


class Callee:
    """A tool, or what makes environments. It works on workers until it is seen to need the calling thread."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name: str = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self.has_moved = False
        self.has_closed_one = False
        if _sets_the_scripts_alarm(function):
            self.move(f"{self.name} sets an alarm, which rings on the main thread.")

    def worker(self) -> Worker | None:
        """None stands for the calling thread."""
        return None if self.has_moved else Worker.take()

    def suits(self, worker: Worker | None) -> bool:
        return worker is None or not (self.has_moved or worker.is_stuck)

    def move(self, why: WrongThread | str) -> None:
        if not self.has_moved:
            self.has_moved = True
            again = " What had begun is done again there." if isinstance(why, WrongThread) else ""
            log.warning(f"{why}\nSo it runs on the calling thread, one call at a time, while sampling waits.{again}")

    async def call(self, arguments: dict[str, Any], limit: Limit, read: Read | None = None) -> Any:
        work = functools.partial(self.function, **own_copy(arguments))
        worker = None if inspect.iscoroutinefunction(work) else self.worker()
        try:
            return await Call(self.name, work, limit, worker, read).result()
        except WrongThread as why:
            self.move(why)
        # Outside the `except`, or its errors would seem to come of that one.
        return await self.call(arguments, limit, read)


def _sets_the_scripts_alarm(function: Callable[..., Any]) -> bool:
    """With its handler in place already, an alarm is no error on any thread. So only the code can tell."""
    has_handler = hasattr(signal, "SIGALRM") and callable(signal.getsignal(signal.SIGALRM))
    return has_handler and bool(_SETS_AN_ALARM.search(code_text(function)))
