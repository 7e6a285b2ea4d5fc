"""Runs a test's own module on two real processes."""

from tests.engines.test_engines import finish, free_port, start, torchrun


def on_two_processes(module, *arguments):
    """Returns all that they wrote. Both must end well."""
    process = start(torchrun(free_port()), *arguments, module=module)
    said = finish(process)
    assert process.returncode == 0, said[-6000:]
    return said
