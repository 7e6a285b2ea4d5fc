"""Comparing mathematical answers in a process of their own, so that none can hang a run and any thread may ask."""

import atexit
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from covey.console import log
from covey.errors import RewardError, UsageError

SECONDS = 30.0


@dataclass(frozen=True)
class Grade:
    score: float | None  # None if no reference could be read
    reference: str  # as it was read
    answer: str  # as it was read


def need_math_verify(reward: str) -> None:
    if importlib.util.find_spec("math_verify") is None:
        raise UsageError(f"{reward} needs math-verify. Install it with: pip install 'covey[math]'")


def grade(references: list[str], answer: str, *, marked_up: bool) -> Grade:
    """1 if the answer equals a reference. marked_up: only LaTeX that is boxed or announced counts as an answer."""
    request = {"references": references, "answer": answer, "marked_up": marked_up, "seconds": SECONDS}
    if reply := _grader_of(os.getpid()).ask(json.dumps(request)):
        return Grade(**json.loads(reply))
    log.warning(f"math-verify gave no verdict within {SECONDS:g} s, so this answer scores 0: {answer[-200:]!r}")
    return Grade(0.0, "[timeout]", "[timeout]")


class _Grader:
    """Owns the process. That ends when its input closes, and so never outlives this one."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[str] | None = None
        atexit.register(self.stop)

    def ask(self, request: str) -> str:
        """The reply, which is empty if the process ended over it."""
        with self.lock:
            reply = ""
            try:
                process = self._running()
                assert process.stdin and process.stdout
                print(request, file=process.stdin, flush=True)
                reply = process.stdout.readline()
            finally:
                if not reply:  # also after an interrupt, or the next request would get this one's reply
                    self.stop()
            return reply

    def _running(self) -> "subprocess.Popen[str]":
        if self.process is None or self.process.poll() is not None:
            self.stop()
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("_grading_process.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
            assert self.process.stdout
            if "ready\n" not in self.process.stdout:
                raise RewardError("The process that runs math-verify did not start. Its own error is above.")
        return self.process

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:  # leaving it closes the pipes and waits
                process.kill()


@cache
def _grader_of(process_id: int) -> _Grader:
    """One for each process, as a fork must not share its parent's pipes."""
    return _Grader()
