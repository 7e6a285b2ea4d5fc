"""Runs a test's own module on two real processes."""

import subprocess
import sys

from tests.engines.test_engines import ENVIRONMENT, ROOT, finish, free_port, torchrun


def on_two_processes(module, *arguments):
    """Returns all that they wrote. Both must end well."""
    command = [sys.executable, "-m", *torchrun(free_port()).split(), "-m", module, *arguments]
    process = subprocess.Popen(
        command, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    said = finish(process)
    assert process.returncode == 0, said[-6000:]
    return said
